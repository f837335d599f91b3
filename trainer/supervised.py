"""Learning from the reference turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.pairs import Pair
from .encoding import Encoder
from .losses import Divergence, consistency_kl
from .processes import Processes
from .reading import Readable, Reading
from .recipe import Recipe
from .work import Metrics, Update, Work


@dataclass(frozen=True)
class Supervised:
    """Cross-entropy, over the batch's tokens. `cipr` adds the rescoring KL, over its turns."""

    recipe: Recipe
    divergence: Divergence
    encoder: Encoder
    processes: Processes

    def updates(self, batch: Sequence[Pair], step: int) -> Iterator[Update]:
        rescoring = self.recipe.method == "cipr" and self.recipe.rescoring > 0
        pairs = [
            [Readable(side, self.encoder.encode(side, rescoring)) for side in self.recipe.sides(pair)]
            for pair in self.processes.share(batch)
        ]
        totals = self.processes.total(
            {
                "targets": sum(turn.targets for sides in pairs for side in sides for turn in side.turns),
                "turns": sum(len(sides[0].turns) for sides in pairs),
            }
        )
        yield Update([work for sides in pairs for work in self._works(sides, totals, rescoring)])

    def _works(self, sides: list[Readable], totals: Metrics, rescoring: bool) -> list[Work]:
        canonical: list[Reading] = []

        def score(readings: list[Reading]) -> tuple[Tensor, Metrics]:
            log_probs = torch.cat([reading.log_probs for reading in readings])
            loss = -log_probs.sum() / totals["targets"]
            metrics = {"cross_entropy": loss.item(), "trained_tokens": len(log_probs)}
            if canonical:
                kl, twin_mass = compare(readings, canonical, self.divergence).sum(0) / totals["turns"]
                loss = loss + self.recipe.rescoring * kl
                metrics |= {"rescoring_kl": kl.item(), "twin_mass": twin_mass.item()}
            elif rescoring:
                canonical.extend(readings)
            return loss, metrics

        return [Work(side.sample, side.turns, score) for side in sides]


def compare(perturbed: Sequence[Reading], canonical: Sequence[Reading], divergence: Divergence) -> Tensor:
    """(turns, 2): each turn's divergence between the sides, and its twin mass."""
    rows = []
    for after, before in zip(perturbed, canonical, strict=True):
        assert after.actions and before.actions
        rows.append(
            torch.stack([consistency_kl(after.actions, before.actions, divergence), after.actions.twin_mass])
        )
    return torch.stack(rows)
