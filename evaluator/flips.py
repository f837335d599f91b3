"""The turns that a perturbation changed, kept for the report."""

from collections import Counter
from typing import Literal, NamedTuple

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
    """The first few of each perturbation in each direction, and a count of all."""

    def __init__(self, perturbations: int) -> None:
        self.kept: list[Flip] = []
        self.counts: Counter[tuple[str, Direction]] = Counter()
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
        self.counts[question.perturbation, direction] += 1
        if self.counts[question.perturbation, direction] <= self._most:
            self.kept.append(Flip(direction, before, after))
