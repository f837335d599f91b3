"""The turns that a perturbation changed, kept for the report."""

import bisect
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from .trials import Question
from .verdicts import Verdict

Side = tuple[Question, Verdict]
Direction = Literal["broke", "fixed", "changed"]

_SHOWN, _FEWEST_OF_A_KIND = 600, 5  # a browser must be able to open the page


class Flip(NamedTuple):
    direction: Direction
    before: Side
    after: Side


class Flips:
    """A few of each perturbation in each direction, drawn by hash, and a count of all."""

    def __init__(self, perturbations: int) -> None:
        self.total = 0
        self._kept: dict[tuple[str, Direction], list[Flip]] = {}
        self._most = max(_FEWEST_OF_A_KIND, _SHOWN // (3 * perturbations))

    def consider(self, before: Side, after: Side) -> None:
        (_, old), (question, new) = before, after
        if not (old.grade and new.grade):
            return
        direction: Direction = "broke" if old.grade.correct else "fixed"
        if old.grade.correct == new.grade.correct:
            if (old.tools, old.arguments) == (new.tools, new.arguments):
                return
            direction = "changed"
        self.total += 1
        kept = self._kept.setdefault((question.perturbation, direction), [])
        bisect.insort(kept, Flip(direction, before, after), key=lambda flip: flip.after[0].key)
        del kept[self._most :]

    def __iter__(self) -> Iterator[Flip]:
        """Those that broke come first."""
        kinds = sorted(self._kept, key=lambda kind: get_args(Direction).index(kind[1]))
        return (flip for kind in kinds for flip in self._kept[kind])
