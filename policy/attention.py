"""Attention over a packed tree, in which each token sees only its ancestors.

On CUDA in bf16 it is one call of FlexAttention, which skips the blocks that nothing sees. Elsewhere, a dense
mask would be quadratic. So each tree's longest path runs as plain causal attention, and only its other
branches get masks, a block at a time.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..core.errors import explain
from ..support.console import logger
from .packing import FLEX_BLOCK, Packing, PrefixTree

TREE_ATTENTION = "cipr_tree"
_KERNELS = [
    backend for backend in SDPBackend.__members__.values() if backend.name not in ("ERROR", "CUDNN_ATTENTION")
]


def without_cudnn(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Its attention makes a new plan for each new shape."""
    return sdpa_kernel(_KERNELS) if device.type == "cuda" else contextlib.nullcontext()


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0,
    scaling: float | None = None,
    *,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, tokens, size) to (1, tokens, heads, size). Without `packing=`, it is SDPA."""
    if packing and packing.is_fused and not dropout:
        return _fused(query, key, value, packing, scaling), None

    def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, None]:
        return sdpa_attention_forward(module, query, key, value, mask, dropout, scaling, **options)

    with without_cudnn(query.device):
        if packing is None:
            return sdpa(query, key, value, attention_mask)
        outputs = []
        by_tree = (states.split(packing.lengths, dim=2) for states in (query, key, value))
        for blocks, queries, keys, values in zip(packing.blocks, *by_tree, strict=True):
            for block, own in zip(
                blocks, queries.split([block.size for block in blocks], dim=2), strict=True
            ):
                outputs.append(sdpa(own, keys[:, :, block.keys], values[:, :, block.keys], block.mask)[0])
        return torch.cat(outputs, dim=1), None


def _fused(query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None) -> Tensor:
    # Rotary embeddings leave queries and keys in float32. Each other layout would be compiled anew.
    states = [each.to(value.dtype).contiguous() for each in (query, key, value)]
    # Each model, and each choice of frozen weights, is a variant to compile. The scale must stay a constant.
    settings = torch._dynamo.config.patch(recompile_limit=256, specialize_float=True)
    with torch.autocast(query.device.type, enabled=False), settings:
        output = _compiled()(*states, block_mask=packing.block_mask, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).contiguous()


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(flex_attention, fullgraph=True)


@functools.cache
def can_fuse(device: torch.device, heads: int, key_heads: int, size: int) -> bool:
    """Whether FlexAttention compiles here, which needs Triton and a C compiler, and agrees with SDPA."""
    if device.type != "cuda" or torch._dynamo.config.disable:
        return False
    try:
        # The second length makes torch compile it for all lengths.
        if all(fusing_error(device, heads, key_heads, size, length) < 0.03 for length in (1, 2)):
            return True
        cause = "it disagrees with SDPA"
    except Exception as error:  # compilers fail in many ways
        cause = explain(error)
    logger.warning(
        f"attention takes several calls for each tree, since FlexAttention cannot be used: {cause}"
    )
    return False


@torch.enable_grad()
def fusing_error(device: torch.device, heads: int, key_heads: int, size: int, length: int) -> float:
    """The largest relative error in the output or a gradient, on random bf16 states."""
    tree, generator = PrefixTree(), torch.Generator().manual_seed(0)
    for branch in range(3):
        tree.add([0] * (2 * length * FLEX_BLOCK + 5) + [branch] * 70)
    tree.start_another()
    tree.add([0] * 9)
    *states, weights = (
        torch.randn(1, count, len(tree), size, generator=generator)
        .to(device, torch.bfloat16)
        .requires_grad_()
        for count in (heads, key_heads, key_heads, heads)
    )
    module: Any = types.SimpleNamespace(num_key_value_groups=heads // key_heads)

    def results(fused: bool) -> list[Tensor]:
        query, key, value = states
        packing = Packing(tree, device, fused)
        output, _ = _tree_attention(module, query, key, value, None, scaling=size**-0.5, packing=packing)
        return [output, *torch.autograd.grad(output, states, weights.transpose(1, 2))]

    pairs = zip(results(True), results(False), strict=True)
    return (
        torch.stack([(got - true).float().norm() / true.float().norm() for got, true in pairs]).max().item()
    )


def _mask(*arguments: Any, **options: Any) -> Tensor | None:
    """To learn that a mask is not needed, the host would wait for the device at each sampled token."""
    mask = options.get("attention_mask")
    if options.get("q_length") == 1 and mask is not None and not mask.is_cpu:
        options["allow_is_causal_skip"] = False
    return sdpa_mask(*arguments, **options)


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, _mask)  # or a model would silently ignore padding
