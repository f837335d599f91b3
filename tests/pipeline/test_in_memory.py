import datetime
import json
import sys
from pathlib import Path

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from cipr.core import CiprError
from cipr.pipeline import build, pairs
from cipr.pipeline.store import SCHEMA
from cipr.transforms import AddTwins, Canonicalize, Relabel
from helpers import TIMER, WEATHER, assistant, call, record, text, tool, user, write_jsonl

TIMED = {"messages": [user("Ten minutes."), assistant(call("set_timer", minutes=10))], "tools": [TIMER]}
RECORDS = [record(f"Rain in town {n}?", id=n) if n % 3 else TIMED | {"id": n} for n in range(30)]
AS_TEXT = [{**each, "tools": json.dumps(each["tools"])} for each in RECORDS]  # only the calls get padded
CATALOG = [
    tool(f"paint_{part}", f"Paint the {part}.", shade=text("Which.")) for part in ("door", "wall", "roof")
]
CONTAINERS = {
    "generator": iter,
    "pyarrow": pa.Table.from_pylist,
    "polars": lambda records: pl.from_arrow(pa.Table.from_pylist(records)),
    "pandas": pd.DataFrame,
    "pandas from arrow": lambda records: pa.Table.from_pylist(records).to_pandas(),
    "datasets": lambda records: datasets.Dataset(pa.Table.from_pylist(records)),
    "streamed": lambda records: datasets.Dataset(pa.Table.from_pylist(records)).to_iterable_dataset(),
}


def mapped(function=pairs, records=AS_TEXT, **options):
    rows = datasets.Dataset(pa.Table.from_pylist(records))
    return rows.map(function, batched=True, remove_columns=rows.column_names, **options).to_list()


def arguments(rows):
    return [json.loads(row["messages"])[1]["tool_calls"][0]["function"]["arguments"] for row in rows]


def test_the_rows_are_those_of_a_build_from_memory_or_from_a_file(tmp_path):
    table = pairs(RECORDS)
    file = write_jsonl(tmp_path / "data.jsonl", RECORDS)
    assert table.schema == SCHEMA and len(table) == 30
    assert table == build(RECORDS, tmp_path / "a").to_arrow()
    assert table == build({"sources": [file]}, tmp_path / "b").to_arrow() == pairs(file)


def test_options_mean_what_they_do_in_a_manifest(tmp_path):
    source = {"name": "mine", "where": "id > 3", "meta": False, "limit": 20}
    shared = {"seed": 7, "variants": 2, "canonicalize": {"arguments": True}, "prepare": ["redact"]}
    steps = [{"add_twins": {"max": 1}}, "relabel"]
    manifest = {"sources": [{"data": RECORDS, **source}], "perturbations": {"own": steps}, **shared}
    table = pairs(RECORDS, steps=[AddTwins(max=1), Relabel()], perturbation="own", **source, **shared)
    assert table == build(manifest, tmp_path).to_arrow()
    assert table["id"].to_pylist()[:2] == ["mine:5:0", "mine:5:1"] and len(table) == 40


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("records", [RECORDS, AS_TEXT], ids=["structs", "text"])
def test_every_container_gives_the_same_conversations(container, records):
    def decoded(table):
        return [
            (row["id"], json.loads(row["messages"]), json.loads(row["tools"])) for row in table.to_pylist()
        ]

    assert decoded(pairs(CONTAINERS[container](records))) == decoded(pairs(records))


def test_records_keep_their_nulls_and_numbers():
    wait = tool("wait", hours={"type": "number"}, why={"type": ["string", "null"], "default": None})
    given = [{"hours": 2, "why": None}, {"why": "tea", "hours": 0.5}]
    records = [{"messages": [user("Wait."), assistant(call("wait", **a))], "tools": [wait]} for a in given]
    records[0]["at"] = datetime.date(2026, 1, 2)
    for data in (records, pd.DataFrame(records)):
        rows = pairs(data, canonicalize=False).to_pylist()
        assert repr(arguments(rows)) == repr(given)
        assert [json.loads(row["meta"]) for row in rows] == [{"at": "2026-01-02"}, {}]


def test_a_selection_of_a_dataset_is_followed():
    rows = CONTAINERS["datasets"](AS_TEXT).select([4, 2])
    assert pairs(rows)["source_id"].to_pylist() == ["4", "2"]


@pytest.mark.parametrize("batch_size", [7, 30])
def test_map_with_indices_gives_the_rows_of_the_whole(batch_size):
    rows = mapped(batch_size=batch_size, with_indices=True, fn_kwargs={"donors": CATALOG})
    assert rows == pairs(AS_TEXT, donors=CATALOG).to_pylist()
    assert any("Paint the" in row["perturbed_tools"] for row in rows)


def test_map_without_indices_repeats_no_id_and_does_not_depend_on_the_batches():
    rows = mapped(batch_size=7, fn_kwargs={"donors": CATALOG})
    assert rows == mapped(batch_size=11, fn_kwargs={"donors": CATALOG})
    assert len({row["id"] for row in rows}) == 30
    assert arguments(rows) == arguments(pairs(RECORDS).to_pylist())


def test_a_datasets_transform_is_applied_and_a_series_is_a_list():
    def censored(batch):
        return batch | {"messages": [json.dumps(record("Hidden.")["messages"])] * len(batch["messages"])}

    rows = CONTAINERS["datasets"](AS_TEXT).with_transform(censored)
    assert all("Hidden." in text for text in pairs(rows)["messages"].to_pylist())
    assert pairs(pd.Series(RECORDS)) == pairs(RECORDS)


@pytest.mark.parametrize("with_indices", [False, True])
def test_map_row_by_row_is_refused(with_indices):
    with pytest.raises(CiprError, match="batched=True"):
        CONTAINERS["datasets"](AS_TEXT).map(pairs, with_indices=with_indices)


def test_canonicalize_may_be_an_object():
    as_object = pairs(RECORDS, canonicalize=Canonicalize(arguments=True))
    assert as_object == pairs(RECORDS, canonicalize={"arguments": True}) != pairs(RECORDS)


def test_a_batch_that_was_edited_is_read_as_it_stands():
    def edited(batch):
        batch["id"] = [f"new-{number}" for number in batch["id"]]
        return pairs(batch)

    rows = mapped(edited)
    assert rows[1]["source_id"] == "new-1"
    assert arguments(rows) == arguments(pairs(RECORDS).to_pylist())


def test_plain_columns_lose_their_padding_but_no_value_of_their_own():
    expected = arguments(pairs(RECORDS).to_pylist())
    assert arguments(pairs(pa.Table.from_pylist(AS_TEXT).to_pydict()).to_pylist()) == expected
    columns = {key: [each[key] for each in RECORDS] for key in RECORDS[0]}
    assert pairs(columns, range(30)) == pairs(RECORDS)


def test_rejects_are_counted_handed_over_and_limited(capsys):
    rejects, bad = [], {"messages": [user("Hm."), assistant(call("set_timer", minutes=float("nan")))]}
    assert len(pairs([*RECORDS, bad], on_reject=rejects.append)) == 30
    assert [(each["file"], each["record"]) for each in rejects] == [("in-memory/data", 31)]
    assert (
        "Warning: 1 of 31 records are unusable.\n  1 like in-memory/data, record 31"
        in capsys.readouterr().err
    )
    with pytest.raises(CiprError, match=r"1 of 3 records are unusable. Mend them, or raise `max_rejects`"):
        pairs([*RECORDS[:2], bad])
    assert pairs([bad], max_rejects=1) == pairs([]) == SCHEMA.empty_table()


def test_a_catalog_in_memory_gives_records_their_tools():
    bare = [{"messages": each["messages"]} for each in RECORDS]
    assert {len(json.loads(tools)) for tools in pairs(bare, tools=[WEATHER, TIMER])["tools"].to_pylist()} == {
        2
    }


@pytest.mark.parametrize(
    "data, options, message",
    [
        (RECORDS, {"variant": 2}, "no option 'variant'. Did you mean 'variants'"),
        (RECORDS, {"steps": ["relable"]}, "unknown step 'relable'. Did you mean 'relabel'"),
        (RECORDS, {"indices": [0]}, "more records than the 1 indices"),
        (RECORDS[0], {}, "put a single record in a list"),
        ([{"text": "Hello"}], {}, "not in a known format: its first record has the keys text"),
        ([record(when=object())], {}, "record 1 holds a value that JSON cannot"),
        ([None, record()], {}, "record 1 is NoneType, and should be a dict"),
        ([json.dumps(record())], {}, "record 1 is str"),
        (RECORDS, {"steps": [AddTwins(max=-1)]}, "max: expected `int` >= 1"),
        (RECORDS, {"indices": ["relabel"]}, "pass steps="),
        (5, {}, "expected a list of records or a table, got int"),
        (datasets.DatasetDict(test=CONTAINERS["datasets"](AS_TEXT)), {}, r"one split, as in data\['test'\]"),
    ],
)
def test_a_mistake_is_explained(data, options, message):
    with pytest.raises(CiprError, match=message):
        pairs(data, **options)


@pytest.mark.parametrize("container", [list, pa.Table.from_pylist])
def test_a_rebuild_follows_the_content(tmp_path, container, capsys):
    first = build(container(RECORDS), tmp_path)
    assert build(container(RECORDS), tmp_path).info == first.info
    assert "Up to date" in capsys.readouterr().err
    other = container([*RECORDS[:-1], record("Snow in Bern?", id=29)])
    with pytest.raises(CiprError, match="other data in memory"):
        build(other, tmp_path)
    changed = build(other, tmp_path, overwrite=True)
    assert "Snow in Bern?" in changed.to_arrow()["messages"][-1].as_py()


def test_data_and_paths_mix_in_a_manifest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tools.json").write_text(json.dumps(CATALOG))
    files = [write_jsonl(Path(f"{name}.jsonl"), RECORDS[:3]) for name in "ab"]
    sources = [
        RECORDS,
        pa.Table.from_pylist(AS_TEXT),
        files[0],
        {"path": files[1:], "tools": Path("tools.json")},
    ]
    dataset = build({"sources": sources, "donors": [Path("tools.json")], "output": Path("out")})
    assert [(file.source, file.records) for file in dataset.info.inputs] == [
        ("data", 30),
        ("data-2", 30),
        ("a", 3),
        ("b", 3),
    ]


def test_a_dataset_dict_keeps_its_splits(tmp_path):
    rows = CONTAINERS["datasets"](AS_TEXT)
    dataset = build(
        datasets.DatasetDict(train=rows.select(range(20)), dev=rows.select(range(20, 30))), tmp_path
    )
    assert dataset.config("twins").rows == {"train": 20, "dev": 10}
    assert dataset.to_arrow(split="dev")["sample_id"][0].as_py() == "dev:1"


def test_a_built_dataset_converts_to_each_library(tmp_path, monkeypatch):
    manifest = {"sources": [{"data": RECORDS, "split": "test"}], "perturbations": {"a": ["relabel"], "b": []}}
    dataset = build(manifest, tmp_path)
    for name, chosen in (("a", {}), ("b", {"perturbation": "b", "split": "test"})):
        rows = list(dataset.rows(name, "test"))
        assert dataset.to_arrow(**chosen).to_pylist() == rows
        assert dataset.to_polars(**chosen).to_dicts() == dataset.to_hf(**chosen).to_list() == rows
    with pytest.raises(CiprError, match="has no split 'train'"):
        dataset.to_hf(split="train")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(CiprError, match="Run: pip install datasets"):
        dataset.to_hf()
