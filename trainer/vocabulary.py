"""Tokenizing text where it stands, since its tokens depend on what comes before and after it."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

Tokens = tuple[int, ...]

_CONTEXT_CHARACTERS = 64


def shared_length(*sequences: Sequence[object]) -> int:
    """How many leading items all the sequences have in common."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda items: len(set(items)) == 1, columns))


class Phrase(NamedTuple):
    """The ways to write a text: the `path`, and then any one of the `endings`."""

    path: Tokens
    endings: frozenset[int]


class Vocabulary:
    """Works on the tokenizer's own spelling of its pieces, in which concatenation is exact."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        ids = tokenizer.get_vocab()
        self._pieces = {token: piece for piece, token in ids.items()}
        # `<|im_end|>` does not begin with the text "<".
        self._ordinary = sorted(ids.items() - tokenizer.get_added_vocab().items())
        self._starting_with: dict[str, frozenset[int]] = {}

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = (
            self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
            if texts
            else []
        )
        return [tuple(tokens) for tokens in encoded]

    def encode_after(self, prompt: str, texts: Sequence[str]) -> list[Tokens]:
        """The tokens that continue `prompt`. They never merge with it: its own are given, not generated."""
        context = prompt[-_CONTEXT_CHARACTERS:]
        given, *whole = self.encode([context, *(context + text for text in texts)])
        return [
            tokens[len(given) :] if tokens[: len(given)] == given else self.encode([text])[0]
            for text, tokens in zip(texts, whole, strict=True)
        ]

    def phrases(self, prompt: str, texts: Sequence[str], following: str) -> list[Phrase]:
        """Each text as tokenized when `following` comes next. Its last token may run on into anything."""
        alone = self.encode_after(prompt, texts)
        followed = self.encode_after(prompt, [text + following for text in texts])
        return [
            self._phrase(tokens, len(self.spell(own))) for own, tokens in zip(alone, followed, strict=True)
        ]

    def spell(self, tokens: Tokens) -> str:
        return "".join(self._pieces[token] for token in tokens)

    def starting_with(self, spelling: str) -> frozenset[int]:
        if spelling not in self._starting_with:
            first = bisect.bisect_left(self._ordinary, (spelling,))
            later = (self._ordinary[index] for index in range(first, len(self._ordinary)))
            found = itertools.takewhile(lambda entry: entry[0].startswith(spelling), later)
            self._starting_with[spelling] = frozenset(token for _, token in found)
        return self._starting_with[spelling]

    def _phrase(self, tokens: Tokens, length: int) -> Phrase:
        ends = list(itertools.accumulate(len(self._pieces[token]) for token in tokens))
        last = min(bisect.bisect_left(ends, length), len(tokens) - 1)
        needed = self.spell(tokens[: last + 1])[ends[last - 1] if last else 0 : length]
        return Phrase(tokens[:last], self.starting_with(needed) | {tokens[last]})
