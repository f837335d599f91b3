"""The last weights that are known to give a finite loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .processes import local

# A copy is taken every step up to this size, and less often above it, so that it always costs little.
_PARAMETERS_A_STEP = 200_000_000


class Snapshot:
    """Kept in host memory. When a loss is not finite, the update before it has already done the harm."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.step: int | None = None
        self._parameters = parameters
        self._copies: list[Tensor] = [
            torch.empty_like(local(parameter), device="cpu") for parameter in self._parameters
        ]
        self._interval = 1 + sum(parameter.numel() for parameter in self._parameters) // _PARAMETERS_A_STEP

    @torch.no_grad()
    def offer(self, step: int) -> None:
        """Say that the present weights, those after `step` updates, are good."""
        if self.step is None or step % self._interval == 0:
            for copy, parameter in zip(self._copies, self._parameters, strict=True):
                copy.copy_(local(parameter))
            self.step = step

    @torch.no_grad()
    def restore(self) -> None:
        for copy, parameter in zip(self._copies, self._parameters, strict=True):
            local(parameter).copy_(copy)
