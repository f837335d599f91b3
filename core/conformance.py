"""How a call departs from its tool's schema.

This covers names, `type` and `enum`: enough to count imperfect data and to tell same-named tools apart, at
a small part of the cost of full validation.
"""

from typing import Any

from .jsontext import Json
from .schema import TYPE_OF, type_names

UNDECLARED = "an undeclared argument"
MISSING = "a required argument missing"
WRONG_TYPE = "a value of the wrong type"
NOT_IN_ENUM = "a value outside its enum"

_COMBINING = frozenset({"allOf", "anyOf", "oneOf"})
_OPENING = ("additionalProperties", "patternProperties", *_COMBINING)


def violations(value: Any, schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    found = set()
    kind = schema.get("type")
    if kind is not None and kind != TYPE_OF[type(value)] and not _has_type(value, type_names(schema)):
        found.add(WRONG_TYPE)
    if "enum" in schema and not _is_member(value, schema["enum"]):
        found.add(NOT_IN_ENUM)
    if isinstance(value, dict):
        found |= _object_violations(value, schema)
    elif isinstance(value, list) and "items" in schema:
        for item in value:
            found |= violations(item, schema["items"])
    if not _COMBINING.isdisjoint(schema):
        for keyword in ("anyOf", "oneOf"):
            found |= min(
                (violations(value, each) for each in schema.get(keyword, ())), key=len, default=set()
            )
        for branch in schema.get("allOf", ()):
            found |= violations(value, branch) - {UNDECLARED}  # another branch may declare it
    return found


def _object_violations(value: Json, schema: Json) -> set[str]:
    properties, required = schema.get("properties", {}), schema.get("required", ())
    found = set() if all(map(value.__contains__, required)) else {MISSING}
    for name, child in value.items():
        if name in properties:
            found |= violations(child, properties[name])
        elif "properties" in schema and name not in required and not any(map(schema.get, _OPENING)):
            found.add(UNDECLARED)
    return found


def _has_type(value: Any, allowed: list[str]) -> bool:
    name = "integer" if isinstance(value, float) and value.is_integer() else TYPE_OF[type(value)]
    return name in allowed or (name == "integer" and "number" in allowed)


def _is_member(value: Any, members: list[Any]) -> bool:
    """In Python, True equals 1."""
    if isinstance(value, str):
        return value in members
    return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in members)
