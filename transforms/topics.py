"""Judging by their words whether a tool is about a sample's task."""

import functools
import math
import re

from ..core.records import Sample, Tool
from ..core.schema import walk
from .words import split_words, word_set

_STEM = 5
_FILLER = word_set(
    "a an the and or of for to in on at by from with as is are be it its this that these those i me my we "
    "you your can could would should will please what which how when where who do does if not all any into "
    "about like want need some given specific specified specify certain particular based using use such "
    "including optional optionally provided provide allows allow function tool api user their has have"
)
_WORDS_IN_COMMON = 2


@functools.lru_cache(maxsize=4096)
def _stems(text: str) -> frozenset[str]:
    stems: set[str] = set()
    for word in split_words(text):
        if not word.isascii():  # perhaps a whole phrase, in a script without spaces
            stems.update(word[n : n + 2] for n in range(len(word) - 1))
        elif len(word) > 1 and word not in _FILLER and not word.isdigit():
            stems.add(re.sub(r"(?<=...)(ing|ed|es|s|e|y|ies)$", "", word)[:_STEM])
    return frozenset(stems)


# Words that say how a tool works, and not what it is about.
_GENERIC = _stems(
    "get find fetch retrieve search lookup look query list calculate calc compute create make generate "
    "set update add check return info information detail data service request result value new current"
)
# A web search or a shell can answer almost anything.
_CATCH_ALL = _stems("web http internet engine google wikipedia shell terminal python")


class Topic:
    """What a sample is about."""

    def __init__(self, sample: Sample) -> None:
        called = sample.called_tools()
        request = frozenset[str]().union(*(_stems(m.content) for m in sample.messages if m.role == "user"))
        self._named = frozenset[str]().union(*(_stems(t.origin.name or t.name) for t in called)) - _GENERIC
        self._words = request.union(self._named, *(_stems(tool.description) for tool in called))
        self._subject = self._words - _GENERIC
        # With no called tool to go by, the request is all that tells what would answer it.
        self._telling = self._named if called else self._subject
        texts = (node.get("description", "") for tool in called for node, _ in walk(tool.parameters))
        self._in_parameters = frozenset[str]().union(*map(_stems, texts))
        self._arguments = [_argument_stems(tool) for tool in called]

    def might_serve(self, tool: Tool) -> bool:
        """Errs towards yes: a tool that did answer the request would be graded as wrong."""
        name, description = _stems(tool.name) - _GENERIC, _stems(tool.description) - _GENERIC
        return (
            not name
            or not name.isdisjoint(self._subject)
            or not description.isdisjoint(self._telling)
            or not _CATCH_ALL.isdisjoint(name | description)
            or len(description & self._subject) > min(_WORDS_IN_COMMON, len(description) / 2)
            or name <= self._in_parameters
        )

    def similarity(self, tool: Tool) -> float:
        """The cosine between sets of words, in which argument names count too."""
        words = _stems(tool.name) | _stems(tool.description) | _argument_stems(tool)
        return len(words & self._all_words) / math.sqrt(len(words) or 1)

    @functools.cached_property
    def _all_words(self) -> frozenset[str]:
        return self._words.union(*self._arguments)


def _argument_stems(tool: Tool) -> frozenset[str]:
    return _stems(" ".join(tool.parameters.get("properties", ())))
