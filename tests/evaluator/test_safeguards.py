"""No stale score, lost result, leaked key or graded outage."""

import json
import random
import shutil
import time
from urllib.parse import quote

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from cipr.core import CiprError
from cipr.evaluator import Evaluation, audit, compare, evaluate, regrade
from cipr.evaluator.cli import main
from cipr.support.apis import api_key, redacted, without_keys
from helpers import ROOT, build_records, call, contents, line, record, reply
from scripted import completion, endpoint

RIGHT = completion(calls=[("get_weather", '{"city": "Oslo"}')])
SMALL = ["--trials=2", "--rounds=1", "--specification=intent-shifting"]
REWORDED = {"canonicalize": False, "perturbations": {"wrap": [{"reword_request": {"variant": "wrap"}}]}}


def built(folder, numbers):
    return str(build_records(folder, [record(f"Oslo {n}?") for n in numbers], **REWORDED).folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return built(tmp_path_factory.mktemp("data"), range(60))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("cipr.evaluator.endpoint._FIRST_WAIT", 0.001)
    with endpoint(lambda *_: RIGHT) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def settings(data, server, out):
    usual = {"data": data, "model": "m", "endpoint": server.url, "out": str(out), "limit": 4, "retries": 0}
    return lambda **changes: Evaluation(**usual | changes)


@pytest.fixture
def command(data, server, out):
    def invoke(name, *flags, url=server.url):
        more = {"run": [], "audit": ["--reruns=2"], "certify": SMALL}[name]
        usual = [data, "--model=m", f"--endpoint={url}", f"--out={out}", "--retries=0"]
        return CliRunner().invoke(main, [name, *usual, *more, *flags], catch_exceptions=False)

    return invoke


def stored(out):
    """All the text in a folder."""
    tables = (str(pq.read_table(path).to_pylist()) for path in out.glob("*.parquet"))
    return "".join([*tables, *(each.decode(errors="replace") for each in contents(out).values())])


@pytest.mark.parametrize("name", ["run", "audit", "certify"])
def test_an_endpoints_answers_are_kept_only_on_request(command, server, out, name):
    first = command(name, "--limit=3")
    asked, before = len(server.requests), contents(out)
    refused = command(name, "--limit=3")
    assert (refused.exit_code, refused.stdout, contents(out)) == (1, "", before)
    assert "add --reuse" in refused.stderr
    assert (command(name, "--limit=3", "--reuse").stdout, len(server.requests)) == (first.stdout, asked)


def test_nor_does_an_interrupted_agent_go_on_unasked(settings):
    def tiring(request):
        if len(asked) == 5:
            raise KeyboardInterrupt
        return asked.append(request) or reply(call("get_weather", city="Oslo"))

    asked = []
    with pytest.raises(KeyboardInterrupt):
        evaluate(settings(endpoint=None), tiring)
    with pytest.raises(CiprError, match="work of an agent"):
        evaluate(settings(endpoint=None), tiring)
    asked.clear()
    assert (evaluate(settings(endpoint=None, reuse=True), tiring).health.errors, len(asked)) == ({}, 3)


@pytest.mark.parametrize("setting", ["model_dir", "model"])
@pytest.mark.parametrize("file", ["model-00002.safetensors", "q4.gguf", "chat_template.jinja"])
def test_a_served_model_whose_files_changed_is_refused_even_on_request(settings, tmp_path, setting, file):
    folder = shutil.copytree(ROOT / "tests/stored/model-v1", tmp_path / "model")
    again = settings(reuse=True, **{setting: str(folder)})
    (folder / file).write_text("one")
    first = evaluate(again)
    (folder / "server.log").write_text("listening")
    assert evaluate(again) == first
    (folder / file).write_text("two")
    with pytest.raises(CiprError, match="holds a run with weights"):
        evaluate(again)


def test_every_endpoint_that_answered_stays_on_record(settings, server, out):
    evaluate(settings(limit=2))
    with endpoint(lambda *_: RIGHT) as other:
        for _ in range(2):
            summary = evaluate(settings(endpoint=other.url, reuse=True))
            assert (summary.run.endpoint, summary.run.earlier_endpoints) == (other.url, [server.url])
    assert server.url in str(regrade(out)) and server.url in (out / "report.html").read_text()


def test_a_run_that_was_shared_without_its_outputs_can_only_be_read(settings, out, tmp_path):
    evaluate(settings())
    shared = shutil.copytree(out, tmp_path / "shared", ignore=shutil.ignore_patterns("outputs.jsonl", ".*"))
    before = contents(shared)
    for attempt in (lambda: regrade(shared), lambda: evaluate(settings(out=str(shared), model="other"))):
        with pytest.raises(CiprError, match=r"lacks the outputs\.jsonl"):
            attempt()
    assert contents(shared) == before
    assert compare({"a": out, "b": shared}).left_out == 0


def test_results_stay_until_their_replacement_has_as_many_answers(settings, server, out, tmp_path):
    first = evaluate(settings(limit=9))
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    mostly_new = built(tmp_path / "new", range(59, 99))
    with pytest.raises(CiprError, match="not asked yet"):
        regrade(out, mostly_new)
    assert contents(out) == before

    server.script = lambda _, handler: RIGHT if handler.number < 22 else handler.send(500, "")
    with pytest.raises(CiprError, match=r"keeps failing.*earlier results .* are kept"):
        evaluate(settings(data=mostly_new, limit=None, reuse=True))
    assert [name for name, data in contents(out).items() if data != before[name]] == [
        name for name in before if "outputs" in str(name)
    ]
    assert regrade(out) == first


def test_an_audit_removes_no_file_that_it_did_not_write(settings, out):
    audit(settings(), 2)
    (out / "report.html").write_text("mine")
    audit(settings(reuse=True), 3)
    assert (out / "report.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "usual"),
        ("https://API.openai.com:443", "usual"),
        ("https://eu.api.openai.com/v1", "usual"),
        ("https://api.anthropic.com", "other"),
        ("https://api.anthropic.com.example.org/v1", ""),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.example.org/v1", ""),
        ("https://api.openai.com@example.org/v1", ""),
        ("https://example.org/api.openai.com", ""),
        ("https://myapi.openai.com", ""),
        ("http://localhost:8000/v1", ""),
    ],
)
def test_a_providers_key_is_for_its_own_host_unless_it_is_named(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", "usual")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "other")
    assert (api_key(url, None, "--flag"), api_key(url, "OPENAI_API_KEY", "--flag")) == (key, "usual")


@pytest.mark.parametrize("name", ["run", "audit", "certify"])
def test_no_command_sends_it_elsewhere(command, server, name, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "usual")
    writer = ["--generator-model=w", f"--generator-endpoint={server.url}"] if name == "certify" else []
    assert command(name, "--limit=2", *writer).exit_code == 0
    assert {request["headers"]["Authorization"] for request in server.requests} == {None}


def test_a_server_that_wants_a_key_is_explained(command, server):
    server.script = lambda _, handler: handler.send(401, "who are you")
    assert "no key was sent: --api-key-env" in command("run").stderr


@pytest.mark.parametrize("name", ["run", "audit", "certify"])
def test_a_credential_is_sent_from_wherever_it_is_given_and_never_written(command, server, out, name):
    def quoting(body, handler):
        said = f"{handler.path} {handler.headers['Authorization']} {body.get('auth')} {body.get('tag')}"
        return handler.send(400, json.dumps({"error": said})) if handler.number == 2 else RIGHT

    server.script = quoting
    url = server.url.replace("//", "//me:quail-1@") + "/quail2quail2quail2quail2?code=quail%2F3-long&v=1"
    body = json.dumps({"auth": {"user": ["quail-4"]}, "tag": "sk-quail-5-and-so-on", "effort": "low"})
    writer = ["--generator-model=w", f"--generator-endpoint={url}", f"--generator-extra-body={body}"]
    flags = ["--limit=3", *(writer if name == "certify" else [])]
    done = command(name, *flags, f"--extra-body={body}", url=url)
    changed = command(name, *flags, "--reuse", f"--extra-body={body.replace('low', 'high')}", url=url)
    assert (done.exit_code, changed.exit_code) == (0, 1)
    basic = server.requests[0]["headers"]["Authorization"].removeprefix("Basic ")
    written = stored(out) + done.output + changed.output
    assert "HTTP 400: /v1/[key]/chat" in written and '"effort": "low"' in written
    assert "quail" not in written and basic not in written
    assert all(each["body"]["auth"] == {"user": ["quail-4"]} for each in server.requests)
    # A key may be exchanged for another.
    assert (
        command(name, *flags, "--reuse", f"--extra-body={body.replace('-4', '-6')}", url=url).exit_code == 0
    )


def test_settings_that_are_no_keys_are_stored_as_they_are():
    body = {
        "max_tokens": None,
        "stop_token_ids": [2],
        "models": ["meta-llama/Llama-3.3-70B-Instruct-Turbo"],
        "guided_json": {"properties": {"author": {"type": "string"}, "keyword": {"type": "string"}}},
    }
    assert without_keys(body) == body


def test_any_key_is_found_however_a_server_escapes_it():
    rng = random.Random(0)
    for _ in range(300):
        key = "".join(rng.choices('abXY09/+=&"\\.*(é', k=rng.randint(6, 30)))
        for quoted in (key, json.dumps(key)[1:-1], quote(key, safe="")):
            assert redacted(f"no such key: {quoted}!", key[:4], key) == "no such key: [key]!"


@pytest.mark.parametrize(
    "response",
    [
        completion(finish_reason=None),
        completion("It will", finish_reason=None),
        completion("It will", finish_reason="out_of_capacity"),
        completion(calls=[("get_weather", '{"ci')], finish_reason="abort"),
        completion(),
        completion("", usage={"completion_tokens": 0}),
        completion(finish_reason="end_turn"),
        completion("It", error={"message": "the provider went away"}),
        {"choices": [{"message": {"role": "assistant", "content": ""}}]},
    ],
)
def test_a_reply_that_the_server_did_not_finish_is_asked_again_and_never_graded(settings, server, response):
    server.script = lambda _, handler: response if handler.number <= 2 else RIGHT
    summary = evaluate(settings(retries=1, concurrency=1))
    assert (line(summary, "original").errors, line(summary, "original").accuracy.value) == (1, 1)
    assert (evaluate(settings(reuse=True)).health.errors, len(server.requests)) == ({}, 8 + 2)


@pytest.mark.parametrize(
    ("response", "failure"),
    [
        (completion("No.", finish_reason="eos_token"), "no_call"),
        (completion(usage={"completion_tokens": 1}), "no_call"),
        ({"choices": [{"message": {"content": "No."}}]}, "no_call"),
        (completion("<tool_ca", finish_reason="MAX_TOKENS"), "malformed_output"),
    ],
)
def test_other_servers_ways_to_end_a_reply_are_graded(settings, server, response, failure):
    server.script = lambda *_: response
    assert line(evaluate(settings()), "wrap").failures == {failure: 4}


@pytest.mark.parametrize(
    ("trouble", "most"),
    [
        (lambda handler: handler.send(500, ""), 8),
        (lambda handler: handler.send(402, "pay"), 8),
        (lambda handler: handler.send(200, '{"choi', Content_Length=99), 8),
        (lambda handler: completion("So", finish_reason="overloaded"), 8),
        (lambda handler: time.sleep(3), 8),
        (lambda handler: handler.send(400, "no model is loaded"), 64),
    ],
)
def test_a_run_stops_once_its_endpoint_keeps_failing(command, server, out, trouble, most):
    server.script = lambda _, handler: RIGHT if handler.number <= 11 else trouble(handler)
    done = command("run", "--timeout=2")
    assert done.exit_code == 1 and "keeps failing" in done.stderr
    assert len(server.requests) <= 11 + most + 7  # some may have failed before the last answer came
    rows = pq.read_table(out / "results.parquet").to_pylist()
    assert [row["correct"] for row in rows if not row["error"]] == [True] * 11


@pytest.mark.parametrize(("missing", "status"), [(3, 0), (4, 1)])
@pytest.mark.parametrize("name", ["run", "audit"])
def test_more_than_a_few_missing_answers_fail_the_command(command, server, out, name, missing, status):
    refused = range(5, 5 * missing + 1, 5)
    server.script = lambda _, handler: handler.send(503, "busy") if handler.number in refused else RIGHT
    done = command(name, "--limit=12", "--json")
    assert (done.exit_code, json.loads(done.stdout)["health"]["errors"]) == (
        status,
        {"HTTP 503: busy": missing},
    )
    assert json.loads(done.stdout) == json.loads((out / "summary.json").read_text())
