import json
import random
import re

import pytest
from click.testing import CliRunner

import overlap
from cipr.core import CiprError, read_sample
from cipr.evaluator import Check, Improvement, check, improve
from cipr.evaluator.cli import main
from helpers import contents, line, write_jsonl
from overlap import MISLEADING, VAGUE, catalog, logs, reader
from scripted import completion, endpoint

HELPFUL = "Order food for lunch, delivered."
GREEDY = f"{HELPFUL} Start a timer for the minutes it takes."


def writer(descriptions):
    """It rewrites what it has a description for, and writes requests for the timer."""

    def script(body, _):
        asked = body["messages"][0]["content"]
        if body.get("tools"):
            (made,) = reader(read_sample(body)).calls
            return completion(calls=[(made.name, json.dumps(made.arguments))])
        if subject := re.search(r"description for the (?:tool|argument) (\w+)", asked):
            return completion(
                f"Sure!\n```json\n{json.dumps({'description': descriptions.get(subject[1])})}\n```"
            )
        first = asked.count("Unlike")
        cases = (
            {
                "message": f'Timer "y{n}": 5 minutes, which is 300',
                "arguments": {"subject": f"y{n}", "wait": 300},
            }
            for n in range(first, first + 5)
        )
        return completion("\n".join(map(json.dumps, cases)))

    return endpoint(script)


def checked(folder, records, agent=reader, **settings):
    source = write_jsonl(folder / "source.jsonl", records)
    return check(Check(data=str(source), model="reader", out=str(folder / "run"), **settings), agent)


def improved(folder, out, server, agent=reader, **settings):
    places = {"run": str(folder / "run"), "out": str(out), "writer_endpoint": server.url}
    return improve(Improvement(writer="editor", **places, **settings), agent)


@pytest.fixture(scope="module")
def misled(tmp_path_factory):
    """The run has asked half of the logs."""
    folder = tmp_path_factory.mktemp("misled")
    checked(folder, logs(catalog(**MISLEADING), each=10), limit=50)
    return folder


def test_a_rewrite_that_helps_is_kept(misled, tmp_path):
    before, asked = contents(misled), []
    with writer({"order_lunch": HELPFUL}) as server:
        result = improved(misled, tmp_path, server, lambda s: asked.append(s) or reader(s), unseen=5)
    (rewrite,) = result.rewrites
    gain = rewrite.gain
    assert (rewrite.outcome, gain.requests, gain.before, gain.after) == ("kept", 10, 0.5, 1)
    assert gain.p_value == pytest.approx(0.5**5)
    assert contents(misled) == before

    prompts = "".join(each["body"]["messages"][0]["content"] for each in server.requests)
    shown = set(re.findall(r"Request: (.*)", prompts))
    assert shown and shown.isdisjoint(json.dumps(each.messages[0].content) for each in asked)

    changes = [each for each in (tmp_path / "tools.diff").read_text().splitlines()[2:] if each[0] in "+-"]
    assert [each.split('"')[3] for each in changes] == ["Have food delivered.", HELPFUL]
    replayed = checked(
        tmp_path / "new", logs(catalog(**MISLEADING), each=2), tools=str(tmp_path / "tools.json")
    )
    assert line(replayed, "original").accuracy.value == 1


def test_answers_that_any_new_prompt_would_flip_are_no_harm(misled, tmp_path):
    flipped = set()

    def choose(request, tools):
        is_new = tools[0].name == "send_email" and any(each.description == HELPFUL for each in tools)
        flips = is_new and "room" in request and (request in flipped or len(flipped) < 2)
        flipped.update([request] * flips)
        return tools[0] if flips else overlap.choose(request, tools)

    with writer({"order_lunch": HELPFUL}) as server:
        (rewrite,) = improved(misled, tmp_path, server, lambda s: reader(s, choose), unseen=5).rewrites
    assert (rewrite.outcome, len(flipped)) == ("kept", 2)


@pytest.mark.parametrize(
    ("description", "outcome", "reason"),
    [
        (GREEDY, "harmful", "It harms set_timer."),
        ("Gets you a meal.", "no_gain", "It gains nothing."),
        ("x" * 2000, "unwritten", "The writer gave no new description in the form asked for."),
    ],
    ids=["harmful", "useless", "too long"],
)
def test_any_other_is_discarded(misled, tmp_path, description, outcome, reason):
    with writer({"order_lunch": description}) as server:
        (rewrite,) = improved(misled, tmp_path, server, unseen=5).rewrites
    assert (rewrite.outcome, rewrite.reason) == (outcome, reason)
    assert (tmp_path / "tools.diff").read_text() == ""
    assert json.loads((tmp_path / "tools.json").read_text()) == catalog(**MISLEADING)


def test_the_command_says_its_cost_and_keeps_to_its_cap(tmp_path):
    """The run has asked all the logs, so the writer makes the unseen requests."""
    with writer({"wait": "How long, in seconds."}) as server:
        records = [record for n, record in enumerate(logs(catalog(**VAGUE), each=3)) if n % 10 > 6]
        checked(tmp_path, records, None, endpoint=server.url)
        server.requests.clear()

        def command(*flags):
            arguments = ["improve", str(tmp_path / "run"), "--writer=editor", f"--out={tmp_path / 'better'}"]
            return CliRunner().invoke(main, [*arguments, "--unseen=6", *flags])

        most = json.loads(command("--dry-run", "--json").stdout)["requests"]
        cap = -(-10 * most // 9)  # a tenth is kept for retries
        assert f"needs {cap}" in command(f"--max-requests={cap - 1}").stderr
        assert not server.requests and not (tmp_path / "better").exists()

        done = command(f"--max-requests={cap}")
        sent = len(server.requests)
        assert done.stderr.startswith(f"To ask: at most {most} requests") and sent <= most
        assert f"Spent {sent} requests" in done.stderr
        assert "from 0% to 100% on 6 unseen requests (6 model-written)" in done.stdout
        assert json.loads((tmp_path / "better/tools.json").read_text()) == catalog()

        assert "add --reuse" in command().stderr
        assert (command("--reuse").stdout, len(server.requests)) == (done.stdout, sent)


def test_findings_of_a_newer_release_are_refused(misled, tmp_path):
    (tmp_path / "run.json").write_bytes((misled / "run/run.json").read_bytes())
    (tmp_path / "findings.json").write_text('[{"format_version": 2}]')
    with pytest.raises(CiprError, match="format version 2"):
        improve(Improvement(run=str(tmp_path), writer="editor", out=str(tmp_path / "out")))


@pytest.mark.parametrize(("seeds", "most"), [(1, 0), pytest.param(20, 2, marks=pytest.mark.slow)])
def test_the_luck_that_made_a_finding_is_no_gain(tmp_path, seeds, most):
    """The model slips by a hash of all it sees: it repeats itself, until any word changes."""
    kept = tried = 0
    for seed in range(seeds):

        def choose(request, tools, seed=seed):
            rng = random.Random(f"{seed} {request} {[(t.name, t.description) for t in tools]}")
            return rng.choice(tools) if rng.random() < 0.5 else overlap.choose(request, tools)

        def agent(sample, choose=choose):
            return reader(sample, choose)

        tools, folder = catalog()[:4], tmp_path / str(seed)
        checked(folder, [tools], agent, limit=20)
        padded = {each["function"]["name"]: f"{each['function']['description']} OK." for each in tools}
        with writer(padded) as server:
            result = improved(folder, folder / "out", server, agent)
        kept, tried = kept + bool(result.kept), tried + sum(bool(each.gain) for each in result.rewrites)
    print(f"{kept} of {seeds} runs kept one, of {tried} rewrites")
    assert tried and kept <= most
