"""The figures of a run of episodes. Intervals are of 95%, and take a task's episodes as one cluster."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from ...episodes.asking import NOT_SCORED
from ...episodes.runner import ORIGINAL, Perturbation
from ...support.console import counted
from ...support.tables import Table
from ..statistics import Estimate, Observations, difference, estimate, mean, proportion
from ..summary import percent, words
from .store import FORMAT_VERSION, EpisodesInfo, Outcome

LEGEND = (
    "Percentages, with 95% intervals. A drop is from the original, on the same tasks. "
    "Extra tokens are among the pairs that both pass."
)
Part = Sequence[Outcome]  # the episodes of one perturbation


class Figure(Struct, frozen=True):
    is_share: bool
    episodes: int
    estimate: Estimate


class Line(Struct, frozen=True, kw_only=True):
    """Of a perturbation, or the mean of a group's."""

    name: str
    is_group: bool
    episodes: int  # that were scored
    success: Estimate | None
    reward: Estimate | None  # where some rewards lie between 0 and 1
    pass_k: dict[int, Estimate]  # the chance that k trials all pass, from k = 2
    tokens: float | None  # read and written by the agent, in an episode
    replies: float | None
    original: float | None  # its success on the same tasks
    drop: Estimate | None
    relative_drop: float | None
    extra_tokens: Estimate | None
    against: str | None
    gain: Estimate | None  # over that other perturbation
    figures: dict[str, Figure]
    endings: dict[str, int]
    skipped: int  # episodes to which it could not apply


class EpisodeSummary(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    run: EpisodesInfo
    tasks: int
    lines: list[Line]
    idle: Estimate | None  # the success of an agent that does nothing
    left_out: dict[str, int]  # episodes that failed through no fault of the agent, by cause
    unscorable: int  # that ended, in a task that has no check
    unplayed: int
    cut_off: int  # episodes with such a reply
    malformed: int  # likewise
    collected: int  # conversations in passing.jsonl

    def warnings(self) -> Iterator[str]:
        yield from self.run.warnings()
        for cause, count in list(self.left_out.items())[:5]:
            yield f"Left out, {counted(count, 'episode')}: {cause}"
        if self.unscorable:
            yield f"The environment gave no reward for {counted(self.unscorable, 'episode')}."
        if self.cut_off:
            yield f"In {counted(self.cut_off, 'episode')}, a reply was cut off at --max-new-tokens."
        if self.malformed:
            yield f"In {counted(self.malformed, 'episode')}, a reply could not be parsed."
        if self.unplayed:
            yield f"The run stopped with {counted(self.unplayed, 'episode')} still to play."

    def floor(self) -> str:
        return f"An agent that does nothing scores {percent(self.idle)}." if self.idle else ""

    def tables(self) -> list[Table]:
        own = [line for line in self.lines if not line.is_group]
        is_eventful = any(line.skipped or line.endings.keys() - {"done"} for line in own)
        tables = [
            Table.of("Success", map(_success, self.lines)),
            Table.of("Cost of an episode", (_cost(line) for line in self.lines if line.replies is not None)),
            Table.of("Behaviour", (row for line in self.lines for row in _behaviour(line))),
            Table.of("Endings", map(_endings, own if is_eventful else ())),
        ]
        return [table for table in tables if table.rows]

    def __str__(self) -> str:
        notes = "\n".join(filter(None, [self.floor(), LEGEND, *self.warnings()]))
        return "\n\n".join([*map(str, self.tables()), notes])


def summarize(
    info: EpisodesInfo,
    perturbations: Sequence[Perturbation],
    outcomes: Part,
    idle: Part,
    skipped: Mapping[str, int],
    unplayed: int,
    collected: int,
) -> EpisodeSummary:
    parts: dict[str, list[Outcome]] = {each.name: [] for each in perturbations}
    for outcome in outcomes:
        parts[outcome.perturbation].append(outcome)
    lines, groups = [], defaultdict(list)
    for each in perturbations:
        lines.append(_line(each.name, [each.name], parts, each.against, skipped))
        groups[each.group].append(each.name)
    lines += [_line(name, own, parts, None, skipped) for name, own in groups.items() if name and len(own) > 1]
    left_out = Counter(f"{words(o.ending)} ({o.cause})" for o in outcomes if o.ending in NOT_SCORED)
    return EpisodeSummary(
        run=info,
        tasks=len({outcome.task_id for outcome in outcomes}),
        lines=lines,
        idle=estimate(proportion, _observe([idle], lambda o: o.passed)),
        left_out=dict(left_out.most_common()),
        unscorable=sum(outcome.reward is None for outcome in outcomes) - left_out.total(),
        unplayed=unplayed,
        cut_off=sum(outcome.cut_off > 0 for outcome in outcomes),
        malformed=sum(outcome.malformed > 0 for outcome in outcomes),
        collected=collected,
    )


def _line(
    name: str,
    members: list[str],
    by_name: Mapping[str, Part],
    against: str | None,
    skipped: Mapping[str, int],
) -> Line:
    parts = [by_name[member] for member in members]
    ended = [[outcome for outcome in part if outcome.ending not in NOT_SCORED] for part in parts]

    def paired(other: str | None, value: Callable[[Outcome, Outcome], float | None]) -> list[Observations]:
        others = {(o.task_id, o.trial): o for o in by_name.get(other or "", ()) if o.passed is not None}

        def of_pair(own: Outcome) -> float | None:
            before = others.get((own.task_id, own.trial))
            return value(own, before) if before and before is not own and own.passed is not None else None

        return _observe(parts, of_pair)

    def extra_tokens(own: Outcome, before: Outcome) -> int | None:
        if own.passed and before.passed and own.tokens is not None and before.tokens is not None:
            return own.tokens - before.tokens
        return None

    original = _mean(paired(ORIGINAL, lambda _, before: before.passed))
    drop = estimate(difference, paired(ORIGINAL, lambda own, before: bool(before.passed) - bool(own.passed)))
    is_graded = any(0 < (outcome.reward or 0) < 1 for part in parts for outcome in part)
    trials = max((outcome.trial + 1 for part in parts for outcome in part), default=1)
    return Line(
        name=name,
        is_group=len(members) > 1,
        episodes=sum(outcome.passed is not None for part in parts for outcome in part),
        success=estimate(proportion, _observe(parts, lambda o: o.passed)),
        reward=estimate(proportion, _observe(parts, lambda o: o.reward)) if is_graded else None,
        pass_k={k: proportion(*seen) for k in range(2, trials + 1) if (seen := _all_pass(parts, k))},
        tokens=_mean(_observe(ended, lambda o: o.tokens)),
        replies=_mean(_observe(ended, lambda o: o.replies)),
        original=original,
        drop=drop,
        relative_drop=drop.value / original if drop and original else None,
        extra_tokens=estimate(mean, paired(ORIGINAL, extra_tokens)),
        against=against,
        gain=estimate(difference, paired(against, lambda own, other: bool(own.passed) - bool(other.passed))),
        figures=_figures(ended),
        endings=dict(Counter(outcome.ending for part in parts for outcome in part).most_common()),
        skipped=sum(skipped.get(member, 0) for member in members),
    )


def _observe(parts: Sequence[Part], value: Callable[[Outcome], float | None]) -> list[Observations]:
    observed = ([(o.task_id, float(v)) for o in part if (v := value(o)) is not None] for part in parts)
    return list(filter(None, observed))


def _mean(parts: Sequence[Observations]) -> float | None:
    return fmean(fmean(value for _, value in part) for part in parts) if parts else None


def _all_pass(parts: Sequence[Part], k: int) -> list[Observations]:
    """pass^k (Yao et al., arXiv 2406.12045): C(c, k) / C(n, k) for a task that passes c trials of n."""

    def by_task(part: Part) -> Observations:
        scored = Counter(outcome.task_id for outcome in part if outcome.passed is not None)
        passed = Counter(outcome.task_id for outcome in part if outcome.passed)
        return [(task, math.comb(passed[task], k) / math.comb(n, k)) for task, n in scored.items() if n >= k]

    return list(filter(None, map(by_task, parts)))


def _figures(parts: Sequence[Part]) -> dict[str, Figure]:
    found: dict[str, dict[int, list[tuple[str, float]]]] = defaultdict(lambda: defaultdict(list))
    for number, part in enumerate(parts):
        for outcome in part:
            for name, value in outcome.own_figures().items():
                found[name][number].append((outcome.task_id, value))

    def figure(own: Sequence[Observations]) -> Figure:
        is_share = all(isinstance(value, bool) for part in own for _, value in part)
        return Figure(is_share, sum(map(len, own)), (proportion if is_share else mean)(*own))

    return {name: figure(list(own.values())) for name, own in found.items()}


def _named(line: Line) -> dict[str, str]:
    return {"perturbation": f"{line.name} (mean)" if line.is_group else line.name}


def _success(line: Line) -> dict[str, str]:
    most = max(line.pass_k, default=0)
    return _named(line) | {
        "episodes": f"{line.episodes:,}",
        "success": percent(line.success),
        "reward": percent(line.reward),
        f"pass^{most}": percent(line.pass_k.get(most)),
        "original": _share(line.original),
        "drop": percent(line.drop),
        "relative drop": _share(line.relative_drop),
        "against": line.against or "",
        "gain": percent(line.gain),
    }


def _cost(line: Line) -> dict[str, str]:
    return _named(line) | {
        "replies": f"{line.replies:.1f}",
        "tokens": "" if line.tokens is None else f"{line.tokens:,.0f}",
        "extra tokens": _number(line.extra_tokens, ",.0f"),
    }


def _behaviour(line: Line) -> Iterator[dict[str, str]]:
    for name, figure in line.figures.items():
        value = percent(figure.estimate) if figure.is_share else _number(figure.estimate, ".2f")
        column = "share" if figure.is_share else "mean"
        yield _named(line) | {"figure": words(name), "episodes": f"{figure.episodes:,}", column: value}


def _endings(line: Line) -> dict[str, str]:
    counts = {words(ending): f"{count:,}" for ending, count in line.endings.items()}
    return _named(line) | counts | {"could not apply": f"{line.skipped:,}" if line.skipped else ""}


def _share(value: float | None) -> str:
    return "" if value is None else f"{100 * value:z.1f}"


def _number(each: Estimate | None, form: str) -> str:
    """Where all are equal, the bootstrap has no spread to go by."""
    if not each or math.isclose(each.low, each.high, abs_tol=1e-9):
        return f"{each.value:z{form}}" if each else ""
    return f"{each.value:z{form}} [{each.low:z{form}}, {each.high:z{form}}]"
