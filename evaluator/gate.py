"""Whether one arm is worse than another by more than noise: the verdict of `compare`, and its gate.

Names stand in backticks, so that each sentence suits both a terminal and Markdown.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from ..core.grading import Grade
from ..support.console import counted
from .requests import ORIGINAL
from .statistics import Estimate, Observations, difference, largest_drops, samples_needed
from .store import Result, shortfall

Scope = Literal["overall", "interface", "tool"]
Outcome = Literal["worse", "unanswered", "better", "too few", "same"]
Test = tuple[Scope, str, str]  # with its name and its measure

LEVEL = 0.04  # of false alarms: under 5%, as the test is exact only as far as its random draws are
ALL = "all interfaces"
_SMALL = 0.05  # a change in accuracy that users would not want to miss
_HANDICAP = 0.9  # of most tests, in standard errors
_SHAKEN_SAMPLES = 7  # with fewer, a tool would only take from the other tests' level
_STEEP, _STEEP_SAMPLES = 0.5, 3  # a tool that loses this share, and this many, deserves a look
_TOOLS_NAMED = 3
# By whether the turn should call, in the order of `_scores`. One that should not is right if it abstains.
_MEASURES = {True: ("accuracy", "tool selection", "call rate"), False: ("accuracy", "abstaining")}


class Pairing(NamedTuple):
    """One turn's results in the runs of both arms."""

    old: Sequence[Result]
    new: Sequence[Result]


class Change(Struct, frozen=True):
    """One test. Shares run from 0 to 1."""

    scope: Scope
    name: str
    measure: str
    samples: int
    before: float
    after: float
    p_value: float  # of a drop, allowing for all the tests
    is_regression: bool
    instead: str | None = None  # the tool most often picked where this one was lost

    @property
    def is_doubtful(self) -> bool:
        """Whether a tool fell steeply, but on too few samples for that to be more than noise."""
        lost = self.before - self.after
        is_steep = lost >= _STEEP and round(lost * self.samples, 6) >= _STEEP_SAMPLES
        return self.scope == "tool" and is_steep and not self.is_regression

    def __str__(self) -> str:
        place = f"over {ALL}" if self.scope == "overall" and self.name == ALL else f"on {code(self.name)}"
        verb = "fell" if self.after < self.before else "rose"
        course = f"{verb} from {self.before:.1%} to" if self.after != self.before else "stayed at"
        return f"{self.measure} {place} {course} {self.after:.1%}"

    def in_full(self) -> str:
        instead = f", with {code(self.instead)} picked instead" if self.instead else ""
        return f"{self}{instead} ({counted(self.samples, 'sample')}, p = {self.p_value:.2g})"


class Verdict(Struct, frozen=True, kw_only=True):
    arm: str
    against: str
    outcome: Outcome
    changes: list[Change]  # the first is the accuracy on the unperturbed interface
    difference: Estimate  # in that accuracy
    samples_needed: int | None  # where there are too few to tell
    doubt: Change | None  # the tool that they are too few for, unless it is the whole
    gain: Change | None  # what makes it better
    unanswered: str | None  # how many turns and why, where they leave the verdict open
    outdated: list[str]  # what the references need, and only this arm's catalog lacks

    @property
    def passed(self) -> bool:
        return self.outcome not in ("worse", "unanswered")

    def wider_drops(self) -> list[Change]:
        """The regressions that are not of one tool, the overall ones first."""
        drops = (each for each in self.changes if each.is_regression and each.scope != "tool")
        return sorted(drops, key=lambda each: each.scope != "overall")

    def dropped_tools(self) -> list[Change]:
        """The clearest drop of each tool that has one, worst first."""
        drops = (each for each in self.changes if each.scope == "tool" and each.after < each.before)
        clearest: dict[str, Change] = {}
        for each in sorted(drops, key=lambda each: (each.p_value, each.after - each.before)):
            clearest.setdefault(each.name, each)
        return list(clearest.values())

    def __str__(self) -> str:
        arm, against, main = code(self.arm), code(self.against), self.changes[0]
        interval = f"{100 * self.difference.low:+z.1f} to {100 * self.difference.high:+z.1f} points"
        match self.outcome:
            case "worse":
                return f"{arm} is worse than {against}: {'; '.join(self._reasons())}."
            case "unanswered":
                return f"Cannot tell whether {arm} is worse than {against}: {self.unanswered}."
            case "better":
                return f"{arm} is better than {against}: {self.gain}, and nothing fell by more than noise."
            case "too few" if self.doubt:
                return (
                    f"Too few samples to tell whether {arm} is worse than {against}: {self.doubt.in_full()}, "
                    f"and such a drop needs about {self.samples_needed:,} samples of that tool."
                )
            case "too few":
                size = 100 * _size_to_tell(self.difference)
                return (
                    f"Too few samples to tell {arm} from {against}: {main} ({interval}), and a change of "
                    f"{size:.0f} points needs about {self.samples_needed:,} samples, not {main.samples:,}."
                )
        return f"{arm} is no worse than {against}: {main} ({interval}), and nothing fell by more than noise."

    def _reasons(self) -> Iterator[str]:
        if self.outdated:
            yield f"its catalog cannot take some references ({', '.join(map(code, self.outdated))})"
        if wider := self.wider_drops():
            yield wider[0].in_full()
        tools = [code(each.name) for each in self.dropped_tools() if each.is_regression]
        if tools:
            more = f" and {len(tools) - _TOOLS_NAMED:,} more" if len(tools) > _TOOLS_NAMED else ""
            yield f"{', '.join(tools[:_TOOLS_NAMED])}{more} got worse"


class Floor(Struct, frozen=True):
    arm: str
    accuracy: float  # unperturbed, where a turn with no answer is wrong
    least: float

    @classmethod
    def of(cls, arm: str, results: Sequence[Result], least: float) -> "Floor":
        main = _main_interface(results)
        return cls(arm, fmean(bool(each.correct) for each in results if each.perturbation == main), least)

    @property
    def passed(self) -> bool:
        return self.accuracy >= self.least

    def __str__(self) -> str:
        standing = "meets" if self.passed else "is below"
        floor = f"the floor of {self.least:.1%}"
        return f"{code(self.arm)} {standing} {floor}, with an accuracy of {self.accuracy:.1%}."


def judge(
    arm: str,
    against: str,
    pairings: Sequence[Pairing],
    renames: Mapping[str, str],
    outdated: list[str],
    level: float = LEVEL,
) -> Verdict:
    """`renames` leads from the old arm's names of tools to the new arm's."""
    complete = [each for each in pairings if not any(result.error for result in (*each.old, *each.new))]
    family = _Family(complete, renames)
    changes = [
        Change(
            scope,
            name,
            measure,
            len({sample for sample, _, _ in turns}),
            fmean(old for _, old, _ in turns),
            fmean(new for _, _, new in turns),
            p_value,
            p_value <= level,
            family.instead(name) if scope == "tool" else None,
        )
        for ((scope, name, measure), turns), p_value in zip(
            family.turns.items(), family.p_values(), strict=True
        )
    ]
    differences = next(family.differences())
    main, unanswered = difference(differences), None
    outcome: Outcome = "same"
    gain = doubt = needed = None
    if outdated or any(each.is_regression for each in changes):
        outcome = "worse"
    elif len(complete) < len(pairings) and (unanswered := _unanswered(pairings, renames, level)):
        outcome = "unanswered"
    elif doubts := [each for each in zip(changes, family.differences(), strict=True) if each[0].is_doubtful]:
        doubt, own = min(doubts, key=lambda each: (each[0].p_value, each[0].after - each[0].before))
        outcome, needed = "too few", max(samples_needed(own, doubt.before - doubt.after), doubt.samples + 1)
    elif gains := [each for each, p in zip(changes, family.p_values(sign=-1), strict=True) if p <= level]:
        outcome, gain = "better", gains[0]
    elif main.low < -_SMALL or main.value >= _SMALL:
        needed = samples_needed(differences, _size_to_tell(main))
        outcome, needed = ("too few", needed) if needed > changes[0].samples else ("same", None)
    return Verdict(
        arm=arm,
        against=against,
        outcome=outcome,
        changes=changes,
        difference=main,
        samples_needed=needed,
        doubt=doubt,
        gain=gain,
        unanswered=unanswered,
        outdated=outdated,
    )


def _size_to_tell(change: Estimate) -> float:
    return max(_SMALL, abs(change.value))


def _unanswered(pairings: Sequence[Pairing], renames: Mapping[str, str], level: float) -> str | None:
    """Why missing answers leave it open, if they do: they are many, or at their worst would make a drop."""
    errors = (next((r.error for r in (*each.new, *each.old) if r.error), None) for each in pairings)
    causes = Counter(map(code, filter(None, errors)))
    # A few turns that no run can answer, as beyond a model's context, say nothing about a change.
    answered = [each for each in pairings if not all(result.error for result in (*each.old, *each.new))]
    if shortfall(causes, len(pairings), "turn", None) or min(_Family(answered, renames).p_values()) <= level:
        return (
            f"answers are missing for {causes.total():,} of {counted(len(pairings), 'turn')} "
            f"({causes.most_common(1)[0][0]}), and resuming the runs asks them again"
        )
    return None


def _main_interface(results: Iterable[Result]) -> str:
    """A run of release 0.1 may have asked only under canonical names."""
    unperturbed = {each.perturbation for each in results if each.baseline is None}
    return ORIGINAL if ORIGINAL in unperturbed else min(unperturbed)


class _Family:
    """All the tests between two arms. The first is of the accuracy on the unperturbed interface."""

    def __init__(self, pairings: Sequence[Pairing], renames: Mapping[str, str]) -> None:
        self._main, self._renames = _main_interface(each.old[0] for each in pairings), renames
        self._has_others = any(each.old[0].perturbation != self._main for each in pairings)
        runs = zip(*((*each.old, *each.new) for each in pairings), strict=True)
        self._has_tools = all(any(result.expected_tool for result in run) for run in runs)
        self._picks: dict[str, Counter[str]] = defaultdict(Counter)
        self._first_asked: dict[str, str] = {}
        # Each turn's sample, and its score in the old arm and in the new.
        self.turns: dict[Test, list[tuple[str, float, float]]] = defaultdict(list)
        self.turns["overall", self._main, "accuracy"] = []
        for pairing in pairings:
            self._add(pairing)

    def _add(self, pairing: Pairing) -> None:
        turn = pairing.old[0]
        # Equal requests share one answer, and so its luck.
        sample = self._first_asked.setdefault(turn.key, turn.sample_id) if turn.key else turn.sample_id
        old, new = _scores(pairing.old, if_missing=True), _scores(pairing.new, if_missing=False)
        places: list[tuple[Scope, str]] = []
        if turn.perturbation == self._main:
            places.append(("overall", self._main))
        else:
            self.turns["interface", turn.perturbation, "accuracy"].append((sample, old[0], new[0]))
        if self._has_others:
            places.append(("overall", ALL))
        if self._has_tools and (tool := self._tool(pairing)):
            places.append(("tool", tool))
        for (scope, name), (n, measure) in itertools.product(
            places, enumerate(_MEASURES[turn.call_expected])
        ):
            self.turns[scope, name, measure].append((sample, old[n], new[n]))

    def _tool(self, pairing: Pairing) -> str | None:
        """Of several tools that are due, a result names the one at fault. So the worse result decides."""
        old, new = (min(results, key=_progress) for results in pairing)
        if _progress(old) <= _progress(new):
            return old.expected_tool and self._renames.get(old.expected_tool, old.expected_tool)
        if new.expected_tool and new.picked_tool and new.picked_tool != new.expected_tool:
            self._picks[new.expected_tool][new.picked_tool] += 1
        return new.expected_tool

    def instead(self, tool: str) -> str | None:
        return next((name for name, _ in self._picks[tool].most_common(1)), None)

    def differences(self, sign: int = 1) -> Iterator[Observations]:
        return ([(sample, sign * (new - old)) for sample, old, new in own] for own in self.turns.values())

    def p_values(self, sign: int = 1) -> list[float]:
        """Of drops, or with the other `sign` of gains."""
        differences = list(self.differences(sign))
        noise = _changed(differences[0])[0]

        def handicap(test: Test, changes: Observations) -> float:
            """Overall accuracy has none, and nor has a tool with far more changed answers than the rest."""
            (scope, _, measure), (share, samples) = test, _changed(changes)
            is_shaken = share >= noise + _STEEP and samples >= _SHAKEN_SAMPLES
            return 0 if is_shaken or (scope, measure) == ("overall", "accuracy") else _HANDICAP

        return largest_drops(differences, list(map(handicap, self.turns, differences)))


def _changed(changes: Observations) -> tuple[float, int]:
    """The share of the turns, and the number of samples. It is blind to signs, so the test stays exact."""
    by_sample: dict[str, float] = defaultdict(float)
    for sample, change in changes:
        by_sample[sample] += change
    sizes = [abs(change) for change in by_sample.values() if change]
    return sum(sizes) / max(1, len(changes)), len(sizes)


def _progress(result: Result) -> int:
    return Grade(result.failure).progress


def _scores(results: Sequence[Result], if_missing: bool) -> list[float]:
    """The shares of the runs that are right, that get past the choice of tool, and that call.

    A missing answer is given the value that is worst for the new arm.
    """

    def scores(result: Result) -> tuple[bool, ...]:
        if result.correct is None:
            return (if_missing,) * 3
        is_chosen = Grade(result.failure).passed("wrong_tool")
        return result.correct, is_chosen, bool(result.called)

    return [sum(column) / len(results) for column in zip(*map(scores, results), strict=True)]


def code(text: str) -> str:
    """In backticks, where Markdown reads no markup, link or mention."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * (len(fence) > 1)
    return f"{fence}{padding}{' '.join(text.split())}{padding}{fence}"
