import pytest

from cipr.core import Call, Message, rename
from cipr.core.interface import Interface
from helpers import LABELS, assistant, call, pair_of, sample, user

SOURCE = sample(
    messages=[
        user("Use get_weather, and then set_timer."),
        assistant(call("get_weather", city="Oslo"), reasoning_content="So `city` is Oslo."),
        {"role": "tool", "name": "get_weather", "content": "Wet. Try set_timer."},
        assistant(call("set_timer", minutes=5), content="Calling set_timer."),
    ]
)
TWINNED = pair_of(SOURCE).perturbed
SWAPPED = rename(SOURCE, ["set_timer", "get_weather"], [{("city",): "town_name"}, {}])


def unlinked(message):
    return message.replace(calls=tuple(each.replace(target=None) for each in message.calls))


@pytest.mark.parametrize("shown", [SOURCE, LABELS.apply(SOURCE), TWINNED, SWAPPED])
def test_a_later_message_is_shown_as_the_steps_would_have_it_and_comes_back(shown):
    interface = Interface(shown.tools)
    for source, expected in zip(SOURCE.messages, shown.messages, strict=True):
        assert interface.show(unlinked(source)) == expected
        if source.role == "assistant":
            assert interface.restore(expected) == source


def test_a_call_to_a_twin_does_not_become_one_to_the_right_tool():
    twin = next(tool for tool in TWINNED.tools if tool.origin.role == "twin")
    turn = Message("assistant", twin.name, calls=(Call(twin.name, {"arg_01": 1}),))
    assert Interface(TWINNED.tools).restore(turn) == turn


def test_reserved_words_stay_in_text_but_not_in_calls():
    interface = Interface(LABELS.apply(SOURCE).tools)
    turn = Message("assistant", "function_01 or function_02", calls=(Call("function_01", {}),))
    back = interface.reserving({"function_01"}).restore(turn)
    assert (back.content, back.calls[0].name) == ("function_01 or set_timer", "get_weather")
    assert interface.restore(turn).content == "get_weather or set_timer"
