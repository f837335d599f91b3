"""Noticing that a run has diverged, and keeping the weights from before it did."""

import math
from collections.abc import Sequence
from statistics import fmean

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
        self._start = self._lowest = self._cross_entropy()
        self._rewards: list[float] = []
        self._weights = [local(parameter).to("cpu", copy=True) for parameter in learner.parameters.values()]
        self.good_step = step

    def watch(self, step: int, metrics: Metrics, now: bool) -> str | None:
        """What is wrong with the weights after `step`. It looks if told to `now`, and most often early."""
        self._rewards += [metrics["reward"]] if "reward" in metrics else []
        taken = step - self._first_step
        if not (now or taken.bit_count() == 1 or taken % _STEPS_BETWEEN == 0):
            return None
        loss, gain = self._cross_entropy(), self._gain_in_reward()
        if not math.isfinite(loss):
            return "the loss is not finite"
        self._lowest = min(self._lowest, loss)
        has_risen = loss > max(self._start, 2 * self._lowest + 1)
        # A reward may rightly lead away from the references.
        if has_risen and (gain < 0 or not self._rewards):
            return f"the cross-entropy rose from {self._lowest:.2f} to {loss:.2f}"
        if gain > 0 or not has_risen:
            for copy, parameter in zip(self._weights, self._learner.parameters.values(), strict=True):
                copy.copy_(local(parameter))
            self.good_step = step
        return None

    def _gain_in_reward(self) -> float:
        """From the first steps to the latest ones."""
        count = min(_STEPS_BETWEEN, len(self._rewards) // 2)
        return fmean(self._rewards[-count:]) - fmean(self._rewards[:count]) if count else 0

    @torch.no_grad()
    def go_back(self) -> None:
        for copy, parameter in zip(self._weights, self._learner.parameters.values(), strict=True):
            local(parameter).copy_(copy)

    def _cross_entropy(self) -> float:
        return validate(self._learner.policy, self._pairs, self._learner.processes)["loss"]
