"""The action distribution of a turn: whether the model calls, and which tool."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.records import Sample
from .choices import NEVER
from .encoding import offered_names


@dataclass(frozen=True)
class ActionDistribution:
    """Log-probabilities in float32. `tools` means the same on both sides of a pair."""

    gate: Tensor  # (2,): c, of opening a call, and 1 - c
    tools: Tensor  # (calls, n + 1): u, of each canonical tool given a call, and last of anything else
    offered: dict[str, Tensor]  # (calls,) for each name on offer, twins included
    twin_mass: Tensor  # (): the probability of a twin given a call, averaged over the calls

    def probabilities(self) -> Tensor:
        """(n + 2,): c·u for each canonical tool, c·u_other, and 1 - c, averaged over the calls."""
        call, no_call = self.gate.exp()
        return torch.cat([call * self.tools.exp().mean(0), no_call[None]])


def fold(sample: Sample, gate: Tensor, names: Tensor) -> ActionDistribution:
    """Fold (calls, offered names + 1) through the alignment: twins and undeclared names become "other"."""
    columns = {name: column for column, name in enumerate(offered_names(sample))}
    rest = dict(columns)
    # The first bearer of a shared name takes its mass, and later ones a column of zero probability.
    same = sorted(sample.targets().values(), key=lambda tool: tool.origin.position or 0)
    own = [rest.pop(tool.name, len(columns) + 1) for tool in same]
    twins = sorted({rest[t.name] for t in sample.tools if t.origin.role == "twin" and t.name in rest})

    padded = torch.nn.functional.pad(names, (0, 1), value=NEVER)
    other = names[:, [*rest.values(), len(columns)]].logsumexp(1, keepdim=True)
    return ActionDistribution(
        gate,
        torch.cat([padded[:, own], other], dim=1),
        {name: names[:, column] for name, column in columns.items()},
        names[:, twins].exp().sum(1).mean(),
    )
