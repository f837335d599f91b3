import pytest

from cipr.core import Call, Message
from cipr.core.ordering import call_order


def message(word):
    """`!ab` makes the calls a and b, `?` is the user, and a letter is that call's result."""
    if word.startswith("!"):
        return Message("assistant", calls=tuple(Call("f", {}, letter) for letter in word[1:]))
    return Message("user") if word == "?" else Message("tool", call_id=word)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("? !abcd d b a c", "? !abcd a b c d"),
        ("!ab b a !ba a b", "!ab a b !ba b a"),  # ids that return in the next turn
        ("!aba a a b", "!aba a b a"),
        ("!ab b ? a", "!ab a ? b"),
        ("!a !b b a", "!a !b a b"),
        ("!ab b !c c a", "!ab b !c a c"),  # no result moves before a turn that has not seen it
        ("x !ab y b a", "x !ab y a b"),
        ("!ab b a b a", "!ab a a b b"),
        ("", ""),
    ],
)
def test_results_change_places_among_themselves(given, shown):
    words = given.split()
    assert [words[place] for place in call_order(list(map(message, words)))] == shown.split()


def test_names_tell_apart_the_results_of_calls_that_share_an_id():
    turn = Message("assistant", calls=tuple(Call(name, {}, "0") for name in "fgfh"))
    results = [Message("tool", name=name, call_id="0") for name in "hffg"]
    assert call_order([turn, *results]) == [0, 2, 4, 3, 1]
