"""The consistency loss of Tajdini, Kaur and Qi (arXiv 2610.20576), as pure functions."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..core.errors import CiprError, explain, suggest
from ..support.plugins import load_object
from .actions import ActionDistribution

# From two tensors of log-probabilities (..., outcomes), perturbed and then canonical, to (...).
Divergence = Callable[[Tensor, Tensor], Tensor]

_LOG_FLOOR = math.log(1e-9)


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def js(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (kl(log_p, log_mean) + kl(log_q, log_mean)) / 2


DIVERGENCES: dict[str, Divergence] = {"kl": kl, "js": js}


def consistency_kl(
    perturbed: ActionDistribution, canonical: ActionDistribution, divergence: Divergence = kl
) -> Tensor:
    """D = KL(Bernoulli(c) ‖ Bernoulli(c₀)) + stopgrad(c) · KL(u ‖ u₀), averaged over the turn's calls.

    The canonical side is a fixed target. Holding c fixed in the second term keeps the model from shrinking
    it by calling less.
    """
    if perturbed.tools.shape != canonical.tools.shape:
        raise CiprError("the two action distributions are not of the same turn of one pair")
    gate, tools = (side.detach().clamp_min(_LOG_FLOOR) for side in (canonical.gate, canonical.tools))
    calls = perturbed.gate[0].detach().exp()
    return divergence(perturbed.gate, gate) + calls * divergence(perturbed.tools, tools).mean()


def load_divergence(name: str) -> Divergence:
    """A built-in divergence, or a user's `file.py:function` once it has passed a trial."""
    if name in DIVERGENCES:
        return DIVERGENCES[name]
    if ":" not in name:
        raise CiprError(f"unknown divergence {name!r}. {suggest(name, (*DIVERGENCES, 'file.py:function'))}")
    divergence: Divergence = load_object(name, Path())
    log_q = torch.arange(6.0).reshape(2, 3).log_softmax(-1)
    try:
        value = divergence(log_q.flip(-1).requires_grad_(), log_q)
    except Exception as error:
        raise CiprError(f"divergence {name}: {explain(error)}") from error
    if not (isinstance(value, Tensor) and value.shape == (2,) and value.requires_grad):
        raise CiprError(
            f"divergence {name} should return a differentiable tensor, reduced over the last dimension only"
        )
    return divergence
