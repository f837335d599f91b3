"""What an objective asks of the loop: turns to read, and how to score the readings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from torch import Tensor

from ..core.pairs import Pair
from .reading import Readable, Reading

Metrics = dict[str, float]
Score = Callable[[list[Reading]], tuple[Tensor, Metrics]]
R = TypeVar("R", bound=Readable)


@dataclass(frozen=True)
class Work(Readable):
    score: Score


@dataclass(frozen=True)
class Update:
    """One process's part in one step of the optimizer.

    Losses and metrics are summed over all works and processes, so each comes divided by its global count.
    Works are scored in order: a later one may use what an earlier one read.
    """

    works: list[Work]
    metrics: Metrics = field(default_factory=dict)
    temperature: float = 1.0
    entropy: bool = False


class Objective(Protocol):
    def updates(self, batch: Sequence[Pair], step: int) -> Iterator[Update]:
        """Every process gets the whole batch, and yields as many updates as the others."""


def micro_batches(items: Sequence[R], tokens: int) -> list[list[R]]:
    """Consecutive runs within the budget. An item that passes it alone is never cut."""
    batches: list[list[R]] = []
    room = 0
    for item in items:
        if not batches or item.size > room:
            batches.append([])
            room = tokens
        batches[-1].append(item)
        room -= item.size
    return batches
