"""Token sequences that share their beginnings."""

from collections.abc import Iterable

ROOT = -1


class TokenTree:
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
