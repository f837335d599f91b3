"""`cipr-eval episodes`."""

import json
import math
import shutil
import threading
from pathlib import Path

import anyio
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import scripted
import toys
from cipr.core import CiprError, Message, read_sample
from cipr.core.protocols.chat_completions import write_messages
from cipr.evaluator import Episodes, play_episodes
from cipr.evaluator.cli import main
from cipr.evaluator.store import Incomplete
from cipr.pipeline import build
from helpers import ROOT, all_rows, read_jsonl
from toys import CODES, Lockers, calling, locksmith

MIXED = ("typos", "rename-swap", "cost-tag-explicit-second", "error-timeout", "result-corrupted")


def run(out, agent=locksmith, environment="toys:Lockers", **settings):
    settings = {"perturbation": MIXED} | settings
    return play_episodes(Episodes(data=environment, model="scripted", out=str(out), **settings), agent)


def rows(folder):
    return pq.read_table(folder / "episodes.parquet").to_pylist()


def lines(summary):
    return {line.name: line for line in summary.lines}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, run(folder, concurrency=1)


def test_each_perturbed_episode_is_paired_with_its_original(whole):
    folder, summary = whole
    drops = {name: line.drop and line.drop.value for name, line in lines(summary).items()}
    assert drops == dict(zip(("original", *MIXED), (None, 0, 0, 0, 1, 1), strict=True))
    assert lines(summary)["result-corrupted"].figures["propagated"].estimate.value == 1
    assert summary.idle.value == 0 and "An agent that does nothing scores 0.0" in str(summary)
    first = rows(folder)[0]
    assert [first[key] for key in ("task_id", "perturbation", "trial", "reward", "ending")] == [
        "Ada",
        "original",
        0,
        1,
        "done",
    ]
    assert len(rows(folder)) == 36 and len(json.loads(first["shown_messages"])) == 6


def test_the_page_shows_where_two_episodes_part_and_keeps_text_as_text(tmp_path):
    def agent(request):
        reply = locksmith(request)
        return reply if reply.calls else reply.replace(content="<img src=x>")

    run(tmp_path, agent, perturbation=("result-corrupted",), limit=1)
    page = (tmp_path / "report.html").read_text()
    assert "parts at step 2" in page and "altered: corrupted" in page and "Open a locker." in page
    assert "&lt;img src=x&gt;" in page and "<img" not in page


def test_width_and_resuming_change_no_trajectory(whole, tmp_path):
    asked = []

    async def unpunctual(request):
        asked.append(request)
        await anyio.sleep(0.002 * (len(asked) % 3))
        return locksmith(request)

    with pytest.raises(CiprError, match="--max-requests 30 is reached"):
        run(tmp_path, unpunctual, concurrency=16, max_requests=30)
    with pytest.raises(CiprError, match="add --reuse"):
        run(tmp_path, unpunctual)
    with (tmp_path / "played.jsonl").open("ab") as journal:
        journal.write(b'{"key": "cut by a ki')
    assert run(tmp_path, unpunctual, concurrency=5, reuse=True) == whole[1]
    assert rows(tmp_path) == rows(whole[0])
    assert len(asked) == len(read_jsonl(whole[0] / "outputs.jsonl"))


def test_finished_episodes_are_played_again_only_if_their_terms_change(tmp_path, monkeypatch):
    resets, reset = [], Lockers.reset
    monkeypatch.setattr(Lockers, "reset", lambda self, task: resets.append(reset(self, task)))
    counts = []
    for changes in ({}, {}, {"max_steps": 2}):
        summary = run(tmp_path, perturbation=("typos",), limit=2, reuse=True, **changes)
        counts.append(len(resets))
    assert counts == [6, 6, 12] and lines(summary)["original"].endings == {"step_limit": 2}


def test_pass_k_follows_its_formula(tmp_path):
    seen = dict.fromkeys(CODES, 0)

    def flaky(request):
        name = request.messages[0].content.split()[-1]
        seen[name] += len(request.messages) == 1
        gives_up = len(request.messages) == 1 and seen[name] > list(CODES).index(name)
        return Message("assistant", "No.") if gives_up else locksmith(request)

    (line,) = run(tmp_path, flaky, perturbation=("original",), trials=4).lines
    passes = [0, 1, 2, 3, 4, 4]
    assert line.success.value == pytest.approx(sum(passes) / 24)
    for k in (2, 3, 4):
        assert line.pass_k[k].value == pytest.approx(
            sum(math.comb(c, k) / math.comb(4, k) for c in passes) / 6
        )


class Troubled(Lockers):
    """Ada's hangs until every other episode has ended, and Bruno's crashes."""

    def step(self, call):
        if self.name == "Ada":
            self.released.wait()
        if self.name == "Bruno":
            raise SystemExit(3)
        return super().step(call)

    def close(self):
        self.closed.append(self.name)


@pytest.fixture
def troubled(monkeypatch):
    own = type("Troubled", (Troubled,), {"released": threading.Event(), "closed": []})
    monkeypatch.setattr(toys, "Troubled", own, raising=False)
    yield own
    own.released.set()


def test_a_slow_environment_stalls_no_other(tmp_path, troubled):
    def agent(request):
        if request.messages[0].content.endswith("Farah") and len(request.messages) == 5:
            troubled.released.set()
        return locksmith(request)

    summary = run(tmp_path, agent, "toys:Troubled", perturbation=("original",), concurrency=1)
    assert summary.lines[0].endings == {"done": 5, "environment_error": 1}


def test_each_failure_ends_one_episode_and_is_counted_by_cause(tmp_path, troubled):
    def script(body, handler):
        name = body["messages"][0]["content"].split()[-1]
        if name in ("Chidi", "Dara"):
            error = {"message": "No.", "code": "context_length_exceeded" if name == "Chidi" else "bad"}
            return handler.send(400, json.dumps({"error": error}))
        reply = calling("look_up") if name == "Emil" else locksmith(read_sample(body))
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        return {"choices": [{"message": write_messages([reply])[0], "finish_reason": "stop"}], "usage": usage}

    with scripted.endpoint(script) as server:
        flags = [
            "--endpoint",
            server.url,
            "--perturbation=original",
            "--environment-timeout=1",
            "--max-steps=4",
        ]
        done = CliRunner().invoke(
            main, ["episodes", "toys:Troubled", "--model=m", f"--out={tmp_path}", *flags]
        )
    assert done.exit_code == 0, done.output
    assert {row["task_id"]: (row["ending"], row["reward"]) for row in rows(tmp_path)} == {
        "Ada": ("environment_timeout", None),
        "Bruno": ("environment_error", None),
        "Chidi": ("context_limit", 0),
        "Dara": ("endpoint_error", None),
        "Emil": ("step_limit", 0),
        "Farah": ("done", 1),
    }
    assert (
        rows(tmp_path)[-1]["prompt_tokens"] == 300 and troubled.closed.count("Ada") == 2
    )  # with the idle one
    assert (
        "33.3 [" in done.stdout
        and "Left out, 1 episode: environment timeout (step: no answer in 1 s)" in done.stdout
    )


def test_many_failures_fail_the_run_and_are_played_again(tmp_path, troubled):
    troubled.released.set()
    with pytest.raises(Incomplete, match=r"4 of 24 episodes .*step: it exited with 3"):
        run(tmp_path, environment="toys:Troubled", perturbation=("rewording",), task=tuple(CODES))
    troubled.step = Lockers.step
    assert not run(tmp_path, environment="toys:Troubled", perturbation=("rewording",), reuse=True).left_out


def test_ctrl_c_closes_every_environment(tmp_path, troubled, monkeypatch):
    begun = []
    monkeypatch.setattr(troubled, "reset", lambda self, task: begun.append(Lockers.reset(self, task)))

    def agent(request):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, agent, "toys:Troubled")
    assert 1 < len(begun) <= len(troubled.closed) and len(begun) <= 17


def test_passing_episodes_are_a_source(tmp_path):
    def fumbling(request):
        return (
            calling("look_up")
            if len(request.messages) == 1
            else locksmith(request.replace(messages=request.messages[:1] + request.messages[3:]))
        )

    summary = run(tmp_path / "run", fumbling, perturbation=("typos", "result-noisy"))
    dataset = build({"sources": [str(tmp_path / "run" / "passing.jsonl")]}, tmp_path / "data")
    assert summary.collected == len(all_rows(dataset)) == 6
    messages = json.loads(all_rows(dataset)[0]["messages"])
    assert [m.get("weight", 1) for m in messages if m["role"] == "assistant"] == [0, 1, 1, 1]


OWN = """
from cipr.episodes import Fault, Result

class Shouting(Fault):
    times: int = 1

    def call(self, episode, call):
        result = yield from episode.execute(call)
        return Result(result.text + "!" * self.times * (call.name == "unlock"))

    def figures(self, episode):
        return {"replies": float(episode.replies)}
"""


def test_a_manifest_has_steps_and_faults_of_ones_own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "m.yaml").write_text(
        "suite: {rewording: }\nperturbations:\n"
        "  loud: {steps: [canonicalize, 'own.py:Shouting': {times: 3}], against: reword-wrap}\n"
    )
    summary = run(tmp_path / "out", perturbation=(), manifest=str(tmp_path / "m.yaml"), limit=1)
    loud = lines(summary)["loud"]
    assert loud.figures["replies"].estimate.value == 3 and loud.against == "reword-wrap" and loud.gain
    assert lines(summary)["rewording"].is_group and lines(summary)["reword-whitespace"].skipped == 1
    assert "Done.!!!" in rows(tmp_path / "out")[-1]["shown_messages"]


def test_a_model_plays_the_user_of_a_task_with_a_brief(tmp_path, monkeypatch):
    tasks = [task.replace(brief=f"You are {task.id}.") for task in Lockers().tasks()]
    monkeypatch.setattr(Lockers, "tasks", lambda _: tasks[:1])
    with pytest.raises(CiprError, match="needs a model to play the user: add --user-model"):
        run(tmp_path, perturbation=("original",))

    def script(body, _):
        return scripted.completion("###STOP###" if len(body["messages"]) > 2 else "Hello, this is Ada")

    with scripted.endpoint(script) as server:
        summary = run(tmp_path, perturbation=("original",), user_model="u", user_endpoint=server.url)
    assert summary.lines[0].success.value == 1
    assert [each["body"]["messages"][-1]["content"] for each in server.requests][1:] == ["That is all."]


def test_a_stored_run_resumes_and_a_newer_or_foreign_one_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests/stored/episodes-v1", tmp_path, dirs_exist_ok=True)
    before = rows(tmp_path)
    run(tmp_path, lambda _: 1 / 0, perturbation=("error-auth",), limit=1, reuse=True)
    assert [{key: row[key] for key in before[0]} for row in rows(tmp_path)] == before
    with pytest.raises(CiprError, match='ENV "toys:Lockers", not "toys:Doors"'):
        run(tmp_path, environment="toys:Doors", reuse=True)
    (tmp_path / "episodes.json").write_text('{"format_version": 2}')
    with pytest.raises(CiprError, match="version 2"):
        run(tmp_path, reuse=True)


def test_a_model_trained_on_canonical_names_gets_them(tmp_path):
    names = set()

    def agent(request):
        names.update(tool.name for tool in request.tools)
        return locksmith(request)

    summary = run(
        tmp_path / "out", agent, perturbation=("rename-case",), model_dir=scripted.model_dir(tmp_path)
    )
    assert names == {"function_01", "function_02"} and {line.success.value for line in summary.lines} == {1}


@pytest.mark.parametrize(
    ("settings", "manifest", "message"),
    [
        ({"environment": "bfcl"}, "", "BFCL has no category"),
        ({"environment": "lockers"}, "", "unknown environment"),
        ({"environment": "toys:locksmith"}, "", "subclass of cipr.episodes.Environment"),
        ({"perturbation": ("typo",)}, "", "Did you mean 'typos'"),
        ({"task": ("Adam",)}, "", "has no task 'Adam'"),
        ({"repair": True}, "", "takes no --repair"),
        ({"user_endpoint": "http://127.0.0.1:1"}, "", "needs a --user-model"),
        ({}, "perturbations: {a: [typo]}", r"m.yaml:1: perturbations.a\[0\]: unknown step or fault"),
        ({}, "perturbations: {a: [transient_error: {kind: slow}]}", "unknown value 'slow'"),
        ({}, "perturbations: {a: {steps: [], against: a}}", "against itself"),
        ({}, "perturbations: {a: {steps: [], group: [b]}}", "perturbations.a.group"),
        ({}, "suite: 3", "suite"),
        ({}, "suite: [papers]", "Did you mean 'paper'"),
        ({}, "sources: [a]", "unknown key"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, settings, manifest, message):
    if manifest:
        (path := tmp_path / "m.yaml").write_text(manifest)
        settings = {"manifest": str(path), "perturbation": ()}
    with pytest.raises(CiprError, match=message):
        run(tmp_path / "out", **settings)
    assert not Path(tmp_path / "out").exists()


def test_replies_that_are_cut_off_or_unreadable_are_counted(tmp_path):
    def script(body, _):
        if body["messages"][0]["content"].endswith("Ada"):
            return scripted.completion("I will now", finish_reason="length")
        call = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": '{"name'}}
        return {
            "choices": [{"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "stop"}]
        }

    with scripted.endpoint(script) as server:
        summary = run(tmp_path, None, endpoint=server.url, perturbation=("original",))
    assert list(summary.warnings()) == [
        "In 1 episode, a reply was cut off at --max-new-tokens.",
        "In 5 episodes, a reply could not be parsed.",
    ]
