"""A tree of token sequences, laid out in one row at no more cost than its trees have alone.

A dense mask would be quadratic and would rule out flash kernels. So each tree's longest path runs as plain
causal attention, and only its other branches get masks, a block at a time.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ROOT = -1
TREE_ATTENTION = "cipr_tree"
_BLOCK_TOKENS = 1024


class PrefixTree:
    """One tree or several. Nodes are numbered as they are added, so a parent comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[int, dict[int, int]] = {ROOT: {}}
        self._earlier_roots: list[int] = []

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Iterable[int], after: int = ROOT) -> list[int]:
        """The node `after`, and then the node of each token."""
        nodes = [after]
        for token in tokens:
            parent = nodes[-1]
            node = self._children[parent].setdefault(token, len(self))
            if node == len(self):
                self.tokens.append(token)
                self.parents.append(parent)
                self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
                self._children[node] = {}
            nodes.append(node)
        return nodes

    def start_another(self) -> None:
        """What is added from now on shares nothing with what is there."""
        self._earlier_roots, self._children[ROOT] = self.children(ROOT), {}

    def children(self, node: int) -> list[int]:
        own = list(self._children[node].values())
        return self._earlier_roots + own if node == ROOT else own

    def has_forks(self) -> bool:
        return any(len(below) > 1 for node, below in self._children.items() if node != ROOT)

    def chain(self, start: int) -> list[int]:
        """From `start` down to the first node that forks or ends."""
        nodes = [start]
        while len(below := self.children(nodes[-1])) == 1:
            nodes += below
        return nodes

    def paths(self, starts: Iterable[int]) -> list[list[int]]:
        """From each of `starts` down to each of its leaves."""
        found, pending = [], [self.chain(start) for start in starts]
        while pending:
            path = pending.pop()
            below = self.children(path[-1])
            pending += [path + self.chain(child) for child in below]
            if not below:
                found.append(path)
        return found

    def sizes(self) -> list[int]:
        """The number of nodes in each node's subtree."""
        sizes = [1] * len(self)
        for node in reversed(range(len(self))):
            if self.parents[node] != ROOT:
                sizes[self.parents[node]] += sizes[node]
        return sizes

    def heights(self) -> list[int]:
        """The number of nodes on the longest way down from each node."""
        heights = [1] * len(self)
        for node in reversed(range(len(self))):
            if (parent := self.parents[node]) != ROOT:
                heights[parent] = max(heights[parent], heights[node] + 1)
        return heights


class _Block(NamedTuple):
    """Consecutive queries of one tree."""

    size: int
    keys: Tensor | slice  # within the tree
    mask: Tensor | None  # None is causal


class Packing:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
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


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *arguments: Any,
    packing: Packing | None = None,
    **options: Any,
) -> Any:
    """Without `packing=`, it is SDPA."""
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *arguments, **options)
    outputs = []
    by_tree = (states.split(packing.lengths, dim=2) for states in (query, key, value))
    for blocks, queries, keys, values in zip(packing.trees, *by_tree, strict=True):
        for block, own in zip(blocks, queries.split([block.size for block in blocks], dim=2), strict=True):
            visible = keys[:, :, block.keys], values[:, :, block.keys]
            outputs.append(
                sdpa_attention_forward(module, own, *visible, block.mask, *arguments, **options)[0]
            )
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)  # or a model would silently ignore padding
