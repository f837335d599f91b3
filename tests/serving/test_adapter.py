import pytest

import official
from cipr.core import CiprError, Message
from cipr.serving import Adapter
from cipr.transforms import Canonicalize
from helpers import ROOT, TIMER, WEATHER, call, obj, reply, sample, text, tool, user


def plain(message):
    return [(each.name, each.arguments) for each in message.calls]


def exchange(request="Hi", tools=(WEATHER,), **options):
    return Adapter(Canonicalize(arguments=True, **options)).adapt(
        sample(messages=[user(request)], tools=list(tools))
    )


def test_every_bfcl_request_is_shown_as_built_and_its_reference_comes_back():
    for item in official.items().values():
        built = Canonicalize().apply(item.sample)
        adapted = Adapter().adapt(item.sample.replace(messages=item.sample.messages[:-1]))
        assert (adapted.request.messages, adapted.request.tools) == (built.messages[:-1], built.tools)
        assert plain(adapted.restore(built.messages[-1])) == plain(item.sample.messages[-1])


def test_names_come_back_in_nested_arguments_values_and_text():
    rows = {"type": "array", "items": obj({"tool_name": text("")})}
    adapted = exchange(tools=[WEATHER, tool("run_all", jobs=rows, free={"type": "object"})])
    made = reply(call("function_02", arg_01=[{"arg_01": "function_01"}], arg_02={"arg_01": 1}))
    back = adapted.restore(
        made.replace(content="Running function_02.", reasoning="Set arg_02, not function_09.")
    )
    assert plain(back) == [("run_all", {"jobs": [{"tool_name": "get_weather"}], "free": {"arg_01": 1}})]
    assert (back.content, back.reasoning) == ("Running run_all.", "Set free, not function_09.")


def test_a_reply_with_no_call_gets_the_arguments_of_the_tool_that_it_names():
    back = exchange().restore(reply(content="I need arg_01 for function_01."))
    assert back.content == "I need city for get_weather."


def test_or_else_those_of_the_tool_in_its_reasoning_or_of_the_only_one():
    asking = reply(content="Which arg_01?")
    assert exchange().restore(asking).content == "Which city?"
    both = exchange(tools=[WEATHER, TIMER])
    assert both.restore(asking).content == "Which arg_01?"
    assert both.restore(asking.replace(reasoning="Use function_02.")).content == "Which minutes?"


def test_what_was_not_offered_stays_and_nothing_is_lost():
    calls = (
        call("function_07", arg_01=1),
        call("function_01", arg_09=1),
        call("function_01", arg_01=1, city=2),
    )
    assert plain(exchange().restore(reply(*calls))) == [
        ("function_07", {"arg_01": 1}),
        ("get_weather", {"arg_09": 1}),
        ("get_weather", {"city": 1, "city_": 2}),
    ]


def test_a_label_that_the_user_wrote_is_a_value():
    back = exchange("Weather in function_01?").restore(reply(call("function_01", arg_01="function_01")))
    assert plain(back) == [("get_weather", {"city": "function_01"})]


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ("Why is arg_01 unset?", "get_weather, arg_01"),
        ("Why does\nfunction_01 fail?", "function_01, city"),
        ("Why do my_function_01, function_012 and kwarg_01 fail?", "get_weather, city"),
    ],
)
def test_only_a_label_that_the_user_wrote_whole_stays_in_text(asked, said):
    assert exchange(asked).restore(reply(content="function_01, arg_01")).content == said


def test_a_shared_label_means_the_first_tool_with_those_arguments():
    adapted = exchange(tools=[tool("f", a=text("")), tool("f", b=text(""), c=text(""))], same_name="share")
    made = reply(call("function_01", arg_01=1), call("function_01", arg_01=1, arg_02=2))
    assert plain(adapted.restore(made)) == [("f", {"a": 1}), ("f", {"b": 1, "c": 2})]


def test_from_a_saved_model(tmp_path):
    adapter = Adapter.from_model(ROOT / "tests/stored/model-v1")
    assert adapter.adapt(sample()).restore(Message("assistant", "function_02")).content == "set_timer"
    with pytest.raises(CiprError, match=r"has no cipr\.json"):
        Adapter.from_model(tmp_path)
