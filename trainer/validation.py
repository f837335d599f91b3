"""Measuring a policy on held-out pairs, in the same way whatever it was trained with."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from ..core.pairs import Pair
from ..core.records import Message
from ..support.console import progress
from .actions import ActionDistribution
from .losses import kl
from .policy import Policy
from .processes import Processes
from .supervised import compare
from .work import Metrics


def validate(policy: Policy, pairs: Iterable[Pair], processes: Processes) -> Metrics:
    values: dict[str, list[float]] = defaultdict(list)
    own = processes.share(list(pairs))
    with processes.inference(policy.model), progress("Validating", len(own)) as advance:
        for pair in own:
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
    sums, counts = (processes.total({name: f(found) for name, found in values.items()}) for f in (sum, len))
    return {name: sums[name] / counts[name] for name in sums}


def chooses_right(actions: ActionDistribution, reference: Message) -> bool:
    """Whether, at every call, the likeliest offered tool is one that the reference has yet to call."""
    names = list(actions.offered)
    likeliest = torch.stack(list(actions.offered.values())).argmax(0).tolist()
    return all(names[best] in {call.name for call in reference.calls[n:]} for n, best in enumerate(likeliest))
