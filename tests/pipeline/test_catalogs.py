import copy
import json
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from cipr.core import CiprError
from cipr.pipeline.readers.catalogs import is_catalog, read_catalog
from cipr.pipeline.synthetic import Generator, Synthetic
from helpers import obj, record, text

SCHEMA = obj({"city": text("Where, as in Tromsø.")}, required=["city"])
HEAD = {"name": "forecast", "description": "Get the weather."}
MCP = HEAD | {"inputSchema": SCHEMA}
OPENAI = {"type": "function", "function": HEAD | {"parameters": SCHEMA}}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def body(schema, media="application/json"):
    return {"required": True, "content": {media: {"schema": schema}}}


API = {
    "openapi": "3.0.3",
    "paths": {
        "/shelves/{id}": {
            "parameters": [{"$ref": "#/components/parameters/id"}],
            "put": {
                "operationId": "put a book",
                "summary": "Add a book",
                "description": "It goes last.",
                "parameters": [
                    {"name": "id", "in": "query", "schema": STRING},
                    {"name": "X-Trace", "in": "header", "schema": STRING},
                    {"name": "X-Branch", "in": "header", "required": True, "schema": STRING},
                ],
                "requestBody": body(ref("Book")),
            },
            "post": {"deprecated": True, "summary": "Count", "requestBody": body(obj({"id": STRING}))},
            "patch": {"operationId": "nest", "requestBody": body(obj({"shelf": ref("Shelf")}), "text/form")},
        }
    },
    "components": {
        "parameters": {"id": {"name": "id", "in": "path", "description": "Shelf.", "schema": INTEGER}},
        "schemas": {
            "Named": obj({"title": STRING, "sku": STRING | {"readOnly": True}}, required=["title", "sku"]),
            "Book": {
                "allOf": [
                    ref("Named"),
                    obj({"pages": INTEGER | {"minimum": 0, "exclusiveMinimum": True, "nullable": True}}),
                ]
            },
            "Shelf": obj({"above": ref("Shelf"), "height": INTEGER}),
        },
    },
}


@pytest.fixture
def save(tmp_path):
    def saved(content, name="catalog.json"):
        data = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ({"tools": [MCP]}, "a.json"),
        ({"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP]}}, "a.json"),
        ({"metadata": {"response": {"tools": [HEAD | {"input_schema": SCHEMA}]}}}, "a.json"),
        ([OPENAI], "a.json"),
        ([HEAD | {"type": "function", "parameters": json.dumps(SCHEMA)}], "a.json"),
        ([HEAD | {"parameters": [{"name": "city", "required": True} | SCHEMA["properties"]["city"]]}], "a"),
        (f"{json.dumps(MCP)}\r\n\r\n{json.dumps(OPENAI)}\r\n", "a.jsonl"),
        (json.dumps([MCP], indent=2, ensure_ascii=False).encode("utf-16"), "a.json"),
        (json.dumps([MCP], ensure_ascii=False).encode("utf-8-sig"), "a.json"),
        (yaml.safe_dump({"tools": [MCP]}), "my tools.yaml"),
        (yaml.safe_dump([OPENAI], allow_unicode=True).encode("utf-16"), "a.YML"),
    ],
)
def test_every_layout_gives_the_same_tool(save, content, name):
    path = save(content, name)
    [tool] = read_catalog(path).tools
    assert (tool.name, tool.description, tool.parameters) == (*HEAD.values(), SCHEMA)
    assert is_catalog(path)


@pytest.mark.parametrize(
    "content",
    [
        record(),
        [record()],
        {"request": record()},
        "\n".join([json.dumps({"dialog": [], "tools": [OPENAI]})] * 2),
        {"id": "a", "question": [], "function": [HEAD]},
        'id,text\n1,"paste this:\nopenapi: 3.0.0"\n',
        b"PAR1\xff\x00",
        "",
        "[",
    ],
)
def test_other_files_are_not_catalogs(save, content):
    assert not is_catalog(save(content))


def test_a_json_file_is_not_blamed_for_being_bad_yaml(save):
    with pytest.raises(CiprError, match="invalid JSON"):
        read_catalog(save(f"// saved today\n{json.dumps([MCP], indent=1)}"))


def test_a_missing_file_or_a_folder_is_no_catalog(tmp_path):
    for path in (tmp_path, tmp_path / "missing.json"):
        assert not is_catalog(path)
        with pytest.raises(CiprError, match="cannot be read"):
            read_catalog(path)


def test_an_operation_gathers_its_arguments(save):
    catalog = read_catalog(save(API))
    put, post, patch = catalog.tools
    shelf = INTEGER | {"description": "Shelf."}
    pages = {"type": ["integer", "null"], "exclusiveMinimum": 0}
    assert (put.name, put.description) == ("put_a_book", "Add a book. It goes last.")
    assert put.parameters == obj(
        {"id": shelf, "query_id": STRING, "X-Branch": STRING, "title": STRING, "pages": pages},
        required=["id", "X-Branch", "title"],
    )
    assert (post.name, post.description) == ("post_shelves_id", "Count. Deprecated.")
    assert post.parameters == obj({"id": shelf, "body": obj({"id": STRING})}, required=["id", "body"])
    nested = Draft202012Validator(patch.parameters)
    assert nested.is_valid({"id": 1, "shelf": {"above": {"above": {"height": 2}}}})
    assert not nested.is_valid({"id": 1, "shelf": {"above": {"above": {"height": "2"}}}})
    assert catalog.notes["read-only fields removed"] == catalog.notes["`operationId` respelled"] == 1
    assert read_catalog(save(yaml.safe_dump(API, sort_keys=False), "api.yaml")) == catalog


def test_version_2_in_yaml(save):
    content = """
swagger: 2.0
paths:
  /lamps:
    post:
      parameters:
        - {name: state, in: query, type: string, enum: [on, off, 2026-01-01], required: true}
        - {name: photo, in: formData, type: file}
        - {name: lamp, in: body, schema: {$ref: '#/definitions/Lamp'}}
definitions:
  Lamp: {properties: {404: {type: integer}, true: {type: string}}}
"""
    [tool] = read_catalog(save(content, "api.yaml")).tools
    assert tool.parameters["properties"] == {
        "state": STRING | {"enum": ["on", "off", "2026-01-01"]},
        "photo": STRING | {"format": "binary"},
        "404": INTEGER,
        "true": STRING,
    }


def test_defaults_saved_in_place_of_a_schema(save):
    [tool] = read_catalog(save([HEAD | {"input_schema": {"image": "...", "type": None, "all": False}}])).tools
    flag = {"type": "boolean", "default": False}
    assert tool.parameters == obj({"image": {}, "type": {}, "all": flag}, required=["image"])


def test_what_cannot_be_used_is_counted_with_its_cause(save):
    remote = obj({"a": {"$ref": "other.json#/A"}})
    tools = [
        MCP,
        MCP | {"description": "Another."},
        {"name": "far", "inputSchema": remote},
        {"name": "farther", "inputSchema": remote},
        {"name": "odd", "inputSchema": obj({"a": {"minLength": -1}})},
        {"type": "web_search"},
    ]
    catalog = read_catalog(save({"tools": tools}))
    assert [tool.name for tool in catalog.tools] == ["forecast"]
    assert sum(catalog.notes.values()) == 5
    for cause, count in [("never fetched", 2), ("has its name", 1), ("minLength", 1), ("provider", 1)]:
        assert [n for note, n in catalog.notes.items() if cause in note] == [count]


def test_only_a_real_limit_costs_the_whole_catalog(save):
    quoting = {"name": "odd", "inputSchema": obj({"a": {"$ref": "#/the limit of"}})}
    assert [tool.name for tool in read_catalog(save([MCP, quoting])).tools] == ["forecast"]
    deep = {"name": "deep", "inputSchema": '{"a":' * 70 + "1" + "}" * 70}
    with pytest.raises(CiprError, match=r"^\[1\]: .*limit of 64"):
        read_catalog(save([MCP, deep]))


def doubling(levels):
    schemas = {f"s{n}": obj({"a": ref(f"s{n + 1}"), "b": ref(f"s{n + 1}")}) for n in range(levels)}
    paths = {f"/{n}": {"put": {"requestBody": body(ref("s0"))}} for n in range(1000)}
    return {"openapi": "3.1.0", "paths": paths, "components": {"schemas": schemas | {f"s{levels}": STRING}}}


ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (record(), "no tools found"),
        ('{"tools": [', "invalid JSON"),
        (f"{json.dumps(MCP)}\n\n{{oops", "line 3: invalid JSON"),
        ("a: 1\nb: [", "line 2: invalid YAML"),
        (b"\x1f\x8b\x08\xff", "unpack"),
        ({"openapi": "3.1.0", "paths": {"/a": {"$ref": "a.yaml"}}}, "/a: .*never fetched"),
        ({"openapi": "3.1.0", "paths": {"/a": {"$ref": "#/paths/~1a"}}}, "circle"),
        ([MCP] * 5001, "limit of 5,000"),
        (ALIASES, "limit of 32 MB"),
        ("a: &a [*a]", "limit of 32 MB"),
        ("a: " + "[" * 70 + "]" * 70, "limit of 64"),
        ("[" * 10_000, "limit of 64"),
        (doubling(28), "limit of 32 MB"),
        (doubling(16), "limit of 1 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_are_quick_and_name_the_cause(save, content, cause):
    path, start = save(content, "catalog"), time.process_time()
    with pytest.raises(CiprError, match=cause):
        read_catalog(path)
    assert time.process_time() - start < 5


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_catalog_gives_valid_calls_or_our_own_error(tmp_path_factory, data):
    document = copy.deepcopy(data.draw(st.sampled_from([API, {"tools": [MCP, OPENAI]}])))
    holder, key = data.draw(st.sampled_from(list(slots(document))))
    holder[key] = data.draw(st.sampled_from([None, True, -1, "", "#", [], [{}], {}, ref("Book"), {"a": 1}]))
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(document))
    try:
        tools = read_catalog(path).tools
        made = Generator(Synthetic(parallel=0, no_call=0), tools, 0).record(0)
    except CiprError:
        return
    call = made["messages"][1]["tool_calls"][0]["function"]
    [schema] = [tool.parameters for tool in tools if tool.name == call["name"]]
    Draft202012Validator(schema).validate(call["arguments"])


def test_the_real_catalogs_are_read_whole(corpus):
    for folder, files, count in (("mcp", 10, 149), ("openapi", 5, 38)):
        paths = list((corpus / folder).iterdir())
        tools = [tool for path in paths for tool in read_catalog(path).tools]
        assert (sum(map(is_catalog, paths)), len(tools)) == (files, count)
        for tool in tools:
            Draft202012Validator.check_schema(tool.parameters)
    for folder in ("openai", "toolrl", "rotbench"):
        assert not any(map(is_catalog, (corpus / folder).rglob("*")))


def test_a_listing_must_have_its_last_page(tmp_path):
    def page(name, cursor):
        return {"result": {"tools": [MCP | {"name": name}], "nextCursor": cursor}}

    path = tmp_path / "listing.json"
    path.write_text("\n".join(map(json.dumps, [page("a", "2"), page("b", "3"), page("c", None)])))
    assert [tool.name for tool in read_catalog(path).tools] == ["a", "b", "c"]
    for partial in ([page("a", "2"), page("b", "3")], {"one": page("a", "2"), "other": page("b", None)}):
        path.write_text(json.dumps(partial))
        with pytest.raises(CiprError, match=r"only one page.*nextCursor"):
            read_catalog(path)
