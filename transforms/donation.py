"""Making a tool useless for its task, by swapping a needed argument for another tool's."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from ..core.conformance import violations
from ..core.jsontext import Json, dumps
from ..core.labels import ARGUMENT, is_label
from ..core.records import ArgumentPath, Tool
from ..core.schema import ArgumentRenaming, Outline, outline, renamable, rewrite, type_names, walk
from ..core.sharing import remembered, shared_like
from .chance import one_of
from .step import Context
from .words import word_set

Uses = dict[str, list[Any]]  # the values that a tool's calls give to each argument

_TRIES = 12
_EXAMPLES = {"string": "text", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_MAY_HOLD: dict[str, set[type]] = {
    "string": {str},
    "integer": {int, float},
    "number": {int, float},
    "boolean": {bool},
}
_SAYS_OPTIONAL = re.compile(r"optional|default|if (not|omitted|none)")
_WORD = re.compile(r"\w{3,}")
_STOP_WORDS = word_set(
    "the and for are this that with from which will should must can not default optional required "
    "specified given whether such any its you"
)

# Whether an argument has a default, and whether it says that it is optional. A required one that did would
# give its twin away.
_Looks = tuple[bool, bool]


class Slot(Struct, frozen=True):
    """A described argument that could be swapped."""

    key: str
    kind: tuple[_Looks, tuple[str, ...]]  # with its types
    empty: tuple[Any, ...]  # the values with which a call could have left it out


class Slots(Struct, frozen=True):
    all: list[Slot]
    needed: list[Slot]  # by any call
    paths: frozenset[ArgumentPath]
    words: frozenset[str]  # of the schema's descriptions


class Offer(Struct, frozen=True):
    name: str
    schema: Json
    encoded: str
    looks: _Looks
    words: frozenset[str]
    outline: Outline


def choose_swap(
    slots: Slots, description: str, used: Uses | None, context: Context
) -> tuple[Slot, Offer] | None:
    """None if no argument is needed, or if no donor has one that is sure not to do in its place."""
    needed = slots.needed
    if used is not None:
        needed = [s for s in slots.all if s.key in used and not any(map(s.empty.__contains__, used[s.key]))]
    if not needed:
        return None
    slot = one_of(needed, context.rng)
    offers, values = _offers(context.donors)[slot.kind], used[slot.key] if used else ()
    is_said = description.lower().__contains__
    for _ in range(_TRIES if offers else 0):
        offer = one_of(offers, context.rng)
        # Different words alone prove little: "location" would do for "city".
        is_unlike = offer.words.isdisjoint(slots.words) and not any(map(is_said, offer.words))
        if is_unlike and (offer.name,) not in slots.paths and (not values or _refuses(offer.schema, values)):
            return slot, offer
    return None


def swapped(tool: Tool, slot: Slot, offer: Offer) -> Tool:
    old, origin, known = tool.parameters, tool.origin, outline(tool.parameters)
    parameters = old | {"properties": old["properties"] | {slot.key: offer.schema}}
    if not is_label(ARGUMENT, slot.key):  # a label stays, but a real name would promise the old meaning
        parameters = rewrite(parameters, ArgumentRenaming({(slot.key,): offer.name}).node)
    elif known.is_flat:
        text, values = f"{known.text}\n{offer.outline.text}", known.values | offer.outline.values
        # The offer's items may have titles.
        known = known.replace(text=text, values=values, is_documented=False)
        parameters = shared_like(old, parameters, known)
    kept = {path: source for path, source in origin.arguments.items() if path[0] != slot.key}
    return tool.replace(parameters=parameters, origin=origin.replace(arguments=kept))


@remembered
def slots_of(schema: Json) -> Slots:
    paths, required = set(renamable(schema)), schema.get("required")
    slots = [
        Slot(key, (_looks(node), tuple(type_names(node))), (None, "", [], {}, node.get("default")))
        for key, node in schema.get("properties", {}).items()
        if (key,) in paths and isinstance(node, dict) and node.get("description")
    ]
    if not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "if")):
        slots = []  # a branch may declare them again
    needed = [slot for slot in slots if slot.kind[1] and (not required or slot.key in required)]
    return Slots(slots, needed, outline(schema).paths, _words(outline(schema).text))


def _refuses(schema: Json, values: Sequence[Any]) -> bool:
    if (
        isinstance(kind := schema.get("type"), str)
        and kind in _MAY_HOLD
        and _MAY_HOLD[kind].isdisjoint(map(type, values))
    ):
        return True
    return all(violations(value, schema) and violations([value], schema) for value in values)


def _looks(schema: Json) -> _Looks:
    return "default" in schema, bool(_SAYS_OPTIONAL.search(schema["description"].lower()))


class _Offers(dict[tuple[_Looks, tuple[str, ...]], list[Offer]]):
    """The donors' arguments, by the kinds of argument that they look like and cannot stand in for."""

    def __init__(self, donors: Sequence[Tool]) -> None:
        self.donors = donors
        self._all = [offer for donor in donors for offer in _plain_arguments(donor)]

    def __missing__(self, kind: tuple[_Looks, tuple[str, ...]]) -> list[Offer]:
        typical = [_EXAMPLES.get(name) for name in kind[1]]
        self[kind] = [
            offer for offer in self._all if offer.looks == kind[0] and _refuses(offer.schema, typical)
        ]
        return self[kind]


_latest = _Offers(())


def _offers(donors: Sequence[Tool]) -> _Offers:
    """A build has one tuple of donors, which a worker is sent again with each slice."""
    global _latest
    offers = _latest
    if offers.donors is not donors:
        if not isinstance(donors, tuple) or repr(offers.donors) != repr(donors):
            offers = _latest = _Offers(tuple(donors))
        offers.donors = tuple(donors)
    return offers


def _plain_arguments(donor: Tool) -> Iterator[Offer]:
    """Described arguments that bring no names along: nested ones, titles or mentions would stand out."""
    for name, schema in donor.parameters.get("properties", {}).items():
        if not (isinstance(schema, dict) and schema.get("description")):
            continue
        known = outline(schema)
        if "_" in known.text or any(
            node.keys() & {"properties", "required", "$ref"} for node, _ in walk(schema)
        ):
            continue
        plain = {keyword: value for keyword, value in schema.items() if keyword != "title"}
        yield Offer(name, plain, dumps(plain), _looks(plain), _words(schema["description"]), known)


def _words(text: str) -> frozenset[str]:
    return frozenset(
        [sys.intern(word.removesuffix("s")) for word in {*_WORD.findall(text.lower())} - _STOP_WORDS]
    )
