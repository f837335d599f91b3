"""Validation accepts whatever a build makes."""

import itertools
import socket

import jsonschema
import pytest

from cipr.pipeline import Dataset, build
from cipr.pipeline.inspect.stored import SchemaChecker
from cipr.pipeline.inspect.validate import check_dataset, find_faults
from helpers import DEMO, ROOT, assistant, build_records, call, obj, record, text, tool, user

PLACE = obj({"city": text("City."), "a/b~": text("Street.")})


def test_schemas_are_judged_as_the_whole_metaschema_judges_them():
    whole = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA)
    keywords = "type properties required enum examples description default anyOf not minLength $defs items"
    values = [1, -1, "string", "str", None, True, [], ["a"], ["a", "a"], [1], [{}], [{"type": 1}]]
    values += [{}, {"a": 1}, {"a": {}}, {"a": True}, {"a": {"type": "str"}}, {"type": "str"}]
    verdicts, checker = set(), SchemaChecker()
    for keyword, value in itertools.product(keywords.split(), values):
        if (keyword, value) != ("items", [{}]):  # the older form, which we allow
            schema = obj({"a": {"items": {keyword: value}}})
            verdicts.add(is_valid := whole.is_valid(schema))
            assert (next(checker.faults(schema), None) is None) == is_valid, schema
    assert verdicts == {True, False}


NODE = obj({"name": text("Name."), "children": {"type": "array", "items": {"$ref": "#/$defs/node"}}})
AWKWARD = [
    record(messages=[user("Go."), assistant(call("go", to={"a/b~": 1}))], tools=[tool("go", to=PLACE)]),
    record(tools=[]),
    record(tools=[tool("get_weather", town=text("Town.")), *record()["tools"]]),
    record(tools=[tool("get_weather", city={"$ref": "schemas/city.json#/name"}, **{"": text("Blank.")})]),
    record(tools=[{"name": "get_weather", "parameters": obj({}, required=["city"])}]),
    record(tools=[{"name": "get_weather", "parameters": obj({"tree": NODE}, **{"$defs": {"node": NODE}})}]),
    record(tools=[tool("get_weather", city={"anyOf": [PLACE, text("Name.")]}, at={"items": [PLACE, {}]})]),
    record(tools=[*record()["tools"], *(tool(f"spare_{n}") for n in range(100))]),
]


@pytest.mark.parametrize(
    "manifest",
    [
        {"suite": "all"},
        {"canonicalize": False, "variants": 3},
        {"canonicalize": {"same_name": "share", "arguments": False, "describe": False}, "variants": 3},
        {"prepare": ["add_distractors", "shuffle_tools", {"rename": {"style": "case"}}]},
        {
            "perturbations": {
                "all": ["add_distractors", "add_twins", "costlier_equivalent", "add_twins", "relabel"]
            }
        },
    ],
    ids=str,
)
def test_what_our_steps_make_is_valid(tmp_path, manifest):
    dataset = build_records(tmp_path, [*AWKWARD, *DEMO.read_text().splitlines()[:12]], **manifest)
    assert find_faults(dataset) == {}


def test_a_users_step_may_change_values(tmp_path):
    (tmp_path / "steps.py").write_text(
        "from cipr.transforms import Step\n"
        "class Blank(Step, frozen=True):\n"
        "    def apply(self, sample, context):\n"
        "        ask, turn = sample.messages\n"
        "        calls = tuple(call.replace(arguments={}) for call in turn.calls)\n"
        "        return sample.replace(messages=(ask, turn.replace(calls=calls)))\n"
    )
    dataset = build_records(tmp_path, [record()], perturbations={"own": [f"{tmp_path}/steps.py:Blank"]})
    assert find_faults(dataset) == {}


def test_a_remote_ref_is_not_fetched(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        remote = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/city.json"}
        check_dataset(build_records(tmp_path, [record(tools=[tool("get_weather", city=remote)])]))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_stored_dataset_is_valid():
    assert find_faults(Dataset(ROOT / "tests/stored/dataset-v1")) == {}


@pytest.mark.parametrize(
    ("path", "suite"),
    [("rotbench/First_Turn/clean.json", "rotbench"), ("bfcl/BFCL_v4_live_parallel_multiple.json", "all")],
)
def test_real_data_is_valid(corpus, tmp_path, path, suite):
    assert find_faults(build({"sources": [str(corpus / path)], "suite": suite}, tmp_path / "out")) == {}
