import itertools
import random

import pytest

from cipr.core import Call, CiprError, Message, Tool, grade, read_sample
from cipr.core.grading import grade_picks
from cipr.core.grading.bfcl import read_literal
from cipr.core.linking import link_calls
from cipr.core.records import Answers
from helpers import WEATHER, assistant, call, obj, reply, sample, text, tool, user

OSLO = call("get_weather", city="Oslo")


def crowded():
    source = sample()
    added = [source.tools[0].imitation(role).replace(name=role) for role in ("twin", "decoy")]
    copy = source.tools[0].imitation("duplicate").replace(parameters=obj({}))
    return source.replace(tools=(copy, *added, Tool("distractor", "", {}), *source.tools))


@pytest.mark.parametrize(
    ("made", "failure"),
    [
        (reply(OSLO), None),
        (reply(call("get_weather", city=" OSLO.")), None),
        (None, "malformed_output"),
        (reply(content="It rains."), "no_call"),
        (reply(OSLO, OSLO), "wrong_count"),
        (reply(call("Get_Weather", city="Oslo")), "unknown_tool"),
        *((reply(call(role, city="Oslo")), role) for role in ("twin", "decoy", "distractor")),
        (reply(call("set_timer", minutes=1)), "wrong_tool"),
        (reply(call("get_weather", town="Oslo")), "missing_argument"),
        (reply(call("get_weather", city="Bergen", unit="C")), "extra_argument"),
        (reply(call("get_weather", city=["Oslo"])), "wrong_type"),
        (reply(call("get_weather", city="Bergen")), "wrong_value"),
    ],
)
def test_each_failure_has_one_class_whatever_the_order_of_the_tools(made, failure):
    for tools in (crowded().tools, crowded().tools[::-1]):
        assert grade(crowded().replace(tools=tools), made).failure == failure


def test_every_turn_is_graded_and_malformed_output_never_abstains():
    talk = sample(messages=[user("Hi"), assistant(content="Hello."), user("Oslo?"), assistant(OSLO)])
    assert [grade(talk, made, 0).failure for made in (reply(), reply(OSLO), None)] == [
        None,
        "needless_call",
        "malformed_output",
    ]
    assert grade(talk, reply(OSLO), 1).correct
    with pytest.raises(CiprError, match="no turn 2"):
        grade(talk, reply(), 2)


def test_relevance_takes_any_call_and_answers_bind_only_the_last_turn():
    talk = sample(messages=[user("Oslo?"), assistant(OSLO), user("More"), assistant()]).replace(
        answers=Answers("any")
    )
    anything = reply(call("nothing_like_it"))
    assert [grade(talk, made).failure for made in (anything, reply(), None)] == [
        None,
        "no_call",
        "malformed_output",
    ]
    assert grade(talk, anything, 0).failure == "unknown_tool"


def test_parallel_calls_are_matched_as_trying_every_order_would():
    rng, right = random.Random(0), 0
    for _ in range(400):
        accepted = [rng.sample("abcd", rng.randint(1, 3)) for _ in range(rng.randint(2, 5))]
        answers = Answers("calls", (tuple(Call("get_weather", {"city": each}) for each in accepted),))
        made = rng.choices("abcd", k=len(accepted))
        expected = any(all(map(list.__contains__, accepted, order)) for order in itertools.permutations(made))
        verdict = grade(
            link_calls(sample().replace(answers=answers)), reply(*(call("get_weather", city=c) for c in made))
        )
        assert verdict.failure == (None if expected else "wrong_value")
        right += expected
    assert 100 < right < 300


SCHEMA = {
    "size": {"type": "integer"},
    "unit": text("") | {"default": "cm"},
    "note": text(""),
    "prefix": {"enum": ["m", "M"]},
    "maybe": {"anyOf": [{"type": "null"}, obj({"a": {}, "b": {"default": 3}})]},
    "box": obj({"deep": {"type": "boolean", "default": False}, "tags": {"type": "array"}}),
}


@pytest.mark.parametrize(
    ("reference", "made", "failure"),
    [
        ({"size": 2}, {"size": 2.0}, None),
        ({"size": 1}, {"size": True}, "wrong_type"),
        ({"size": 1}, {"size": "1"}, "wrong_type"),
        ({"size": "10"}, {"size": 10}, None),
        ({"size": "10"}, {"size": "10"}, None),
        ({"size": "10"}, {"size": 11}, "wrong_type"),
        ({"unit": "cm"}, {}, None),
        ({}, {"unit": "cm", "note": None}, None),
        ({}, {"unit": "mm"}, "extra_argument"),
        ({"unit": "mm"}, {}, "missing_argument"),
        ({"unit": "mm"}, {"unit": "cm"}, "wrong_value"),
        ({"note": "April 1, 2024"}, {"note": "april 1 2024"}, None),
        ({"note": "1,000"}, {"note": "1000"}, None),
        ({"note": "3*4"}, {"note": "3/4"}, "wrong_value"),
        ({"note": "rm ./tmp"}, {"note": "rm /tmp"}, "wrong_value"),
        ({"prefix": "m"}, {"prefix": "M"}, "wrong_value"),
        ({"note": None}, {"note": "x"}, "extra_argument"),
        ({"maybe": {"a": 1, "b": 3}}, {"maybe": {"a": 1}}, None),
        ({"note": "-1.5"}, {"note": "15"}, "wrong_value"),
        ({"box": {"tags": ["A  b"]}}, {"box": {"deep": False, "tags": ["a b"]}}, None),
        ({"box": {"tags": [1, 2]}}, {"box": {"tags": [2, 1]}}, "wrong_value"),
        ({"undeclared": 1}, {"undeclared": 1}, None),
    ],
)
def test_a_plain_reference(reference, made, failure):
    tools = [{"name": "f", "parameters": obj(SCHEMA)}]
    source = read_sample({"messages": [user("Go"), assistant(call("f", **reference))], "tools": tools})
    assert grade(source, reply(call("f", **made))).failure == failure


def test_exact_answers_credit_the_alternative_that_gets_furthest():
    tools = [WEATHER, tool("ask", question=text(""))]
    alternatives = ((Call("get_weather", {"city": ["Oslo"]}),), (Call("ask", {"question": []}),))
    source = link_calls(sample(tools=tools).replace(answers=Answers("calls", alternatives, rules="exact")))
    made = [OSLO, call("get_weather", city="oslo"), call("ask", question="Where?"), call("ask")]
    assert [grade(source, reply(each)).failure for each in made] == [
        None,
        "wrong_value",
        None,
        "missing_argument",
    ]


@pytest.mark.parametrize(
    ("written", "declared", "value"),
    [
        ("12", ("java", "long"), "12"),
        ("12L", ("java", "long"), 12),
        ("1e3F", ("java", "float"), 1000.0),
        ("new int[]{1, 2,}", ("java", "Array", "integer"), [1, 2]),
        ("new ArrayList<String>()", ("java", "ArrayList", "String"), []),
        ('new HashMap<>() {{ put("a", 1L); put("b", "x"); }}', ("java", "HashMap"), {"a": 1, "b": "x"}),
        ("12n", ("javascript", "Bigint"), 12),
        ("[[1, 'a'], [true]]", ("javascript", "array", "array"), [[1, "a"], [True]]),
        ("{a: [1, 2], 'b': 'x'}", ("javascript", "dict"), {"a": [1, 2], "b": "x"}),
        ("9" * 5000, ("java", "integer"), "9" * 5000),
    ],
    ids=lambda value: str(value)[:20],
)
def test_source_literals(written, declared, value):
    assert read_literal(written, *declared) == value


def test_odd_values_are_wrong_and_never_raise():
    accepted = {"city": ["", [{"k": [1]}]]}
    answers = Answers(
        "calls",
        ((Call("get_weather", accepted),),),
        types=(Call("get_weather", {"city": ["array", "dict"]}),),
    )
    source = link_calls(sample().replace(answers=answers))
    for value in (["text"], [None], 10**400, {"k": 1}):
        assert not grade(source, Message("assistant", calls=(Call("get_weather", {"city": value}),))).correct


@pytest.mark.parametrize(
    ("picks", "failure"),
    [
        (["get_weather", "set_timer"], None),
        (["set_timer", "set_timer"], None),  # the second is read after the reference's own first call
        (["forecast", "set_timer"], None),
        (["get_weather", "get_weather"], "wrong_tool"),
        (["other", "set_timer"], "unknown_tool"),
    ],
)
def test_a_first_pick_may_come_from_any_accepted_answer(picks, failure):
    made, tools = assistant(OSLO, call("set_timer")), [WEATHER, tool("set_timer"), tool("forecast")]
    source = sample(messages=[user("Go."), made], tools=tools)
    answers = Answers("calls", (source.messages[1].calls, (Call("forecast", {}),)))
    assert grade_picks(link_calls(source.replace(answers=answers)), picks).failure == failure
