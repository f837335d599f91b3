"""Losses, as pure functions. The consistency loss is that of Tajdini, Kaur and Qi (arXiv 2610.20576)."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..core.errors import CiprError, explain
from ..support.imports import load_function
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


def clipped_surrogate(
    log_probs: Tensor, old: Tensor, advantages: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss for each token, and whether it was clipped. All are (tokens,)."""
    ratio = (log_probs - old).exp()
    plain, bounded = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return torch.where(bounded > plain, bounded, plain), bounded > plain


def reference_kl(log_probs: Tensor, reference: Tensor) -> Tensor:
    """(tokens,): GRPO's estimate of the KL from the reference, which is never negative."""
    return (reference - log_probs).exp() - (reference - log_probs) - 1


def load_divergence(name: str) -> Divergence:
    """A built-in divergence, or a user's `file.py:function`, once it has passed a trial."""
    divergence = load_function("divergence", name, DIVERGENCES, Path())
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
