"""The action distribution of a turn: whether the model calls, and which tool."""

import math
from collections.abc import Sequence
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


def average(distributions: Sequence[ActionDistribution]) -> ActionDistribution:
    """The mean of their (n + 2,) vectors, from which c and u are recovered."""
    gates = torch.stack([each.gate for each in distributions])
    tools = torch.stack([each.tools.logsumexp(0) - math.log(len(each.tools)) for each in distributions])
    weights = gates[:, 0].log_softmax(0)  # each one's part in the mean probability of a call
    return ActionDistribution(
        gates.logsumexp(0) - math.log(len(gates)),
        (weights[:, None] + tools).logsumexp(0, keepdim=True),
        {},
        weights.exp() @ torch.stack([each.twin_mass for each in distributions]),
    )
