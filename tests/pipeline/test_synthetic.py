import json
import os
import random
import re
import subprocess
import sys
from collections import Counter

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from cipr.core import CiprError, Tool
from cipr.core.protocols.chat_completions import read_sample
from cipr.pipeline.readers.catalogs import read_catalog
from cipr.pipeline.synthetic import Generator, Synthetic
from cipr.pipeline.synthetic.fakes import Fakes
from helpers import obj, text

PATH = obj({"path": text("Path of the file.")}, required=["path"])
FILES = [
    Tool("read_file", "Read a file.", PATH),
    Tool("read_text_file", "Read a file as text.", PATH),
    Tool("cat", "Print a file. Deprecated: use read_file.", PATH),
    Tool("delete_file", "Deletes the specified file.", PATH),
    Tool("shell", "Run any command.", obj({"command": text("The command.")}, required=["command"])),
    Tool("list_users", "List all users.", obj({})),
]


def records(count, catalog=None, seed=0, **options):
    generator = Generator(Synthetic(**options), catalog, seed)
    return [generator.record(number) for number in range(count)]


def request(record):
    return record["messages"][0]["content"]


def calls(record):
    return [call["function"] for call in record["messages"][1].get("tool_calls", ())]


def offered(record):
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in record["tools"]}


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for v in (value.values() if isinstance(value, dict) else value) for leaf in leaves(v)]
    return [value if isinstance(value, str) else json.dumps(value)]


def check(record):
    assert len(calls(record)) == ["no_call", "single", "parallel"].index(record["kind"])
    assert len(offered(record)) == len(record["tools"]) > 0
    assert calls(record) or record["messages"][1]["content"]
    assert len({json.dumps(call) for call in calls(record)}) == len(calls(record))
    for call in calls(record):
        schema = offered(record)[call["name"]]
        Draft202012Validator(schema, format_checker=FormatChecker()).validate(call["arguments"])
        for leaf in leaves(call["arguments"]):
            assert re.search(rf"(?<!\w){re.escape(leaf)}(?!\w)", request(record)), (leaf, request(record))


@pytest.fixture(scope="module")
def builtin():
    return records(5000)


def test_built_in_samples_are_valid_and_say_their_values(builtin):
    for record in builtin:
        check(record)
        assert 2 <= len(record["tools"]) <= 4
        assert re.fullmatch(r"[A-Z][^{}]+[.?!]", request(record))
    assert not any(read_sample(record).notes for record in builtin[:200])
    kinds = Counter(record["kind"] for record in builtin)
    assert kinds["parallel"] == pytest.approx(750, rel=0.1) == kinds["no_call"]


def test_domains_share_no_tool_and_no_request(builtin):
    homes = {(thing, r["domain"]) for r in builtin for thing in (*offered(r), request(r))}
    assert len(homes) == len(dict(homes))
    assert len({call["name"] for record in builtin for call in calls(record)}) == 50
    assert {record["domain"] for record in records(50, domains=("home", "food"))} == {"home", "food"}


def test_a_request_has_one_answer_and_is_refused_only_without_its_tool(builtin):
    answers = {}
    for record in (record for record in builtin if calls(record)):
        assert answers.setdefault(request(record), calls(record)) == calls(record)
    refused = [record for record in builtin if not calls(record) and request(record) in answers]
    assert len(refused) > 100
    assert not any(answers[request(record)][0]["name"] in offered(record) for record in refused)


def test_neither_place_nor_number_of_tools_gives_the_answer_away(builtin):
    singles = [r for r in builtin if r["kind"] == "single" and len(r["tools"]) == 3]
    places = Counter(list(offered(r)).index(calls(r)[0]["name"]) for r in singles)
    assert min(places.values()) > 0.28 * len(singles)
    sizes = [len(record["tools"]) for record in builtin if not calls(record)]
    assert sum(sizes) / len(sizes) == pytest.approx(3, abs=0.1)


def test_a_record_is_the_same_in_any_process_and_order():
    code = f"""
import json, sys
from cipr.pipeline.synthetic import Generator, Synthetic
assert "faker" not in sys.modules
from cipr.core import Tool
for catalog in (None, [Tool(*fields) for fields in {[(t.name, t.description, t.parameters) for t in FILES]}]):
    generator = Generator(Synthetic(), catalog, 0)
    print(json.dumps([generator.record(n) for n in reversed(range(200))][::-1]))
"""
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert list(map(json.loads, printed.splitlines())) == [records(200), records(200, FILES)]
    assert records(20, seed=1) != records(20)


def test_contact_details_are_reserved_ones():
    rng = random.Random(0)
    reserved = {
        "email": r"\w+@example\.(com|org|net)",
        "url": r"https://example\.(com|org|net)/.*",
        "phone": r"\d{3}-555-01\d\d",
        "ipv4": r"(192\.0\.2|203\.0\.113)\.\d+",
        "ipv6": "2001:db8::.*",
    }
    fakes = Fakes()
    for kind, pattern in reserved.items():
        assert all(re.fullmatch(pattern, fakes.value(kind, rng)) for _ in range(100))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^[A-Z]{3}-\d{4}(/[^\s/]+)?$"},
        {"type": "string", "pattern": r"^(\w+\s?)*$", "description": "Some text."},
        {"type": "string", "minLength": 40, "maxLength": 41},
        {"type": "string", "anyOf": [{"format": "ipv6"}, {"format": "date-time"}, {"format": "uuid"}]},
        {"type": "integer", "exclusiveMinimum": 1000, "multipleOf": 7},
        {"type": "integer", "maximum": -5},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5},
        {"type": "array", "items": {"enum": [1, "b", 3.5]}, "minItems": 3, "uniqueItems": True},
        {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "x"}], "items": False},
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {"oneOf": [obj({"a": text("A.")}, required=["a"]), obj({"b": text("B.")}, required=["b"])]},
        {"allOf": [{"type": "integer"}, {"minimum": 3}, {"not": {"const": 4}}]},
        {"$ref": "#/$defs/tree"},
    ],
    ids=lambda schema: json.dumps(schema)[:60],
)
def test_values_fit_the_whole_schema(schema):
    tree = obj({"size": {"type": "integer"}, "parts": {"type": "array", "items": {"$ref": "#/$defs/tree"}}})
    parameters = obj({"value": schema}, required=["value"]) | {"$defs": {"tree": tree}}
    made = records(40, [Tool("store", "Store it.", parameters)], parallel=0, no_call=0)
    for record in made:
        check(record)
    assert len({json.dumps(calls(record)) for record in made}) > 1


def test_tools_that_cannot_be_called_are_counted():
    impossible = [
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "minItems": 10**9},
        {"type": "string", "pattern": "^a{999999999}$"},
        {"$ref": "elsewhere.json"},
    ]
    broken = [Tool(f"t{n}", "Do it.", obj({"a": s}, required=["a"])) for n, s in enumerate(impossible)]
    assert Generator(Synthetic(), FILES + broken, 0).notes == {
        "offered but never called: it is deprecated": 1,
        "offered but never called: no valid arguments were found": 4,
    }
    with pytest.raises(CiprError, match="no call can be made"):
        Generator(Synthetic(), broken, 0)


def test_a_catalogs_look_alikes_never_compete():
    made = records(600, FILES)
    for record in made:
        check(record)
        called = {call["name"] for call in calls(record)}
        assert "cat" not in called
        if called & {"read_file", "read_text_file"}:
            assert len(offered(record).keys() & {"read_file", "read_text_file"}) == 1
        if not called:
            wants_deletion = re.search("(?i)delete|remove|rid of", request(record))
            useless = {"read_file", "read_text_file", "list_users"} if wants_deletion else {"delete_file"}
            assert offered(record).keys() <= useless
    deletions = [request(r) for r in made if [call["name"] for call in calls(r)] == ["delete_file"]]
    assert any(re.search(r'get rid of the file "\w+/', words) for words in deletions)
    assert not any("specified" in words for words in deletions)


def test_requests_take_no_word_from_a_name_that_descriptions_lack():
    parameters = obj({"zork": text("Colour of the wall.")}, required=["zork"])
    for record in records(50, [Tool("get_xyzzy", "Get a paint sample.", parameters)], no_call=0):
        assert "paint sample" in request(record) and "colour of the wall" in request(record).lower()
        assert not re.search("zork|xyzzy", request(record))


@pytest.mark.parametrize(
    ("name", "description", "key", "expected"),
    [
        ("drop", "Deletes a single pet based on the ID supplied", "id", r'the pet with ID "\w+"[.?,]'),
        ("make", "Create a new bucket.", "name", 'a new bucket called "'),
        ("edit", "Update a bucket.", "name", "a bucket(?! called)"),  # that may be its new name
        ("rows", "List rows in a table.", "table_name", 'rows in the table "'),
    ],
)
def test_a_value_stands_where_a_person_would_put_it(name, description, key, expected):
    tool = Tool(name, description, obj({key: {"type": "string"}}, required=[key]))
    assert all(re.search(expected, request(r)) for r in records(20, [tool], parallel=0, no_call=0))


@pytest.mark.parametrize("node", [{"type": "integer"}, {"type": "number", "minimum": 0, "maximum": 1}])
@pytest.mark.parametrize("keys", [("min_price", "max_price"), ("startLine", "endLine")])
def test_a_range_does_not_end_before_it_starts(keys, node):
    tool = Tool("find", "Find things.", obj(dict.fromkeys(keys, node), required=list(keys)))
    for record in records(50, [tool], parallel=0, no_call=0):
        low, high = map(calls(record)[0]["arguments"].get, keys)
        assert low <= high


def test_no_key_is_made_up_for_an_object_that_declares_none():
    tool = Tool("save", "Save it.", obj({"options": obj({})}, required=["options"]))
    assert calls(records(1, [tool], parallel=0, no_call=0)[0])[0]["arguments"] == {"options": {}}


def test_a_list_is_not_asked_for_in_the_singular():
    tool = Tool("bucket_list", "List all buckets.", obj({}))
    assert all("buckets" in request(record) for record in records(20, [tool], parallel=0, no_call=0))


def test_a_verb_keeps_its_sense():
    tools = [Tool("return_order", "Return an order.", obj({})), Tool("today", "Returns the date.", obj({}))]
    for record in records(50, tools, parallel=0, no_call=0):
        assert ("return" in request(record).lower()) == (calls(record)[0]["name"] == "return_order")


@pytest.mark.parametrize(
    ("options", "catalog", "cause"),
    [
        ({"domains": ("travle",)}, None, "Did you mean 'travel'"),
        ({"domains": ("travel",)}, FILES, "either it or `tools`"),
        ({"parallel": 0.6, "no_call": 0.6}, None, "more than 1"),
        ({"min_tools": 5}, None, "`max_tools` is only 4"),
        ({"min_tools": 6, "max_tools": 6}, None, "has 5"),
        ({"min_tools": 1, "max_tools": 1}, None, "parallel: 0"),
        ({}, FILES[-1:], "parallel: 0"),
        ({}, FILES * 2, "share a name"),
        ({}, [], "no call can be made"),
    ],
)
def test_options_that_cannot_work(options, catalog, cause):
    with pytest.raises(CiprError, match=cause):
        Generator(Synthetic(**options), catalog, 0)


def test_every_real_catalog_gives_valid_samples(corpus):
    for path in [*(corpus / "mcp").iterdir(), *(corpus / "openapi").iterdir()]:
        tools = read_catalog(path).tools
        made = records(400, tools)
        for record in made:
            check(record)
        uncalled = {tool.name for tool in tools} - {call["name"] for r in made for call in calls(r)}
        assert uncalled <= {"read_file"}, path  # which is deprecated
        assert {record["kind"] for record in made} == {"single", "parallel", "no_call"}
