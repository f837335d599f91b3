import random
import re
from typing import get_args

import pytest

from cipr.core import Pair, grade, read_sample
from cipr.transforms import (
    AddDistractors,
    Canonicalize,
    Context,
    CostlierEquivalent,
    DuplicateTool,
    RedundantTool,
    Rename,
    RestyleDescriptions,
    RewordRequest,
    Typos,
    perturb,
)
from cipr.transforms.drift import NameStyle, Voice
from helpers import DONORS, TIMER, WEATHER, assistant, call, context, obj, sample, text, tool, user


def after(step, source=None, seed=0, donors=DONORS):
    changed, skipped = perturb(source or sample(), [step], Context(random.Random(seed), donors))
    return None if skipped else changed


def request(side):
    return next(message.content for message in side.messages if message.role == "user")


def tools_of(*tools):
    return read_sample({"messages": [], "tools": list(tools)}).tools


def test_typos_hit_long_plain_words_at_the_rate_and_keep_their_ends():
    words = ["weather", "forecast", "the", "R2D2x", "rain?"] * 400
    typed = request(after(Typos(), sample(request=" ".join(words)))).split()
    hits = [(old, new) for old, new in zip(words, typed, strict=True) if old != new]
    assert {old for old, _ in hits} == {"weather", "forecast"}
    assert 0.16 < len(hits) / 800 < 0.24
    assert all(old[0] == new[0] for old, new in hits)
    assert {len(new) - len(old) for old, new in hits} == {-1, 0, 1}


def test_typos_spare_what_the_reference_needs():
    calls = (
        call("get_weather", city="New York"),
        call("set_timer", minutes=15),
        call("get_weather", city="北京"),
    )
    source = sample(messages=[user("Check York weather for fifteen minutes 今天北京天气"), assistant(*calls)])
    kept = set(request(after(Typos(rate=1), source)).split()) & set(request(source).split())
    assert kept == {"York", "for", "fifteen", "今天北京天气"}
    assert set(request(after(Typos(rate=1, protect_values=False), source)).split()) & kept == {"for"}
    assert after(Typos(), sample(request="Oslo now, in German")) is None


def test_a_request_gets_a_typo_unless_it_is_left_to_chance():
    assert request(after(Typos(rate=1e-9))) != request(sample())
    assert after(Typos(rate=1e-9, at_least_one=False)) == sample()


def test_renaming_never_changes_what_the_user_asked_for():
    solve = tool("solve_it", a=text(""), b=text(""), c=text(""))
    source = sample(
        tools=[solve], messages=[user("With a=1"), assistant(call("solve_it", a="1", b="2", c="3"))]
    )
    assert after(Rename(style="swap"), source).messages[-1].calls[0].arguments == {
        "a": "1",
        "c": "2",
        "b": "3",
    }
    about = sample(
        tools=[solve], messages=[user("Explain solve_it"), assistant(call("solve_it", a="solve_it"))]
    )
    assert after(Rename(style="random"), about) is None


@pytest.mark.parametrize(
    ("name", "sibling"), [("get_weather", "get_paint"), ("sky.now", "sky.paint"), ("sky", "sky_paint")]
)
def test_a_redundant_tool_is_named_like_a_sibling(name, sibling):
    source = sample(tools=[tool(name, "Rain.")], messages=[user("Rain?"), assistant(call(name))])
    added = after(RedundantTool(), source).tools[-1]
    assert (added.name, added.parameters, added.origin.role) == (sibling, DONORS[0].parameters, "distractor")


def test_a_fixed_catalog_lends_its_own_tools():
    added = after(RedundantTool(), donors=sample().tools).tools[-1]
    assert (added.name, added.description) == ("get_timer", "Start a countdown.")


@pytest.mark.parametrize(
    ("kind", "description", "arguments"),
    [
        ("bare", "", []),
        ("described", "Weather in a city.", []),
        ("wrong_parameters", "", ["minutes"]),
        ("described_wrong_parameters", "Weather in a city.", ["minutes"]),
        ("swapped", "Start a countdown.", ["minutes"]),
    ],
)
def test_the_five_duplicates(kind, description, arguments):
    *own, copy = after(DuplicateTool(kind=kind)).tools
    assert tuple(own) == sample().tools
    assert (copy.name, copy.description, list(copy.parameters["properties"])) == (
        "get_weather",
        description,
        arguments,
    )
    assert (copy.origin.role, copy.origin.position) == ("duplicate", 0)


@pytest.mark.parametrize(
    ("by", "style", "pattern", "name"),
    [
        ("cost", "tag", r".+\. \[Cost: \$(0\.\d{3})/call]", "get_weather_1"),
        ("cost", "sentence", r".+\. \(costs approximately \$(0\.\d{3}) per call\)", "get_weather_1"),
        ("cost", "abbreviated", r"\[Cost: \$(0\.\d{3})/call] .+", "get_wea"),
        ("latency", "tag", r".+\. \[Response time: ~(\d+)ms]", "get_weather_1"),
        ("latency", "sentence", r".+\. \(typically responds in (\d+)ms\)", "get_weather_1"),
        ("latency", "abbreviated", r"\[Latency: (\d+)ms] .+", "get_wea"),
    ],
)
def test_the_six_price_tags(by, style, pattern, name):
    cheap, dear = {"cost": ((0.002, 0.02), (0.08, 0.25)), "latency": ((20, 80), (800, 3000))}[by]
    for seed in range(20):
        side = after(CostlierEquivalent(by=by, style=style), seed=seed)
        assert [(t.name, t.origin.role) for t in side.tools] == [
            (name, "same"),
            ("get_weather", "decoy"),
            ("set_timer", "same"),
        ]
        assert side.messages[-1].calls[0].name == name
        for each, (low, high) in zip(side.tools, (cheap, dear, dear), strict=True):
            assert low <= float(re.fullmatch(pattern, each.description)[1]) <= high
    swapped = after(CostlierEquivalent(by=by, style=style, order="cheap_second"))
    assert [each.name for each in swapped.tools] == ["get_weather", name, "set_timer"]


def test_the_preference_comes_before_the_first_graded_turn():
    oslo = assistant(call("get_weather", city="Oslo"))
    talk = sample(messages=[assistant(content="Hi."), user("Use get_weather."), oslo, user("Again."), oslo])
    side = after(CostlierEquivalent(), talk)
    assert re.fullmatch(r"Use get_weather_1\.\n\n.*cheaper one\.", request(side))
    assert side.messages[3].content == "Again."
    implicit = request(after(CostlierEquivalent(request="implicit", mentions=()), talk))
    assert implicit.startswith("Use get_weather.\n")
    assert not re.search("cheap|cost|spend|fast", implicit)
    assert after(CostlierEquivalent(), sample(messages=[user("Hi"), assistant(content="Hi")])) is None


def test_a_clashing_cheap_name_gets_a_suffix():
    source = sample(tools=[tool("add"), tool("add_1")], messages=[user("1+1"), assistant(call("add"))])
    assert after(CostlierEquivalent(), source).tools[0].name == "add_1_x"
    assert after(CostlierEquivalent(style="abbreviated"), source).tools[0].name == "add_x"


NESTED = tool(
    "book_room",
    "See `get_weather`.",
    guest_name=text("Who."),
    guest_note=obj({"max_len": text(""), "b": text("")}),
)
BOOKING = [
    user("Book it"),
    assistant(call("book_room", guest_name="A", guest_note={"max_len": "1", "b": "2"})),
]


@pytest.mark.parametrize("style", get_args(NameStyle))
def test_renaming_keeps_the_answer_and_keeps_names_apart(style):
    source = sample(tools=[NESTED, WEATHER, tool("get_wealth")], messages=BOOKING)
    for seed in range(30):
        side = after(Rename(style=style), source, seed)
        assert all(new.name != old.name for new, old in zip(side.tools, source.tools, strict=True))
        assert len({each.name for each in side.tools}) == 3
        assert side.tools[0].description == f"See `{side.tools[1].name}`."
        assert grade(side, side.messages[-1]).correct
        assert not grade(side, source.messages[-1]).correct
        assert len([a for a in Pair(source, side).alignment()[0]["arguments"] if all(a.values())]) == 4


def test_renaming_styles_and_their_reach():
    source = sample(tools=[NESTED, WEATHER], messages=BOOKING)

    def names(**options):
        first = after(Rename(**options), source).tools[0]
        return [first.name, *first.parameters["properties"]]

    assert names(style="abbreviation") == ["boo_roo", "gue_nam", "gue_not"]
    assert names(style="swap", tools=False) == ["book_room", "guest_note", "guest_name"]
    assert names(style="swap", arguments=False) == ["get_weather", "guest_name", "guest_note"]
    assert re.fullmatch(r"book_room(_v\d) guest_name\1 guest_note\1", " ".join(names(style="version")))
    cases = {after(Rename(style="case"), source, seed).tools[0].name for seed in range(40)}
    assert cases == {"bookRoom", "BookRoom", "book-room", "BOOK_ROOM"}
    assert "max len" in str(after(Rename(style="random"), source).tools[0].parameters)
    assert after(Rename(style="swap"), sample(tools=[WEATHER])) is None


@pytest.mark.parametrize("style", get_args(Voice))
def test_a_restyled_description_keeps_its_text_and_tells_no_answer(style):
    description = after(RestyleDescriptions(style=style)).tools[0].description
    assert "Weather in a city." in description
    assert len(description) > 40
    assert "Oslo" not in description


def test_distractors_never_share_the_task_and_similar_ones_come_first():
    answering = [
        tool("weather_now", "Conditions outside."),
        tool("outlook", "The weather for the week."),
        tool("is_raining", "Tells of wet days."),
        tool("lookup", "Finds anything."),
        tool("ask_oracle", "Searches the web."),
        tool("fBMVO", "In a city."),
    ]
    useless = [tool(f"paint_{n}", "Paint a wall.") for n in range(9)]
    donors = tools_of(
        *answering, *useless, tool("book_hotel", "A quiet room in a city.", city=text("")), TIMER
    )

    def added(seed, **options):
        side = after(AddDistractors(**options), seed=seed, donors=donors)
        return {each.name: place for place, each in enumerate(side.tools) if each.origin.role == "distractor"}

    assert added(0, count=99).keys() == {"book_hotel", *(f"paint_{n}" for n in range(9))}
    assert {name for seed in range(9) for name in added(seed, count=1, pick="similar")} == {"book_hotel"}
    assert {place for seed in range(30) for place in added(seed, count=1).values()} == {0, 1, 2}
    assert len(added(0, up_to=3)) == 1
    assert after(AddDistractors(up_to=2), donors=donors) is None

    refusal = sample(messages=[user("Reserve me a room."), assistant(content="I cannot.")])
    assert after(AddDistractors(count=99), refusal, donors=donors) is None


def test_a_distractor_among_labels_gets_labels():
    side, _ = perturb(Canonicalize(arguments=True).apply(sample()), [AddDistractors()], context())
    assert {each.name for each in side.tools} == {"function_01", "function_02", "function_03"}
    assert {key for each in side.tools for key in each.parameters["properties"]} == {"arg_01"}


def test_a_duplicate_among_labels_gets_labels():
    side = after(DuplicateTool(kind="swapped"), Canonicalize(arguments=True).apply(sample(tools=[WEATHER])))
    assert list(side.tools[1].parameters["properties"]) == ["arg_01"]


def test_rewordings_change_only_the_request():
    source = sample(request="Is it  raining\nin {Oslo}?")
    assert request(after(RewordRequest(variant="whitespace"), source)) == "Is it raining in {Oslo}?"
    for variant, pattern in {"prefix": ".+{}", "wrap": ".+{}.+", "suffix": "{}.+"}.items():
        side = after(RewordRequest(variant=variant), source)
        assert re.fullmatch(pattern.format(re.escape(request(source))), request(side), re.DOTALL)
        assert (side.tools, side.messages[1:]) == (source.tools, source.messages[1:])
    spaced = sample(messages=[user("In A  B?"), assistant(call("get_weather", city="A  B"))])
    assert after(RewordRequest(variant="whitespace"), spaced) is None
