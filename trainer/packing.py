"""Attention over a forest of tokens laid out in one row, at no more cost than its trees have alone.

A dense mask would be quadratic and would rule out flash kernels. So each tree's longest path runs as plain
causal attention, and only its other branches get masks, a block at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from .tree import ROOT, TokenTree

_plain_attention = AttentionInterface()["sdpa"]
_BLOCK_TOKENS = 1024


class _Block(NamedTuple):
    """Consecutive queries of one tree."""

    size: int
    keys: Tensor | slice  # within the tree
    mask: Tensor | None  # None is causal


class Packing:
    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self.nodes: list[int] = []  # in the order of the row
        self.trees: list[list[_Block]] = []
        heights, sizes = tree.heights(), tree.sizes()
        for root in tree.children(ROOT):
            # Depth first, so that a subtree is one range. The deepest child goes first, to make the trunk.
            order, pending = [], [root]
            while pending:
                order.append(node := pending.pop())
                pending += sorted(tree.children(node), key=heights.__getitem__)
            self.nodes += order
            self.trees.append(_blocks(heights[root], [sizes[node] for node in order], device))
        self.lengths = [sum(block.size for block in blocks) for blocks in self.trees]


def _blocks(trunk: int, subtree_sizes: Sequence[int], device: torch.device) -> list[_Block]:
    places = torch.arange(len(subtree_sizes))
    ends = places + torch.tensor(subtree_sizes)
    blocks = [_Block(trunk, slice(trunk), None)]
    for start in range(trunk, len(places), _BLOCK_TOKENS):
        queries = places[start : start + _BLOCK_TOKENS, None]
        keys = places[(places <= queries[-1]) & (ends > start)]  # those above any of the queries
        mask = (keys <= queries) & (queries < ends[keys])
        blocks.append(_Block(len(queries), keys.to(device), mask[None, None].to(device)))
    return blocks


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    packing: Packing | None = None,
    **options: Any,
) -> Any:
    if packing is None:
        return _plain_attention(module, query, key, value, attention_mask, *arguments, **options)
    outputs = []
    by_tree = (states.split(packing.lengths, dim=2) for states in (query, key, value))
    for blocks, queries, keys, values in zip(packing.trees, *by_tree, strict=True):
        for block, own in zip(blocks, queries.split([block.size for block in blocks], dim=2), strict=True):
            visible = keys[:, :, block.keys], values[:, :, block.keys]
            outputs.append(_plain_attention(module, own, *visible, block.mask, *arguments, **options)[0])
    return torch.cat(outputs, dim=1), None


# Under its own name, since models and other libraries go by that. Without `packing=`, nothing changes.
AttentionInterface.register("sdpa", _attention)
