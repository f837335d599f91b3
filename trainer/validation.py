"""Measuring a policy on held-out pairs, in the same way whatever it was trained with."""

import statistics
from collections import defaultdict

import torch

from ..core.records import Message
from ..support.console import progress
from .actions import ActionDistribution
from .data import Pairs
from .losses import kl
from .objectives import Metrics, compare
from .policy import Policy


@torch.no_grad()
def validate(policy: Policy, pairs: Pairs) -> Metrics:
    values: dict[str, list[float]] = defaultdict(list)
    with progress("Validating", len(pairs)) as advance:
        for pair in pairs:
            readings = {}
            for name, side in (("canonical", pair.canonical), ("perturbed", pair.perturbed)):
                turns = policy.encoder.encode(side, decisions=True)
                readings[name] = policy.read(side, turns)
                for turn, reading in zip(turns, readings[name], strict=True):
                    assert reading.actions
                    values["loss"] += (-reading.log_probs).tolist()
                    values["gate_accuracy"].append(
                        (reading.actions.gate.argmax() == 0).item() == bool(turn.message.calls)
                    )
                    if turn.message.calls and all(call.target is not None for call in turn.message.calls):
                        values[f"{name}_accuracy"].append(chooses_right(reading.actions, turn.message))
            divergences, twin_masses = compare(readings["perturbed"], readings["canonical"], kl).T.tolist()
            values["rescoring_kl"] += divergences
            values["twin_mass"] += twin_masses
            advance()
    return {name: statistics.fmean(found) for name, found in values.items()}


def chooses_right(actions: ActionDistribution, reference: Message) -> bool:
    """Whether, at every call, the likeliest offered tool is one that the reference has yet to call."""
    names = list(actions.offered)
    likeliest = torch.stack(list(actions.offered.values())).argmax(0).tolist()
    return all(names[best] in {call.name for call in reference.calls[n:]} for n, best in enumerate(likeliest))
