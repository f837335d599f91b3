"""Which turns of a log are learned from, and what of the log is kept."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cipr.core import CiprError
from dialects import RECORDS, said, table, turn
from helpers import TIMER, WEATHER, assistant, build_records, call, contents, obj, record, text, tool, user
from readings import PLAIN, assert_is_the_conversation, read, samples

LIMA, QUITO, EGGS = (
    call("get_weather", city="Lima"),
    call("get_weather", city="Quito"),
    call("set_timer", minutes=7),
)


def chat(*messages):
    return read(record(messages=[user("Go."), *messages]))


def references(sample):
    return [(m.content, [each.arguments for each in m.calls]) for m in sample.messages if m.is_reference]


@pytest.mark.parametrize("ids", [False, True])
def test_assistant_messages_in_a_row_are_one_turn(ids):
    made = [assistant(each | {"id": f"k{n}"} if ids else each) for n, each in enumerate([LIMA, EGGS, QUITO])]
    told = [
        said("tool", it) | {"tool_call_id": f"k{n}" if ids else None}
        for n, it in enumerate(["Fog", "On", "Sun"])
    ]
    sample = chat(
        said("assistant", "First."), *made, said("assistant", "Wait."), *told, said("assistant", "Done.")
    )
    arguments = {each.id: each.arguments for each in sample.calls()}
    assert references(sample) == [("First.\nWait.", list(arguments.values())), ("Done.", [])]
    assert {m.content: arguments[m.call_id] for m in sample.messages if m.role == "tool"} == {
        "Fog": {"city": "Lima"},
        "On": {"minutes": 7},
        "Sun": {"city": "Quito"},
    }


def test_an_answer_with_no_result_before_it_is_counted_and_not_learned():
    later = [user("And eggs?"), assistant(EGGS), user("Never mind."), said("assistant", "Fine.")]
    for told in ([], [said("tool", "Fog")]):
        sample = chat(assistant(LIMA, QUITO), *told, said("assistant", "Fog and sun."), *later)
        assert [content for content, _ in references(sample)] == ["", "", "Fine."]
        assert "an answer whose tool result is missing, not trained on" in sample.notes

    turns = [turn("human", "Go."), turn("function_call", json.dumps(LIMA["function"])), turn("gpt", "Fog.")]
    assert references(read({"conversations": turns, "tools": [WEATHER]})) == [("", [{"city": "Lima"}])]
    with pytest.raises(CiprError, match="only an answer whose tool result is missing"):
        read({"request": record(), "response": said("assistant", "It rains.")})


def test_a_result_under_another_id_is_not_missing():
    sample = chat(assistant(LIMA), said("tool", "Fog") | {"tool_call_id": "other"}, said("assistant", "Fog."))
    assert (len(references(sample)), sample.notes) == (2, {"a result that answers no call"})


@pytest.mark.parametrize("content", [None, " \n", [], "<think>Hm.</think>"])
def test_an_empty_turn_is_never_a_target(content):
    empty = said("assistant", content)
    sample = chat(empty, user("Hello?"), assistant(EGGS), said("tool", "On"), empty)
    assert references(sample) == [("", [{"minutes": 7}])]
    assert "an empty turn, not trained on" in sample.notes
    with pytest.raises(CiprError, match="only an empty turn"):
        chat(empty)


def test_an_empty_list_of_right_calls_says_not_to_call(tmp_path):
    gym = {"responses_create_params": {"input": "Hi.", "tools": [TIMER]}, "expected_answers": []}
    built = build_records(tmp_path, [{"query": "Hi.", "tools": [TIMER], "answers": []}, gym])
    again = build_records(tmp_path / "again", [], sources=[str(built.folder)])
    assert [(s.answers.expect, references(s)) for s in samples(again)] == [("none", [("", [])])] * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"additional_kwargs": {"tool_calls": [EGGS]}},
        {"additional_kwargs": {"function_call": EGGS["function"]}, "tool_calls": []},
        {
            "additional_kwargs": {"tool_calls": [EGGS]},
            "tool_calls": [{"name": "set_timer", "args": {"minutes": 7}}],
        },
        {"tool_calls": [{"tool": "set_timer", "parameters": {"minutes": 7}}]},
    ],
)
def test_other_places_for_a_call(fields):
    sample = chat(said("ai", "On it.") | fields | {"thinking": "Seven."})
    assert references(sample) == [("On it.", [{"minutes": 7}])]
    assert (sample.messages[-1].reasoning, sample.meta) == ("Seven.", {})


@pytest.mark.parametrize(
    "mask", [{"train": False}, {"training": False}, {"step_loss_mask": 0}, {"loss": False}]
)
def test_other_trainers_marks_keep_a_turn_out_of_training(mask):
    sample = chat(
        said("assistant", "No.") | mask, user("Please."), said("assistant", "Yes.") | {"train": True}
    )
    assert references(sample) == [("Yes.", [])]


def logged(**ending):
    return {
        "request": {"messages": [user("Go.")]},
        "response": {"choices": [{"message": said("assistant", "So")} | ending]},
    }


def replied(**fields):
    return record(messages=[user("Go."), said("assistant", "So") | fields])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (logged(finish_reason="out_of_cheese"), "cut off: out_of_cheese"),
        (logged(finishReason="RECITATION"), "cut off: RECITATION"),
        (logged(finish_reason="tool_calls"), "none could be read"),
        (replied(response_metadata={"stop_reason": "pause_turn"}), "cut off: pause_turn"),
        (replied() | {"finish_reason": "length"}, "cut off: length"),
        (replied(content="<think>So I"), "never closes"),
        ({"input": "Go.", "output": [said("assistant", "So") | {"status": "in_progress"}]}, "cut off"),
        (
            {"input": "Go.", "output": [said("assistant", "So"), {"type": "local_shell_call"}]},
            "local_shell_call",
        ),
        (replied(extra={"raw": {"toolCalls": [EGGS]}}), "has `extra.raw.toolCalls`"),
        (logged(finish_reason=None), "reason to end is null"),
        (logged() | {"request": record(messages=[user("Go.")], tool_choice="none")}, "forbade a call"),
        ({"request": replied(), "response": said("assistant", " it is.") | {"type": "message"}}, "continues"),
        (logged() | {"request": replied(prefix=True)}, "continues"),
        (replied(step={"run": "get_weather", "input": {"city": "Lima"}}), "a call in `step`"),
        (replied(parts=[{"use": {"toolName": "get_weather", "args": {}}}]), "a call in `parts`"),
        (replied(recipient="functions.get_weather"), "a call in `recipient`"),
        (replied() | {"tool_calls": [LIMA]}, "the record has a call in `tool_calls`"),
        (replied(tool_call=json.dumps(EGGS)), "has `tool_call`"),
        (replied(tool_calls=[EGGS], invalid_tool_calls=[{"args": "{"}]), "invalid_tool_calls"),
        (record(messages=[*replied()["messages"], said("tool", "On")]), "no call could be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reply_that_is_not_whole_is_rejected(fields, reason):
    with pytest.raises(CiprError, match=reason):
        read(fields)


def test_a_reply_that_ended_well_is_kept():
    for fields in (
        logged(finish_reason="stop", stop_reason=128009),
        logged(finish_reason="END_TURN"),
        logged(finish_reason="stop", stop_reason=None),
        replied(offered=record()["tools"], considered=["get_weather"], recipient="all"),
        replied(usage={"server_tool_use": {"web_search_requests": 1}}) | {"stop_reason": "user_left"},
    ):
        assert references(read(fields)) == [("So", [])]


def test_a_call_goes_to_the_tool_of_its_namespace():
    def space(name, *members):
        listed = [{"type": "function", "name": each, "description": f"{each} {name}"} for each in members]
        return {"type": "namespace", "name": name, "tools": listed}

    made = [{"type": "function_call", "namespace": "mail", "name": name} for name in ("find", "send")]
    request = {"input": "Go.", "tools": [space("files", "find"), space("mail", "send", "find")]}
    for fields in (request | {"output": made}, {"request": request, "response": {"output": made}}):
        sample = read(fields)
        assert [each.name for each in sample.tools] == ["files.find", "send", "mail.find"]
        assert [sample.tools[each.target].description for each in sample.calls()] == [
            "find mail",
            "send mail",
        ]


def test_a_padded_table_that_was_saved_as_json_is_repaired():
    rows = pq.read_table(pa.BufferReader(table([RECORDS["openai-objects"]]))).to_pylist()
    assert rows[0]["tools"][0]["function"]["parameters"]["properties"]["hour"] is None
    assert_is_the_conversation(read(rows[0]))


def test_no_header_or_key_is_stored_and_no_value_of_a_call_changes(tmp_path):
    headers = {"X-Team": "hush", "Cookie": "id=hush"}
    given = {"headers": {"Authorization": "Bearer mine-12345678"}, "api_key": "mine"}
    told = json.dumps({"headers": {"Set-Cookie": "id=mine"}})
    fetch = tool("fetch", headers=obj({}), api_key=text("Whose."))
    remote = {
        "type": "mcp",
        "server_url": "https://u:hush@example.com/?api_key=hush&v=2",
        "authorization": "hush",
    }
    fields = {
        "messages": [
            user("Go.") | {"http": {"requestHeaders": [["X-Team", "hush"]]}},
            assistant(call("fetch", **given)),
        ],
        "tools": [fetch, remote | {"headers": headers}],
        "extra_headers": headers,
        "sent": [{"name": "Authorization", "value": "Basic hush"}, ["x-api-key", "hush"]],
        "env": {"AZURE_OPENAI_KEY": "hush", "HF_TOKEN": "hush"},
        "trace": json.dumps({"spans": [{"http.request.header.x-team": "hush", "ms": 4}]}),
        "client": {
            "openai_api_key": "hush",
            "token": "hush" * 6,
            "curl": "curl -H 'Authorization: Basic hush' -v",
        },
        "table": {"headers": ["year", "rain"], "max_tokens": 9, "note": "Best cookie: oat."},
    }
    fields["messages"] += [said("tool", told), said("assistant", "Got it.")]
    log = logged() | {"response": {"headers": headers} | logged()["response"]}
    dataset = build_records(tmp_path, [fields, log], **PLAIN)

    first, second = samples(dataset)
    assert "hush" not in f"{first} {second} {contents(dataset.folder)}"
    assert (next(first.calls()).arguments, first.messages[2].content) == (given, told)
    assert (first.meta["table"], json.loads(first.meta["trace"])) == (fields["table"], {"spans": [{"ms": 4}]})
    assert first.meta["unread"]["tools[1]"]["server_url"] == "https://example.com/?v=2"
    assert dataset.info.counts.notes["HTTP headers or keys left out"] == 2
