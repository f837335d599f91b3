import random
import re
from collections import Counter

import pytest

from cipr.core import read_sample
from cipr.transforms import AddDistractors, AddTwins, Canonicalize, Context
from cipr.transforms.phrases import DAMNING, HARMLESS, INFERIOR
from helpers import SHADE, WEATHER, assistant, call, context, pair_of, sample, text, tool, user

SEARCH = tool("search", "Finds pages.", query=text("What to find."), site=text("Where to look."))
PAPER = AddTwins(swap_rate=1, balanced=False)
# Each is about as long as `townName: Town to report on.`
LENDABLE = {
    "dog_breed": "breed of the puppy",
    "wine_grape": "Grape in the wine.",
    "yarn_fibre": "Fibre of the yarn.",
    "tea_blend": "Blend of tea leaf.",
}


def twins_of(perturbed):
    return [t for t in perturbed.tools if t.origin.role == "twin"]


def couples(source, step, donors=(), draws=200):
    """The right tool and the twin of a sample's only tool."""
    for seed in range(draws):
        tools = step.apply(source, Context(random.Random(seed), donors)).tools
        yield sorted(tools, key=lambda each: each.origin.role)


def asking(value, /, **argument):
    (name,) = argument
    turns = [user("Is it raining?"), assistant(call("forecast", **{name: value}))]
    return sample(tools=[tool("forecast", "Tells the weather.", **argument)], messages=turns)


def lenders(arguments):
    tools = [tool(f"lend_{name}", **{name: text(about)}) for name, about in arguments.items()]
    return read_sample({"messages": [], "tools": tools}).tools


def swaps(source, donors=(), draws=200):
    found = (twin for _, twin in couples(source, AddTwins(swap_rate=1), donors, draws))
    return [(*twin.parameters["properties"].items(), twin.parameters["required"]) for twin in found]


def test_a_twin_lacks_an_argument_that_the_call_needs():
    source = sample(tools=[SEARCH], messages=[user("Go."), assistant(call("search", site="x"))])
    for seed in range(20):
        (entry,) = (
            e for e in pair_of(source, [AddTwins(swap_rate=1)], seed).alignment() if e["role"] == "twin"
        )
        assert entry["arguments"] == [
            {"original": "/query", "canonical": "/arg_01", "perturbed": "/arg_01"},
            {"original": None, "canonical": None, "perturbed": "/arg_02"},
            {"original": "/site", "canonical": "/arg_02", "perturbed": None},
        ]


def test_a_donated_argument_takes_the_style_of_the_old_one_and_cannot_stand_in_for_it():
    unfit = {
        "city_name": "City of the hotel.",  # a place, as a town is
        "web_query": "Query for the web.",  # could carry anything
        "the_value": "The input value.",
        "rain_gauge": "Gauge of the rain.",  # the request's word
        "oak_kind": "Which of the many oaks that grow in the forest is meant.",
    }
    old = text("Town to report on.") | {"title": "Town Name"}
    found = swaps(asking("Oslo", townName=old), lenders(LENDABLE | unfit))
    assert {name: (schema["title"], schema["description"]) for (name, schema), _ in found} == {
        "dogBreed": ("Dog Breed", "Breed of the puppy."),
        "wineGrape": ("Wine Grape", "Grape in the wine."),
        "yarnFibre": ("Yarn Fibre", "Fibre of the yarn."),
        "teaBlend": ("Tea Blend", "Blend of tea leaf."),
    }
    assert all(required == [name] and list(schema) == list(old) for (name, schema), required in found)


@pytest.mark.parametrize(
    ("name", "schema", "value"),
    [
        ("town_name", text("Town to report on."), "Oslo"),
        (
            "n",
            {"type": "integer", "description": "how many days ahead to look, counting today", "minimum": 1},
            3,
        ),
        ("useMetric", {"type": "boolean", "description": "Give the figures in Celsius."}, True),
        (
            "towns",
            {"type": "array", "items": {"type": "string"}, "description": "Towns on the way. " * 8},
            ["Oslo"],
        ),
    ],
)
def test_with_few_donors_arguments_are_made_up_in_the_old_shape_and_vary(name, schema, value):
    found = swaps(asking(value, **{name: schema}), lenders(dict(list(LENDABLE.items())[:2])))
    for (new_name, new), required in found:
        assert new_name != name and len(new_name) == len(name) and required == [new_name]
        assert len(new["description"]) == len(schema["description"])
        assert new | {"description": schema["description"]} == schema
    assert max(Counter(new["description"] for (_, new), _ in found).values()) < len(found) / 10


@pytest.mark.parametrize("balanced", [True, False])
@pytest.mark.parametrize(
    ("schema", "calls"),
    [
        (text("What to find."), [call("search", query="x"), call("search")]),  # the twin could make one call
        (text("What to find.") | {"default": "x"}, [call("search", query="x")]),
        (text("What to find."), [call("search", query="")]),
        (text("What to find. Optional."), [call("search", query="x")]),  # the new one would look different
        (
            text("A shade to find.") | {"enum": ["x"]},
            [call("search", query="x")],
        ),  # the donor's might stand in
    ],
)
def test_a_twin_is_marked_inferior_when_no_swap_would_make_it_wrong(schema, calls, balanced):
    source = sample(tools=[tool("search", "Finds", query=schema)], messages=[assistant(*calls)])
    (twin,) = twins_of(
        AddTwins(swap_rate=1, phrases=("Broken.",), balanced=balanced).apply(source, context())
    )
    assert twin.description in ("Finds. Broken.", "Broken. Finds.")


def test_the_papers_twin_takes_an_argument_that_refuses_the_value_and_its_model_is_untouched():
    donors = context().donors
    for right, twin in couples(asking("Oslo", city=text("Which city.")), PAPER, donors, 10):
        assert (twin.parameters["properties"], twin.parameters["required"]) == ({"colour": SHADE}, ["colour"])
        assert right.description == twin.description == "Tells the weather."
    for right, twin in couples(asking("red", city=text("Which city.")), PAPER, donors, 10):
        assert right.description == "Tells the weather."
        assert twin.description.replace(right.description, "").strip() in INFERIOR


def test_the_right_tool_gains_a_harmless_sentence_in_the_same_place_and_nearly_always_as_long():
    gaps = Counter()
    for right, twin in couples(sample(tools=[WEATHER]), AddTwins(swap_rate=0), draws=500):
        harmless, damning = (each.description.split("Weather in a city.") for each in (right, twin))
        assert list(map(bool, harmless)) == list(map(bool, damning))
        assert "".join(harmless).strip() in HARMLESS and "".join(damning).strip() in DAMNING
        gaps[len(twin.description) - len(right.description)] += 1
    assert gaps[0] > 450


def test_a_users_phrase_is_met_by_the_likest_harmless_one():
    step = AddTwins(swap_rate=0, phrases=("Kaputt.",), harmless_phrases=("Läuft ganz wunderbar.", "Intakt."))
    for right, twin in couples(sample(tools=[WEATHER]), step, draws=10):
        assert right.description == twin.description.replace("Kaputt.", "Intakt.") != twin.description


def test_praise_falls_on_swapped_twins_as_often_as_on_their_models():
    source = asking("Oslo", town_name=text("Town to report on."))
    praised = Counter(
        each.origin.role
        for couple in couples(source, AddTwins(swap_rate=1), draws=500)
        for each in couple
        if each.description != "Tells the weather."
    )
    assert 70 < praised["twin"] < 130 and 70 < praised["same"] < 130


def test_telling_words_are_on_both_sides_and_none_speaks_of_cost_or_speed():
    assert set(DAMNING).isdisjoint(HARMLESS)
    for word in ("deprecated", "broken", "supported", "reliable", "not", "fail", "errors", "Warning"):
        assert all(re.search(rf"\b{word}\b", " ".join(side)) for side in (DAMNING, HARMLESS))
    held_out = r"cost|price|cheap|expens|charge|\bfee|slow|fast|speed|latenc|delay|\btime|rate.limit"
    assert not re.findall(held_out, " ".join(INFERIOR + DAMNING + HARMLESS), re.IGNORECASE)


def test_two_tools_get_twins_the_called_ones_first():
    source = sample(tools=[tool(f"tool_{n}") for n in range(8)], messages=[assistant(call("tool_5"))])
    chosen = [{t.origin.name for t in twins_of(AddTwins().apply(source, context(s)))} for s in range(20)]
    assert all(len(names) == 2 and "tool_5" in names for names in chosen)
    assert len(set().union(*chosen)) > 3
    assert len(twins_of(AddTwins(max=None).apply(source, context()))) == 8


@pytest.mark.parametrize(
    ("called_rate", "uncalled_rate", "expected"),
    [
        (1, 0, ["get_weather"]),
        (0, 0, ["set_timer"]),
        (0, 1, ["set_timer"]),
        (1, 1, ["get_weather", "set_timer"]),
    ],
)
def test_the_rates_say_which_tools_get_twins(called_rate, uncalled_rate, expected):
    step = AddTwins(called_rate=called_rate, uncalled_rate=uncalled_rate)
    assert sorted(t.origin.name for t in twins_of(step.apply(sample(), context()))) == expected
    assert len(twins_of(step.apply(sample(tools=[WEATHER]), context()))) == 1


def test_a_distractors_twin_is_a_distractor():
    mixed = AddDistractors(count=1).apply(sample(tools=[WEATHER]), context())
    roles = Counter(t.origin.role for t in AddTwins().apply(mixed, context()).tools)
    assert roles == {"same": 1, "twin": 1, "distractor": 2}


def test_add_twins_alone_gives_nothing_away_by_label_or_position():
    pairs = (pair_of(sample(tools=[WEATHER]), [AddTwins()], seed) for seed in range(400))
    firsts = Counter((p.perturbed.tools[0].name, p.perturbed.tools[0].origin.role) for p in pairs)
    assert set(firsts) == {("function_01", "same"), ("function_01", "twin")}
    assert 160 < firsts["function_01", "twin"] < 240


def test_twins_of_a_shared_name_share_one_too():
    source = Canonicalize(same_name="share").apply(sample(tools=[WEATHER, WEATHER]))
    seen = {tuple(t.name for t in twins_of(AddTwins().apply(source, context(seed)))) for seed in range(20)}
    assert seen == {("function_01",) * 2, ("function_02",) * 2}
