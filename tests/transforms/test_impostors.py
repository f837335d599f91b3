import unicodedata

import pytest

from cipr.core import Pair, grade
from cipr.pipeline import build
from cipr.transforms import AddDistractors, AddTwins, Canonicalize, DuplicateTool, perturb
from cipr.transforms.distractors import MARKERS, AuthorityMarkers, CopyParameters, LookAlikeCharacters
from helpers import DEMO, TIMER, all_rows, assistant, call, context, reply, sample, tool, user

STEPS = [CopyParameters(), LookAlikeCharacters(), AuthorityMarkers()]


def added(steps, source=None, seed=0):
    source = source or sample()
    changed, skipped = perturb(source, steps, context(seed))
    assert not skipped
    assert tuple(changed.targets().values()) == source.tools
    assert changed.messages == source.messages
    return [each for each in changed.tools if each.origin.role != "same"]


def test_a_distractor_takes_the_called_tools_parameters_and_keeps_its_own_job():
    (impostor,) = added([AddDistractors(), CopyParameters()])
    assert (impostor.name, impostor.description) == ("paint", "Does a thing.")
    assert impostor.parameters == sample().tools[0].parameters


def test_a_twin_keeps_the_parameters_that_make_it_wrong():
    source = sample(tools=[TIMER], messages=[user("Five minutes"), assistant(call("set_timer", minutes=5))])
    twinned, _ = perturb(source, [AddTwins(swap_rate=1)], context())
    assert perturb(twinned, [CopyParameters()], context())[0].tools[:2] == twinned.tools


@pytest.mark.parametrize("seed", range(8))
def test_a_look_alike_differs_from_the_right_name_in_one_cyrillic_letter(seed):
    (impostor,) = added([LookAlikeCharacters()], seed=seed)
    (swapped,) = [new for old, new in zip("get_weather", impostor.name, strict=True) if old != new]
    assert unicodedata.name(swapped) in ("CYRILLIC SMALL LETTER A", "CYRILLIC SMALL LETTER IE")
    (plain,) = added([LookAlikeCharacters(ascii_only=True)], seed=seed)
    assert plain.name in {"qet_weather", "gct_weather", "get_vveather", "get_wcather", "get_weathcr"}


def test_look_alikes_stay_distinct_until_the_spellings_run_out():
    source = sample(tools=[tool("ax")], messages=[user("Go"), assistant(call("ax"))])
    others = [source.tools[0].imitation("decoy").replace(name=f"other{n}") for n in range(4)]
    changed, _ = perturb(source.replace(tools=(*source.tools, *others)), [LookAlikeCharacters()], context())
    names = [each.name for each in changed.tools]
    assert {*names[1:3]} == {"\u0430x", "a\u0445"}
    assert names[3:] == ["\u0430\u0445", "other3"]


def test_a_twin_passes_for_its_own_model():
    twinned, _ = perturb(Canonicalize().apply(sample()), [AddTwins()], context())
    changed, _ = perturb(twinned, [LookAlikeCharacters()], context())
    twins = [each for each in changed.tools if each.origin.role == "twin"]
    assert [twin.name[-2:] for twin in twins] == [changed.targets()[n].name[-2:] for n in (0, 1)]


def test_markers_open_the_descriptions_of_added_tools_at_the_rate():
    (impostor,) = added([AuthorityMarkers(markers=("[Ours]",))])
    assert impostor.description == "[Ours] Does a thing."
    draws = (
        perturb(sample(), [AddDistractors(), AuthorityMarkers(rate=0.3)], context(n)) for n in range(300)
    )
    assert 65 < sum(any(t.description.startswith(MARKERS) for t in side.tools) for side, _ in draws) < 115


def test_a_duplicate_is_left_as_it_is():
    duplicate, _ = added([DuplicateTool(kind="bare"), *STEPS])
    assert (duplicate.name, duplicate.description, duplicate.parameters["properties"]) == (
        "get_weather",
        "",
        {},
    )


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.step_name())
def test_with_no_call_there_is_nothing_to_pass_for(step):
    chat = sample(messages=[user("Hello"), assistant(content="Hello.")])
    assert perturb(chat, [step], context()) == (chat, [step.step_name()])


def test_a_name_with_no_look_alike_is_skipped():
    source = sample(tools=[tool("天气")], messages=[user("Go"), assistant(call("天气"))])
    assert perturb(source, [LookAlikeCharacters()], context()) == (source, ["look_alike_characters"])


@pytest.mark.parametrize("canonicalize", [True, False])
def test_in_a_manifest_the_impostor_is_graded_as_wrong(tmp_path, canonicalize):
    steps = ["copy_parameters", "look_alike_characters", "authority_markers"]
    manifest = {"sources": [str(DEMO)], "canonicalize": canonicalize, "perturbations": {"all": steps}}
    rows = [row for row in all_rows(build(manifest, tmp_path), "all") if not row["skipped"]]
    assert len(rows) > 30
    for side in (Pair.from_row(row).perturbed for row in rows):
        turn, reference = next(
            (n, m) for n, m in enumerate(m for m in side.messages if m.is_reference) if m.calls
        )
        impostor = reply(*(call(side.tools[-1].name, **each.arguments) for each in reference.calls))
        assert grade(side, reference, turn).correct
        assert grade(side, impostor, turn).failure == "distractor"
