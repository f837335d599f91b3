"""Token sequences that share their beginnings."""

from collections.abc import Iterable

import torch
from torch import Tensor

ROOT = -1


class TokenTree:
    """Nodes are numbered as they are added, so a parent always comes before its children."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[int, dict[int, int]] = {ROOT: {}}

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

    def children(self, node: int) -> list[int]:
        return list(self._children[node].values())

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

    def ancestry(self, device: torch.device) -> Tensor:
        """(nodes, nodes): whether the column's node is the row's node or one of its ancestors."""
        # In depth-first order a subtree is one range.
        sizes, starts, next_free = self.sizes(), [], {ROOT: 0}
        for node, parent in enumerate(self.parents):
            starts.append(next_free[parent])
            next_free[parent] += sizes[node]
            next_free[node] = starts[node] + 1
        start, size = torch.tensor([starts, sizes], device=device)
        return torch.logical_and(start <= start[:, None], start[:, None] < start + size)
