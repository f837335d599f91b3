"""Runs with scripted policies, whose scores are known."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import official
from cipr.core import CiprError, Pair
from cipr.evaluator import Evaluation, compare, evaluate, regrade
from cipr.pipeline import build
from helpers import (
    DEMO,
    ROOT,
    all_rows,
    assistant,
    build_records,
    call,
    line,
    read_jsonl,
    record,
    reply,
    user,
)
from scripted import oracle

OSLO = call("get_weather", city="Oslo")
REAL = {"canonicalize": False, "perturbations": {"order": ["shuffle_tools"]}}
# Imperfect references, and a value that is a tool's name.
AWKWARD = {
    "live_simple_106-63-0",
    "live_multiple_862-181-3",
    "live_multiple_105-43-3",
    "parallel_29",
    "simple_java_64",
}


def run(dataset, out, agent, **settings):
    return evaluate(Evaluation(data=str(dataset.folder), model="scripted", out=str(out), **settings), agent)


def results(out):
    return pq.read_table(out / "results.parquet").to_pylist()


@pytest.fixture(scope="module")
def bfcl(tmp_path_factory):
    """Every 50th item of BFCL, and the awkward ones."""
    folder = tmp_path_factory.mktemp("bfcl")
    (folder / "possible_answer").symlink_to(official.DATA / "possible_answer")
    for name in (f"BFCL_v4_{category}.json" for category in official.CATEGORIES):
        items = [
            item
            for n, item in enumerate(read_jsonl(official.DATA / name))
            if not n % 50 or item["id"] in AWKWARD
        ]
        (folder / name).write_text("\n".join(map(json.dumps, items)))
    return [str(folder / "*.json")]


@pytest.fixture(scope="module")
def paper(bfcl, tmp_path_factory):
    manifest = yaml.safe_load((ROOT / "manifests/paper/bfcl-heldout.yaml").read_text())
    return build(manifest | {"sources": bfcl}, tmp_path_factory.mktemp("paper"))


@pytest.fixture(scope="module")
def suite(bfcl, tmp_path_factory):
    return build({"sources": [*bfcl, str(DEMO)], "suite": "all"}, tmp_path_factory.mktemp("suite"))


@pytest.mark.parametrize("names", ["stored", "canonical"])
@pytest.mark.parametrize("data", ["suite", "paper"])
def test_an_oracle_scores_the_same_under_every_perturbation(data, names, tmp_path, request):
    dataset = request.getfixturevalue(data)
    summary = run(dataset, tmp_path, oracle(dataset, canonical=names == "canonical"), names=names)
    perturbed = [row for row in results(tmp_path) if row["baseline"]]
    assert {row["perturbation"] for row in perturbed} == dataset.info.configs.keys()
    assert [row for row in perturbed if row["correct"] is not row["baseline_correct"]] == []
    assert all(row["same_tool"] and row["same_arguments"] for row in perturbed)
    original = line(summary, "original")
    assert (sum(original.failures.values()), summary.gap["call"].value) == (2, 0)


def test_going_by_the_familiar_name_fails_the_cost_types(paper, tmp_path):
    known = {row["source_id"]: Pair.from_row(row).canonical.messages[-1] for row in all_rows(paper, "typos")}
    summary = run(paper, tmp_path, lambda request: known[request.meta["id"]])
    original = line(summary, "original").accuracy.value
    assert line(summary, "typos-and-distractors").drop.value == 0
    for group in ("costs-explicit", "costs-implicit"):
        assert line(summary, group).failures == {"decoy": line(summary, group).turns}
    assert summary.gap["call"].value == pytest.approx(original * 2 / 3)
    assert line(summary, "held-out mean").accuracy.value == pytest.approx(original / 3, abs=0.002)


def test_taking_the_first_tool_is_caught_by_the_order_swap(tmp_path):
    dataset = build_records(tmp_path, [record(f"Oslo, day {n}?") for n in range(9)], suite="paper")
    summary = run(
        dataset,
        tmp_path / "run",
        lambda r: reply(call(r.tools[0].name, city="Oslo")),
        perturbation="costs-explicit",
    )
    kind = "latency-sentence-explicit"
    assert [
        line(summary, kind, order=order).accuracy.value for order in ("cheap_first", "cheap_second", None)
    ] == [1, 0, 0.5]
    assert re.search(rf"{kind} +100.0 \[70.1, 100.0] +0.0 \[0.0, 29.9]\n", str(summary))


@pytest.mark.parametrize(("names", "unperturbed"), [("stored", 2), ("canonical", 1)])
def test_the_unperturbed_side_is_asked_once(tmp_path, names, unperturbed):
    asked = []
    dataset = build_records(tmp_path, [record()], suite="rewording", variants=3)
    run(dataset, tmp_path / "run", lambda request: asked.append(request) or reply(), names=names)
    plain = [r for r in asked if len(r.tools) == 2 and r.messages[0].content == "Is it raining in Oslo?"]
    assert len(plain) == unperturbed
    assert len(asked) == unperturbed + 3 + 3  # a rewording is the same in each variant
    assert sum(row["baseline"] is None for row in results(tmp_path / "run")) == 2


def test_turns_are_reported_apart_and_skipped_rows_leave_both_sides(tmp_path):
    talk = [user("Hi"), assistant(content="Hello."), user("Oslo?"), assistant(OSLO)]
    records = [record(messages=talk), record("Oslo  today?"), record("Oslo  now?"), record("Wrong in Oslo?")]
    dataset = build_records(tmp_path, records, suite="rewording", perturbations={})

    def agent(request):
        said = request.messages[-1].content
        return reply() if said in ("Hi", "Wrong in Oslo?", "Oslo now?") else reply(OSLO)

    summary = run(dataset, tmp_path / "run", agent)
    spaces = line(summary, "reword-whitespace")
    assert (line(summary, "original").turns, line(summary, "original").accuracy.value) == (4, 0.75)
    assert (spaces.turns, spaces.baseline.value, spaces.accuracy.value, spaces.drop.value) == (2, 1, 0.5, 0.5)
    assert summary.skipped == {"reword-whitespace": 2}
    assert line(summary, "original", "no_call").accuracy.value == 1
    assert line(summary, "rewording", "no_call").failures == {"needless_call": 3}


def test_a_rotation_gives_each_sample_its_share_and_a_lower_limit_keeps_it(tmp_path):
    dataset = build_records(tmp_path, [record(f"Oslo  in {n} days?") for n in range(8)], suite="rewording")

    def met(**settings):
        out = tmp_path / str(settings["limit"])
        run(dataset, out, lambda _: reply(OSLO), perturbation=("held-out",), rotate=3, **settings)
        first = results(out)
        regrade(out)
        assert results(out) == first
        return [(row["sample_id"], row["perturbation"]) for row in first if row["baseline"]]

    samples, perturbations = zip(*(everything := met(limit=8)), strict=True)
    assert list(Counter(samples).values()) == [3] * 8
    assert list(Counter(perturbations).values()) == [6] * 4
    assert set(met(limit=3)) < set(everything)


def test_a_step_skipped_in_prepare_leaves_nothing_out(tmp_path):
    dataset = build_records(tmp_path, [record()], prepare=[{"add_distractors": {"up_to": 2}}])
    assert run(dataset, tmp_path / "run", lambda _: reply()).skipped == {}


def test_agreement_needs_no_reference_and_sees_through_names(tmp_path):
    records = [record(f"Case {n}") for n in range(4)]
    dataset = build_records(
        tmp_path, records, canonicalize=False, perturbations={"p": [{"rename": {"style": "random"}}]}
    )

    def agent(request):
        case, is_renamed = int(request.messages[0].content[-1]), request.tools[0].name != "get_weather"
        if case == 3:
            return reply(content="<tool_call>{")
        tool = request.tools[0 if case == 2 and is_renamed else 1]
        return reply(
            call(tool.name, **dict.fromkeys(tool.parameters["properties"], 5 + (case == 1 and is_renamed)))
        )

    found = line(run(dataset, tmp_path / "run", agent), "p")
    assert (found.accuracy.value, found.same_tool.value, found.same_arguments.value) == (0, 0.5, 0.25)


def test_a_duplicates_own_label_is_not_the_right_tool(tmp_path):
    dataset = build_records(tmp_path, [record()], suite="paper")
    made = reply(call("function_03", city="Oslo"))
    summary = run(dataset, tmp_path / "run", lambda _: made, names="canonical", perturbation="duplicate-bare")
    assert line(summary, "duplicate-bare").failures == {"distractor": 1}


def test_the_three_stages(tmp_path):
    made = [OSLO, call("get_weather", city="Bergen"), call("get_weather"), call("set_timer")]
    dataset = build_records(tmp_path, [record(str(n)) for n in range(4)], **REAL)
    found = line(
        run(dataset, tmp_path / "run", lambda r: reply(made[int(r.messages[0].content)])), "original"
    )
    assert [e.value for e in (found.tool_selection, found.parameter_identification, found.accuracy)] == [
        0.75,
        0.5,
        0.25,
    ]


def test_regrading_follows_the_data_and_needs_no_model(tmp_path):
    first = run(build_records(tmp_path, [record()], **REAL), tmp_path / "run", lambda _: reply(OSLO))
    assert regrade(tmp_path / "run") == first
    corrected = record(
        messages=[user("Is it raining in Oslo?"), assistant(call("get_weather", city="Bergen"))]
    )
    shutil.move(build_records(tmp_path, [record("New"), corrected], **REAL).folder, tmp_path / "moved")
    with pytest.raises(CiprError, match=r"has no build\.json"):
        regrade(tmp_path / "run")
    assert line(regrade(tmp_path / "run", tmp_path / "moved"), "original").failures == {"wrong_value": 1}


@pytest.mark.parametrize("link", [None, "out", "runs"])
def test_relative_paths_stay_so_and_hold_from_any_working_folder(tmp_path, monkeypatch, link):
    (project := tmp_path / "project").mkdir()
    if link:
        (target := tmp_path / "disk/deep/down").mkdir(parents=True)
        (project / link).symlink_to(target)
    build_records(project, [record()], **REAL)
    monkeypatch.chdir(project)
    first = evaluate(Evaluation(data="out", model="m", out="runs/a"), lambda _: reply(OSLO))
    assert first.run.selection.folder == ("../../../../project/out" if link == "runs" else "../../out")

    monkeypatch.chdir(tmp_path)
    assert regrade("project/runs/a") == regrade(project / "runs/a") == first
    assert regrade("project/runs/a", "project/out") == first
    assert (
        evaluate(Evaluation(data="project/out", model="m", out="project/runs/a", reuse=True), pytest.fail)
        == first
    )
    assert line(compare({"a": "project/runs/a"}), "order").scores["a"].accuracy.value == 1
    for name in ("run.json", "summary.json", "report.html"):
        assert str(tmp_path) not in (project / "runs/a" / name).read_text()
    if not link:
        assert regrade(shutil.move(project, tmp_path / "clone") / "runs/a") == first


def test_a_run_that_recorded_an_absolute_path_goes_on(tmp_path, monkeypatch):
    dataset = build_records(tmp_path, [record()], **REAL)
    first = run(dataset, tmp_path / "run", lambda _: reply(OSLO))
    monkeypatch.chdir(tmp_path)
    assert Path(first.run.selection.folder).is_absolute() and regrade("run") == first
    again = evaluate(Evaluation(data="out", model="scripted", out="run", reuse=True), pytest.fail)
    assert (again.measures, again.run.selection.folder) == (first.measures, "../out")


def test_training_data_that_is_out_of_reach_is_no_obstacle(tmp_path):
    info = json.loads((ROOT / "tests/stored/model-v1/cipr.json").read_text())
    (tmp_path / "cipr.json").write_text(json.dumps(info | {"recipe": {"data": "nosuch://a/b"}}))
    summary = run(
        build_records(tmp_path, [record()]), tmp_path / "run", lambda _: reply(), model_dir=tmp_path
    )
    assert (summary.run.trained_on, summary.health.errors) == (0, {})


def test_a_folder_is_resumed_only_under_the_same_settings(tmp_path):
    dataset, asked = build_records(tmp_path, [record(str(n)) for n in range(6)]), []

    def agent(request):
        asked.append(request)
        return reply()

    run(dataset, tmp_path / "run", agent, limit=2)
    run(dataset, tmp_path / "run", agent, reuse=True)
    assert len(asked) == 18
    with pytest.raises(CiprError, match=r"holds a run with temperature 0\.0, not 1\.0"):
        run(dataset, tmp_path / "run", agent, temperature=1)
    assert len(results(tmp_path / "run")) == 18
    with pytest.raises(CiprError, match="files that this command did not write"):
        run(dataset, dataset.folder, agent)
    with pytest.raises(CiprError, match="another cipr-eval is writing"):
        run(dataset, tmp_path / "new", lambda _: run(dataset, tmp_path / "new", agent))


def test_the_test_split_is_taken_and_mistakes_are_named(tmp_path):
    dataset = build_records(tmp_path, [record(str(n)) for n in range(20)], splits={"train": 0.5, "test": 0.5})
    assert (
        line(run(dataset, tmp_path / "a", lambda _: reply()), "twins").turns
        == dataset.config("twins").rows["test"]
    )
    for settings, message in (
        ({"split": "tset"}, "Did you mean 'test'"),
        ({"perturbation": "twin"}, "'twins'"),
    ):
        with pytest.raises(CiprError, match=message):
            run(dataset, tmp_path / "b", lambda _: reply(), **settings)
    assert not (tmp_path / "b").exists()
