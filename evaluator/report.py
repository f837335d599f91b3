"""`report.html`: the tables, charts, and the turns that a perturbation changed, side by side."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args

from ..core.grading import FAILURES
from ..core.jsontext import Json
from ..support.pages import message_text, render_page, tool_text
from .scoring import Verdict
from .summary import LEGEND, TITLES, Summary, SummaryRow, percent, summary_tables, words

Direction = Literal["broke", "fixed", "changed"]

_SHOWN, _FEWEST_OF_A_KIND = 600, 5  # a browser must be able to open the page
_MOST_TOOLS, _MOST_MESSAGES = 24, 6


class Flip(NamedTuple):
    direction: Direction
    before: Verdict
    after: Verdict


class Flips:
    """A few of each perturbation in each direction, drawn by hash, and a count of all."""

    def __init__(self, perturbations: int) -> None:
        self.total = 0
        self._kept: dict[tuple[str, Direction], list[Flip]] = {}
        self._most = max(_FEWEST_OF_A_KIND, _SHOWN // (3 * perturbations))

    def consider(self, before: Verdict, after: Verdict) -> None:
        if not (before.grade and after.grade):
            return
        direction: Direction = "broke" if before.correct else "fixed"
        if before.correct == after.correct:
            if (before.tools, before.arguments) == (after.tools, after.arguments):
                return
            direction = "changed"
        self.total += 1
        kept = self._kept.setdefault((after.request.perturbation, direction), [])
        bisect.insort(kept, Flip(direction, before, after), key=lambda flip: flip.after.request.key)
        del kept[self._most :]

    def __iter__(self) -> Iterator[Flip]:
        """Those that broke come first."""
        kinds = sorted(self._kept, key=lambda kind: get_args(Direction).index(kind[1]))
        return (flip for kind in kinds for flip in self._kept[kind])


def report_page(summary: Summary, flips: Flips) -> str:
    return render_page(
        __package__,
        {"percent": percent, "words": words},
        run=summary.run,
        warnings=list(summary.warnings()),
        legend=LEGEND,
        skipped=summary.skipped,
        sections=[_section(summary, kind) for kind in summary.measures],
        failure_classes=FAILURES,
        flips=list(map(_flip, flips)),
        all_flips=flips.total,
    )


def _section(summary: Summary, kind: str) -> Json:
    measures = [each for each in summary.measures[kind] if each.turns]
    types = [each for each in measures if each.level == "type"]
    baselines = [each for each in measures if each.level == "overview" and not each.drop]
    overview, *tables = summary_tables(summary, kind)
    return {
        "title": TITLES[kind],
        "overview": overview,
        "tables": tables,
        "chart": _chart(types),
        "failures": baselines + types if kind == "call" else [],
    }


def _chart(types: list[SummaryRow]) -> Json | None:
    """Places along the axis are percentages of its width."""
    drops = sorted(((each.name, each.drop) for each in types if each.drop), key=lambda bar: -bar[1].value)
    if not drops:
        return None
    least, most = min(0, *(drop.low for _, drop in drops)), max(0, *(drop.high for _, drop in drops))
    step = next(step for step in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5) if (most - least) / step <= 8)
    first, last = math.floor(least / step), max(1, math.ceil(most / step))

    def place(value: float) -> float:
        return round(100 * (value / step - first) / (last - first), 2)

    return {
        "ticks": [(place(n * step), round(100 * n * step)) for n in range(first, last + 1)],
        "bars": [
            {
                "name": name,
                "drop": drop,
                "bar": sorted([place(0), place(drop.value)]),
                "interval": [place(drop.low), place(drop.high)],
            }
            for name, drop in drops
        ],
    }


def _flip(flip: Flip) -> Json:
    request = flip.after.request
    text = next((m.content for m in reversed(request.shown.messages) if m.role == "user"), "")
    return {
        "direction": flip.direction,
        "request": request,
        "text": text[:120],
        "sides": [_side(flip.before, flip.after), _side(flip.after, flip.before)],
    }


def _side(verdict: Verdict, other: Verdict) -> Json:
    """As the model saw it. What the other side lacks is marked, and goes first where not all fits."""
    request, opposite = verdict.request, other.request.shown
    shown, sample = request.with_roles, request.sample
    messages = shown.messages[:-1] if request.mode == "choice" else shown.messages
    known: set[Any] = {tool_text(tool) for tool in opposite.tools} | set(map(message_text, opposite.messages))
    called = {tool.origin.position for tool in sample.called_tools()}
    ranked = sorted(
        shown.tools, key=lambda tool: (tool.origin.position not in called, tool_text(tool) in known)
    )
    kept = set(map(id, ranked[:_MOST_TOOLS]))
    return {
        "name": request.perturbation,
        "verdict": verdict,
        "reference": message_text(sample.messages[sample.reference_index(request.turn)].replace(content="")),
        "messages": [
            (m.role, text := message_text(m), text not in known) for m in messages[-_MOST_MESSAGES:]
        ],
        "more_messages": max(0, len(messages) - _MOST_MESSAGES),
        "tools": [(t, tool_text(t)[2], tool_text(t) not in known) for t in shown.tools if id(t) in kept],
        "more_tools": len(shown.tools) - len(kept),
    }
