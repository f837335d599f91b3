"""The probabilities of a few alternative texts, read from a trie of their tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .vocabulary import Tokens, Vocabulary, shared_length

# The log of zero. A true -inf would turn gradients into NaN.
NEVER = -1e9


class Choice:
    """Which of the `options` follows `lead`, in a completion of `prompt`.

    At each fork of the trie, every token of the vocabulary takes one edge or leaves the trie. So the options
    and "none of them" sum to 1, and the latter is a sum of its own, not 1 minus something close to 1.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt: str, lead: str, options: Sequence[str], following: str
    ) -> None:
        (lead_tokens,) = vocabulary.encode_after(prompt, [lead])
        phrases = vocabulary.phrases(prompt, [lead + option for option in options], following)
        shared = shared_length(lead_tokens, *(phrase.path for phrase in phrases))
        paths = [phrase.path[shared:] for phrase in phrases]

        self.root = lead_tokens[:shared]
        # The tokens after `root` at which the model's next-token distribution is read.
        self.forks = sorted({(), *(path[:n] for path in paths for n in range(len(path) + 1))})
        number = {fork: n for n, fork in enumerate(self.forks)}

        # Edge n leads to fork n, and after those comes each option's last edge. The narrowest claim wins.
        self._edge_of = {(number[fork[:-1]], fork[-1]): number[fork] for fork in self.forks[1:]}
        for option in sorted(range(len(paths)), key=lambda option: len(phrases[option].endings)):
            for token in sorted(phrases[option].endings):
                self._edge_of.setdefault((number[paths[option]], token), len(self.forks) + option)

        def route(path: Tokens) -> list[int]:
            return [number[path[: n + 1]] for n in range(len(path))]

        self._routes = [route(fork) for fork in self.forks]
        self._routes += [[*route(path), len(self.forks) + option] for option, path in enumerate(paths)]

        # An option may merge with the end of the lead, as in `[get`. That much of the token is given.
        merged = vocabulary.spell(lead_tokens[shared:])
        first = {token for fork, token in self._edge_of if fork == 0}
        self._given = sorted(vocabulary.starting_with(merged) | first) if merged else []

    def read(self, log_probs: Tensor) -> Tensor:
        """From (forks, vocabulary) to the log-probabilities of each option and, last, of none of them."""

        def indices(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=log_probs.device)

        if self._given:
            given = indices(self._given)
            first = torch.full_like(log_probs[0], NEVER).index_copy(
                0, given, log_probs[0, given].log_softmax(0)
            )
            log_probs = torch.cat([first[None], log_probs[1:]])

        fork, token = indices(list(self._edge_of)).reshape(-1, 2).unbind(1)
        edges = _group_logsumexp(
            log_probs[fork, token], indices(list(self._edge_of.values())), len(self._routes)
        )
        leaving = log_probs.index_put((fork, token), log_probs.new_tensor(NEVER)).logsumexp(1)

        # Edge 0 leads to the root. It is certain, and pads the short routes.
        longest = max(map(len, self._routes))
        routes = indices([route + [0] * (longest - len(route)) for route in self._routes])
        reached = torch.cat([edges.new_zeros(1), edges[1:]])[routes].sum(1)
        forks, options = reached[: len(self.forks)], reached[len(self.forks) :]
        return torch.cat([options, (forks + leaving).logsumexp(0, keepdim=True)])


def _group_logsumexp(values: Tensor, group: Tensor, groups: int) -> Tensor:
    peak = values.new_full((groups,), NEVER).scatter_reduce(0, group, values.detach(), "amax")
    total = values.new_zeros(groups).index_add(0, group, (values - peak[group]).exp())
    return peak + total.clamp_min(1e-30).log()
