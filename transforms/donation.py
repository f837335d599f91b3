"""Making a tool useless for its task, by swapping a needed argument for another."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.conformance import violations
from ..core.jsontext import Json, dumps
from ..core.records import Tool
from ..core.renaming import ARGUMENT, is_label
from ..core.schema import ArgumentRenaming, outline, renamable, rewrite, type_names, walk
from ..core.sharing import memoized
from .phrases import invent
from .step import Context, one_of, shuffled
from .topics import is_narrow, is_vague, kinds_of_value, stems
from .words import as_words, split_words

Uses = dict[str, list[Any]]  # the values that a tool's calls give to each argument

_TRIES, _INVENTIONS = 12, 200
_FEWEST_OFFERS = 4  # fewer would recur so often that they could be learnt by heart
_EXAMPLES = {"string": "text", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_SAYS_OPTIONAL = re.compile(r"optional|default|if (not|omitted|none)")
_PROSE = ("description", "title")
_BOUNDS = frozenset({"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"})


class Argument(NamedTuple):
    """A described argument, with what is compared when one is to replace another."""

    name: str
    schema: Json
    looks: tuple[bool, bool]  # whether it has a default, and whether it says that it is optional
    shape: str  # its looks, script, keywords and types
    sizes: tuple[int, int, int]  # of its name, its description and the rest
    stems: frozenset[str]
    kinds: frozenset[str]  # of value

    @classmethod
    def of(cls, name: str, schema: Json) -> "Argument":
        text, rest = schema["description"], {k: v for k, v in schema.items() if k not in _PROSE}
        looks = "default" in schema, bool(_SAYS_OPTIONAL.search(text.lower()))
        nodes = [(sorted(node), node.get("type")) for node, _ in walk(rest)]
        words = stems(name) | stems(text) | stems(" ".join(sorted(outline(schema).values)))
        sizes = len(name), len(text), len(dumps(rest))
        return cls(
            name, schema, looks, dumps([looks, text.isascii(), nodes]), sizes, words, kinds_of_value(words)
        )

    def avoids(self, words: frozenset[str], kinds: frozenset[str]) -> bool:
        return words.isdisjoint(self.stems) and kinds.isdisjoint(self.kinds)


def swapped_alike(tool: Tool, used: Uses | None, request: frozenset[str], context: Context) -> Tool | None:
    """The new argument has the old one's type, keywords and lengths, and is about something else."""
    names = " ".join([tool.origin.name or "", *(path[-1] for path in tool.origin.arguments.values())])
    said = request | stems(names) | stems(tool.description) | _stems_in(tool.parameters)
    separator = _separator(tool)
    for old in shuffled(_needed(tool, used), context.rng):
        kinds = old.kinds | kinds_of_value(stems(" ".join(tool.origin.arguments.get((old.name,), ()))))
        # Different words alone prove little: "location" would do for "city", and anything for "the value".
        offers = [] if is_vague(old.stems) else _offers(context.donors).like(old)
        offers = [offer for offer in offers if offer.avoids(said, kinds)]
        drawn = (
            [one_of(offers, context.rng)]
            if len(offers) >= _FEWEST_OFFERS
            else _invented(old, separator, context)
        )
        new = next((each for each in drawn if each.avoids(said, kinds)), None)
        if new and (twin := _swapped(tool, old, *_styled(new, old, separator))):
            return twin
    return None


def swapped_for_another_type(tool: Tool, used: Uses | None, context: Context) -> Tool | None:
    """The paper's swap: the new argument refuses the old one's values."""
    if not (needed := _needed(tool, used)):
        return None
    old, said = one_of(needed, context.rng), stems(tool.description) | _stems_in(tool.parameters)
    offers = _offers(context.donors).refusing(old)
    for _ in range(_TRIES if offers else 0):
        new = one_of(offers, context.rng)
        is_useless = said.isdisjoint(new.stems) and _refuses(new.schema, used[old.name] if used else ())
        if is_useless and (twin := _swapped(tool, old, new.name, new.schema)):
            return twin
    return None


def _needed(tool: Tool, used: Uses | None) -> list[Argument]:
    """What the calls cannot do without. Of a tool that is not called, what it requires."""
    arguments, required = _described(tool.parameters), tool.parameters.get("required")
    if used is None:
        return [
            each for each in arguments if "type" in each.schema and (not required or each.name in required)
        ]
    return [
        each
        for each in arguments
        if each.name in used
        and not any(value in (None, "", [], {}, each.schema.get("default")) for value in used[each.name])
    ]


@memoized
def _described(schema: Json) -> list[Argument]:
    if not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "if")):
        return []  # a branch may declare them again
    paths = set(renamable(schema))
    return [
        Argument.of(name, node)
        for name, node in schema.get("properties", {}).items()
        if (name,) in paths and isinstance(node, dict) and node.get("description")
    ]


@memoized
def _stems_in(schema: Json) -> frozenset[str]:
    known = outline(schema)
    return stems(" ".join([known.text, *known.values, *(path[-1] for path in known.paths)]))


def _swapped(tool: Tool, old: Argument, name: str, schema: Json) -> Tool | None:
    parameters = tool.parameters | {"properties": tool.parameters["properties"] | {old.name: schema}}
    if not is_label(ARGUMENT, old.name):  # a label stays, but a real name would promise the old meaning
        if (name,) in outline(tool.parameters).paths:
            return None
        parameters = rewrite(parameters, ArgumentRenaming({(old.name,): name}).node)
    kept = {path: source for path, source in tool.origin.arguments.items() if path[0] != old.name}
    return tool.replace(parameters=parameters, origin=tool.origin.replace(arguments=kept))


def _invented(old: Argument, separator: str, context: Context) -> Iterator[Argument]:
    """Only for a plain argument: an enum, a format or a default would still speak of the old meaning."""
    schema, text = old.schema, old.schema["description"]
    item = schema.get("items", schema)
    is_plain = isinstance(item, dict) and schema.keys() - _BOUNDS <= {"type", "items", *_PROSE}
    if not is_plain or (item is not schema and item.keys() != {"type"}) or old.looks[1] or not text.isascii():
        return
    kind, name_length = str(item.get("type")), None if is_label(ARGUMENT, old.name) else len(old.name)
    for _ in range(_INVENTIONS):
        length = len(text.removesuffix("."))
        if made := invent(kind, item is not schema, name_length, length, separator, context.rng):
            words, meaning, padding = made
            new = Argument.of("_".join(words), schema | {"description": meaning})
            yield new._replace(schema=schema | {"description": meaning + padding})


def _separator(tool: Tool) -> str:
    """What parts the words of its arguments' names: nothing, in camel case."""
    names = " ".join(tool.parameters.get("properties", ()))
    return "" if re.search("[a-z][A-Z]", names) else "-" if "-" in names else "_"


def _styled(new: Argument, old: Argument, separator: str) -> tuple[str, Json]:
    """The new name and schema, with the capitals, full stop and order of keywords that the old ones have."""

    def begun_like(model: str, text: str) -> str:
        return (text[:1].upper() if model[:1].isupper() else text[:1].lower()) + text[1:]

    words, model = split_words(new.name), old.schema["description"]
    name = begun_like(old.name, separator.join(words) if separator else "".join(map(str.capitalize, words)))
    text = begun_like(model, new.schema["description"].strip().removesuffix(".")) + "." * model.endswith(".")
    own = new.schema | {"description": text, "title": as_words(name).title()}
    return name.upper() if old.name.isupper() else name, {keyword: own[keyword] for keyword in old.schema}


def _refuses(schema: Json, values: Sequence[Any]) -> bool:
    return all(violations(value, schema) and violations([value], schema) for value in values)


def _near(size: int) -> range:
    """Within two and a tenth of their mean, so that each of two sizes is near the other or neither is."""
    return range(math.ceil((19 * size - 40) / 21), (21 * size + 40) // 19 + 1)


class _Offers:
    """The donors' arguments."""

    def __init__(self, donors: Sequence[Tool]) -> None:
        self.donors = donors
        self._all = list({(a.name, a.schema["description"]): a for t in donors for a in _plain(t)}.values())
        self._by_shape: dict[str, list[Argument]] = {}
        for offer in self._all:
            if is_narrow(offer.stems) and split_words(offer.name):
                self._by_shape.setdefault(offer.shape, []).append(offer)
        self._found: dict[object, list[Argument]] = {}

    def like(self, old: Argument) -> list[Argument]:
        is_labelled = is_label(ARGUMENT, old.name)
        if (key := (old.shape, old.sizes, is_labelled)) not in self._found:
            name, text, rest = map(_near, old.sizes)
            self._found[key] = [
                offer
                for offer in self._by_shape.get(old.shape, ())
                if offer.sizes[1] in text
                and offer.sizes[2] in rest
                and (is_labelled or offer.sizes[0] in name)
            ]
        return self._found[key]

    def refusing(self, old: Argument) -> list[Argument]:
        if (key := (old.looks, *type_names(old.schema))) not in self._found:
            typical = [_EXAMPLES.get(name) for name in type_names(old.schema)]
            self._found[key] = [o for o in self._all if o.looks == old.looks and _refuses(o.schema, typical)]
        return self._found[key]


_recent: list[_Offers] = []  # a build has a tuple of donors for each split


def _offers(donors: Sequence[Tool]) -> _Offers:
    offers = next((each for each in _recent if each.donors is donors), None)
    if offers is None:
        offers = _Offers(tuple(donors))
        _recent[:] = [offers, *_recent[:7]]
    return offers


def _plain(donor: Tool) -> Iterator[Argument]:
    """Described arguments that bring no names along: nested ones, titles or mentions would stand out."""
    for name, schema in donor.parameters.get("properties", {}).items():
        if not (isinstance(schema, dict) and schema.get("description")) or "_" in outline(schema).text:
            continue
        if not any(node.keys() & {"properties", "required", "$ref"} for node, _ in walk(schema)):
            yield Argument.of(
                name, {keyword: value for keyword, value in schema.items() if keyword != "title"}
            )
