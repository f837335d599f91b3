"""Whatever the schemas and the steps, the stored alignment leads back to the source's calls exactly."""

import json

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cipr.core import Pair, read_sample
from cipr.transforms import AddTwins, Canonicalize, Relabel, ShuffleArguments, ShuffleTools, perturb
from helpers import LABELS, TWINS, assistant, call, context, obj, text, tool, user

TOOL_NAMES = ["get", "get_user", "get_user_by_id", "math.sum", "function_01", "function_02", "function_99"]
TOOL_NAMES += ["Pitstop Summary (v2)", "天气", "type"]
ARGUMENT_NAMES = [
    "type",
    "properties",
    "required",
    "items",
    "description",
    "id",
    "id_list",
    "arg_01",
    "arg_02",
]
ARGUMENT_NAMES += ["a/b~c", "año", "default", "$ref", ""]
VALUES = [{}, [], None, 1.0, 1, True, 1e-12, 2**63, -0.3, "", "naïve 北京 🌧", "get_user", "function_01"]
VALUES += [{"arg_01": {"type": 1}, "id": None}]  # a free-form object, whose keys are data


@st.composite
def schema_and_value(draw, depth=0):
    kind = draw(
        st.sampled_from(
            ["object"]
            if depth == 0
            else ["leaf", "leaf", "object", "array", "anyOf"][: 2 if depth > 2 else 5]
        )
    )
    if kind == "leaf":
        return draw(st.sampled_from([{}, {"description": "Some value."}])), draw(st.sampled_from(VALUES))
    if kind == "array":
        schema, value = draw(schema_and_value(depth + 1))
        return {"type": "array", "items": schema}, [value] * draw(st.integers(0, 2))
    if kind == "anyOf":
        schema, value = draw(schema_and_value(depth + 1))
        return {"anyOf": [schema, {"type": "null"}]}, value
    members = draw(st.dictionaries(st.sampled_from(ARGUMENT_NAMES), schema_and_value(depth + 1), max_size=4))
    used = [key for key in members if draw(st.booleans())]
    schema = obj({key: schema for key, (schema, _) in members.items()}, required=used)
    return schema, {key: members[key][1] for key in used}


@st.composite
def records(draw):
    names = draw(st.lists(st.sampled_from(TOOL_NAMES), min_size=1, max_size=5, unique=True))
    drawn = [(name, *draw(schema_and_value())) for name in names]
    tools = [
        {"name": name, "description": f"Like `{names[0]}`.", "parameters": schema}
        for name, schema, _ in drawn
    ]
    turns = draw(st.lists(st.lists(st.sampled_from(drawn), max_size=3), min_size=1, max_size=2))
    calls = [assistant(*(call(name, **value) for name, _, value in turn)) for turn in turns]
    return {"messages": [user(f"Use `{names[-1]}`."), *calls], "tools": tools}


STEPS = [*TWINS, Relabel(arguments=True), AddTwins(max=1), AddTwins(swap_rate=1), AddTwins(balanced=False)]
OPTIONS = [None, Canonicalize(), LABELS, Canonicalize(arguments=True, describe=False, mentions=())]


def stored_row(record, options, steps, seed):
    source = read_sample(record)
    canonical = options.apply(source) if options else source
    return Pair(canonical, perturb(canonical, steps, context(seed))[0]).to_row()


def calls_in(messages):
    return [c["function"] for message in messages for c in message.get("tool_calls", ())]


def mapped_back(row, side):
    """Uses nothing but the stored columns, as another program would."""

    def restored(value, pointer, originals):
        if isinstance(value, list):
            return [restored(item, pointer, originals) for item in value]
        if not isinstance(value, dict):
            return value
        result = {}
        for key, child in value.items():
            below = f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
            name = originals.get(below, below).rpartition("/")[2].replace("~1", "/").replace("~0", "~")
            result[name] = restored(child, below, originals)
        return result

    for function in calls_in(json.loads(row["messages" if side == "canonical" else "perturbed_messages"])):
        (entry,) = (e for e in row["alignment"] if e["role"] == "same" and e[side] == function["name"])
        originals = {argument[side]: argument["original"] for argument in entry["arguments"]}
        yield {"name": entry["original"], "arguments": restored(function["arguments"], "", originals)}


def assert_round_trip(record, row):
    # Compared as text: to Python, 1 == 1.0 == True.
    expected = json.dumps(calls_in(record["messages"]))
    assert json.dumps(list(mapped_back(row, "canonical"))) == expected
    assert json.dumps(list(mapped_back(row, "perturbed"))) == expected


SWAPPED = {
    "tools": [
        tool("function_02", arg_02=text("One."), arg_01=obj({"type": {}, "properties": {}})),
        tool("function_01", properties=obj({"properties": {}})),
    ],
    "messages": [
        user("Go."),
        assistant(
            call("function_01", properties={"properties": VALUES}),
            call("function_02", arg_01={"properties": 1.0, "type": 2**63}, arg_02="北京"),
        ),
    ],
}


@settings(max_examples=400)
@given(records(), st.sampled_from(OPTIONS), st.lists(st.sampled_from(STEPS), max_size=5), st.integers(0, 999))
@example(SWAPPED, LABELS, STEPS, 0)
@example(SWAPPED, None, [Relabel(arguments=True), ShuffleArguments(), ShuffleTools()], 0)
def test_calls_map_back_exactly(record, options, steps, seed):
    row = stored_row(record, options, steps, seed)
    assert_round_trip(record, row)
    assert Pair.from_row(row).to_row() == row

    tools = {t["function"]["name"]: t["function"] for t in json.loads(row["perturbed_tools"])}
    assert list(tools) == [entry["perturbed"] for entry in row["alignment"]]
    for function in calls_in(json.loads(row["perturbed_messages"])):
        jsonschema.Draft202012Validator(tools[function["name"]]["parameters"]).validate(function["arguments"])


@pytest.mark.parametrize("count", [50, 51, 99, 100, 101, 520])
def test_many_tools_and_arguments(count):
    wide = {f"key_{n}": text("Some key.") for n in range(count)}
    tools = [tool("wide", **wide), *(tool(f"tool_{n}", x=text("Some x.")) for n in range(1, count))]
    calls = [
        call("wide", **dict.fromkeys(wide, "v")),
        call(f"tool_{count - 1}", x="y"),
        call("tool_1", x="z"),
    ]
    record = {"messages": [user("Go."), assistant(*calls)], "tools": tools}

    row = stored_row(record, LABELS, [AddTwins(max=None), *TWINS[1:], Relabel(arguments=True)], 0)

    assert_round_trip(record, row)
    assert json.loads(row["tools"])[0]["function"]["name"] == (
        "function_01" if count < 100 else "function_001"
    )
    labels = {entry["perturbed"] for entry in row["alignment"]}
    assert len(labels) == 2 * count
    assert {len(label) - len("function_") for label in labels} == {len(str(2 * count - 1))}
