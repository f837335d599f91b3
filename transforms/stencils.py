"""A canonical schema as pieces of JSON text, from which shuffled and swapped copies are put together."""

import random
from json.encoder import encode_basestring as quoted

from ..core.jsontext import Json, dumps
from ..core.labels import TOOL
from ..core.mentions import may_mention
from ..core.pairs import AlignedArgument, align_arguments
from ..core.records import ArgumentPath, Origin, Tool
from ..core.renaming import relabelled
from ..core.schema import outline
from ..core.sharing import remembered
from .canonical import Canonicalize, prepared
from .chance import shuffled
from .donation import Offer, Slot, slots_of, swapped
from .order import reordered

_HOLE = "\0"  # stands for a list while the rest of a schema is encoded
_BRACKETS = {"properties": ("{", "}"), "required": ("[", "]")}
_NAMES_KEPT = 64


@remembered
def stencil_of(
    schema: Json, name: str, sources: dict[ArgumentPath, ArgumentPath], options: Canonicalize
) -> "Stencil | None":
    """None unless all the arguments stand in `properties`, can be renamed, and speak of no label."""
    ready, labels, notes = prepared(schema, name, options.arguments, options.describe)
    known, properties = outline(ready), ready.get("properties")
    rest = {key: value for key, value in ready.items() if key not in ("properties", "required")}
    is_plain = properties is not None and properties.keys() >= set(ready.get("required", ()))
    if not is_plain or known.fixed or (not known.is_flat and not _names_nothing(rest)):
        return None
    if f"{TOOL}_" in known.text or quoted(_HOLE) in dumps(rest):
        return None
    return Stencil(ready, labels, sources, notes, "descriptions" in options.mentions)


def _names_nothing(schema: Json) -> bool:
    known = outline(schema)
    return known.is_flat and not known.paths


def _frame(schema: Json) -> tuple[str, str, str, bool]:
    """The text before, between and after the items of `properties` and `required`, and their order."""
    lists = [key for key in schema if key in _BRACKETS]
    pieces = dumps(schema | dict.fromkeys(lists, _HOLE)).split(quoted(_HOLE))
    for number, key in enumerate(lists):
        opening, closing = _BRACKETS[key]
        pieces[number] += opening
        pieces[number + 1] = closing + pieces[number + 1]
    return pieces[0], "".join(pieces[1:-1]), pieces[-1], lists[0] == "required"


class Stencil:
    def __init__(
        self,
        ready: Json,
        labels: dict[ArgumentPath, str],
        sources: dict[ArgumentPath, ArgumentPath],
        notes: set[str],
        in_descriptions: bool,
    ) -> None:
        new = relabelled(ready, labels, sources, in_descriptions)
        schema, self._tool = new.parameters, Tool("", "", new.parameters, Origin(arguments=new.sources))
        self.notes, self.renaming = notes, new.renaming
        self.argument_names = new.table if in_descriptions else None
        self.encoded, self.slots = dumps(schema), slots_of(schema)
        self._descriptions, self._unmentioned = outline(ready).text, set[str]()
        self._aligned = align_arguments(self._tool, self._tool)
        self._swaps: dict[str, tuple[int, list[AlignedArgument]]] = {}  # an argument's place, and its twin's

        properties = schema["properties"].items()
        self._arguments = [f"{quoted(key)}:{dumps(node)}" for key, node in properties]
        self._nested = [
            (place, key, node)
            for place, (key, node) in enumerate(() if outline(schema).is_flat else properties)
            if isinstance(node, dict) and not _names_nothing(node)
        ]
        self._required = [*map(quoted, schema.get("required", ()))]

        self._head, self._middle, self._tail, self._is_required_first = _frame(schema)

    def may_mention(self, names: set[str]) -> bool:
        if not names <= self._unmentioned:
            if may_mention(self._descriptions, names):
                return True
            self._unmentioned = names | self._unmentioned if len(self._unmentioned) < _NAMES_KEPT else names
        return False

    def drawn(self, swap: tuple[Slot, Offer] | None, rng: random.Random) -> tuple[str, list[AlignedArgument]]:
        """The schema with any swap made and its arguments shuffled, and their alignment."""
        arguments, aligned, replaced = self._arguments, self._aligned, -1
        if swap:
            key = swap[0].key
            if key not in self._swaps:
                place = list(self._tool.parameters["properties"]).index(key)
                self._swaps[key] = place, align_arguments(self._tool, swapped(self._tool, *swap))
            (replaced, aligned), arguments = self._swaps[key], arguments.copy()
            arguments[replaced] = f'"{key}":{swap[1].encoded}'
        for place, key, node in self._nested:
            if place != replaced:
                arguments = arguments.copy()
                arguments[place] = f'"{key}":{dumps(reordered(node, rng))}'
        first, second = ",".join(shuffled(arguments, rng)), ",".join(shuffled(self._required, rng))
        if self._is_required_first:
            first, second = second, first
        return f"{self._head}{first}{self._middle}{second}{self._tail}", aligned
