import re
import time

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cipr.core import CiprError, read_sample
from cipr.core.conformance import UNDECLARED, violations
from cipr.core.protocols.chat_completions import write_messages
from helpers import WEATHER, assistant, call, obj, record, sample, tool, user


def parameters(given):
    return sample(tools=[{"name": "f", "parameters": given}]).tools[0].parameters


def test_the_legacy_shape_reads_as_the_new_one():
    legacy = read_sample(
        {
            "functions": [WEATHER["function"]],
            "messages": [
                {
                    "role": "developer",
                    "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
                },
                {
                    "role": "assistant",
                    "function_call": {"name": "get_weather", "arguments": '{"city": "Oslo"}'},
                },
                {"role": "function", "name": "get_weather", "content": {"rain": 0.3}},
                {"role": "assistant", "content": "<think>\nWet.\n</think>\n\nYes.", "weight": 0},
            ],
        }
    )
    made = {"id": "call00001"} | call("get_weather", city="Oslo")
    assert write_messages(legacy.messages) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "content": '{"rain": 0.3}', "name": "get_weather", "tool_call_id": "call00001"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Wet.", "weight": 0},
    ]


def test_what_has_no_place_is_kept_in_meta():
    tools = [{"type": "web_search"}, {"type": "function", "function": {"name": "f", "strict": False}}]
    read = sample(tools=tools, messages=[user("Hi") | {"time": 3}], id=7)
    unread = {"messages[0]": {"time": 3}, "tools[0]": {"type": "web_search"}, "tools[1]": {"strict": False}}
    assert read.meta == {"id": 7, "unread": unread}
    assert [t.name for t in read.tools] == ["f"]
    assert read.notes == {"unknown fields or provider tools moved to meta"}


@pytest.mark.parametrize(
    ("spelled", "schema"),
    [
        ("dict", {"type": "object"}),
        ("float", {"type": "number"}),
        ("HashMap", {"type": "object"}),
        ("any", {}),
        ("", {}),
        ("str, optional", {"type": "string"}),
        ("List[Union[int, float]]", {"type": "array", "items": {"type": ["integer", "number"]}}),
        ("Tuple[float, float], optional", {"type": "array", "items": {"type": "number"}}),
        (["string", "null"], {"type": ["string", "null"]}),
        ("Callable[[float], float]", {"x-type": "Callable[[float], float]"}),
    ],
)
def test_type_spellings(spelled, schema):
    converted = parameters({"x": {"type": spelled}})
    assert converted == obj({"x": schema})
    jsonschema.Draft202012Validator.check_schema(converted)


def test_a_flat_map_may_have_arguments_named_like_keywords():
    flat = {"type": {"type": "str", "required": True}, "properties": {"type": "dict", "required": False}}
    assert parameters(flat) == obj(
        {"type": {"type": "string"}, "properties": {"type": "object"}}, required=["type"]
    )


@pytest.mark.parametrize(
    ("given", "schema"),
    [
        ({"city": "string", "days": "int"}, obj({"city": {"type": "string"}, "days": {"type": "integer"}})),
        ({"type": "object"}, {"type": "object"}),
        (obj({"x": {"minLength": "3", "anyOf": []}}), obj({"x": {"x-minLength": "3", "x-anyOf": []}})),
        (
            obj({"x": {"$ref": "#c"}}) | {"$defs": {"C": {"$anchor": "c", "enum": [1]}}},
            obj({"x": {"enum": [1]}}),
        ),
    ],
)
def test_other_dialects_become_valid_schemas(given, schema):
    assert parameters(given) == schema
    jsonschema.Draft202012Validator.check_schema(schema)


def test_a_long_chain_of_refs_names_the_limit():
    chain = {f"L{n}": {"items": {"items": {"$ref": f"#/$defs/L{n + 1}"}}} for n in range(400)}
    with pytest.raises(CiprError, match="limit of 64 levels"):
        parameters({"$ref": "#/$defs/L0", "$defs": chain | {"L400": {}}})


def test_a_long_cycle_of_refs_is_read_quickly():
    ring = {f"L{n}": obj({"next": {"$ref": f"#/$defs/L{(n + 1) % 5000}"}}) for n in range(5000)}
    start = time.process_time()
    assert parameters(obj({"first": {"$ref": "#/$defs/L0"}}) | {"$defs": ring})["$defs"] == ring
    assert time.process_time() - start < 5


def test_refs_cannot_expand_without_limit():
    levels = {f"L{n}": obj({k: {"$ref": f"#/$defs/L{n + 1}"} for k in "abcd"}) for n in range(25)}
    with pytest.raises(CiprError, match="limit of 32 MB"):
        parameters({"$ref": "#/$defs/L0", "$defs": levels | {"L25": {}}})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": None}, "messages should be a list, but is missing"),
        (
            {"messages": [{"role": "asistant"}]},
            "messages[0].role: unknown role 'asistant'. Did you mean 'assistant'?",
        ),
        (
            {"messages": [user([{"type": "image_url"}])]},
            "messages[0].content holds something other than text",
        ),
        (
            {"messages": [assistant({"name": "f", "arguments": "{"})]},
            "messages[0].tool_calls[0].arguments should be",
        ),
        ({"messages": [assistant(weight=0.5)]}, "messages[0].weight should be 0 or 1"),
        ({"tools": [{"name": " "}]}, "tools[0].name is empty"),
        (
            {"tools": [tool("f", x={"required": 3})]},
            "`required` should be a list, but is a number (in argument /x)",
        ),
        ({"tools": [{"name": "f", "parameters": {"city": "Oslo"}}]}, "neither a JSON Schema nor a map"),
        ({"tools": [tool("f", x={"$ref": "#/gone"})]}, "$ref '#/gone' points at no schema"),
        ({"tools": [tool("f")] * 5001}, "limit of 5,000"),
    ],
)
def test_errors_give_the_place_and_the_cause(fields, message):
    with pytest.raises(CiprError, match=re.escape(message)):
        read_sample(record(**fields))


VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.0, 1.5, "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)
SCHEMAS = st.recursive(
    st.sampled_from(
        [{"type": t} for t in ("string", "integer", "number", "boolean", ["null", "array"])]
        + [{"enum": [1, "a"]}]
    ),
    lambda inner: (
        st.builds(lambda s: {"type": "array", "items": s}, inner)
        | st.builds(lambda s, r: obj({"x": s}, required=r), inner, st.sampled_from([[], ["x"], ["y"]]))
        | st.builds(lambda k, a, b: {k: [a, b]}, st.sampled_from(["anyOf", "allOf"]), inner, inner)
    ),
    max_leaves=4,
)


@given(VALUES, SCHEMAS)
def test_violations_agree_with_jsonschema(value, schema):
    assert (not violations(value, schema) - {UNDECLARED}) == jsonschema.Draft202012Validator(schema).is_valid(
        value
    )
