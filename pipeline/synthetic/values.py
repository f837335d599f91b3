"""Arguments for any schema, each with the words in which a person would give it.

Values are guessed from the common keywords, and the caller validates the call against the whole schema.
"""

import math
import random
import re
from typing import Any

from ...core.jsontext import Json, spaced
from ...core.schema import type_names
from .fakes import fake_value
from .guesses import examples_of, number_range, part_of_range, string_kind
from .patterns import MAX_LENGTH, SamplingError, matching
from .wording import Detail, label, listing

_MAX_STEPS = 120  # which bounds recursive schemas, and the length of a request
_MAX_OPTIONAL = 2
_VAGUE = (None, "code", "city", "tag")  # guesses that an API's own example improves on
_SAFE_TO_MATCH = 20  # a careless pattern takes exponential time to refuse a longer string


class ArgumentSampler:
    """Draws the arguments of one call."""

    def __init__(self, root: Json, subject: str, rng: random.Random) -> None:
        self._root, self._subject, self._rng = root, subject, rng
        self._steps = 0
        self._given: set[str] = set()

    def arguments(self) -> list[Detail]:
        return self._details(self._settled(self._root), is_top=True)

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
            words, is_clear = label(key, child.get("description", ""), _other_descriptions(properties, key))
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
            key = fake_value("field", self._rng)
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
        usual_low, usual_high = number_range(key)
        low = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf))
        high = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf))
        if max(low, usual_low) < min(high, usual_high):
            low, high = max(low, usual_low), min(high, usual_high)
        span = max(usual_high - usual_low, 10 * node.get("multipleOf", 0))
        low, high = (high - span, high) if low == -math.inf else (low, min(high, low + span))
        value: float = low + (high - low) * self._rng.uniform(*part_of_range(key))
        if step := node.get("multipleOf"):
            value = round(max(round(value / step), 1 if low > 0 else -math.inf) * step, 10)
            return int(value) if value == int(value) else value
        # Many catalogs say `number` of counts and IDs.
        return round(value) if is_whole or high - low > 2 else round(value, 2)

    def _string(self, node: Json, key: str) -> str:
        low, high = node.get("minLength", 0), node.get("maxLength", MAX_LENGTH)
        if "x-pattern" in node or low > MAX_LENGTH:
            raise SamplingError
        examples, kind = examples_of(node), string_kind(key, node, self._subject)
        if examples and (kind in _VAGUE or "pattern" in node):
            value = self._rng.choice(examples)
        else:
            # Not the same one twice: nobody merges a branch into itself.
            draws = (fake_value(kind or "slug", self._rng) for _ in range(5))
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
