"""Where in a tree of tokens some turns are read, and what the logits there say of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, stack

from ..core.records import Sample
from .actions import ActionDistribution, fold
from .encoding import Turn
from .tree import TokenTree


@dataclass(frozen=True)
class Readable:
    """Turns that offer the same tools, and share much of their prompts."""

    sample: Sample
    turns: Sequence[Turn]

    @property
    def size(self) -> int:
        """About how many tokens it takes to read."""
        return max(len(turn.prompt) for turn in self.turns) + sum(len(turn.completion) for turn in self.turns)


@dataclass(frozen=True)
class Reading:
    """What the model makes of one turn."""

    log_probs: Tensor  # (targets,): of each token of the completion, or of not calling if there is none
    actions: ActionDistribution | None
    entropy: Tensor | None = None  # (targets,): of the next token, if asked for


class Layout:
    """A tree for each item. `wanted` lists the nodes whose logits are needed."""

    def __init__(self, items: Sequence[Readable]) -> None:
        self.tree, self._items = TokenTree(), items
        self._predicting: list[int] = []  # the nodes before each token of each completion
        self._forks: list[list[int]] = []  # those of each choice
        for item in items:
            self.tree.start_another()
            prompts = dict.fromkeys(turn.prompt for turn in item.turns)
            ends = {prompt: self.tree.add(prompt)[-1] for prompt in prompts}
            for turn in item.turns:
                self._add(turn, ends[turn.prompt])
        self.wanted = sorted(set(self._predicting).union(*self._forks))

    def _add(self, turn: Turn, end: int) -> None:
        self._predicting += self.tree.add(turn.completion[:-1], end)[: len(turn.completion)]
        for choice in turn.choices:
            root = self.tree.add(choice.root, end)[-1]
            self._forks.append([self.tree.add(fork, root)[-1] for fork in choice.forks])

    def read(self, logits: Tensor, temperature: float = 1, entropy: bool = False) -> list[list[Reading]]:
        """The temperature applies to completions, and not to decisions."""
        turns = [turn for item in self._items for turn in item.turns]
        row = {node: index for index, node in enumerate(self.wanted)}
        rows, lengths = [row[node] for node in self._predicting], [len(turn.completion) for turn in turns]
        # Each use of the logits costs a gradient of their whole size, so all turns share each one.
        log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        tokens = iter(log_probs[rows, [token for turn in turns for token in turn.completion]].split(lengths))
        entropies = iter((-log_probs.exp() * log_probs).sum(-1)[rows].split(lengths) if entropy else ())
        forks = logits[[row[node] for nodes in self._forks for node in nodes]].log_softmax(-1)
        choices = iter(forks.split(list(map(len, self._forks))))

        def reading(sample: Sample, turn: Turn) -> Reading:
            own, read = next(tokens), [choice.read(next(choices)) for choice in turn.choices]
            actions = fold(sample, read[0], stack(read[1:])) if read else None
            return Reading(own if turn.completion else read[0][1:], actions, next(entropies, None))

        return [[reading(item.sample, turn) for turn in item.turns] for item in self._items]
