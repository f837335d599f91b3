"""A tree of token sequences, and its layout in one row."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

ROOT = -1
FLEX_BLOCK = 128
SHORT_BRANCH = 64  # smaller subtrees run side by side, repeating what they share
_BLOCK_TOKENS = 256


def to_device(values: Tensor | Sequence[Any], device: torch.device) -> Tensor:
    """Without waiting for the device, as `torch.tensor` and indexing with a list would."""
    tensor = values if isinstance(values, Tensor) else torch.tensor(values, dtype=torch.long)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
        device, non_blocking=device.type != "mps"
    )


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

    def runs(self, short: int) -> Iterator[tuple[int, list[list[int]]]]:
        """Paths to run side by side, with their level. They go on from the latest run of the level before."""
        sizes, pending = self.sizes(), [(0, [start]) for start in self.children(ROOT)]
        while pending:
            level, (*lead, start) = pending.pop()
            chain = lead + self.chain(start)
            below = self.children(chain[-1])
            if len(chain) == 1 and below:  # a lone token takes a decoding kernel, which may have no gradient
                pending += [(level, [start, child]) for child in below]
                continue
            yield level, [chain]
            if twigs := self.paths(child for child in below if sizes[child] <= short):
                yield level + 1, twigs
            pending += [(level + 1, [child]) for child in below if sizes[child] > short]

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


class _Runs(NamedTuple):
    """A row, cut into padded rectangles of paths."""

    shapes: list[tuple[int, int, int]]  # each one's level, rows and width
    places: Tensor  # in the row, of all their tokens
    sources: Tensor  # among those, of each token of the row


class Packing:
    """Depth first, so that a subtree is one range. The deepest child goes first, to make the trunk."""

    def __init__(self, tree: PrefixTree, device: torch.device, is_fused: bool = False) -> None:
        self._tree, self._device, self.is_fused = tree, device, is_fused
        heights, sizes, roots = tree.heights(), tree.sizes(), tree.children(ROOT)
        self.lengths, self._trunks = [sizes[root] for root in roots], [heights[root] for root in roots]
        self.nodes: list[int] = []  # in the order of the row
        pending = roots[::-1]
        while pending:
            self.nodes.append(node := pending.pop())
            pending += sorted(tree.children(node), key=heights.__getitem__)
        self.places: list[int] = torch.tensor(self.nodes).argsort().tolist()  # of each node
        self._sizes = torch.tensor(sizes)[self.nodes]

    @functools.cached_property
    def blocks(self) -> list[list[_Block]]:
        """Of each tree, for SDPA."""
        by_tree = zip(self._trunks, self._sizes.split(self.lengths), strict=True)
        return [_blocks(trunk, sizes, self._device) for trunk, sizes in by_tree]

    @functools.cached_property
    def block_mask(self) -> BlockMask:
        """For FlexAttention. `create_block_mask` would try every pair of tokens."""
        count = len(self.nodes)
        ends = torch.arange(count) + self._sizes  # a key is seen from its own place up to there
        by_block = torch.nn.functional.pad(ends, (0, -count % FLEX_BLOCK)).view(-1, FLEX_BLOCK)
        keys = torch.arange(len(by_block)) * FLEX_BLOCK
        queries = keys[:, None]
        full = (keys < queries) & (by_block.amin(1) >= queries + FLEX_BLOCK)
        partial = (keys <= queries) & (by_block.amax(1) > queries) & ~full
        seen_until = to_device(ends.int(), self._device)

        def is_ancestor(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < seen_until[key])

        def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
            order = blocks.int().argsort(dim=1, descending=True, stable=True)
            counts, order = (
                to_device(each.int()[None, None], self._device) for each in (blocks.sum(1), order)
            )
            return counts, order

        return BlockMask.from_kv_blocks(
            *listed(partial), *listed(full), FLEX_BLOCK, is_ancestor, seq_lengths=(count, count)
        )

    @functools.cached_property
    def runs(self) -> _Runs:
        """For recurrent layers."""
        shapes, places = [], list[int]()
        sources = [0] * len(self.nodes)
        for level, paths in self._tree.runs(SHORT_BRANCH):
            shapes.append((level, len(paths), width := max(2, *map(len, paths))))
            for path in paths:
                for source, node in enumerate(path, len(places)):
                    sources[self.places[node]] = source
                places += [self.places[node] for node in path] + [0] * (width - len(path))
        return _Runs(shapes, to_device(places, self._device), to_device(sources, self._device))


def _blocks(trunk: int, subtree_sizes: Tensor, device: torch.device) -> list[_Block]:
    places = torch.arange(len(subtree_sizes))
    ends = places + subtree_sizes
    blocks = [_Block(trunk, slice(trunk), None)]
    for start in range(trunk, len(places), _BLOCK_TOKENS):
        queries = places[start : start + _BLOCK_TOKENS, None]
        keys = places[(places <= queries[-1]) & (ends > start)]  # those above any of the queries
        mask = (keys <= queries) & (queries < ends[keys])
        blocks.append(_Block(len(queries), to_device(keys, device), to_device(mask[None, None], device)))
    return blocks
