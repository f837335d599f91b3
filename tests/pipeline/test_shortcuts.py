"""What a model could learn from a default build in place of reading."""

import json
import re
from collections import Counter, defaultdict

import pytest

from cipr.core import Pair
from cipr.pipeline import build
from helpers import all_rows, assistant, build_records, call, record, text, tool, user

SYNTHETIC = {"sources": [{"synthetic": {"samples": 700}}]}
PAPER = {"perturbations": {"twins": [{"add_twins": {"balanced": False}}, "relabel", "shuffle_tools"]}}


def perturbed(dataset):
    return [Pair.from_row(row).perturbed for row in all_rows(dataset)]


def shape(offered, place):
    schema = json.dumps(offered.parameters)
    return {
        "place": place,
        "label": int(offered.name[-2:]),
        "description": len(offered.description),
        "punctuation": len(re.findall(r"[^\w\s]", offered.description)),
        "schema": len(schema),
        "names": len("".join(offered.parameters["properties"])),
        **{word: schema.count(word) for word in ('"string"', '"integer"', '"enum"', '"default"', '."')},
    }


def best_blind_score(samples):
    """For each feature, learn on half of the couples which gaps mean a twin, and test on the others."""
    gaps = []
    for each in samples:
        shapes = {(t.origin.role, t.origin.position): shape(t, n) for n, t in enumerate(each.tools)}
        twins = (
            (own, shapes["same", position]) for (role, position), own in shapes.items() if role == "twin"
        )
        gaps += [{key: twin[key] - right[key] for key in twin} for twin, right in twins]

    def score(key, seen_as):
        votes = Counter(seen_as(gap[key]) for gap in gaps[: len(gaps) // 2])
        leads = [votes[seen_as(gap[key])] - votes[seen_as(-gap[key])] for gap in gaps[len(gaps) // 2 :]]
        return sum((lead > 0) + (lead == 0) / 2 for lead in leads) / len(leads)

    return max(score(key, seen_as) for key in gaps[0] for seen_as in (int, lambda gap: (gap > 0) - (gap < 0)))


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return perturbed(build(SYNTHETIC, tmp_path_factory.mktemp("default")))


def test_shape_does_not_tell_a_twin_as_it_tells_the_papers(default, tmp_path):
    assert best_blind_score(default) < 0.57
    assert best_blind_score(perturbed(build(SYNTHETIC | {"version": 1}, tmp_path / "labels"))) < 0.57
    assert best_blind_score(perturbed(build(SYNTHETIC | PAPER, tmp_path / "paper"))) > 0.65


def test_nor_does_it_with_one_small_catalog(tmp_path):
    assert best_blind_score(perturbed(build_records(tmp_path, [record()], variants=700))) < 0.57


def test_little_is_added_and_a_look_alike_does_not_mark_the_tool_to_call(default):
    kinds, distractors = Counter(), []
    for each in default:
        twinned = {t.origin.position for t in each.tools if t.origin.role == "twin"}
        called = {t.origin.position for t in each.called_tools()}
        assert len(twinned) <= 2
        distractors.append(sum(t.origin.role == "distractor" for t in each.tools))
        kinds[bool(twinned & called), bool(twinned - called)] += bool(called)
    assert kinds[True, False] > kinds[True, True] > kinds[False, True] > 30 and kinds[False, False] > 5
    assert 0.7 < sum(distractors) / len(default) < 1.5 and distractors.count(0) > len(default) / 4


def test_a_request_that_gets_no_call_gains_no_tool_that_might_serve_it(tmp_path):
    heater = tool("set_thermostat", "Sets the indoor temperature.")
    asked = [user("Rain?"), assistant(call("get_weather", city="Oslo"))]
    refused = [user("I am freezing."), assistant(content="I cannot help with that.")]
    records = [record(messages=turns) for turns in (asked, refused, refused + asked)]
    (tmp_path / "pool.json").write_text(json.dumps([heater]))
    rows = all_rows(build_records(tmp_path, records, donors=[str(tmp_path / "pool.json")], variants=20))
    assert {row["sample_id"] for row in rows if "indoor" in row["perturbed_tools"]} == {"in:1"}


def test_a_large_catalog_gains_two_tools_at_most_and_no_step_counts_as_skipped(tmp_path):
    tools = [tool(f"job_{n}", f"Runs job {n}.", size=text("How big it is.")) for n in range(30)]
    turns = [user("Go."), assistant(*(call(f"job_{n}", size="big") for n in range(5)))]
    rows = all_rows(build_records(tmp_path, [record(tools=tools, messages=turns), record()], variants=20))
    assert max(len(row["alignment"]) for row in rows) == 32
    assert not any(row["skipped"] for row in rows)


@pytest.mark.parametrize(("split_by", "has_catalog"), [("tool", False), ("tool", True), ("request", False)])
def test_each_split_lends_to_itself_and_none_to_training(tmp_path, split_by, has_catalog):
    words = [
        "".join(letters) for letters in zip("bcdfghjklm" * 6, "aeiouy" * 10, "nprstvwxz" * 7, strict=False)
    ]
    words = sorted(set(words))
    tools = [tool(word, f"<{word}>", **{word: text(f"<{word}> {word}q")}) for word in words]
    records = [
        record(tools=[each], messages=[user(word), assistant(call(word, **{word: "x"}))])
        for word, each in zip(words, tools, strict=True)
    ]
    (tmp_path / "pool.json").write_text(json.dumps(tools))
    splits, donors = (
        {"train": 0.5, "validation": 0.25, "test": 0.25},
        [str(tmp_path / "pool.json")] * has_catalog,
    )
    dataset = build_records(tmp_path, records, splits=splits, split_by=split_by, donors=donors, variants=3)

    own, borrowed = defaultdict(set), defaultdict(set)
    for split in splits:
        for row in dataset.rows("twins", split):
            (word,) = set(re.findall(r"<(\w+)>", row["tools"]))
            own[split].add(word)
            borrowed[split] |= set(re.findall(r"<(\w+)>", row["perturbed_tools"])) - {word}
    for split in splits:
        allowed = own[split] | (own["train"] if split_by == "request" else set())
        assert len(borrowed[split]) > 5 and borrowed[split] <= allowed
