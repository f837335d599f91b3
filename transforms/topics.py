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
def stems(text: str) -> frozenset[str]:
    found: set[str] = set()
    for word in split_words(text):
        if not word.isascii():  # perhaps a whole phrase, in a script without spaces
            found.update(word[n : n + 2] for n in range(len(word) - 1))
        elif len(word) > 1 and word not in _FILLER and not word.isdigit():
            found.add(re.sub(r"(?<=...)(ing|ed|es|s|e|y|ies)$", "", word)[:_STEM])
    return frozenset(found)


# Words that say how a tool works, and not what it is about.
_GENERIC = stems(
    "get find fetch retrieve search lookup look query list calculate calc compute create make generate "
    "set update add check return info information detail data service request result value new current"
)
# A web search or a shell can answer almost anything.
_CATCH_ALL = stems("web http internet engine google duck duckduckgo wikipedia question shell terminal python")
# An argument that is described in these words alone would take almost any value.
_VAGUE = _GENERIC | stems(
    "name id identifier unique number integer float string text input output parameter argument variable "
    "item element object array type kind first second third one two other term keyword key phrase content "
    "option target source field entity default required must pass perform process format example eg "
    "containing representing whether true false amount convert filter"
)
# Arguments with words of one kind may take each other's values.
_KINDS = {
    "place": "location city town country state region area address place destination origin venue locale zip "
    "postal district county latitude longitude coordinate site near",
    "time": "date day time year month week hour minute period duration deadline timestamp season era when",
    "person": "person people customer client author artist player owner member employee patient recipient "
    "sender contact username account individual scientist actor singer",
    "words": "query keyword term search text message content topic subject title phrase sentence question "
    "prompt description note comment",
    "money": "price cost amount budget money fee payment salary income balance investment principal revenue",
    "count": "number count quantity amount limit maximum total size many",
    "extent": "length width height distance radius size side depth diameter dimension",
    "mass": "mass weight",
    "sort": "type kind category genre style class mode",
    "firm": "company business organization brand stock ticker symbol firm",
    "file": "file path directory folder url link document",
    "key": "id identifier code key token",
}
_KIND_STEMS = {kind: stems(words) for kind, words in _KINDS.items()}


def is_vague(words: frozenset[str]) -> bool:
    return words <= _VAGUE


def is_narrow(words: frozenset[str]) -> bool:
    """Whether an argument is for one definite thing. A query or a message could carry any other's value."""
    return len(words - _VAGUE) > 1 and _KIND_STEMS["words"].isdisjoint(words)


def kinds_of_value(words: frozenset[str]) -> frozenset[str]:
    return frozenset([kind for kind, own in _KIND_STEMS.items() if not own.isdisjoint(words)])


def request_stems(sample: Sample) -> frozenset[str]:
    return frozenset[str]().union(*(stems(m.content) for m in sample.messages if m.role == "user"))


class Topic:
    """What a sample is about."""

    def __init__(self, sample: Sample) -> None:
        called = sample.called_tools()
        request = request_stems(sample)
        self._named = frozenset[str]().union(*(stems(t.origin.name or t.name) for t in called)) - _GENERIC
        self._words = request.union(self._named, *(stems(tool.description) for tool in called))
        self._subject = self._words - _GENERIC
        # With no called tool to go by, the request is all that tells what would answer it.
        self._telling = self._named if called else self._subject
        texts = (node.get("description", "") for tool in called for node, _ in walk(tool.parameters))
        self._in_parameters = frozenset[str]().union(*map(stems, texts))
        self._arguments = [_argument_stems(tool) for tool in called]

    def might_serve(self, tool: Tool) -> bool:
        """Errs towards yes: a tool that did answer the request would be graded as wrong."""
        name, description = stems(tool.name) - _GENERIC, stems(tool.description) - _GENERIC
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
        words = stems(tool.name) | stems(tool.description) | _argument_stems(tool)
        return len(words & self._all_words) / math.sqrt(len(words) or 1)

    @functools.cached_property
    def _all_words(self) -> frozenset[str]:
        return self._words.union(*self._arguments)


def _argument_stems(tool: Tool) -> frozenset[str]:
    return stems(" ".join(tool.parameters.get("properties", ())))
