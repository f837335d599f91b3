import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cipr.core import NOTATIONS, Call, CiprError, Message, Tool
from helpers import assistant, call, obj, sample, user

each_notation = pytest.mark.parametrize("notation", NOTATIONS.values(), ids=NOTATIONS)

NAMES = st.sampled_from(["f", "math.sum", "Lap Times (v2)", 'say "hi"', "天气", "from", "a>b", "Q2.", "a=b"])
STRINGS = st.sampled_from(
    ["", "7", "True", "None", " x\n", 'it\'s "x"\\', "</tool_call>", "</think>", "a), b(", "é🌧"]
)
VALUES = st.recursive(
    STRINGS | st.sampled_from([None, True, 1, 1.0, -2.5, 1e-12, 2**63]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@each_notation
@given(
    arguments=st.dictionaries(NAMES, st.dictionaries(NAMES, VALUES, max_size=3), max_size=3),
    content=st.sampled_from(["", "See [1], or [this](that)."]),
    reasoning=st.sampled_from(["", "I could write <tool_call> or <response> here."]),
)
def test_a_written_turn_parses_back(notation, arguments, content, reasoning):
    calls = tuple(Call(name, values) for name, values in arguments.items())
    tools = [
        Tool(
            c.name,
            "",
            obj({key: {"type": TYPES.get(type(value), "null")} for key, value in c.arguments.items()}),
        )
        for c in calls
    ]
    parsed = notation.parse(notation.write_turn(Message("assistant", content, reasoning, calls)), tools)
    assert (parsed.content, parsed.reasoning) == (content, reasoning)
    assert json.dumps([(c.name, c.arguments) for c in parsed.calls]) == json.dumps(list(arguments.items()))


@each_notation
def test_a_call_that_is_cut_short_is_an_error_not_a_reply(notation):
    text = notation.write_calls([Call("f", {"x": [1, "two"]})])
    for end in range(max(len(notation.opener), 3), len(text)):
        with pytest.raises(CiprError):
            notation.parse(text[:end])


@pytest.mark.parametrize("value", ["open('x', 'w')", "1 + 1", "x", "1e999", "b'x'", "[" * 500 + "]" * 500])
def test_pythonic_takes_only_literals(value):
    with pytest.raises(CiprError):
        NOTATIONS["pythonic"].parse(f"[f(x={value})]")


CONVERSATION = sample(
    messages=[
        {"role": "system", "content": "Be brief."},
        user("Rain?"),
        assistant(
            call("get_weather", city="Oslo"), call("get_weather", city="Rome"), reasoning_content="Two."
        ),
        {"role": "tool", "content": '{"mm": 3}'},
        {"role": "tool", "content": "dry"},
    ]
)


def test_hermes_renders_alternating_roles():
    system, request, turn, results = NOTATIONS["hermes"].render(CONVERSATION.messages, CONVERSATION.tools)
    assert system["content"].startswith("Be brief.\n\n") and "Start a countdown." in system["content"]
    assert request == user("Rain?")
    assert turn["content"].startswith(
        '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n<'
    )
    assert results == user(
        '<tool_response>\n{"mm": 3}\n</tool_response>\n<tool_response>\ndry\n</tool_response>'
    )


def test_toolrl_packs_the_history_into_one_message():
    system, history = NOTATIONS["toolrl"].render(CONVERSATION.messages, CONVERSATION.tools)
    assert (
        '1. Name: get_weather\nDescription: Weather in a city.\nParameters: {"city": {' in system["content"]
    )
    assert history["content"].splitlines() == [
        "**Dialogue Records History**",
        "<user> Rain? </user>",
        "",
        "<think> Two. </think>",
        "<tool_call>",
        '{"name": "get_weather", "parameters": {"city": "Oslo"}}',
        '{"name": "get_weather", "parameters": {"city": "Rome"}}',
        "</tool_call>",
        '<obs> [{"name": "get_weather", "results": {"mm": 3}}, '
        '{"name": "get_weather", "results": "dry"}] </obs>',
    ]


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "string", "description": "Left out."}, "str"),
        ({"type": ["integer", "null"]}, "int|None"),
        ({"type": "string", "enum": ["c", "it's\n", 1]}, "'c'|\"it's\\n\"|1"),
        ({"const": False}, "False"),
        ({"type": "array", "items": {"type": "array", "items": {"type": "number"}}}, "list[list[float]]"),
        ({"type": "array", "prefixItems": [{"type": "number"}, {"type": "boolean"}]}, "list[float, bool]"),
        ({"type": "array", "items": True}, "list"),
        ({"type": "object"}, "dict"),
        ({"properties": {"a b": {"type": "string"}, "c": {}}, "required": ["c"]}, "{'a b'?: str, c: any}"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "str|None"),
        ({"anyOf": [{"properties": {"a": {}}, "required": ["a"]}, {"type": "null"}]}, "{a: any}|None"),
        ({"allOf": [{"properties": {"a": {}}}, {"required": ["a", "b"]}]}, "{a: any, b: any}"),
        ({"type": ["object", "null"], "properties": {"a": {}}}, "{a?: any}|None"),
        ({"type": "string", "anyOf": [{"format": "date"}, {"maxLength": 0}]}, "str"),
        ({"type": "string", "anyOf": [{"const": "a"}, {"const": "b"}]}, "'a'|'b'"),
        (
            {"type": "object", "oneOf": [{"properties": {"k": {"const": n}}} for n in (1, 2)]},
            "{k?: 1}|{k?: 2}",
        ),
        ({"allOf": [{"minimum": 1}, {"type": "integer"}]}, "int"),
        ({"items": {"type": "string"}}, "list[str]"),
        ({"$ref": "other.json"}, "any"),
        (True, "any"),
    ],
)
def test_compact_shows_an_argument_by_its_type(schema, shown):
    tool = Tool("f", "Does\n  things.", {"type": "object", "properties": {"x": schema}, "required": ["x"]})
    assert NOTATIONS["compact"].instructions([tool]).splitlines()[:-1] == [f"Does things. (x: {shown}) => f"]


def test_compact_describes_an_argument_whose_name_is_a_label():
    parameters = {"properties": {"arg_01": {"type": "string", "description": "A\ncity."}}}
    tools = [Tool("Lap Times", "", parameters), Tool("g", "", {"oneOf": [obj({"a": {}}), obj({"b": {}})]})]
    shown = NOTATIONS["compact"].instructions(tools).splitlines()[:-1]
    assert shown == ["(arg_01?: str (A city.)) => 'Lap Times'", "(a?: any, b?: any) => g"]


def test_compact_shows_recursive_types_and_every_branch_of_the_top():
    node = {"properties": {"next": {"$ref": "#/$defs/Node"}}}
    recursive = {"properties": {"head": {"$ref": "#/$defs/Node"}}, "$defs": {"Node": node}}
    union = {"oneOf": [{"properties": {"kind": {"const": kind}}} for kind in "ab"]}
    shown = NOTATIONS["compact"].instructions([Tool("f", "", recursive), Tool("g", "", union)])
    assert shown.splitlines()[:-1] == ["(head?: Node; Node = {next?: Node}) => f", "(kind?: 'a'|'b') => g"]


def test_compact_visits_each_level_once():
    """Twice would take for ever at this depth."""
    schema = {}
    for _ in range(60):
        schema = {"properties": {"a": schema}}
    assert NOTATIONS["compact"].instructions([Tool("f", "", schema)]).count("a?") == 60


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["null", "string"]}, "null", None),
        ({"type": ["null", "string"]}, "None", None),
        ({"type": ["null", "string"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"enum": ["low", None]}, "null", None),
        ({"enum": ["1", "null"]}, "null", "null"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "number"]}, "null", "null"),
        ({"type": ["string", "number"]}, "true", "true"),
        ({"type": ["string", "number"]}, "3", 3),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "null"}}]}, "null", "null"),
        ({"type": "array", "items": {"type": "string"}}, "null", None),
        (True, "false", False),
    ],
)
def test_qwen_xml_reads_a_value_as_its_schema_allows(schema, text, value):
    said = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    (made,) = NOTATIONS["qwen-xml"].parse(said, [Tool("f", "", obj({"x": schema}))]).calls
    assert json.dumps(made.arguments) == json.dumps({"x": value})


@each_notation
def test_results_are_shown_in_the_order_of_their_calls(notation):
    def rendered(order):
        calls = (call("get_weather", city=city) | {"id": city} for city in ("Bern", "Lima", "Oslo"))
        results = ({"role": "tool", "tool_call_id": city, "content": f"{city} is dry"} for city in order)
        made = sample(messages=[user("Rain?"), assistant(*calls), *results])
        return str(notation.render(made.messages, made.tools))

    shown = rendered(["Oslo", "Bern", "Lima"])
    assert shown.index("Bern is dry") < shown.index("Lima is dry") < shown.index("Oslo is dry")
    assert shown == rendered(["Bern", "Lima", "Oslo"])
