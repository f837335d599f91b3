"""What a run minimises. The loop sees only `Objective`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..core.pairs import Pair
from .losses import Divergence, consistency_kl
from .policy import Policy, Reading
from .recipe import Method

Metrics = dict[str, float]


class Objective(Protocol):
    def losses(self, policy: Policy, batch: Sequence[Pair]) -> Iterator[tuple[Tensor, Metrics]]:
        """Parts whose losses and metrics add up to the batch's. Each is back-propagated before the next."""


@dataclass(frozen=True)
class Supervised:
    """Cross-entropy on the reference turns and, for `cipr`, the rescoring KL between the two sides.

    The first is averaged over the batch's tokens and the second over its turns, so the gradient does not
    depend on how the batch is cut into parts.
    """

    method: Method
    rescoring_weight: float
    divergence: Divergence

    def losses(self, policy: Policy, batch: Sequence[Pair]) -> Iterator[tuple[Tensor, Metrics]]:
        rescoring = self.method == "cipr"
        sides = [
            (pair.canonical,) if self.method == "standard" else (pair.canonical, pair.perturbed)
            for pair in batch
        ]
        encoded = [[(side, policy.encoder.encode(side, rescoring)) for side in pair] for pair in sides]
        targets = sum(turn.targets for pair in encoded for _, turns in pair for turn in turns)
        decisions = sum(len(pair[0][1]) for pair in encoded)

        for pair in encoded:
            canonical: list[Reading] = []
            for side, turns in pair:
                readings = policy.read(side, turns)
                loss = -torch.cat([reading.log_probs for reading in readings]).sum() / targets
                metrics = {
                    "cross_entropy": loss.item(),
                    "trained_tokens": sum(turn.targets for turn in turns),
                }
                if rescoring and canonical:
                    kl, twin_mass = compare(readings, canonical, self.divergence).sum(0) / decisions
                    loss = loss + self.rescoring_weight * kl
                    metrics |= {"rescoring_kl": kl.item(), "twin_mass": twin_mass.item()}
                yield loss, metrics
                canonical = readings


def compare(perturbed: Sequence[Reading], canonical: Sequence[Reading], divergence: Divergence) -> Tensor:
    """(turns, 2): each turn's divergence between the sides, and its twin mass."""
    rows = []
    for after, before in zip(perturbed, canonical, strict=True):
        assert after.actions and before.actions
        rows.append(
            torch.stack([consistency_kl(after.actions, before.actions, divergence), after.actions.twin_mass])
        )
    return torch.stack(rows)
