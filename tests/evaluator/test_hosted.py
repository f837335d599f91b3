"""The three protocols, and what hosted models refuse. The refusals are in the providers' own words."""

import json
import re

import pyarrow.parquet as pq
import pytest

from cipr.core import CiprError
from cipr.evaluator import Evaluation, evaluate, regrade
from cipr.support.apis import route
from helpers import assistant, build_records, call, line, record, tool, user
from scripted import completion, endpoint

REWORDED = {"canonicalize": False, "perturbations": {"wrap": [{"reword_request": {"variant": "wrap"}}]}}
OSLO = '{"city": "Oslo"}'
USAGE = {"input_tokens": 7, "output_tokens": 3}
RIGHT = {
    "chat": completion(calls=[("get_weather", OSLO)], usage={"prompt_tokens": 7, "completion_tokens": 3}),
    "responses": {
        "status": "completed",
        "error": None,
        "output": [
            {"type": "reasoning", "summary": [], "encrypted_content": "sealed"},
            {"type": "function_call", "call_id": "c", "name": "get_weather", "arguments": OSLO},
        ],
        "usage": USAGE,
    },
    "messages": {
        "content": [{"type": "tool_use", "id": "c", "name": "get_weather", "input": {"city": "Oslo"}}],
        "stop_reason": "tool_use",
        "usage": USAGE,
    },
}
LIMITS = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
HISTORY = [
    user("Bergen?"),
    assistant(call("get_weather", city="Bergen"), weight=0, reasoning_content="Rain, surely."),
    {"role": "tool", "content": "Rain."},
    user("Oslo?"),
    assistant(call("get_weather", city="Oslo")),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return str(build_records(tmp_path_factory.mktemp("data"), [record(messages=HISTORY)], **REWORDED).folder)


@pytest.fixture
def run(data, tmp_path):
    def run(script, data=data, **settings):
        with endpoint(script) as server:
            usual = {"model": "m", "out": str(tmp_path / "run"), "concurrency": 1, "retries": 0}
            summary = evaluate(Evaluation(data=data, endpoint=server.url, **usual | settings))
        return summary, server.requests

    return run


def refuse(handler, message):
    return handler.send(400, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}))


@pytest.mark.parametrize(
    ("api", "path", "header", "fields"),
    [
        ("chat", "/v1/chat/completions", "Authorization", {"messages"}),
        ("responses", "/v1/responses", "Authorization", {"input", "store"}),
        ("messages", "/v1/messages", "x-api-key", {"messages"}),
    ],
)
def test_each_api_is_asked_in_its_own_terms(run, tmp_path, monkeypatch, api, path, header, fields):
    monkeypatch.setenv("CIPR_TEST_KEY", "dummy")
    more = '{"top_p": 0.5, "temperature": null}'
    summary, (first, _) = run(lambda *_: RIGHT[api], api=api, api_key_env="CIPR_TEST_KEY", extra_body=more)
    assert (first["path"], first["headers"][header].removeprefix("Bearer ")) == (path, "dummy")
    assert ("anthropic-version" in first["headers"]) == (api == "messages")
    assert first["body"].keys() == {"model", "tools", "top_p", LIMITS[api], *fields}
    assert (line(summary, "wrap").accuracy.value, summary.run.asking.api) == (1, api)
    row = pq.read_table(tmp_path / "run/results.parquet").to_pylist()[0]
    assert (row["prompt_tokens"], row["output_tokens"], "sealed" in row["output"]) == (7, 3, False)


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("responses", {"status": "failed", "output": [], "error": {"message": "It broke."}}),
        (
            "responses",
            {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}, "output": []},
        ),
        ("responses", {"status": "queued", "output": []}),
        ("responses", []),
        ("messages", {"content": [], "stop_reason": "refusal", "usage": USAGE}),
        ("messages", {"content": [{"type": "text", "text": "So"}], "stop_reason": "pause_turn"}),
        ("messages", {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
    ],
)
def test_what_a_provider_did_not_finish_is_not_graded(run, api, reply):
    with pytest.raises(CiprError, match="no question was answered"):
        run(lambda *_: reply, api=api)


@pytest.mark.parametrize(
    ("url", "path", "expected"),
    [
        ("https://example.org", "/messages", "/v1/messages"),
        ("https://example.org/v1/", "/messages", "/v1/messages"),
        ("https://example.org/anthropic", "/messages/count_tokens", "/anthropic/v1/messages/count_tokens"),
        ("https://example.org/own/messages", "/messages", "/own/messages"),
        ("https://example.org/openai", "/responses", "/openai/responses"),
        ("https://example.org/v1/responses", "/models", "/v1/models"),
    ],
)
def test_a_url_may_be_given_as_either_provider_gives_it(url, path, expected):
    assert route(url, path).path == expected


def test_a_url_of_another_api_is_refused(data, tmp_path):
    with endpoint(lambda *_: RIGHT["chat"]) as server, pytest.raises(CiprError, match="the API 'messages'"):
        evaluate(Evaluation(data=data, model="m", out=str(tmp_path), endpoint=f"{server.url}/messages"))


@pytest.mark.parametrize(
    ("api", "refused", "message"),
    [
        ("chat", '"max_tokens"', "Unsupported parameter: 'max_tokens' is not supported with this model."),
        ("chat", "temperature", "Unsupported value: 'temperature' does not support 0 with this model."),
        (
            "responses",
            "temperature",
            "Unsupported parameter: 'temperature' is not supported with this model.",
        ),
        ("messages", "temperature", "`temperature` is deprecated for this model."),
        ("messages", "temperature", "`temperature` may only be set to 1 when thinking is enabled."),
        ("chat", "chat_template_kwargs", "Unrecognized request argument supplied: chat_template_kwargs"),
        ("chat", "reasoning_content", "'messages.1' : property 'reasoning_content' is unsupported"),
        ("chat", r'Bergen\\"}"}}', "Function call is missing a thought_signature in functionCall parts."),
    ],
)
def test_a_refused_field_is_worked_around_once_and_recorded(run, tmp_path, api, refused, message):
    def script(body, handler):
        return refuse(handler, message) if re.search(refused, json.dumps(body)) else RIGHT[api]

    summary, requests = run(script, api=api, thinking="on")
    assert (len(requests), summary.health.errors, line(summary, "wrap").accuracy.value) == (3, {}, 1)
    assert 1024 in requests[-1]["body"].values()
    [(note, turns)] = summary.health.workarounds.items()
    assert turns == 2 and f"In 2 turns, {note}." in str(regrade(tmp_path / "run"))


def test_finding_the_workarounds_takes_little_of_a_cap(run, tmp_path):
    def script(body, handler):
        refused = next((key for key in ("max_tokens", "temperature") if key in body), None)
        return refuse(handler, f"Unsupported parameter: '{refused}'") if refused else RIGHT["chat"]

    data = build_records(tmp_path, [record(f"Oslo {n}?") for n in range(9)], **REWORDED).folder
    summary, requests = run(script, str(data), concurrency=8, max_requests=20)
    assert (len(requests), summary.health.errors, summary.health.turns) == (20, {}, 18)


def test_a_repair_is_asked_of_a_model_that_cannot_be_forced_to_call(run):
    def script(body, handler):
        if "tool_choice" in body:
            return refuse(handler, "Thinking may not be enabled when tool_choice forces tool use.")
        return RIGHT["chat"] if "Errors" in str(body) else completion(calls=[("get_weather", "{}")])

    assert run(script, repair=True)[0].repair["call"][0].repair.recovered == 1


@pytest.mark.parametrize(
    ("message", "asked", "advice"),
    [
        (
            "Invalid 'tools': array too long. Expected an array with maximum length 128",
            2,
            "--notation hermes",
        ),
        ("temperature must be in [0, 2]", 2, ""),
        ("Invalid schema: unknown type at properties.temperature", 3, ""),
    ],
)
def test_any_other_refusal_is_an_error_that_changes_no_later_request(run, message, asked, advice):
    def script(body, handler):
        return RIGHT["chat"] if "Request" in str(body) else refuse(handler, message)

    summary, requests = run(script)
    [error] = summary.health.errors
    assert message in error and advice in error
    assert (len(requests), requests[-1]["body"]["temperature"], summary.health.workarounds) == (asked, 0, {})


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("chat", None),
        ("chat", completion("I will", finish_reason="model_length")),
        ("messages", RIGHT["messages"] | {"stop_reason": "model_context_window_exceeded"}),
    ],
)
def test_a_full_context_is_told_from_a_failing_endpoint_and_from_the_limit(run, tmp_path, api, reply):
    def script(body, handler):
        return RIGHT[api] if "Request" in str(body) else reply or refuse(handler, "prompt is too long: 9 > 8")

    summary, requests = run(script, api=api, retries=1)
    assert (len(requests), summary.health.cut_off) == (2, 0)
    outputs = [
        json.loads(each)["output"] for each in (tmp_path / "run/outputs.jsonl").read_text().splitlines()
    ]
    assert [each.get("overflow") for each in outputs] == [True, None]


def test_a_refusal_that_quotes_the_logs_is_not_the_models_bad_call(run, tmp_path):
    messages = [*HISTORY[:2], {"role": "tool", "content": "Error parsing tool call."}, *HISTORY[3:]]
    data = build_records(tmp_path, [record(messages=messages)], **REWORDED).folder
    with pytest.raises(CiprError, match="no question was answered"):
        run(lambda body, handler: refuse(handler, f"Invalid input: {body['messages']}"), str(data))


@pytest.mark.parametrize("picks", ["the right one", "the other"])
def test_refused_names_are_changed_there_and_back(run, tmp_path, picks):
    """The namesakes take different arguments. The history calls the second."""
    asked, text = {"filter[año]": "a", "filter_a_o_": "b"}, {"type": "string"}
    tools = [tool("3d", code=text), tool("3d", **dict.fromkeys(asked, text)), tool("3d_1")]
    messages = [
        HISTORY[0],
        assistant(call("3d", **asked), weight=0),
        *HISTORY[2:4],
        assistant(call("3d", **asked)),
    ]
    data = build_records(tmp_path, [record(messages=messages, tools=tools)], **REWORDED).folder

    def script(body, handler):
        names = [each["name"] for each in body["tools"]]
        keys = [list(each["input_schema"]["properties"]) for each in body["tools"]]
        if len(set(names)) < 3:
            return refuse(handler, "tools: Tool names must be unique.")
        if not re.fullmatch("[a-zA-Z0-9_.-]+", "".join(keys[1])):
            return refuse(
                handler, "tools.1.custom.input_schema.properties: Property keys should match pattern"
            )
        if names[0][0].isdigit():
            return refuse(handler, "Invalid function name. Must start with a letter or an underscore.")
        [earlier] = body["messages"][1]["content"]
        assert (earlier["name"], list(earlier["input"])) == (names[1], keys[1])
        other = {"name": names[0], "input": {"code": "a"}}
        return RIGHT["messages"] | {"content": [earlier | (other if picks == "the other" else {})]}

    summary, _ = run(script, str(data), api="messages")
    assert (summary.health.errors, list(summary.health.workarounds.values())) == ({}, [2, 2, 2])
    assert line(summary, "wrap").accuracy.value == (picks == "the right one")


@pytest.mark.parametrize(
    ("api", "exhausted"),
    [
        ("chat", completion("", finish_reason="length", usage={"completion_tokens": 50})),
        ("chat", completion(finish_reason="length", usage={"completion_tokens": 0})),
        ("chat", completion("<think>" + "So. " * 50, finish_reason="length")),
        ("chat", completion("Let me look", finish_reason="length", usage={"completion_tokens": 50})),
        ("chat", "Could not finish the message because max_tokens or model output limit was reached."),
        (
            "responses",
            {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "output": []},
        ),
        ("messages", {"content": [{"type": "thinking", "thinking": "So"}], "stop_reason": "max_tokens"}),
    ],
)
def test_a_model_that_reasons_up_to_the_limit_gets_room_and_is_never_wrong_for_it(run, api, exhausted):
    def script(body, handler):
        if body[LIMITS[api]] == 400 and "Request" not in str(body):
            return RIGHT[api]
        return refuse(handler, exhausted) if isinstance(exhausted, str) else exhausted

    summary, requests = run(script, api=api, max_new_tokens=50)
    assert [each["body"][LIMITS[api]] for each in requests] == [50, 400, 50, 400]
    assert (line(summary, "original").accuracy.value, line(summary, "wrap").errors) == (1, 1)
    assert "raise --max-new-tokens" in str(summary) and "limit of 50 tokens, so it got 400" in str(summary)


def test_a_model_that_talks_up_to_the_limit_is_graded(run):
    endless = completion("And so on. " * 9, finish_reason="length", usage={"completion_tokens": 50})
    summary, requests = run(lambda *_: endless, max_new_tokens=50)
    assert (len(requests), line(summary, "wrap").failures, summary.health.cut_off) == (2, {"no_call": 1}, 2)
