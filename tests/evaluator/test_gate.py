"""The verdict of `compare`, and its gate."""

import itertools
import json
import re
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from msgspec import structs

from cipr.core import Call, Message
from cipr.evaluator import Check, Evaluation, compare, evaluate
from cipr.evaluator.checking.sampling import sample_size
from cipr.evaluator.cli import main
from cipr.evaluator.comparison import Comparison
from cipr.evaluator.gate import Pairing, judge
from cipr.evaluator.statistics import largest_drops
from cipr.evaluator.store import Result
from helpers import assistant, build_records, call, text, tool, user

NAMES = ("find", "book", "<b>`@all`</b> [x](y)\ufffe")
CATALOG = [tool(name, f"Does job {n}.", code=text("The code.")) for n, name in enumerate(NAMES)]
BLANK = Result(
    **dict.fromkeys(("failure", "error", "served_by", "prompt_tokens", "output_tokens", "twin_mass")),
    **dict.fromkeys(("sample_id", "detail", "output", "answer"), ""),
    **dict.fromkeys(("call_expected", "correct", "called"), True),
    **dict.fromkeys(("variant", "turn", "cut_off"), 0),
    perturbation="original",
)


def result(sample, failure=None, tool="find", **fields):
    graded = {"correct": not failure, "failure": failure, "called": failure != "no_call"}
    return structs.replace(BLANK, sample_id=str(sample), expected_tool=tool, **graded | fields)


def verdict(old, new):
    return judge("new", "old", [Pairing([a], [b]) for a, b in zip(old, new, strict=True)], {}, [])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, count = tmp_path_factory.mktemp("gate"), itertools.count()
    turns = ([user(f"Job {n % 3}, code {n}."), assistant(call(NAMES[n % 3], code=str(n)))] for n in range(24))
    records = [{"messages": messages, "tools": CATALOG} for messages in turns]
    data = build_records(
        folder, records, canonicalize=False, perturbations={"back": ["reverse_tools"]}
    ).folder

    def run(pick=lambda job: job, tools=None, **settings):
        def agent(request):
            job, code = re.findall(r"\d+", request.messages[0].content)
            name = next(each.name for each in request.tools if str(pick(int(job))) in each.description)
            return Message("assistant", calls=(Call(name, {"code": code}),))

        out = folder / f"run{next(count)}"
        if tools:
            (path := out.with_suffix(".json")).write_text(json.dumps(tools))
            settings["tools"] = str(path)
        evaluate(Evaluation(data=str(data), model="m", out=str(out), **settings), agent)
        return out

    return run


@pytest.fixture(scope="module")
def good(run):
    return run()


@pytest.fixture(scope="module")
def bad(run):
    return run(lambda job: job % 2)


def command(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)], catch_exceptions=False)


def test_a_drop_fails_the_gate_and_names_the_tool(good, bad, tmp_path):
    arms, path = (f"main={good}", f"pr={bad}"), tmp_path / "new/junit.xml"
    done = command(*arms, "--fail-on-regression", "--markdown", "--junit", path)
    assert done.exit_code == 3
    assert done.stdout.startswith(
        "**`pr` is worse than `main`: accuracy on `original` fell from 100.0% to 66.7%"
    )
    page = MarkdownIt("commonmark").enable("table").render(done.stdout)
    assert re.search(
        "Tools that got worse:</p>\n<ul>\n<li>.*@all.*100.0% to 0.0%, with <code>find</code>", page
    )
    assert not re.search("<b>|<a ", page) and "<table>" in page

    suite = ElementTree.parse(path).find("testsuite")
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (len(suite), len(failed))
    assert {NAMES[2].replace("\ufffe", "\ufffd") + ": tool selection", "original: accuracy"} <= set(failed)
    assert not [name for name in failed if re.search("find|book|call rate", name)]
    assert command(*arms).exit_code == 0


@pytest.mark.parametrize(
    ("arms", "flags", "status", "opening"),
    [
        ("bad good", ["--fail-on-regression"], 0, "`b` is better than `a`: accuracy on `original` rose"),
        ("bad bad", ["--fail-on-regression"], 0, "Too few samples to tell `b` from `a`"),
        ("good bad good", ["--fail-on-regression"], 3, "`b` is worse"),
        ("bad bad", ["--min-accuracy=0.7"], 3, "`b` is below the floor of 70.0%, with an accuracy of 66.7%."),
        ("good bad", ["--min-accuracy=0.6"], 0, "`b` is worse"),
        ("good", ["--min-accuracy=1"], 0, "`a` meets the floor"),
        ("good", ["--min-accuracy=80"], 1, "Error: --min-accuracy is a share"),
        ("good", ["--fail-on-regression"], 2, "Error: --fail-on-regression needs a run to judge"),
    ],
)
def test_exit_statuses(good, bad, arms, flags, status, opening):
    runs = ({"good": good, "bad": bad}[arm] for arm in arms.split())
    done = command(*(f"{name}={run}" for name, run in zip("abc", runs, strict=False)), *flags)
    assert (done.exit_code, done.output[: len(opening)]) == (status, opening)


def test_a_renamed_tool_is_followed_and_a_lost_one_fails_however_few_its_turns(run, good):
    renamed = [tool("search", "Does job 0.", code=text("The code.")), *CATALOG[1:]]
    searching = run(tools=renamed, rename="find=search")
    [followed] = compare({"a": good, "b": searching}).verdicts
    [undone] = compare({"a": searching, "b": good}).verdicts
    for found, name in ((followed, "search"), (undone, "find")):
        assert found.passed
        assert {each.name for each in found.changes if each.scope == "tool"} == {name, *NAMES[1:]}

    few = run(tools=renamed, limit=4)
    [lost] = compare({"a": good, "b": few}).verdicts
    assert not (lost.passed or any(each.is_regression for each in lost.changes))
    assert "find is not in the catalog" in str(lost)
    assert compare({"a": few, "b": few}).verdicts[0].passed


def test_a_run_of_the_last_release_is_judged_without_tools(run, bad):
    path = (old := run()) / "results.parquet"
    pq.write_table(pq.read_table(path).drop_columns(["expected_tool", "picked_tool", "key"]), path)
    [found] = compare({"a": old, "b": bad}).verdicts
    assert (found.outcome, found.dropped_tools()) == ("worse", [])


@pytest.mark.parametrize(
    ("before", "after", "measure"),
    [
        ({"failure": "wrong_value"}, {"failure": "wrong_tool"}, "tool selection"),
        ({"failure": "wrong_tool"}, {"failure": "no_call"}, "call rate"),
        ({"call_expected": False}, {"call_expected": False, "failure": "needless_call"}, "abstaining"),
    ],
)
def test_each_measure_is_tested(before, after, measure):
    found = verdict(*([result(n, **fields) for n in range(8)] for fields in (before, after)))
    assert measure in {each.measure for each in found.changes if each.is_regression}


def test_one_broken_tool_is_not_hidden_by_gains_elsewhere():
    old = [result(n, "wrong_tool" if n >= 190 else None, f"t{n // 10}") for n in range(200)]
    new = [result(n, "wrong_tool" if n < 10 else None, f"t{n // 10}") for n in range(200)]
    assert str(verdict(old, new)) == "`new` is worse than `old`: `t0` got worse."


def test_a_tool_that_breaks_on_too_few_samples_is_named_even_where_the_whole_is_better():
    old = [result(n, "wrong_value" if n >= 80 else None, f"t{n // 4}") for n in range(100)]
    new = [result(n, "wrong_tool" if n < 4 else None, f"t{n // 4}", picked_tool="t1") for n in range(100)]
    found = verdict(old, new)
    assert found.passed
    assert re.match("Too few.*`t0` fell from 100.0% to 0.0%, with `t1`.*about 8 samples of that", str(found))
    [(_, [line])] = Comparison({}, "old", 0, [], {}, [found], []).findings()
    assert "`t0`" in line


def test_turns_of_one_conversation_or_with_one_answer_count_once():
    for fields in (
        [{"sample": 0, "turn": n} for n in range(30)],
        [{"sample": n, "key": "k"} for n in range(30)],
    ):
        assert verdict(*([result(failure=f, **each) for each in fields] for f in (None, "no_call"))).passed


@pytest.mark.parametrize(
    ("turns", "old_lacks", "new_lacks", "lost", "outcome"),
    [
        (300, [], [0], [], "same"),
        (300, range(3), range(3), [3, 4], "same"),
        (300, [], range(3), [3, 4], "unanswered"),
        (300, range(3), [], range(5), "unanswered"),
        (300, range(200), range(200), [], "unanswered"),
        (900, [], range(9), [], "unanswered"),
        (300, [], range(200), range(200, 210), "worse"),
    ],
)
def test_missing_answers_neither_pass_a_drop_nor_count_as_one(turns, old_lacks, new_lacks, lost, outcome):
    def results(lacks, wrong):
        missing = {"correct": None, "called": None, "error": "HTTP 500"}
        return [
            result(n, **missing) if n in lacks else result(n, "no_call" if n in wrong else None)
            for n in range(turns)
        ]

    found = verdict(results(old_lacks, []), results(new_lacks, lost))
    assert (found.outcome, found.passed) == (outcome, outcome == "same")
    assert ("`HTTP 500`" in str(found)) == (outcome == "unanswered")


def test_the_step_down_against_every_assignment_of_signs():
    rng, handicaps = np.random.default_rng(0), np.array([0, 0.3, 0.3, 0.3])
    changes = rng.choice([-2, -1, -1, 0, 0, 1], (10, 4)).astype(float)
    signs = np.array(list(itertools.product((-1, 1), repeat=10)))
    scores = -(signs @ changes) / np.linalg.norm(changes, axis=0) - handicaps
    expected, order, highest = np.zeros(4), np.argsort(-scores[-1]), 0
    for rank, test in enumerate(order):
        highest = max(highest, (scores[:, order[rank:]].max(1) >= scores[-1, test] - 1e-9).mean())
        expected[test] = highest
    tests = [[(str(n), value) for n, value in enumerate(column)] for column in changes.T]
    assert largest_drops([*tests, [("0", 0)]], [*handicaps, 0]) == pytest.approx([*expected, 1], abs=0.015)


def simulated(rng, flips, drop=0.0, turns=1, interfaces=1, items=300, broken=False):
    """Two runs of a model that is right 80% of the time, on 30 tools of unequal use.

    A share `flips` of the items differ between reruns. A conversation has `turns` of them on average. Under
    any interface, an item has its conversation's luck half of the time, and otherwise its own. If a tool is
    `broken` in the second run, all are asked equally often, as in a check.
    """
    samples = np.cumsum(rng.random(items) < 1 / turns)
    tools = rng.choice(30, items, p=(use := 1 / np.arange(1, 31)) / use.sum())
    spread = flips / (0.32 - flips) or 1e-9  # so that 2p(1 - p) has the mean `flips`
    chances = rng.beta(0.8 * spread, 0.2 * spread, items)

    def run(chances):
        shared, results = rng.random(items + 1)[samples], []
        for n in range(interfaces):
            luck = np.where(rng.random(items) < 0.5, shared, rng.random(items))
            kinds = np.where(luck < chances, "", rng.choice(["wrong_value", "wrong_tool", "no_call"], items))
            interface = {"perturbation": f"p{n}", "baseline": "original"} if n else {}
            rows = zip(samples.tolist(), kinds.tolist(), tools.tolist(), strict=True)
            results += (result(sample, kind or None, f"t{tool}", **interface) for sample, kind, tool in rows)
        return results

    if broken:
        tools = np.arange(items) % 30
        return verdict(run(chances), run(chances * (tools > 0)))
    return verdict(run(chances), run(chances * (rng.random(items) >= drop / 0.8)))


def failure_rate(reruns, **world):
    rng = np.random.default_rng(0)
    return sum(not simulated(rng, **world).passed for _ in range(reruns)) / reruns


def test_noise_passes_and_a_drop_does_not():
    assert failure_rate(20, flips=0.1, turns=2) <= 0.1
    assert failure_rate(10, flips=0.1, turns=2, drop=0.1) >= 0.8


@pytest.mark.parametrize("pairs", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_one_broken_tool_of_a_default_check_fails_the_gate(pairs, monkeypatch):
    monkeypatch.setattr("cipr.evaluator.statistics._ROUNDS", 2)
    items = sample_size(Check(data="", model="", out=""), tools=30)
    caught = failure_rate(pairs, flips=0.1, interfaces=4, items=items, broken=True)
    print(f"one broken tool of 30 fails the gate in {caught:.1%}")
    assert caught >= 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "power"),
    [
        ({"flips": 0.02}, 0.8),
        ({"flips": 0.2}, 0.8),
        ({"flips": 0.319}, 0.8),  # every answer is a fresh draw
        ({"flips": 0.1, "turns": 3}, 0.8),
        ({"flips": 0.2, "turns": 3}, 0.7),
        ({"flips": 0.1, "interfaces": 4}, 0.8),
    ],
)
def test_the_gates_error_rates(world, power, monkeypatch):
    monkeypatch.setattr("cipr.evaluator.statistics._ROUNDS", 4)  # a fifth of the draws
    false_alarms, caught = failure_rate(800, **world), failure_rate(200, drop=0.1, **world)
    print(f"{world}: fails {false_alarms:.1%} of reruns, and {caught:.1%} of drops")
    assert false_alarms <= 0.05 and caught >= power


@pytest.mark.slow
def test_as_many_samples_as_it_asks_for_show_the_change():
    rng = np.random.default_rng(0)
    pilots = (simulated(rng, 0.1, items=60) for _ in range(30))
    asking = [each for each in pilots if "5 points needs about" in str(each)]
    found = sorted(asking, key=lambda each: each.samples_needed)[len(asking) // 2]  # one alone is too noisy
    assert f"needs about {found.samples_needed:,} samples, not 60." in str(found)
    assert 0.65 <= failure_rate(100, flips=0.1, drop=0.05, items=found.samples_needed) <= 0.95
