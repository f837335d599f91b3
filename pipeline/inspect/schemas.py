"""Reading a stored JSON Schema afresh, so that validation does not inherit a fault of the build's walker."""

import functools
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator

from ...core.jsontext import Json, dumps, loads

# Without a format checker: patterns are JavaScript's, which Python cannot judge.
_METASCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)
_NAMED = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_PATHLESS = {"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"}
_PATHLESS |= {"$defs", "definitions"}
_HOLDERS = _NAMED | _PATHLESS | {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_HOLDERS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}


def below(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"


def argument_types(schema: Json) -> dict[str, set[str]]:
    """The path of each argument that a valid schema declares, with every type named at that path."""
    found: dict[str, set[str]] = {}
    for node, pointer in _nodes(schema, ""):
        if pointer is not None:
            for key in (*node.get("properties", ()), *node.get("required", ())):
                found.setdefault(below(pointer, key), set())
        if pointer and (named := node.get("type")):
            found[pointer].update([named] if isinstance(named, str) else named)
    return found


def schema_faults(schema: Json) -> Iterator[str]:
    """By draft 2020-12, with the older list of `items` too. A remote `$ref` is not followed."""
    for node, pointer in _nodes(schema, ""):
        for keyword, value in node.items():
            if fault := _keyword_fault(keyword, value) or (keyword == "$ref" and _dangling(value, schema)):
                yield f"`{keyword}`{f' of {pointer}' if pointer else ''}: {fault}"


def _nodes(node: Any, pointer: str | None) -> Iterator[tuple[Json, str | None]]:
    if not isinstance(node, dict):
        return
    yield node, pointer
    for keyword in filter(_HOLDERS.__contains__, node):
        value, inner = node[keyword], None if keyword in _PATHLESS else pointer
        if keyword in _NAMED and isinstance(value, dict):
            for key, child in value.items():
                is_argument = keyword == "properties" and inner is not None
                yield from _nodes(child, below(inner or "", key) if is_argument else inner)
        else:
            for child in value if isinstance(value, list) else [value]:
                yield from _nodes(child, inner)


def _keyword_fault(keyword: str, value: Any) -> str | None:
    """The metaschema judges each keyword alone, and slowly. Less their content, keywords repeat."""

    def hollow(child: Any) -> Any:
        return {} if isinstance(child, dict) else child

    if keyword in ("default", "const") or (keyword in ("description", "title") and isinstance(value, str)):
        return None
    if keyword in _NAMED and isinstance(value, dict):
        value = {key: child for key, child in value.items() if not isinstance(child, dict)}
    elif keyword in _HOLDERS:
        value = list(map(hollow, value)) if isinstance(value, list) else hollow(value)
        keyword = "prefixItems" if keyword == "items" and isinstance(value, list) and value else keyword
    elif keyword in ("enum", "examples") and isinstance(value, list):
        return None
    elif keyword == "required" and isinstance(value, list) and all(isinstance(key, str) for key in value):
        return None if len(set(value)) == len(value) else "a name is listed twice"
    return _judged(dumps({keyword: value}))


@functools.lru_cache(maxsize=4096)
def _judged(schema: str) -> str | None:
    return next((error.message for error in _METASCHEMA.iter_errors(loads(schema))), None)


def _dangling(ref: str, root: Json) -> str | None:
    node: Any = root
    try:
        for key in unquote(ref).split("/")[1:] if ref.startswith("#/") else ():
            node = node[int(key) if isinstance(node, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return f"{ref!r} points at nothing"
    return None
