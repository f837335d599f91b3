"""A source's options, splits, and the commands that help to write a manifest."""

import gzip
import json
import re

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

import hub_stub
from cipr.core import CiprError, Pair
from cipr.pipeline import Dataset, build, builder, cli
from cipr.transforms import STEPS
from dialects import RECORDS, TOOLS, lines
from helpers import (
    ROOT,
    all_rows,
    assistant,
    build_records,
    call,
    read_jsonl,
    record,
    text,
    tool,
    user,
    write_jsonl,
)

SCORED = [
    record(f"Request {n}", id=n, score=n / 10, info={"lang": "de" if n % 2 else "en"}, tags=["a"] * n)
    for n in range(10)
]
READER = """
from cipr.core import CiprError, read_sample
from cipr.pipeline import Format

class Arrows(Format):
    tool: str

    def records(self, path):
        return ({"line": line} for line in path.read_text().splitlines())

    def convert(self, record, file):
        if "->" not in record["line"]:
            raise CiprError("it has no arrow")
        request, city = record["line"].split("->")
        made = {"role": "assistant", "tool_calls": [{"name": self.tool, "arguments": {"city": city}}]}
        return read_sample({"messages": [{"role": "user", "content": request}, made]})
"""


def run(*arguments):
    return CliRunner().invoke(
        cli.main, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "200"}
    )


def built(tmp_path, records, manifest=None, **options):
    source = {"path": str(write_jsonl(tmp_path / "in.jsonl", records))} | options
    return build({"sources": [source]} | (manifest or {}), tmp_path / "out")


def ids(dataset):
    return [int(row["source_id"]) for row in all_rows(dataset)]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("score >= 0.7", [7, 8, 9]),
        ("info.lang = 'de' and ID < 5", [1, 3]),
        ("(info->>'lang') = 'en' and len(tags) > 5", [6, 8]),
        ("(messages[1]->>'content') like '%3'", [3]),
        ("len(list_filter(tags, lambda t: t = 'a')) = 2", [2]),
    ],
)
def test_where_is_sql_on_the_records_fields(tmp_path, where, kept):
    dataset = built(tmp_path, SCORED, where=where)
    assert (ids(dataset), dataset.info.counts.filtered) == (kept, {"where": 10 - len(kept)})


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("scor > 0 or id = 1", "no record has the field 'scor'. Did you mean 'score'?"),
        ("random() < 0.5", "random() can change between builds"),
        ("unnest(tags) = 'a'", "one answer for each record"),
        ("score >", "sources[0].where: Parser Error"),
        ("true; select 1", "sources[0].where"),
        ("info.lang", "should be true or false"),
        ("score > 5", "`where` keeps none of the 10 records"),
        ("(select count(*) from read_text('in.jsonl')) > 0", "disabled"),
    ],
)
def test_a_wrong_where_is_an_error(tmp_path, monkeypatch, where, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CiprError, match=re.escape(message)):
        built(tmp_path, SCORED, where=where)


def test_where_then_dedupe_then_limit_and_every_record_is_counted(tmp_path):
    same = [
        RECORDS[name] | {"id": 20 + n, "score": 1}
        for n, name in enumerate(("openai", "anthropic", "sharegpt"))
    ]
    options = {"where": "score > 0.25", "dedupe": True, "limit": 5, "meta": False}
    dataset = built(tmp_path, [*same, "{broken", *SCORED], {"max_rejects": 0.5}, **options)

    counts = dataset.info.counts
    assert ids(dataset) == [20, 3, 4, 5]
    assert (counts.records, counts.samples, counts.rejects) == (14, 4, 1)
    assert counts.filtered == {"limit": 4, "where": 3, "dedupe": 2}
    assert [(row["sample_id"], row["meta"]) for row in all_rows(dataset)[:2]] == [
        ("in:1", "{}"),
        ("in:8", "{}"),
    ]


def test_columns_map_the_users_own_names(tmp_path):
    turns = [{"who": "user", "says": "Go."}, {"who": "assistant", "tool_calls": [call("set_alarm", hour=6)]}]
    columns = {"messages": "payload.dialog", "tools": "fns", "id": "uid", "role": "who", "content": "says"}
    (row,) = all_rows(
        built(tmp_path, [{"payload": {"dialog": turns}, "fns": TOOLS, "uid": 7}], columns=columns)
    )
    sample = Pair.from_row(row).canonical
    assert (row["source_id"], sample.messages[0].content, next(sample.calls()).name) == (
        "7",
        "Go.",
        "function_02",
    )


def test_a_misspelt_column_is_pointed_out(tmp_path, capsys):
    built(tmp_path, [record(funcs=[1])], columns={"tool": "funcs", "system": "func"})
    assert re.findall(r"Did you mean '(\w+)'", capsys.readouterr().err) == ["tools", "funcs"]


def test_a_dataset_is_not_built_over_its_own_source(tmp_path):
    folder = build_records(tmp_path, SCORED).folder
    with pytest.raises(CiprError, match="is a source too"):
        build({"sources": [{"path": str(folder), "limit": 3}]}, folder)


def test_a_users_reader_plugs_in_like_a_step(tmp_path):
    (tmp_path / "mine.py").write_text(READER)
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (tmp_path / "in.txt").write_text("Rain in Oslo?->Oslo\nNothing\n")
    source = "{path: in.txt, format: {mine.py:Arrows: {tool: get_weather}}, tools: tools.json}"
    (tmp_path / "m.yaml").write_text(f"sources: [{source}]\nmax_rejects: 0.5\noutput: out")
    dataset = build(tmp_path / "m.yaml")

    (made,) = Pair.from_row(all_rows(dataset)[0]).canonical.calls()
    assert (made.name, made.arguments) == ("function_01", {"city": "Oslo"})
    assert (dataset.info.counts.reject_reasons, dataset.info.code) == (
        {"it has no arrow": 1},
        {"mine.py": READER},
    )
    (tmp_path / "in.txt").write_text("a->b->c")
    with pytest.raises(CiprError, match=r"record 1: format Arrows: ValueError: .*mine.py, line 14"):
        build(tmp_path / "m.yaml")


def test_the_hub_is_read_at_one_commit(tmp_path, monkeypatch):
    files = {
        f"data/{split}-0.jsonl.gz": gzip.compress(lines([record(split)]).encode())
        for split in ("train", "test")
    }
    with hub_stub.connected(monkeypatch, tmp_path, files | {"README.md": b"# Card"}) as hub:
        hub.repos["datasets/owner/data"].commit({}, deleted=["data/test-0.jsonl.gz"])
        path = f"hf://datasets/owner/data@{hub_stub.COMMIT}/data/*.gz"
        pinned = build({"sources": [path], "split_by": "source"}, tmp_path / "pinned")
        latest = build({"sources": ["hf://datasets/owner/data"]}, tmp_path / "latest")
        with pytest.raises(CiprError, match="cannot read hf://datasets/owner/data"):
            build({"sources": ["hf://datasets/owner/data@gone"]}, tmp_path / "gone")

    assert pinned.config("twins").rows == {"test": 1, "train": 1}
    (file,) = latest.info.inputs
    assert (
        file.path
        == f"hf://datasets/owner/data@{hub.repos['datasets/owner/data'].head('main')}/data/train-0.jsonl.gz"
    )


def test_splitting_by_tool_keeps_test_tools_out_of_training(tmp_path):
    tools = [
        tool(
            f"do_{n}",
            f"Task <{n}>.",
            **{f"x{n}": {"type": "integer" if n % 2 else "string", "description": f"<{n}>"}},
        )
        for n in range(20)
    ]
    records = [
        record(
            tools=tools, messages=[user(f"Go {n}"), assistant(call(f"do_{n % 20}"), call(f"do_{n // 20}"))]
        )
        for n in range(400)
    ]
    steps = {"twins": ["add_twins", "add_distractors"]}
    dataset = build_records(
        tmp_path, records, splits={"test": 0.3, "train": 0.7}, split_by="tool", perturbations=steps
    )

    seen = {
        n for row in dataset.rows("twins", "train") for n in re.findall(r"<(\d+)>", row["perturbed_tools"])
    }
    assert 8 < len(seen) < 20 and dataset.config("twins").rows["train"] == len(seen) ** 2
    for row in dataset.rows("twins", "test"):
        assert any(each.origin.name[3:] not in seen for each in Pair.from_row(row).canonical.called_tools())

    sources = [
        {"path": str(tmp_path / "in.jsonl"), "split": "train"},
        str(write_jsonl(tmp_path / "b", records)),
    ]
    both = build(dataset.info.manifest | {"sources": sources, "max_rejects": 1}, tmp_path / "both")
    assert seen == {n for row in both.rows("twins", "train") for n in re.findall(r"<(\d+)>", row["tools"])}
    assert both.info.counts.rejects == 400 - len(seen) ** 2


def test_splitting_by_a_field_groups_or_names(tmp_path):
    records = [
        record(f"Request {n}", who={"user": n % 10}, part=["train", "hard", "train"][n % 3])
        for n in range(60)
    ]
    grouped = build_records(
        tmp_path, records, splits={"train": 0.5, "test": 0.5}, split_by={"field": "who.user"}
    )
    users = [
        {json.loads(row["meta"])["who"]["user"] for row in grouped.rows("twins", s)}
        for s in ("train", "test")
    ]
    assert sorted([*users[0], *users[1]]) == list(range(10))

    named = build_records(
        tmp_path,
        [*records, record(part="other"), record()],
        splits=["train", "hard"],
        split_by={"field": "part"},
    )
    assert named.config("twins").rows == {"train": 40, "hard": 20}
    assert [r["reason"][:16] for r in read_jsonl(named.folder / "rejects.jsonl")] == [
        "its field 'part'",
        "it has no field ",
    ]
    with pytest.raises(CiprError, match="fell into the split 'test'"):
        build_records(tmp_path, records, splits=["train", "hard", "test"], split_by={"field": "part"})
    with pytest.raises(CiprError, match="does not say which split"):
        build_records(tmp_path, records, split_by="source")


def test_a_held_out_domain_lends_nothing_to_training(tmp_path):
    first, second = (path.stem for path in sorted(ROOT.glob("pipeline/synthetic/data/domains/*.yaml"))[:2])
    sources = [
        {"synthetic": {"samples": 60 if s == "train" else 3000, "domains": [d]}, "split": s}
        for d, s in ((first, "train"), (second, "test"))
    ]
    steps = {"twins": ["add_twins", "add_distractors"]}
    dataset = build({"sources": sources, "perturbations": steps, "canonicalize": False}, tmp_path)
    unseen = {
        t.description for row in dataset.rows("twins", "test") for t in Pair.from_row(row).canonical.tools
    }
    assert dataset.config("twins").rows == {"train": 60, "test": 3000}
    assert not any(
        each in row["perturbed_tools"] for row in dataset.rows("twins", "train") for each in unseen
    )


def test_a_catalog_is_the_pool_of_distractors(tmp_path):
    (tmp_path / "pool.json").write_text(
        json.dumps([tool("mix_paint", "Blend emulsion for root@acme.io.", shade=text("Colour."))])
    )
    manifest = {"donors": [str(tmp_path / "pool.json")], "perturbations": {"twins": ["add_distractors"]}}
    (row,) = all_rows(build_records(tmp_path, [record()], prepare=["redact"], **manifest))
    (added,) = (tool for tool in Pair.from_row(row).perturbed.tools if tool.origin.role == "distractor")
    assert re.fullmatch(r"Blend emulsion for \S+@example\.\w+\.", added.description)


@pytest.mark.parametrize(
    ("data", "rows"), [("my data", {"test": 1, "train": 1}), ("tools.json", {"train": 1000})]
)
def test_init_writes_a_manifest_that_builds_and_fits_its_schema(tmp_path, monkeypatch, data, rows):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "test"):
        write_jsonl(tmp_path / "my data" / f"{split}.jsonl", [RECORDS["hermes"]])
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))

    assert run("init", data, "--out", "conf/m.yaml").exit_code == run("build", "conf/m.yaml").exit_code == 0

    assert Dataset("conf/out/pairs").config("twins").rows == rows
    written = (tmp_path / "conf/m.yaml").read_text()
    schema = json.loads((tmp_path / "conf" / re.search(r"\$schema=(\S+)", written)[1]).read_text())
    jsonschema.validate(yaml.safe_load(re.sub(r"# (?=(?!split)\w+: )", "", written)), schema)
    assert "is there already" in run("init", data, "--out", "conf/m.yaml").stderr


def test_the_schema_accepts_our_manifests_and_refuses_mistakes(tmp_path):
    validator = jsonschema.Draft202012Validator(schema := json.loads(run("schema").stdout))
    validator.check_schema(schema)
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    texts = [path.read_text() for path in ROOT.glob("manifests/**/*.yaml")] + re.findall(
        r"```yaml\n(.*?)```", pages, re.DOTALL
    )
    manifests = [each for each in map(yaml.safe_load, texts) if "sources" in each]
    assert len(manifests) > 8
    for manifest in [*manifests, build_records(tmp_path, [record()], suite="all").info.manifest]:
        validator.validate(manifest)
    for mistake in (
        {"varients": 2},
        {"prepare": ["shufle"]},
        {"prepare": [{"add_twins": {"max": 0}}]},
        {"suite": "al"},
    ):
        assert not validator.is_valid({"sources": ["a"]} | mistake)


def test_steps_lists_every_step_with_its_options():
    listed = run("steps").stdout
    assert re.findall(r"^\w+", listed, re.MULTILINE) == list(STEPS)
    assert "swap_rate: number from 0 to 1, default 0.6" in listed


def test_a_dry_run_shows_pairs_and_estimates_the_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_TRIAL_RECORDS", 100)
    write_jsonl(tmp_path / "in.jsonl", [record(f"Request {n}") if n % 5 else "{" for n in range(1000)])
    (tmp_path / "m.yaml").write_text("sources: [in.jsonl]\nmax_rejects: 0.5\nvariants: 2\noutput: out")
    shown = run("build", tmp_path / "m.yaml", "--dry-run").stdout
    assert shown.count("TWIN of function_01") == 3 and "estimated from 100 records" in shown
    assert 1400 < int(re.search(r"twins: ([\d,]+) rows", shown)[1].replace(",", "")) < 1800
    assert not (tmp_path / "out").exists()
