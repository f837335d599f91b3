"""Validation catches each broken rule."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from cipr.core import CiprError
from cipr.pipeline import Dataset, build
from cipr.pipeline.cli import main
from cipr.pipeline.inspect.validate import check_dataset, find_faults
from cipr.pipeline.store import SCHEMA
from cipr.support.storage import sha256
from helpers import TIMER, assistant, build_records, call, obj, record, text, tool, user, write_jsonl

JSON_COLUMNS = [side + part for side in ("", "perturbed_") for part in ("messages", "tools", "answers")]
PLACE = obj({"city": text("City."), "a/b~": text("Street.")})
BOOK = tool("book_trip", "Book a trip.", to=PLACE, note=text("Note."), days={"type": "integer"})
BOOKING = call("book_trip", to={"city": "Oslo", "a/b~": "Main"}, note="quiet", days=1)
RESULT = {"role": "tool", "name": "book_trip", "content": "Booked."}
TRIP = {
    "messages": [user("Go."), assistant(BOOKING), RESULT, assistant(content="Done.")],
    "tools": [BOOK, TIMER],
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    perturbations = {
        "twins": [{"add_twins": {"swap_rate": 0}}, {"relabel": {"arguments": True}}],
        "plain": [],
    }
    return build_records(
        tmp_path_factory.mktemp("sound"),
        [TRIP] * 2,
        perturbations=perturbations,
        variants=2,
        canonicalize={"arguments": True},
    )


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound.folder, tmp_path / "copy")


def edit_index(folder, change):
    info = json.loads((folder / "build.json").read_text())
    change(info)
    (folder / "build.json").write_text(json.dumps(info))


def edit_rows(folder, change, config="twins"):
    """Change the rows and mend the hash, so that only the change is at fault."""

    def rewrite(info):
        shard = next(shard for shard in info["shards"] if shard["perturbation"] == config)
        rows = pq.read_table(folder / shard["path"]).to_pylist()
        rows = [row | {key: json.loads(row[key]) for key in JSON_COLUMNS if row[key]} for row in rows]
        change(rows)
        rows = [
            row | {key: json.dumps(row[key], separators=",:") for key in JSON_COLUMNS if row[key]}
            for row in rows
        ]
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), folder / shard["path"])
        shard["sha256"] = sha256(folder / shard["path"])

    edit_index(folder, rewrite)


def entry(row, role="same", index=0):
    return next(e for e in row["alignment"] if (e["role"], e["canonical_index"]) == (role, index))


def offered(row, role="same", index=0):
    return row["perturbed_tools"][row["alignment"].index(entry(row, role, index))]["function"]


def argument(row, original, role="same"):
    return next(each for each in entry(row, role)["arguments"] if each["original"] == original)


def made(row):
    return row["perturbed_messages"][1]["tool_calls"][0]["function"]


def label(row, original):
    return argument(row, original)["perturbed"].rpartition("/")[2]


def swap(row, first, second):
    one, other = argument(row, first), argument(row, second)
    one["perturbed"], other["perturbed"] = other["perturbed"], one["perturbed"]


def rename(row, role, index, name):
    offered(row, role, index)["name"] = name
    entry(row, role, index)["perturbed"] = name


def drop_argument(row):
    parameters, key = offered(row)["parameters"], label(row, "/note")
    del parameters["properties"][key]
    parameters["required"].remove(key)
    argument(row, "/note")["perturbed"] = None


def unlabel(row):
    row["tools"][1]["function"]["name"] = "set_timer"
    for role in ("same", "twin"):
        entry(row, role, 1)["canonical"] = "set_timer"


def answer(row, canonical, perturbed, expect="calls"):
    for column, name, kind in (("answers", canonical, "calls"), ("perturbed_answers", perturbed, expect)):
        alternatives = [[{"name": name, "arguments": {}}]]
        row[column] = {"expect": kind, "alternatives": alternatives, "language": "python", "types": []}


BREAKS = [
    ("documented shape", lambda r: r.update(meta="{")),
    ("documented shape", lambda r: r.update(tools=None)),
    ("documented shape", lambda r: made(r).update(arguments="{}")),
    ("documented shape", lambda r: entry(r, "twin").update(role="cousin")),
    ("not valid JSON Schema", lambda r: offered(r, "twin")["parameters"].update(type="dict")),
    (
        "not valid JSON Schema",
        lambda r: r["tools"][0]["function"]["parameters"].update({"$ref": "#/$defs/x"}),
    ),
    ("not a reference turn", lambda r: r["perturbed_messages"].pop()),
    ("`id` is not", lambda r: r.update(source="other")),
    ("perturbed tools in order", lambda r: r["alignment"].reverse()),
    ("not the tool at", lambda r: entry(r).update(canonical="function_02")),
    ("not the tool at", lambda r: entry(r).update(canonical_index=-2)),
    ("only one of", lambda r: entry(r).update(original=None)),
    ("not one to one", lambda r: entry(r, "twin").update(role="same")),
    ("not one to one", lambda r: entry(r, index=1).update(role="distractor")),
    ("name of a right tool", lambda r: rename(r, "twin", 0, entry(r)["perturbed"])),
    ("share one on the perturbed side", lambda r: rename(r, "same", 1, entry(r)["perturbed"])),
    ("each perturbed argument once", lambda r: entry(r)["arguments"].pop()),
    ("each canonical argument once", lambda r: argument(r, "/to/city").update(canonical=None)),
    ("`original` of its own", lambda r: argument(r, "/note").update(original="/days")),
    ("objects that are not aligned", lambda r: swap(r, "/note", "/to/city")),
    ("differ in type", lambda r: swap(r, "/note", "/days")),
    ("lacks a canonical argument", drop_argument),
    ("differ in origin", lambda r: entry(r, "twin").update(original="other")),
    ("in name alone", lambda r: offered(r, "twin").update(description=offered(r)["description"])),
    ("not function_01", unlabel),
    ("reference turns differ", lambda r: r["perturbed_messages"][1].update(weight=0)),
    ("calls differ in number", lambda r: r["perturbed_messages"][1]["tool_calls"].clear()),
    ("calls go to tools", lambda r: made(r).update(name=entry(r, "twin")["perturbed"])),
    ("calls go to tools", lambda r: made(r).update(name=entry(r, index=1)["perturbed"])),
    ("calls differ in their arguments", lambda r: swap(r, "/to/city", "/to/a~1b~0")),
    ("calls differ in their arguments", lambda r: made(r)["arguments"].update({label(r, "/days"): True})),
    ("calls differ in their arguments", lambda r: made(r)["arguments"].update(extra=1)),
    (
        "calls differ in their arguments",
        lambda r: made(r).update(r["messages"][1]["tool_calls"][0]["function"], name=made(r)["name"]),
    ),
    ("results answer different", lambda r: r["perturbed_messages"][2].update(name="book_trip")),
    ("answers are of different kinds", lambda r: answer(r, "function_01", entry(r)["perturbed"], "any")),
    ("answers go to tools", lambda r: answer(r, "function_01", entry(r, "twin")["perturbed"])),
]


@pytest.mark.parametrize(("rule", "change"), BREAKS, ids=[rule for rule, _ in BREAKS])
def test_a_broken_row_is_caught_by_its_rule(folder, rule, change):
    edit_rows(folder, lambda rows: change(rows[0]))
    first, broken = next(iter(find_faults(Dataset(folder)).items()))
    assert rule in first
    assert (broken.count, broken.examples[0].startswith("twins, row in:1:0")) == (1, True)


def test_rewriting_rows_alone_breaks_nothing(folder):
    edit_rows(folder, lambda rows: [answer(row, "function_01", entry(row)["perturbed"]) for row in rows])
    assert find_faults(Dataset(folder)) == {}


def shard_file(folder):
    return next(folder.glob("data/twins/*"))


def replace_shard(folder, write):
    write(shard_file(folder))
    edit_index(folder, lambda info: info["shards"][1].update(sha256=sha256(shard_file(folder))))


def move_sample(rows):
    for row in rows[:2]:
        row.update(sample_id="in:9", id=f"in:9:{row['variant']}")


def skip_variant(rows):
    rows[0].update(variant=2, id="in:1:2")


DAMAGE = [
    ("a shard is missing", lambda f: shard_file(f).unlink()),
    ("have the hash", lambda f: shard_file(f).write_bytes(shard_file(f).read_bytes()[:-1])),
    ("not readable Parquet", lambda f: replace_shard(f, lambda path: path.write_text("text"))),
    (
        "documented columns",
        lambda f: replace_shard(f, lambda path: pq.write_table(pa.table({"a": [1]}), path)),
    ),
    ("have the rows", lambda f: edit_rows(f, list.pop)),
    (
        "another config or split",
        lambda f: edit_index(f, lambda i: i["shards"][0].update(perturbation="twins")),
    ),
    ("no shards", lambda f: edit_index(f, lambda i: i.update(shards=[], configs={}))),
    ("2 records, but 3", lambda f: edit_index(f, lambda i: i["counts"].update(filtered={"where": 1}))),
    ("0 rejects, but 1", lambda f: (f / "rejects.jsonl").write_text("{}\n")),
    ("its shards have 0", lambda f: edit_index(f, lambda i: i["shards"].pop())),
    ("not 3 for each", lambda f: edit_index(f, lambda i: i["manifest"].update(variants=3))),
    ("manifest in .* is damaged", lambda f: edit_index(f, lambda i: i["manifest"].update(variants="2"))),
    (
        "neither the original.*\n.*function_01\n",
        lambda f: edit_index(f, lambda i: i["configs"]["twins"].update(canonicalize=None)),
    ),
    (
        "neither the original.*\n.*/arg_01",
        lambda f: edit_index(f, lambda i: i["configs"]["twins"].update(canonicalize={"arguments": False})),
    ),
    ("used twice", lambda f: edit_rows(f, lambda rows: rows[1].update(rows[0]))),
    ("each of its variants", lambda f: [edit_rows(f, skip_variant, name) for name in ("twins", "plain")]),
    ("variants differ", lambda f: edit_rows(f, lambda rows: rows[0]["messages"][0].update(content="Stay."))),
    ("of the first config", lambda f: edit_rows(f, move_sample, "plain")),
]


@pytest.mark.parametrize(("message", "damage"), DAMAGE, ids=[message for message, _ in DAMAGE])
def test_a_damaged_dataset_is_refused(folder, message, damage):
    damage(folder)
    with pytest.raises(CiprError, match=message):
        check_dataset(Dataset(folder))


def test_the_command_counts_every_fault_and_fails(folder):
    assert "is valid: 8 rows in 2 shards" in CliRunner().invoke(main, ["validate", str(folder)]).stdout
    edit_rows(folder, lambda rows: [row["alignment"].reverse() for row in rows])
    result = CliRunner().invoke(main, ["validate", str(folder), "--json"])
    (broken,) = json.loads(result.stdout)["faults"].values()
    assert (result.exit_code, broken["count"], len(broken["examples"])) == (1, 4, 3)
    assert "has 4 faults" in result.stderr


@pytest.mark.parametrize(
    ("request_in_test", "said"),
    [
        (
            " same  REQUEST",
            "Note: train also has the first request of 1 sample in test, as a:2 has that of b:1.\n",
        ),
        ("Another request", ""),
    ],
)
def test_a_request_in_two_splits_is_noted_and_is_no_fault(tmp_path, request_in_test, said):
    train = write_jsonl(tmp_path / "a.jsonl", [record("One"), record("Same request")])
    test = write_jsonl(tmp_path / "b.jsonl", [record(request_in_test), record("Two")])
    sources = [str(train), {"path": str(test), "split": "test"}]
    dataset = build({"sources": sources, "variants": 2}, tmp_path / "out")
    result = CliRunner().invoke(main, ["validate", str(dataset), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["valid"], result.stderr) == (0, True, said)
