"""Noticing that a run has diverged, and keeping the weights from before it did."""

import math
from collections.abc import Sequence

import torch

from ..core.pairs import Pair
from .learner import Learner
from .processes import local
from .validation import validate
from .work import Metrics

_PAIRS = 2
_STEPS_BETWEEN = 32


class Watchdog:
    """Reads the cross-entropy of the same few training pairs now and then.

    A step's own loss cannot tell: it varies with the batch, and the KL of a ruined model is zero.
    """

    def __init__(self, learner: Learner, pairs: Sequence[Pair], step: int) -> None:
        self._learner, self._pairs, self._first_step = learner, pairs[:_PAIRS], step
        self._start = self._cross_entropy()
        self._first_reward: float | None = None
        self._weights = [local(parameter).to("cpu", copy=True) for parameter in learner.parameters.values()]
        self.good_step = step

    def is_due(self, step: int) -> bool:
        """Most often early, when harm is likeliest."""
        taken = step - self._first_step
        return taken.bit_count() == 1 or taken % _STEPS_BETWEEN == 0

    def check(self, step: int, metrics: Metrics) -> str | None:
        """What is wrong with the weights after `step`. If nothing is, they become the ones to go back to."""
        now, is_rewarded = self._cross_entropy(), False
        if "reward" in metrics:  # which may rightly lead away from the references
            self._first_reward = metrics["reward"] if self._first_reward is None else self._first_reward
            is_rewarded = metrics["reward"] >= self._first_reward
        if not math.isfinite(now):
            return "the loss is not finite"
        if now > 2 * self._start + 1:
            return None if is_rewarded else f"the cross-entropy rose from {self._start:.2f} to {now:.2f}"
        for copy, parameter in zip(self._weights, self._learner.parameters.values(), strict=True):
            copy.copy_(local(parameter))
        self.good_step = step
        return None

    @torch.no_grad()
    def go_back(self) -> None:
        for copy, parameter in zip(self._weights, self._learner.parameters.values(), strict=True):
            local(parameter).copy_(copy)

    def _cross_entropy(self) -> float:
        return validate(self._learner.policy, self._pairs, self._learner.processes)["loss"]
