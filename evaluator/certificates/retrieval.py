"""Scoring tools against a request. The pool is indexed once, and each round brings a few tools of its own."""

import functools
import hashlib
import importlib.util
import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ...core.errors import CiprError
from ...core.records import Tool
from ...core.schema import walk
from ...transforms.words import as_words, split_words
from .settings import BM25

Scores = NDArray[np.float64]

_K1, _B = 1.2, 0.75
_TEXTS_CACHED = 8192


class Retriever(Protocol):
    weights: str | None  # a hash, if it has any

    def scores(self, query: str, members: list[int], added: Sequence[str]) -> Scores:
        """Of the indexed texts at `members` and then the `added` ones, as if there were no others."""


def make_retriever(name: str, tools: Sequence[Tool]) -> Retriever:
    texts = list(map(searchable, tools))
    return Bm25(texts) if name.lower() == BM25 else Embeddings(name, texts)


def searchable(tool: Tool) -> str:
    """A tool's name and description, and those of its arguments."""
    parts = [as_words(tool.name), tool.description]
    for node, path in walk(tool.parameters):
        parts += [as_words(path[-1]) if path else "", node.get("description", "")]
    return " ".join(filter(None, parts))


class Bm25:
    """With Lucene's form of the inverse document frequency, which is never negative."""

    weights: str | None = None

    def __init__(self, texts: Sequence[str]) -> None:
        self._counts = functools.lru_cache(_TEXTS_CACHED)(lambda text: Counter(split_words(text)))
        postings: dict[str, list[tuple[int, int]]] = {}
        for index, text in enumerate(texts):
            for word, count in self._counts(text).items():
                postings.setdefault(word, []).append((index, count))
        self._postings = {word: np.array(found).T for word, found in postings.items()}
        self._lengths = np.array([self._counts(text).total() for text in texts])

    def scores(self, query: str, members: list[int], added: Sequence[str]) -> Scores:
        chosen, extra = np.array(members), [self._counts(text) for text in added]
        lengths = np.concatenate([self._lengths[chosen], [counts.total() for counts in extra]])
        damping = _K1 * (1 - _B + _B * lengths / (lengths.mean() or 1))
        scores = np.zeros(len(lengths))
        for word, repeats in self._counts(query).items():
            indexed = np.zeros(len(self._lengths))
            if word in self._postings:
                np.put(indexed, *self._postings[word])
            frequency = np.concatenate([indexed[chosen], [counts.get(word, 0) for counts in extra]])
            bearers = np.count_nonzero(frequency)
            rarity = math.log(1 + (len(lengths) - bearers + 0.5) / (bearers + 0.5))
            scores += repeats * rarity * frequency / (frequency + damping)
        return scores


class Embeddings:
    """By the model's own measure of similarity, and with its own prompts for queries and documents."""

    def __init__(self, name: str, texts: list[str]) -> None:
        if not importlib.util.find_spec("sentence_transformers"):
            raise CiprError(
                f"the retriever {name} needs one more package. Run: pip install sentence-transformers"
            )
        from sentence_transformers import SentenceTransformer

        try:
            self._model = SentenceTransformer(name, trust_remote_code=False)
        except Exception as error:  # every file format has errors of its own
            raise CiprError(
                f"cannot load the retriever {name}: {textwrap.shorten(str(error), 400)}"
            ) from error
        digest = hashlib.sha256()
        for tensor in self._model.state_dict().values():
            digest.update(tensor.float().cpu().numpy().tobytes())
        self.weights: str | None = digest.hexdigest()[:16]
        self._indexed = np.asarray(self._model.encode_document(texts, show_progress_bar=False))
        # One at a time, so that a score cannot depend on which other trials are under way.
        self._query, self._document = (
            functools.lru_cache(_TEXTS_CACHED)(functools.partial(encode, show_progress_bar=False))
            for encode in (self._model.encode_query, self._model.encode_document)
        )

    def scores(self, query: str, members: list[int], added: Sequence[str]) -> Scores:
        documents = np.vstack([self._indexed[members], *map(self._document, added)])
        return np.array(self._model.similarity(self._query(query), documents)[0].tolist())
