"""How a call departs from its tool's schema.

This covers names, `type` and `enum`: enough to count imperfect data and to tell same-named tools apart, at
a small part of the cost of full validation.
"""

from typing import Any

from .jsontext import Json
from .schema import type_names

UNDECLARED = "an undeclared argument"
MISSING = "a required argument missing"
WRONG_TYPE = "a value of the wrong type"
NOT_IN_ENUM = "a value outside its enum"

_TYPES: dict[type, tuple[str, ...]] = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
}


def violations(value: Any, schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    found = set()
    if "type" in schema and not _has_type(value, type_names(schema)):
        found.add(WRONG_TYPE)
    if "enum" in schema and not any(_equal(value, member) for member in schema["enum"]):
        found.add(NOT_IN_ENUM)
    if isinstance(value, dict):
        found |= _object_violations(value, schema)
    elif isinstance(value, list):
        found.update(*(violations(item, schema.get("items")) for item in value))
    for keyword in ("anyOf", "oneOf"):
        found |= min(
            (violations(value, branch) for branch in schema.get(keyword, ())), key=len, default=set()
        )
    for branch in schema.get("allOf", ()):
        found |= violations(value, branch) - {UNDECLARED}  # another branch may declare it
    return found


def _object_violations(value: Json, schema: Json) -> set[str]:
    properties, required = schema.get("properties", {}), schema.get("required", ())
    found = {MISSING for name in required if name not in value}
    is_open = any(
        schema.get(k) for k in ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf")
    )
    if "properties" in schema and not is_open and value.keys() - properties.keys() - set(required):
        found.add(UNDECLARED)
    return found.union(*(violations(child, properties.get(name)) for name, child in value.items()))


def _has_type(value: Any, allowed: list[str]) -> bool:
    names = _TYPES[int if isinstance(value, float) and value.is_integer() else type(value)]
    return any(name in names for name in allowed)


def _equal(value: Any, member: Any) -> bool:
    return bool(value == member) and isinstance(value, bool) == isinstance(member, bool)
