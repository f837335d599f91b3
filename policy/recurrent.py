"""Layers that carry a state along the sequence, such as linear attention, on a tree of tokens."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from .packing import Packing


class BranchingCache(DynamicCache):
    def branch(self, rows: int, device: torch.device) -> "BranchingCache":
        """A copy for `rows` continuations. `deepcopy` would refuse tensors that carry gradients."""
        branch = copy.copy(self)
        branch.layers = [copy.copy(layer) for layer in self.layers]
        for layer in branch.layers:
            for name, value in vars(layer).items():
                if isinstance(value, dict | list):
                    setattr(layer, name, copy.copy(value))
                elif isinstance(value, Tensor) and value.ndim == 0:  # a counter, raised in place
                    setattr(layer, name, value.clone())
        first: Any = torch.zeros(rows, dtype=torch.long, device=device)
        branch.reorder_cache(first)
        return branch

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Linear attention overwrites its state in place, but the backward pass needs the old one."""
        state = super().get_recurrent_state(layer_idx, state_idx)
        return None if state is None else state.clone()


def follow_branches(model: PreTrainedModel) -> None:
    """Teach this model's linear attention `packing=`. It would run the branches together without a word."""
    for module in model.modules():
        if hasattr(module, "conv1d") and hasattr(module, "layer_idx"):
            module.forward = functools.partial(_by_branch, module.forward, model.config)


def _by_branch(
    forward: Callable[..., Tensor],
    config: PreTrainedConfig,
    *arguments: Any,
    packing: Packing | None = None,
    **options: Any,
) -> Tensor:
    """Each branch goes on from a copy of its parent's state.

    The states live only in this call, so gradient checkpointing and FSDP see an ordinary layer.
    """
    if packing is None:
        return forward(*arguments, **options)
    (row,), runs = arguments[0] if arguments else options["hidden_states"], packing.runs
    caches, outputs = [BranchingCache(config=config)], []
    parts = row.index_select(0, runs.places).split([rows * width for _, rows, width in runs.shapes])
    for (level, rows, width), part in zip(runs.shapes, parts, strict=True):
        caches[level + 1 :] = [caches[level].branch(rows, row.device)]
        outputs.append(forward(hidden_states=part.view(rows, width, -1), cache=caches[-1]).flatten(0, 1))
    return torch.cat(outputs).index_select(0, runs.sources)[None]
