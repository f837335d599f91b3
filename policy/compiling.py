"""Compiling for a GPU, which fuses the many small steps between matrix products."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.errors import explain
from ..support.console import logger


def call_compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """One graph serves all lengths. It keeps for the backward pass only what is costly to make again."""
    if torch.compiler.is_compiling():
        return function(*arguments, **options)
    compiled = _compiled(function)
    with (
        # Each model, and each choice of frozen weights, is a variant. Attention's scale must stay a constant.
        torch._dynamo.config.patch(recompile_limit=256, specialize_float=True),
        # These two would compile again for sizes that were equal by chance, and for other ranges of lengths.
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        torch._inductor.config.patch({"triton.mix_order_reduction": False}),
        torch._functorch.config.patch(aggressive_recomputation=True),
    ):
        return compiled(*arguments, **options)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=True)


def compile_layers(layers: Iterable[torch.nn.Module]) -> None:
    """For fused passes that carry gradients. Any other would be one more variant to wait for."""
    failed = False

    def forward(layer: torch.nn.Module, states: Tensor, *arguments: Any, **options: Any) -> Any:
        nonlocal failed
        plain, packing = type(layer).forward, options.get("packing")
        if packing and packing.block_mask is not None and states.requires_grad and not failed:
            try:
                return call_compiled(plain, layer, states, *arguments, **options)
            except torch._dynamo.exc.TorchDynamoException as error:
                failed = True
                logger.warning(f"training is slower, since the layers do not compile: {explain(error)}")
        return plain(layer, states, *arguments, **options)

    for layer in layers:
        layer.forward = functools.partial(forward, layer)
