import re
from collections import Counter

import pytest

from cipr.core import CiprError, Tool
from cipr.transforms import AddTwins, Canonicalize, Relabel, ShuffleArguments, ShuffleTools, Step, perturb
from cipr.transforms.twins import INFERIOR
from helpers import SHADE, TWINS, WEATHER, assistant, call, context, pair_of, sample, text, tool, user

SEARCH = tool("search", "Finds pages.", query=text("What to find."), site=text("Where to look."))


def twins_of(perturbed):
    return [t for t in perturbed.tools if t.origin.role == "twin"]


def test_a_twin_lacks_an_argument_that_the_call_needs():
    source = sample(tools=[SEARCH], messages=[user("Go."), assistant(call("search", site="x"))])
    for seed in range(20):
        pair = pair_of(source, [AddTwins(swap_rate=1)], seed)
        (entry,) = (e for e in pair.alignment() if e["role"] == "twin")
        assert entry["arguments"] == [
            {"original": "/query", "canonical": "/arg_01", "perturbed": "/arg_01"},
            {"original": None, "canonical": None, "perturbed": "/arg_02"},
            {"original": "/site", "canonical": "/arg_02", "perturbed": None},
        ]
        assert twins_of(pair.perturbed)[0].parameters["properties"]["arg_02"] == SHADE


def test_with_real_names_the_donated_argument_brings_its_own():
    (twin,) = twins_of(AddTwins(swap_rate=1).apply(sample(tools=[WEATHER]), context()))
    assert (list(twin.parameters["properties"]), twin.parameters["required"]) == (["colour"], ["colour"])


@pytest.mark.parametrize(
    ("schema", "calls"),
    [
        (text("What to find."), [call("search", query="x"), call("search")]),  # the twin could make one call
        (text("What to find.") | {"default": "x"}, [call("search", query="x")]),
        (text("What to find."), [call("search", query="")]),
        (text("What to find."), [call("search", query="red")]),  # the donor's argument takes the value
        (text("What to find. Optional."), [call("search", query="x")]),  # the donor's would look different
        (text("A shade to find."), [call("search", query="x")]),  # the donor's argument might stand in
    ],
)
def test_a_twin_is_marked_inferior_when_no_swap_would_make_it_wrong(schema, calls):
    source = sample(tools=[tool("search", "Finds", query=schema)], messages=[assistant(*calls)])
    (twin,) = twins_of(AddTwins(swap_rate=1, phrases=("Broken.",)).apply(source, context()))
    assert twin.description in ("Finds. Broken.", "Broken. Finds.")


def test_inferior_phrases_say_nothing_of_cost_or_speed():
    held_out = r"cost|price|cheap|expens|charge|\bfee|slow|fast|speed|latenc|delay|\btime|rate.limit"
    assert [phrase for phrase in INFERIOR if re.search(held_out, phrase, re.IGNORECASE)] == []


def test_max_twins_the_called_tools_first():
    tools = [tool(f"tool_{n}") for n in range(8)]
    source = sample(tools=tools, messages=[assistant(call("tool_5"))])
    chosen = [{t.origin.name for t in twins_of(AddTwins(max=2).apply(source, context(s)))} for s in range(20)]
    assert all(len(names) == 2 and "tool_5" in names for names in chosen)
    assert len(set().union(*chosen)) > 3


def test_add_twins_alone_gives_nothing_away_by_label_or_position():
    pairs = (pair_of(sample(tools=[WEATHER]), [AddTwins()], seed) for seed in range(400))
    firsts = Counter((p.perturbed.tools[0].name, p.perturbed.tools[0].origin.role) for p in pairs)
    assert set(firsts) == {("function_01", "same"), ("function_01", "twin")}
    assert 160 < firsts["function_01", "twin"] < 240


def test_twins_of_a_shared_name_share_one_too():
    source = Canonicalize(same_name="share").apply(sample(tools=[WEATHER, WEATHER]))
    seen = {tuple(t.name for t in twins_of(AddTwins().apply(source, context(seed)))) for seed in range(20)}
    assert seen == {("function_01",) * 2, ("function_02",) * 2}


def test_every_reference_follows_the_right_tool():
    messages = [
        user("Try get_weather."),
        assistant(call("get_weather", city="Oslo"), reasoning_content="get_weather needs `city`"),
        {"role": "tool", "name": "get_weather", "content": "get_weather says rain"},
    ]
    source = sample(
        tools=[tool("get_weather", "get_weather takes `city`.", city=text("Where."))], messages=messages
    )
    for seed in range(10):
        perturbed = pair_of(source, [*TWINS, Relabel(arguments=True)], seed).perturbed
        (right,) = perturbed.targets().values()
        (key,) = right.parameters["properties"]
        request, turn, result = perturbed.messages
        assert (request.content, turn.reasoning) == (f"Try {right.name}.", f"{right.name} needs `{key}`")
        assert (result.name, result.content) == (right.name, f"{right.name} says rain")
        assert all(f"{t.name} takes `{key}`." in t.description for t in perturbed.tools)


def test_relabel_avoids_the_name_of_an_undeclared_call():
    ghosts = [call(f"function_{n:02d}") for n in range(98)]
    relabelled = Relabel().apply(sample(messages=[assistant(*ghosts)]), context())
    assert {t.name for t in relabelled.tools} == {"function_98", "function_99"}


def test_shuffles_reach_every_order():
    source = sample(tools=[SEARCH, WEATHER])
    shuffled = [perturb(source, [ShuffleTools(), ShuffleArguments()], context(s))[0] for s in range(40)]
    orders = {tuple(key for t in s.tools for key in t.parameters["properties"]) for s in shuffled}
    assert len(orders) == 4
    assert source == sample(tools=[SEARCH, WEATHER])


def test_a_step_that_cannot_apply_is_named():
    source = sample(tools=[])
    assert perturb(source, TWINS, context()) == (
        source,
        ["add_twins", "relabel", "shuffle_tools", "shuffle_arguments"],
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.replace(tools=s.tools[1:]), "removed or rebuilt"),
        (lambda s: s.replace(tools=s.tools * 2), "offered twice"),
        (lambda s: s.replace(tools=tuple(t.replace(name=t.name + "x") for t in s.tools)), "cipr.core.rename"),
        (lambda s: s.replace(tools=(*s.tools, s.tools[0].imitation("twin"))), "name of a right tool"),
        (lambda s: s.replace(messages=s.messages[:1]), "no longer call the same"),
        (lambda s: s.tools, "returned tuple"),
        (lambda s: s.tools[0].parameters.update(title="x"), "in place"),
        (lambda s: 1 / 0, r"ZeroDivisionError.*test_steps.py, line \d+"),
    ],
)
def test_a_step_that_would_break_the_alignment_is_refused(change, message):
    class Faulty(Step):
        def apply(self, sample, context):
            return change(sample)

    with pytest.raises(CiprError, match=f"step faulty: .*{message}"):
        perturb(sample(), [Faulty()], context())


def test_a_new_tool_is_a_distractor_with_no_extra_code():
    class AddNoise(Step):
        def apply(self, sample, context):
            return sample.replace(tools=(Tool("noise", "Hums.", {"properties": {"x": {}}}), *sample.tools))

    entry = pair_of(sample(), [AddNoise(), Relabel()]).alignment()[0]
    assert (entry["role"], entry["original"], entry["canonical_index"]) == ("distractor", None, None)
    assert entry["arguments"] == [{"original": None, "canonical": None, "perturbed": "/x"}]
