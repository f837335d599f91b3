"""The tools that steps may borrow, and their arguments, indexed by their looks and what they are about."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from ..core.conformance import violations
from ..core.jsontext import Json, dumps
from ..core.records import Sample, Tool
from ..core.renaming import ARGUMENT, is_label
from ..core.schema import outline, type_names, walk
from ..core.sharing import memoized
from .words import split_words, stems

# Words that say how a tool works, and not what it is about.
GENERIC = stems(
    "get find fetch retrieve search lookup look query list calculate calc compute create make generate "
    "set update add check return info information detail data service request result value new current"
)
# A web search or a shell can answer almost anything.
_CATCH_ALL = stems("web http internet engine google duck duckduckgo wikipedia question shell terminal python")
# An argument that is described in these words alone would take almost any value.
_VAGUE = GENERIC | stems(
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

PROSE = ("description", "title")
_SAYS_OPTIONAL = re.compile(r"optional|default|if (not|omitted|none)")
_EXAMPLES = {"string": "text", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def request_stems(sample: Sample) -> frozenset[str]:
    return stems("\n".join([message.content for message in sample.messages if message.role == "user"]))


@memoized
def description_stems(schema: Json) -> frozenset[str]:
    return stems(outline(schema).text)


def argument_stems(tool: Tool) -> frozenset[str]:
    return stems(" ".join(tool.parameters.get("properties", ())))


def of_the_same_kind(words: frozenset[str]) -> list[frozenset[str]]:
    """The words of each kind of value that these words name."""
    return [kind for kind in _KIND_STEMS.values() if not kind.isdisjoint(words)]


class Donor:
    """A tool that may be offered as a distractor."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool

    @cached_property
    def name(self) -> frozenset[str]:
        return stems(self.tool.name) - GENERIC

    @cached_property
    def description(self) -> frozenset[str]:
        return stems(self.tool.description) - GENERIC

    @cached_property
    def might_serve_anything(self) -> bool:
        return not self.name or not _CATCH_ALL.isdisjoint(self.name | self.description)


class Argument:
    """A described argument, with what is compared when one is to replace another."""

    def __init__(self, name: str, schema: Json) -> None:
        self.name, self.schema = name, schema
        text, rest = schema["description"], {k: v for k, v in schema.items() if k not in PROSE}
        self.says_optional = bool(_SAYS_OPTIONAL.search(text.lower()))
        self.looks = "default" in schema, self.says_optional
        nodes = [(sorted(node), node.get("type")) for node, _ in walk(rest)]
        self.shape = dumps([self.looks, text.isascii(), nodes])
        self.name_size, self.text_size, self.rest_size = len(name), len(text), len(dumps(rest))
        values = () if rest.keys() <= {"type"} else outline(rest).values
        self.stems = stems(" ".join([name, text, *values]))

    @property
    def is_vague(self) -> bool:
        return self.stems <= _VAGUE

    @property
    def is_narrow(self) -> bool:
        """Whether it is for one definite thing. A query or a message could carry any other's value."""
        return len(self.stems - _VAGUE) > 1 and _KIND_STEMS["words"].isdisjoint(self.stems)

    def refuses(self, values: Iterable[Any]) -> bool:
        return all(violations(value, self.schema) and violations([value], self.schema) for value in values)


class DonorIndex:
    """Each part is worked out when a step first asks for it."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.donors = list(map(Donor, tools))
        self._alike: dict[tuple[str, int], list[Argument]] = {}
        self._refusing: dict[object, list[Argument]] = {}

    def shuffled(self, rng: random.Random) -> Iterator[Donor]:
        """Lazily, since few are looked at. It draws as `rng.randrange` would, at a third of the cost."""
        donors, draw = self.donors.copy(), rng.getrandbits
        while left := len(donors):
            if (drawn := draw(left.bit_length())) < left:
                yield donors.pop(drawn)

    def ranked(self, donors: Iterable[Donor], words: frozenset[str]) -> list[Donor]:
        """The most similar first, by the cosine between sets of words, in which argument names count too."""
        bits, vectors = self._vectors
        wanted = sum([bits[word] for word in words if word in bits])

        def similarity(donor: Donor) -> float:
            vector, norm = vectors[donor]
            return (wanted & vector).bit_count() / norm

        return sorted(donors, key=similarity, reverse=True)

    def arguments_like(self, old: Argument) -> list[Argument]:
        """Those of its shape and about its sizes. Beside a label, the name will not be shown."""
        if (key := (old.shape, old.text_size)) not in self._alike:
            sizes = _near(old.text_size)
            self._alike[key] = [new for new in self._by_shape.get(old.shape, ()) if new.text_size in sizes]
        name, rest = None if is_label(ARGUMENT, old.name) else _near(old.name_size), _near(old.rest_size)
        return [
            new for new in self._alike[key] if (not name or new.name_size in name) and new.rest_size in rest
        ]

    def arguments_refusing(self, old: Argument) -> list[Argument]:
        """Those that look as optional as it does, and take no value of its type."""
        if (key := (old.looks, *type_names(old.schema))) not in self._refusing:
            typical = [_EXAMPLES.get(name) for name in type_names(old.schema)]
            self._refusing[key] = [a for a in self._arguments if a.looks == old.looks and a.refuses(typical)]
        return self._refusing[key]

    @cached_property
    def _vectors(self) -> tuple[dict[str, int], dict[Donor, tuple[int, float]]]:
        """A bit for each of the donors' words, and each donor's words as bits, with their norm."""
        bits: dict[str, int] = {}
        vectors = {}
        for donor in self.donors:
            words = stems(donor.tool.name) | stems(donor.tool.description) | argument_stems(donor.tool)
            vector = sum([bits.setdefault(word, 1 << len(bits)) for word in words])
            vectors[donor] = vector, math.sqrt(len(words) or 1)
        return bits, vectors

    @cached_property
    def _arguments(self) -> list[Argument]:
        distinct = {
            (name, schema["description"]): {keyword: v for keyword, v in schema.items() if keyword != "title"}
            for donor in self.donors
            for name, schema in donor.tool.parameters.get("properties", {}).items()
            if _is_lendable(schema)
        }
        return [Argument(name, schema) for (name, _), schema in distinct.items()]

    @cached_property
    def _by_shape(self) -> dict[str, list[Argument]]:
        by_shape: dict[str, list[Argument]] = {}
        for argument in self._arguments:
            if argument.is_narrow and split_words(argument.name):
                by_shape.setdefault(argument.shape, []).append(argument)
        return by_shape


def _is_lendable(schema: object) -> bool:
    """Whether it is described, and brings no names along: nested ones or mentions would stand out."""
    if not (isinstance(schema, dict) and schema.get("description")):
        return False
    return all(
        node.keys().isdisjoint(("properties", "required", "$ref"))
        and not (isinstance(text := node.get("description"), str) and "_" in text)
        for node, _ in walk(schema)
    )


def _near(size: int) -> range:
    """Within two and a tenth of their mean, so that each of two sizes is near the other or neither is."""
    return range(math.ceil((19 * size - 40) / 21), (21 * size + 40) // 19 + 1)
