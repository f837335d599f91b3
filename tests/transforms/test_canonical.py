import pytest

from cipr.core import CiprError, read_sample
from cipr.transforms import Canonicalize
from helpers import LABELS, assistant, call, obj, sample, text, tool, user


def canonical(parameters, arguments=None, /, **options):
    tools = [{"name": "book_trip", "description": "Books.", "parameters": parameters}]
    source = read_sample({"messages": [assistant(call("book_trip", **arguments or {}))], "tools": tools})
    result = Canonicalize(**{"arguments": True, "describe": False} | options).apply(source)
    return result.tools[0].parameters, result.messages[0].calls[0].arguments


def test_numbering_restarts_in_each_object_and_keywords_follow():
    stop = obj({"city": {}, "days": {}}, required=["days"], default={"city": "days"})
    schema, arguments = canonical(
        obj({"who": {"enum": ["who"]}, "stops": {"type": "array", "items": stop}}, required=["stops"]),
        {"stops": [{"days": 2, "note": "x"}], "who": "who"},
    )
    renamed = obj({"arg_01": {}, "arg_02": {}}, required=["arg_02"], default={"arg_01": "days"})
    assert schema == obj(
        {"arg_01": {"enum": ["who"]}, "arg_02": {"type": "array", "items": renamed}}, required=["arg_02"]
    )
    assert arguments == {"arg_02": [{"arg_02": 2, "note": "x"}], "arg_01": "who"}


def test_branches_at_one_path_share_a_numbering():
    schema, _ = canonical(
        obj({"pay": {"oneOf": [obj({"kind": {}, "card": {}}), obj({"iban": {}, "kind": {}})]}})
    )
    branches = schema["properties"]["arg_01"]["oneOf"]
    assert [list(branch["properties"]) for branch in branches] == [["arg_01", "arg_02"], ["arg_03", "arg_01"]]


def test_refs_are_inlined_and_a_recursive_part_keeps_its_names():
    definitions = {"Place": obj({"city": {}}), "Node": obj({"next": {"$ref": "#/$defs/Node"}})}
    references = {"to": {"$ref": "#/$defs/Place"}, "route": {"$ref": "#/$defs/Node"}}
    schema, arguments = canonical(
        obj(references) | {"$defs": definitions}, {"to": {"city": "Oslo"}, "route": {"next": {"next": {}}}}
    )
    assert schema["properties"]["arg_01"] == obj({"arg_01": {}})
    assert schema["$defs"] == {"Node": definitions["Node"]}
    assert arguments == {"arg_01": {"arg_01": "Oslo"}, "arg_02": {"next": {"next": {}}}}


def test_only_titles_that_spell_a_name_go():
    properties = {"start_date": {"title": "Start Date"}, "n": {"title": "Party size"}}
    schema, _ = canonical(obj(properties, title="book_tripArguments"))
    assert schema == obj({"arg_01": {}, "arg_02": {"title": "Party size"}})


def test_describe_keeps_the_task_solvable():
    tools = [
        {
            "name": "getHTTPStatus",
            "parameters": obj({"max_age": {}, "url": text("Kept.")}, required=["user_id"]),
        }
    ]
    (described,) = LABELS.apply(read_sample({"messages": [], "tools": tools})).tools
    assert described.description == "get http status"
    descriptions = {key: value["description"] for key, value in described.parameters["properties"].items()}
    assert descriptions == {"arg_01": "max age", "arg_02": "Kept.", "arg_03": "user id"}
    assert (
        Canonicalize(describe=False).apply(read_sample({"messages": [], "tools": tools})).tools[0].description
        == ""
    )


def test_arguments_can_keep_their_names():
    assert canonical(obj({"city": {}}), {"city": 1}, arguments=False) == (obj({"city": {}}), {"city": 1})


@pytest.mark.parametrize(
    ("same_name", "labels"), [("distinct", ["01", "02", "03"]), ("share", ["01", "02", "01"])]
)
def test_a_shared_name_means_the_first_tool_whose_arguments_fit(same_name, labels):
    tools = [tool("find", a=text("A.")), tool("other"), tool("find", x=text("X."), b=text("B."))]
    result = Canonicalize(arguments=True, same_name=same_name).apply(
        sample(tools=tools, messages=[assistant(call("find", b="1"))])
    )
    assert [t.name for t in result.tools] == [f"function_{label}" for label in labels]
    (made,) = result.calls()
    assert (made.name, made.arguments) == (f"function_{labels[2]}", {"arg_02": "1"})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Call get_user, then get_user_id.", "Call function_01, then function_02."),
        ("Not forget_user, get_users, a.get_user or get_user.json", None),
        ("I sort things, and Sort them.", None),
        (
            "Use `sort`, 'sort', \"sort\" or `sort(x)`",
            "Use `function_03`, 'function_03', \"function_03\" or `function_03(x)`",
        ),
        ("math.sum. Or math.sum.all", "function_04. Or math.sum.all"),
        (r'functions.get_user, "a\nget_user"', r'functions.function_01, "a\nfunction_01"'),
        ("list-files, not list-files-all", "function_07, not list-files-all"),
        ("请调用get_user工具", "请调用function_01工具"),
        ("function_01 and function_05", "function_05 and function_05"),
        ("'Lap Times' or Lap Times", "'function_06' or Lap Times"),
    ],
)
def test_mentions(before, after):
    names = ["get_user", "get_user_id", "sort", "math.sum", "function_01", "Lap Times", "list-files"]
    result = LABELS.apply(sample(tools=[tool(name) for name in names], messages=[user(before)]))
    assert result.messages[0].content == (after or before)


@pytest.mark.parametrize("place", ["system", "user", "assistant", "reasoning", "results", "descriptions"])
def test_each_place_of_mentions_can_be_chosen(place):
    messages = [
        {"role": "system", "content": "my_tool"},
        user("my_tool"),
        assistant(call("my_tool"), content="my_tool", reasoning_content="my_tool"),
        {"role": "tool", "name": "my_tool", "content": "my_tool"},
    ]
    result = Canonicalize(mentions=(place,)).apply(
        sample(tools=[tool("my_tool", "my_tool")], messages=messages)
    )
    system, request, turn, outcome = result.messages
    texts = {"system": system.content, "user": request.content, "assistant": turn.content}
    texts |= {
        "reasoning": turn.reasoning,
        "results": outcome.content,
        "descriptions": result.tools[0].description,
    }
    assert texts == dict.fromkeys(texts, "my_tool") | {place: "function_01"}
    assert outcome.name == "function_01"


def test_argument_names_change_in_own_descriptions_and_in_unambiguous_reasoning():
    tools = [
        tool(
            "a",
            "Needs user_id, not zip_code.",
            user_id=text("Id."),
            sort_by={"enum": ["user_age"]},
            user_age=text("x"),
        ),
        tool("b", zip_code=text("Zip."), user_id=text("Id.")),
    ]
    thought = "user_id zip_code user_age"
    messages = [
        user(thought),
        assistant(reasoning_content=thought),
        assistant(call("b"), reasoning_content=thought),
    ]
    result = LABELS.apply(sample(tools=tools, messages=messages))
    assert result.tools[0].description == "Needs arg_01, not zip_code."
    assert result.messages[0].content == thought
    assert [m.reasoning for m in result.messages[1:]] == ["user_id arg_01 user_age", "arg_02 arg_01 user_age"]


def test_undeclared_calls_stay_unless_they_would_be_mistaken():
    result = LABELS.apply(sample(messages=[assistant(call("ghost", city=1), call("get_weather", extra=1))]))
    assert [(c.name, c.arguments) for c in result.calls()] == [
        ("ghost", {"city": 1}),
        ("function_01", {"extra": 1}),
    ]
    for clashing in (call("function_02"), call("get_weather", arg_01=1)):
        with pytest.raises(CiprError, match="would be mistaken"):
            LABELS.apply(sample(messages=[assistant(clashing)]))
