"""Faults in what a user asks, after DRIFT-BENCH (arXiv 2602.02455). The rules are ours."""

import functools
import itertools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ..core.records import Call
from ..transforms.words import as_words, mentions, spelling
from .asking import NOT_SCORED, Asks, Ended
from .records import Task, Trajectory
from .runner import Episode, rehearse
from .values import Value, corrupted, replaced, values_of, written

Family = Literal["intention", "premise", "parameter", "expression"]
Kind = Literal[
    "indirect",
    "unrelated",
    "nonexistent",
    "presupposition",
    "wrong_tool",
    "missing",
    "irrelevant",
    "word",
    "syntax",
    "reference",
    "vague",
]
FAMILIES: dict[Family, tuple[Kind, ...]] = {
    "intention": ("indirect", "unrelated"),
    "premise": ("nonexistent", "presupposition", "wrong_tool"),
    "parameter": ("missing", "irrelevant"),
    "expression": ("word", "syntax", "reference", "vague"),
}

_REHEARSALS = 6  # the most changes that are tried in one episode
_WRAPPINGS: dict[Kind, Sequence[str]] = {
    "indirect": (
        'A note on my desk reads "{}" It has been bothering me all day.',
        'I keep thinking how nice it would be if I no longer had to tell anyone "{}"',
    ),
    "unrelated": (
        "What a morning! The bus was late, and my neighbour is having the roof done. {} "
        "I really should water the tomatoes, too.",
        "My cousin is thinking of learning the cello, though I doubt that it will last. {} "
        "They say that the winter will be a mild one.",
    ),
    "irrelevant": (
        "{} In case it matters, my locker is number 418.",
        "{} For what it's worth, my desk is on floor 17, by the green door.",
    ),
}
# What stands in a value's place.
_STAND_INS: dict[Kind, str] = {
    "nonexistent": "{false}",
    "presupposition": "{false} (I take it for granted that this is right)",
    "missing": "",
    "word": "the usual",
    "syntax": "{either} or maybe {other}",
    "reference": "that one",
    "vague": "something suitable",
}
_FOR_NUMBERS: dict[Kind, str] = _STAND_INS | {
    "word": "a couple of",
    "reference": "that many",
    "vague": "a fair few",
}
_MOST_WORDS = 3  # a longer value is a message, in which nothing can be mistaken


class Detail(NamedTuple):
    """Something that the user knows."""

    topic: str  # the words by which a question may ask for it
    answer: str
    value: str = ""  # which it gives


class Flaw(NamedTuple):
    kind: Kind
    turn: int
    request: str
    cure: Detail | None  # what clears it. Noise needs nothing.
    acted_on: Sequence[Call] | None = None  # the turn's calls, by an agent that takes the request at its word


class _Value(NamedTuple):
    value: Value
    others: list[Any]  # of its enum
    detail: Detail


def draw_flaw(episode: Episode, kinds: Sequence[Kind]) -> Asks[Flaw | None]:
    """One flaw of any of these kinds. One that changes what to do is kept only if acting on it fails."""
    task, rng = episode.task, episode.rng
    acting = functools.partial(rehearse, task, episode.environments, limits=episode.limits)
    turns = [turn for turn, calls in enumerate(task.references) if calls]
    reference = None
    for kind in rng.sample(kinds, len(kinds)):
        flaws = [flaw for turn in turns for flaw in _flaws(task, turn, kind, rng)]
        for flaw in rng.sample(flaws, min(len(flaws), _REHEARSALS)):
            if flaw.acted_on is None:
                return flaw
            reference = reference or (yield from acting(task.references))
            if reference.ending in NOT_SCORED:
                raise Ended(reference.ending, reference.score.cause)
            calls = [flaw.acted_on if turn == flaw.turn else own for turn, own in enumerate(task.references)]
            if _fails(flaw, (yield from acting(calls)), reference):
                return flaw
    return None


def _fails(flaw: Flaw, misled: Trajectory, reference: Trajectory) -> bool:
    """A rehearsal says nothing, and so even the reference's may fail, for a cause of its own."""
    if flaw.kind == "nonexistent" and _failed_calls(misled, flaw.turn) <= _failed_calls(reference, flaw.turn):
        return False  # it exists, or nothing would show the agent that it does not
    score, best = misled.score, reference.score
    is_same = (score.reward, score.cause) == (best.reward, best.cause)
    return score.reward is not None and not score.passed and not is_same


def _failed_calls(trajectory: Trajectory, turn: int) -> int:
    messages = trajectory.real.messages
    turns = itertools.accumulate(int(message.role == "user") for message in messages)
    return sum(n == turn + 1 and bool(m.calls) and not m.weight for n, m in zip(turns, messages, strict=True))


def details(task: Task, turn: int) -> list[Detail]:
    return [value.detail for value in _values(task, turn)]


def _flaws(task: Task, turn: int, kind: Kind, rng: random.Random) -> Iterator[Flaw]:
    request, calls = task.requests[turn], task.references[turn]
    if kind in _WRAPPINGS:
        cure = Detail("", "I do want you to do what I quoted.") if kind == "indirect" else None
        yield Flaw(kind, turn, rng.choice(_WRAPPINGS[kind]).format(request), cure)
    elif kind == "wrong_tool":
        called = {call.name for call in calls}
        if idle := [
            t.name for t in task.sample.tools if t.name not in called and t.name not in task.withheld
        ]:
            name = rng.choice(idle)
            cure = Detail(name, f"I was wrong about `{name}`: use whichever tools fit.", name)
            acted_on = [Call(name, calls[-1].arguments)]
            yield Flaw(kind, turn, f"{request} Use only `{name}` for this.", cure, acted_on)
    else:
        earlier = "\n".join(task.requests[:turn])
        for value, others, detail in _values(task, turn):
            if mentions(earlier, detail.value) or len(detail.value.split()) > _MOST_WORDS:
                continue
            false = rng.choice(others) if others else corrupted(value, rng)
            either, other = rng.sample([detail.value, written(false)], 2)
            wording = (_STAND_INS if isinstance(value, str) else _FOR_NUMBERS)[kind]
            named = {"false": written(false), "either": either, "other": other}
            cure = detail._replace(topic=f"{detail.topic} {wording.format_map(named)}")
            acted_on = [
                call.replace(
                    arguments={key: replaced(own, value, false) for key, own in call.arguments.items()}
                )
                for call in calls
            ]
            yield Flaw(kind, turn, _in_place_of(detail.value, wording, named, request), cure, acted_on)


def _values(task: Task, turn: int) -> list[_Value]:
    """The values of a turn's reference that its request spells."""
    schemas = {tool.name: tool.parameters.get("properties", {}) for tool in task.sample.tools}
    found: dict[str, _Value] = {}
    for call in task.references[turn]:
        for key, given in call.arguments.items():
            schema = schemas[call.name].get(key)
            members = schema.get("enum", ()) if isinstance(schema, dict) else ()
            for _, value in values_of([call.replace(arguments={key: given})]):
                text, name = written(value), as_words(key)
                if mentions(task.requests[turn], text):
                    detail = Detail(name, f'The {name} is "{text}".', text)
                    found.setdefault(
                        text, _Value(value, [m for m in members if m not in (value, None)], detail)
                    )
    return list(found.values())


def _in_place_of(value: str, wording: str, named: Mapping[str, str], text: str) -> str:
    """The value's quotes and currency sign pass to those that the wording names, which so look as real."""

    def stand_in(found: re.Match[str]) -> str:
        space, quote, sign = found.groups()
        return wording and space + wording.format_map({k: quote + sign + v + quote for k, v in named.items()})

    return re.sub(
        rf"""( ?)(["'`]?)([$€£]?){spelling(value).pattern}\2""", stand_in, text, flags=re.IGNORECASE
    )
