"""The last weights that are known to give a finite loss."""

import torch
from torch import Tensor

# A copy is taken every step up to this size, and less often above it, so that it always costs little.
_PARAMETERS_A_STEP = 200_000_000


class Snapshot:
    """Kept in host memory. When a loss is not finite, the update before it has already done the harm."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.step: int | None = None
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._copies: list[Tensor] = [
            torch.empty_like(parameter, device="cpu") for parameter in self._parameters
        ]
        self._interval = 1 + sum(parameter.numel() for parameter in self._parameters) // _PARAMETERS_A_STEP

    @torch.no_grad()
    def offer(self, step: int) -> None:
        """Say that the present weights, those after `step` updates, are good."""
        if step % self._interval == 0:
            for copy, parameter in zip(self._copies, self._parameters, strict=True):
                copy.copy_(parameter)
            self.step = step

    @torch.no_grad()
    def restore(self) -> None:
        for copy, parameter in zip(self._copies, self._parameters, strict=True):
            parameter.copy_(copy)
