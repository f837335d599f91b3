import json
import re

import datasets
import duckdb
import polars
import pytest
from click.testing import CliRunner

from cipr.core import CiprError, Pair
from cipr.pipeline import Dataset, build, cli, plan
from cipr.pipeline.commit import staging
from cipr.support.storage import Storage
from cipr.transforms import Relabel, Step
from helpers import (
    DEMO,
    all_rows,
    assistant,
    build_records,
    call,
    contents,
    read_jsonl,
    record,
    tool,
    user,
    write_jsonl,
)

MANY = [record(f"Request {n}") for n in range(60)]
SHOUT = """
from cipr.transforms import Step

class Shout(Step):
    ending: str = "!"

    def apply(self, sample, context):
        tools = (t.replace(description=t.description.upper() + self.ending) for t in sample.tools)
        return sample.replace(tools=tuple(tools))
"""


def run(*arguments):
    return CliRunner().invoke(
        cli.main, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"}
    )


def test_three_readers_see_the_same_exact_rows(tmp_path):
    values = {"a": 0.3, "b": 1e-12, "c": 2**63, "d": {}, "e": 1.0, "f": None, "g": "北京"}
    records = [
        record(messages=[user(f"Go {n}"), assistant(call("get_weather", city=values))]) for n in range(20)
    ]
    perturbations = {"twins": ["add_twins"], "plain": []}
    dataset = build_records(
        tmp_path, records, splits={"train": 0.5, "test": 0.5}, perturbations=perturbations
    )

    rows, files = list(dataset.rows("twins", "test")), f"{dataset.folder}/data/twins/test-*.parquet"
    loaded = datasets.load_dataset(str(dataset.folder), "twins", cache_dir=tmp_path / "cache")
    assert list(loaded) == ["train", "test"]
    assert loaded["test"].to_list() == polars.read_parquet(files).to_dicts() == rows
    assert duckdb.read_parquet(files).fetchall() == [tuple(row.values()) for row in rows]
    stored = json.loads(rows[0]["messages"])[1]["tool_calls"][0]["function"]["arguments"]["city"]
    assert json.dumps(stored) == json.dumps(values)


def test_bytes_depend_on_the_seed_but_not_on_the_workers_or_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "SLICE_RECORDS", 25)
    write_jsonl(tmp_path / "in.jsonl", [*MANY, "{broken"])
    (tmp_path / "mine.py").write_text(SHOUT)
    text = "sources: [in.jsonl]\nperturbations: {a: [add_twins, relabel, {mine.py:Shout: {ending: '?'}}]}\n"
    for name, extra, workers in (("one", "", 1), ("two", "", 2), ("reseeded", "seed: 1", 1)):
        (tmp_path / "m.yaml").write_text(text + extra)
        build(tmp_path / "m.yaml", tmp_path / name, workers=workers)

    one = Dataset(tmp_path / "one")
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert one.hash != Dataset(tmp_path / "reseeded").hash
    assert len(one.info.shards) == 3
    assert [row["sample_id"] for row in all_rows(one, "a")] == [f"in:{n}" for n in range(1, 61)]
    assert re.search(r"WEATHER IN A CITY\.[^a-z]*\?", all_rows(one, "a")[0]["perturbed_tools"])


def test_a_perturbation_does_not_depend_on_the_others(tmp_path):
    alone = build_records(tmp_path / "a", MANY, perturbations={"x": [Relabel()]}, variants=2)
    second = {"y": {"steps": ["relabel"], "canonicalize": False, "group": "g"}, "x": ["relabel"]}
    beside = build_records(tmp_path / "b", MANY, perturbations=second, variants=2)

    rows = all_rows(alone, "x")
    assert rows == all_rows(beside, "x")
    assert [row["id"] for row in rows[:3]] == ["in:1:0", "in:1:1", "in:2:0"]
    assert rows[0]["tools"] == rows[1]["tools"] and rows[0]["perturbed_tools"] != rows[1]["perturbed_tools"]
    assert '"get_weather"' in all_rows(beside, "y")[0]["tools"]


def test_prepare_changes_both_sides_and_keeps_the_original_names(tmp_path):
    dataset = build_records(tmp_path, MANY, prepare=["shuffle_tools"])
    called = set()
    for row in all_rows(dataset):
        (made,) = Pair.from_row(row).canonical.calls()
        called |= {(e["canonical"], e["original"]) for e in row["alignment"] if e["canonical"] == made.name}
    assert called == {("function_01", "get_weather"), ("function_02", "get_weather")}


def test_prepare_may_drop_tools_but_not_lose_the_called_one(tmp_path):
    class Keep(Step):
        name: str

        def apply(self, sample, context):
            return sample.replace(tools=tuple(t for t in sample.tools if t.name == self.name))

    dataset = build_records(tmp_path, MANY, prepare=[Keep(name="get_weather")])
    # The timer's argument would otherwise be donated to twins.
    assert not any("How long" in row["perturbed_tools"] for row in all_rows(dataset))
    with pytest.raises(CiprError, match="record 1: step keep: a called tool was removed"):
        build_records(tmp_path, MANY, prepare=[Keep(name="set_timer")])


def test_the_deepest_arguments_that_build_can_be_read_back(tmp_path):
    deepest = {"function": {"name": "get_weather", "arguments": '{"x":' * 64 + "1" + "}" * 64}}
    (row,) = all_rows(build_records(tmp_path, [record(messages=[user("Go."), assistant(deepest)])]))
    assert Pair.from_row(row).to_row().items() <= row.items()


def test_repeated_requests_share_a_split(tmp_path):
    records = MANY + [record(f" request  {n}") for n in range(60)]
    dataset = build_records(tmp_path, records, splits={"train": 0.75, "test": 0.25})
    numbers = {int(row["sample_id"][3:]) for row in dataset.rows("twins", "test")}
    assert {n + 60 for n in numbers if n <= 60} == {n for n in numbers if n > 60}
    assert 14 <= len(numbers) <= 46
    with pytest.raises(CiprError, match="fell into the split 'test'"):
        build_records(tmp_path, MANY, splits={"train": 0.999999, "test": 0.000001})


def test_every_record_is_accounted_for(tmp_path):
    imperfect = [
        record(messages=[user("a"), assistant(call("get_weather", city=3, extra=1)), user("Thanks.")]),
        record(messages=[user("b"), assistant(call("ghost"))]),
    ]
    bad = [
        "{not json",
        "[]",
        record(messages=[user("No answer.")]),
        '{"messages": ' + "[" * 99 + "]" * 99 + "}",
    ]
    write_jsonl(tmp_path / "in.jsonl", [*MANY, "", *bad, *imperfect, MANY[0]])
    (tmp_path / "m.yaml").write_text("sources: [in.jsonl]\nmax_rejects: 0.1\noutput: out")

    trial = run("build", tmp_path / "m.yaml", "--dry-run")
    assert "Would write:\n  twins: 63 rows" in trial.stdout and not (tmp_path / "out").exists()
    result = run("build", tmp_path / "m.yaml")

    assert "67 records from 1 file: 63 samples, 4 rejects" in result.stdout
    assert "1  no assistant turn to learn from" in result.stdout
    rejects = read_jsonl(tmp_path / "out/rejects.jsonl")
    assert [(r["file"], r["record"], r["line"]) for r in rejects] == [
        ("in.jsonl", n, n + 1) for n in range(61, 65)
    ]
    assert "limit of 64 levels" in rejects[3]["reason"]
    counts = Dataset(tmp_path / "out").info.counts
    assert counts.repeats == 1
    assert counts.notes == {
        "a call to an undeclared tool": 1,
        "a call with a value of the wrong type": 1,
        "a call with an undeclared argument": 1,
        "messages after the last reference turn trimmed": 1,
    }


def test_a_failed_build_leaves_the_previous_output_untouched(tmp_path):
    before = contents(build_records(tmp_path, MANY).folder)
    with pytest.raises(
        CiprError, match=r"(?s)9 of 69 records are unusable.*9 like .*in.jsonl, record 61: invalid"
    ):
        build_records(tmp_path, [*MANY, *["{"] * 9], seed=1)
    assert contents(tmp_path / "out") == before

    with pytest.raises(CiprError, match="unusable"):
        build({"sources": [str(tmp_path / "in.jsonl")]}, tmp_path / "new" / "deep")
    assert not (tmp_path / "new").exists()


def test_a_rebuild_removes_only_its_own_old_shards(tmp_path):
    build_records(tmp_path, MANY, perturbations={"old": [], "twins": []})
    mine = [tmp_path / "out/notes.txt", tmp_path / "out/data/twins/mine.parquet"]
    for path in mine:
        path.write_text("keep")
    dataset = build_records(tmp_path, MANY)
    ours = {"README.md", "build.json", "rejects.jsonl", dataset.info.shards[0].path}
    assert set(contents(dataset.folder)) == ours | {"notes.txt", "data/twins/mine.parquet"}
    assert not (tmp_path / "out/data/old").exists()


@pytest.mark.parametrize("name", ["thesis.tex", "build.json"])
def test_a_folder_that_we_did_not_make_is_refused(tmp_path, name):
    write_jsonl(tmp_path / "out" / name, [{"mine": True}])
    with pytest.raises(CiprError, match=r"not a built dataset|not written by cipr"):
        build_records(tmp_path, MANY)
    assert list(contents(tmp_path / "out")) == [name]


def test_two_builds_cannot_share_a_folder(tmp_path):
    with staging(Storage(tmp_path / "out")):
        with pytest.raises(CiprError, match="another build"):
            build_records(tmp_path, MANY)
        assert (tmp_path / "out/.cipr-build/lock").is_file()


def test_a_newer_or_damaged_dataset_is_refused(tmp_path):
    dataset = build_records(tmp_path, MANY)
    (dataset.folder / dataset.info.shards[0].path).write_bytes(b"PAR1")
    with pytest.raises(CiprError, match="missing or has changed"):
        all_rows(dataset)
    (dataset.folder / "build.json").write_text('{"format_version": 3}')
    for attempt in (lambda: Dataset(dataset.folder), lambda: build_records(tmp_path, MANY)):
        with pytest.raises(CiprError, match=r"format version 3.*upgrade"):
            attempt()


def test_limit_reads_the_first_records(tmp_path):
    dataset = build({"sources": [str(DEMO)]}, tmp_path, limit=3)
    assert (len(all_rows(dataset)), dataset.info.limit, dataset.info.inputs[0].records) == (3, 3, 3)


def test_a_step_skipped_in_prepare_is_told_once_and_apart(tmp_path):
    quiet = [record(f"Hi {n}") for n in range(3)]  # no word is long enough to mistype
    write_jsonl(tmp_path / "in.jsonl", [*quiet, record("Please tell")])
    (tmp_path / "m.yaml").write_text(
        "sources: [in.jsonl]\nvariants: 2\nprepare: [typos, {add_distractors: {up_to: 2}}]\n"
        "perturbations: {plain: [relabel], again: [{add_distractors: {up_to: 2}}]}\noutput: out"
    )
    assert run("build", tmp_path / "m.yaml").stdout.splitlines()[1:] == [
        "Kept, with:",
        "        4  add_distractors skipped in `prepare`",
        "        3  typos skipped in `prepare`",
        f"Wrote {tmp_path / 'out'}:",
        "  plain: 8 rows (train 8)",
        "  again: 8 rows (train 8); add_distractors skipped in 8",
    ]
    assert Dataset(tmp_path / "out").config("again").skipped_steps == {"add_distractors": 16, "typos": 6}
    run("report", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert (page.count("typos"), page.count("add_distractors 8")) == (1, 1)


def test_the_card_keeps_a_citation_as_text(tmp_path):
    dataset = build({"sources": [{"path": str(DEMO), "citation": "a | <b>\n[c](d)"}]}, tmp_path)
    assert r"| a \| \<b\> \[c\](d) |" in (dataset.folder / "README.md").read_text()


def test_show_marks_twins_and_keeps_data_as_text(tmp_path):
    tools = [tool("get_weather", "Sky [red]now[/red] \x1b[2J.")]
    steps = [{"add_twins": {"phrases": ["Broken."]}}, "relabel"]
    dataset = build_records(
        tmp_path, [MANY[0], record(tools=tools, id="mine")], perturbations={"twins": steps}
    )
    names = {entry["role"]: entry["perturbed"] for entry in all_rows(dataset)[1]["alignment"]}

    shown = run("show", dataset.folder, "--id", "mine").stdout

    assert "function_01 (was get_weather)" in shown
    assert f"{names['same']} = function_01" in shown and f"{names['twin']} TWIN of function_01" in shown
    assert any("Broken" in marked for marked in re.findall("«(.*?)»", shown))
    assert r"Sky [red]now[/red] \x1b[2J." in shown
    missing = run("show", dataset.folder, "--row", 2)
    assert (missing.exit_code, missing.stdout) == (1, "") and "has no row 2" in missing.stderr
