"""Arguments for any schema, each with the words in which a person would give it.

Values are guessed from the common keywords and from names, and each call is then validated in full.
"""

import contextlib
import functools
import math
import random
import re
from typing import Any, TypeVar

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from ...core.jsontext import Json, spaced
from ...core.schema import type_names
from ...transforms.words import split_words
from .fakes import MAX_LENGTH, Fakes, SamplingError, matching
from .wording import Detail, label, listing

T = TypeVar("T")

_TRIES = 40
_MAX_STEPS = 120  # which bounds recursive schemas, and the length of a request
_MAX_OPTIONAL = 2
_VAGUE = (None, "code", "city", "tag")  # guesses that an API's own example improves on
_SAFE_TO_MATCH = 20  # a careless pattern takes exponential time to refuse a longer string

_FORMATS = {
    **{name: name for name in ("date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")},
    **dict.fromkeys(("uri", "url", "iri", "uri-reference", "iri-reference"), "url"),
    "date-time": "timestamp",
    "idn-email": "email",
    "binary": "file",
    "json": "json",
}
# The first that matches the end of the name, in the singular, decides.
_STRINGS = {
    "email|e mail|cc|bcc|recipient": "email",
    "phone( number)?|mobile": "phone",
    "url|uri|link|website|endpoint": "url",
    "domain|host|hostname": "hostname",
    "ip( address)?": "ipv4",
    "uuid|guid": "uuid",
    "sha|hash|cursor|token": "hash",
    "id|identifier|code|sku": "code",
    "number|pmid|asn": "digits",
    "(dir|directory|folder)( path| name)?": "folder",
    "path|file( name)?|filename|dockerfile|object key": "file",
    "first name": "first_name",
    "last name|surname": "last_name",
    "user ?name|user|owner|assignee|login": "username",
    "(full|contact|customer|person) name|author|customer|person": "person",
    "company|organization|org": "company",
    "(branch|head|base)( name)?": "branch",
    "city|location|place": "city",
    "country": "country",
    "address|street": "street",
    "language": "language",
    "currency": "currency",
    "colou?r": "color",
    "version": "version",
    "timestamp|datetime|since|(created|updated) at|time": "timestamp",
    "date|day|date (start|end)": "date",
    "title|subject|summary": "title",
    "description|body|content|text|message|comment|note|observation|reason|markdown|benefit": "sentence",
    "q|query|search|term|keyword|topic|pattern": "topic",
    "tag|label|category|type|kind": "tag",
    "command|entrypoint": "command",
}
_ENDS = frozenset({"end", "until", "to", "before", "out", "return"})
_LOWER = frozenset({"min", "minimum", "lower", "start", "from"})
_UPPER = _ENDS | {"max", "maximum", "upper"}
_NUMBERS = {
    "year": (1990, 2030),
    "port": (1024, 9000),
    "lat|latitude": (-60, 70),
    "lon|lng|long|longitude": (-170, 170),
    "id|number|asn": (100, 9999),
    "price|amount|cost": (5, 500),
    "per page|limit|size|results|rows|records": (5, 50),
}


class ArgumentSampler:
    """Draws the arguments of one tool's calls."""

    def __init__(self, schema: Json, subject: str, fakes: Fakes) -> None:
        """`subject` is what the tool acts on: the `path` of one that lists a directory is a folder."""
        self._root, self._subject, self._fakes = schema, subject, fakes
        self._validator = Draft202012Validator(schema, registry=Registry())  # or it would fetch remote $refs
        self._label, self._string_kind = functools.cache(label), functools.cache(_string_kind)

    def draw(self, rng: random.Random) -> list[Detail] | None:
        """None if no valid arguments were found."""
        for _ in range(_TRIES):
            self._rng, self._steps, self._given = rng, 0, set[str]()
            with contextlib.suppress(
                SamplingError, Unresolvable, RecursionError, ArithmeticError, ValueError
            ):
                details = self._details(self._settled(self._root), is_top=True)
                if self._validator.is_valid({detail.key: detail.value for detail in details}):
                    return details
        return None

    def _settled(self, schema: Any) -> Json:
        """The schema with its references followed, one branch of each choice taken, and all merged."""
        self._steps += 1
        if schema is False or self._steps > _MAX_STEPS:
            raise SamplingError
        node: Json = {} if schema is True else dict(schema)
        parts = list(node.pop("allOf", ()))
        if "$ref" in node:
            parts.append(self._root.get("$defs", {}).get(node.pop("$ref").rpartition("/")[2], False))
        for branches in (node.pop(keyword) for keyword in ("anyOf", "oneOf") if keyword in node):
            real = [b for b in branches if not isinstance(b, dict) or b.get("type") != "null"]
            parts.append(self._rng.choice(real or branches))
        for part in map(self._settled, parts):
            joined = {
                "properties": part.get("properties", {}) | node.get("properties", {}),
                "required": [*node.get("required", ()), *part.get("required", ())],
            }
            node = part | node | {keyword: value for keyword, value in joined.items() if value}
        return node

    def _details(self, node: Json, *, is_top: bool = False) -> list[Detail]:
        properties, required = node.get("properties", {}), dict.fromkeys(node.get("required", ()))
        optional = [key for key in properties if key not in required]
        least = max(node.get("minProperties", 0) - len(required), int(not required and not is_top))
        if is_top and not required and self._rng.random() < 0.85:
            least = max(least, 1)
        count = max(least, self._rng.randint(0, _MAX_OPTIONAL if is_top else 1))
        chosen = {*required, *self._rng.sample(optional, min(count, len(optional)))}
        details: list[Detail] = []
        for key in dict.fromkeys(key for key in (*properties, *required) if key in chosen):
            child = self._settled(properties.get(key, True))
            others = _other_descriptions(properties, key)
            words, is_clear = self._label(key, child.get("description", ""), others)
            if key not in required and (not is_clear or child.get("deprecated")):
                continue
            detail = Detail(key, words, *self._value(child, key))
            if key in required or detail.value != child.get("default"):  # or leaving it out is right too
                details.append(detail)
        if len({detail.label for detail in details}) < len(details):
            raise SamplingError
        return details

    def _value(self, node: Json, key: str) -> tuple[Any, str]:
        if "const" in node or "enum" in node:
            members = [node["const"]] if "const" in node else node["enum"]
            if not (members := [m for m in members if m not in (None, "")] or members):
                raise SamplingError
            return _said(self._rng.choice(members))
        match _type(node):
            case "object":
                return self._object(node)
            case "array":
                return self._array(node, key)
            case "boolean":
                return _said(not node["default"] if "default" in node else self._rng.random() < 0.7)
            case "integer" | "number" as kind:
                return _said(self._number(node, key, is_whole=kind == "integer"))
            case "null":
                return _said(None)
        return _said(self._string(node, key))

    def _object(self, node: Json) -> tuple[Json, str]:
        if node.get("properties") or node.get("required"):
            details = self._details(node)
        elif node.get("additionalProperties", "properties" not in node) is False:  # no key is declared
            return {}, "{}"
        else:
            key = self._fakes.value("field", self._rng)
            inner = self._settled(node.get("additionalProperties", True))
            details = [Detail(key, f'"{key}" set to', *self._value(inner, key))]
        if not details:
            raise SamplingError
        return {d.key: d.value for d in details}, f"({', '.join(f'{d.label} {d.words}' for d in details)})"

    def _array(self, node: Json, key: str) -> tuple[list[Any], str]:
        schemas = node.get("prefixItems", [])
        count = len(schemas) or min(self._rng.randint(1, 2), node.get("maxItems", 2))
        items: list[tuple[Any, str]] = []
        for index in range(max(count, node.get("minItems", 0))):
            child = self._settled(schemas[index] if index < len(schemas) else node.get("items", True))
            item = self._value({"description": node.get("description", "")} | child, key)
            if item not in items or schemas or index < node.get("minItems", 0):
                items.append(item)
        return [value for value, _ in items], listing([words for _, words in items]) or "[]"

    def _number(self, node: Json, key: str, *, is_whole: bool) -> float:
        usual_low, usual_high = _by_ending(key, _NUMBERS) or (1, 12)
        low = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
        high = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf))
        if max(low, usual_low) < min(high, usual_high):
            low, high = max(low, usual_low), min(high, usual_high)
        span = max(usual_high - usual_low, 10 * node.get("multipleOf", 0))
        low, high = (high - span, high) if low == -math.inf else (low, min(high, low + span))
        words = set(split_words(key))  # a minimum must stay below its maximum
        part = (0, 0.5) if words & _LOWER else (0.5, 1) if words & _UPPER else (0, 1)
        value: float = low + (high - low) * self._rng.uniform(*part)
        if step := node.get("multipleOf"):
            value = round(max(round(value / step), 1 if low > 0 else -math.inf) * step, 10)
            return int(value) if value == int(value) else value
        # Many catalogs say `number` of counts and IDs.
        return round(value) if is_whole or high - low > 2 else round(value, 2)

    def _string(self, node: Json, key: str) -> str:
        low, high = node.get("minLength", 0), node.get("maxLength", MAX_LENGTH)
        if "x-pattern" in node or low > MAX_LENGTH:
            raise SamplingError
        kind = _FORMATS.get(node.get("format", ""))
        kind = kind or self._string_kind(key, node.get("description", ""), self._subject)
        if kind in ("date", "timestamp") and not _ENDS.isdisjoint(split_words(key)):
            kind = f"last_{kind}"
        if (examples := _examples(node)) and (kind in _VAGUE or "pattern" in node):
            value = self._rng.choice(examples)
        else:
            # Not the same one twice: nobody merges a branch into itself.
            draws = (self._fakes.value(kind or "slug", self._rng) for _ in range(5))
            value = next((drawn for drawn in draws if drawn not in self._given), "")
            self._given.add(value)
        if "pattern" in node:
            if len(value) > _SAFE_TO_MATCH or not re.search(node["pattern"], value):
                value = matching(node["pattern"], self._rng, low)
        elif not low <= len(value) <= high:
            value = matching(f"[a-z0-9]{{{max(low, min(high, 8))}}}", self._rng)
        if not value.strip() or not value.isprintable():
            raise SamplingError
        return value


def _other_descriptions(properties: Json, key: str) -> tuple[str, ...]:
    others = (node for name, node in properties.items() if name != key and isinstance(node, dict))
    return tuple(node.get("description", "") for node in others)


def _type(node: Json) -> str:
    if names := type_names(node):
        return next((name for name in names if name != "null"), "null")
    for keyword, kind in (("properties", "object"), ("items", "array"), ("minimum", "number")):
        if keyword in node:
            return kind
    return "object" if node.get("required") else "string"


def _said(value: Any) -> tuple[Any, str]:
    return value, f'"{value}"' if isinstance(value, str) else spaced(value)


def _string_kind(key: str, description: str, subject: str) -> str | None:
    description = description.lower()
    if re.search("alpha-2|(country|location) code", description):
        return "country_code"
    if key in ("source", "destination") and "file" in subject:
        return "file"
    if key in ("to", "from") and "mail" in subject + description:
        return "email"
    if key == "to" and "message" in subject:
        return "phone"
    if key == "name" and re.search(r"\b(contact|person|customer|user|pet)", subject):
        return "first_name"
    is_folder = key == "path" and "director" in subject and "file or" not in subject
    return "folder" if is_folder else _by_ending(key, _STRINGS)


def _by_ending(key: str, table: dict[str, T]) -> T | None:
    words = " ".join(split_words(key))
    return next((value for ending, value in table.items() if re.search(rf"\b({ending})s?$", words)), None)


def _examples(node: Json) -> list[str]:
    """The strings that a schema gives as examples, in its keywords or quoted in its description."""
    given = [node.get("example"), *node.get("examples", ())]
    if found := re.search(
        r"(?i)(such as|e\.g\.|for example)[,:]? (['\"`].{,200})", node.get("description", "")
    ):
        given += [text for _, text in re.findall(r"""(?:^|, |or )(['"`])(.{1,40}?)\1""", found[2])]
    return [example for example in given if example and isinstance(example, str)]
