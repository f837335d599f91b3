"""Walking and renaming the arguments of a JSON Schema.

Keywords are told from argument names by where they stand, so arguments may be called `type` or `properties`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from .errors import CiprError
from .jsontext import Json
from .records import ArgumentPath, Record
from .sharing import Shared, shared_like

# Subschemas that describe the same value, or its elements, and so share its path.
_SAME_PATH = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"}
)
# Subschemas that no path leads to: they apply under keys that are data, or through a `$ref`.
_NO_PATH = frozenset(
    {"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"}
    | {"$defs", "definitions"}
)
_NESTING = _SAME_PATH | _NO_PATH | {"properties"}
_MAPS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)

_NOTABLE = frozenset({"properties", "required", "const", "default", "enum", "$ref", "title"})
_NAME_LISTS = frozenset({"required", "optional", "propertyOrdering"})
_NAME_MAPS = frozenset({"properties", "dependentSchemas", "dependentRequired", "dependencies"})
_VALUES = frozenset({"default", "example", "examples"})
_NAMING = _NAME_LISTS | _NAME_MAPS | _VALUES

_NESTED = (dict, list)
TYPE_OF: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}

Visitor = Callable[[Json, ArgumentPath | None], Json]


class NameClash(CiprError):
    """A new name is one that the data already uses without declaring it."""


def walk(schema: Any) -> list[tuple[Json, ArgumentPath | None]]:
    """Every subschema with its path, parents first."""
    found: list[tuple[Json, ArgumentPath | None]] = []
    if isinstance(schema, dict):
        _gather(schema, (), found)
    return found


def _gather(node: Json, path: ArgumentPath | None, found: list[tuple[Json, ArgumentPath | None]]) -> None:
    found.append((node, path))
    for keyword in node:
        if keyword not in _NESTING:
            continue
        value, below = node[keyword], None if keyword in _NO_PATH else path
        if keyword == "properties" and below is not None and isinstance(value, dict):
            for key, child in value.items():
                if isinstance(child, dict):
                    _gather(child, (*below, key), found)
            continue
        if keyword in _MAPS and isinstance(value, dict):
            value = [*value.values()]
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, dict):
                _gather(child, below, found)


def rewrite(schema: Any, visit: Visitor, before: Callable[[Json], Json] | None = None) -> Any:
    """A new schema. `visit` gets a copy of each subschema after its children, `before` ahead of them."""
    return _rebuilt(schema, (), visit, before)


def _rebuilt(
    old: Any, path: ArgumentPath | None, visit: Visitor, before: Callable[[Json], Json] | None
) -> Any:
    if not isinstance(old, dict):
        return old
    node = before(old.copy()) if before else old.copy()
    for keyword in node:
        if keyword not in _NESTING:
            continue
        value, below = node[keyword], None if keyword in _NO_PATH else path
        if keyword == "properties" and below is not None and isinstance(value, dict):
            node[keyword] = {k: _rebuilt(v, (*below, k), visit, before) for k, v in value.items()}
        elif keyword in _MAPS and isinstance(value, dict):
            node[keyword] = {k: _rebuilt(v, below, visit, before) for k, v in value.items()}
        elif isinstance(value, list):
            node[keyword] = [_rebuilt(child, below, visit, before) for child in value]
        else:
            node[keyword] = _rebuilt(value, below, visit, before)
    return visit(node, path)


class Outline(Record, frozen=True):
    """What one walk finds in a schema, apart from any order."""

    paths: frozenset[ArgumentPath]  # of the declared arguments
    values: frozenset[str]  # the strings that it names as values
    text: str  # holds every description
    is_documented: bool  # whether it has no title, and every argument a description
    is_flat: bool  # whether the keys of its own `properties` are all the names in it
    fixed: frozenset[ArgumentPath | None]  # where names cannot change


def outline(schema: Json) -> Outline:
    if type(schema) is not Shared:
        return _outline(schema)
    if schema.outline is None:
        schema.outline = _outline(schema)
    return schema.outline  # type: ignore[no-any-return]


def _outline(schema: Json) -> Outline:
    paths: set[ArgumentPath] = set()
    values: list[Any] = []
    texts, described, fixed, is_flat, has_titles = [], set(), set(), True, False
    for node, path in walk(schema):
        if isinstance(text := node.get("description"), str):
            texts.append(text)
            if text.strip():
                described.add(path)
        if _NOTABLE.isdisjoint(node):
            continue
        has_titles = has_titles or "title" in node
        if "default" in node:
            values.append(node["default"])
        if "enum" in node or "const" in node or "$ref" in node:
            values += (members := [node.get("const"), *node.get("enum", ())])
            if "$ref" in node or dict in map(type, members):
                fixed.add(path)
        if "properties" in node or "required" in node:
            for name in {*node.get("properties", ()), *node.get("required", ())}:
                is_flat = is_flat and node is schema
                if path is not None:
                    paths.add((*path, name))
    strings = frozenset([value for value in values if isinstance(value, str)])
    is_flat = is_flat and len(paths) == len(schema.get("properties", ()))
    is_documented = described >= paths and not has_titles
    return Outline(frozenset(paths), strings, "\n".join(texts), is_documented, is_flat, frozenset(fixed))


def declared(schema: Json) -> list[ArgumentPath]:
    """Each argument at any depth, once, in order. A name in `required` alone counts."""
    if type(schema) is Shared and outline(schema).is_flat:  # which spares a walk
        return [(name,) for name in schema.get("properties", ())]
    paths = (
        (*path, name)
        for node, path in walk(schema)
        if path is not None and not _NOTABLE.isdisjoint(node)
        for name in (*node.get("properties", ()), *node.get("required", ()))
    )
    return list(dict.fromkeys(paths))


def renamable(schema: Json) -> list[ArgumentPath]:
    """The declared arguments, less those inside a recursive type or an enum of objects.

    Neither can follow a rename: the first has no end of paths, and the second holds values.
    """
    fixed, paths = outline(schema).fixed, declared(schema)
    return [p for p in paths if not any(p[:n] in fixed for n in range(len(p)))] if fixed else paths


def type_names(schema: Json) -> list[str]:
    """A schema's `type`, which may be one name, several or absent."""
    given = schema.get("type", [])
    return [given] if isinstance(given, str) else list(given)


@functools.lru_cache(maxsize=2**14)
def to_pointer(path: ArgumentPath) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def from_pointer(pointer: str) -> ArgumentPath:
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:])


def pointed_at(root: Any, ref: str) -> Any:
    """What a reference such as `#/$defs/a` leads to, or None."""
    try:
        for key in from_pointer(unquote(ref[1:])):
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return root


class ArgumentRenaming:
    """New names for one tool's arguments, by their present paths. All take effect at once."""

    def __init__(self, names: Mapping[ArgumentPath, str]) -> None:
        self.names = names
        self._taken = {(*path[:-1], name) for path, name in names.items()}

    def key(self, parent: ArgumentPath, key: str) -> str:
        path = (*parent, key)
        if path in self.names:
            return self.names[path]
        if path in self._taken:
            raise NameClash(f"the undeclared argument {key!r} would be mistaken for a renamed one")
        return key

    def path(self, path: ArgumentPath) -> ArgumentPath:
        if len(path) < 2:
            return (self.names.get(path, path[0]),) if path else ()
        return (*self.path(path[:-1]), self.names.get(path, path[-1]))

    def value(self, value: Any, path: ArgumentPath = ()) -> Any:
        if isinstance(value, dict):
            names = self.names
            return {
                names.get((*path, key)) or self.key(path, key): self.value(child, (*path, key))
                if isinstance(child, _NESTED)
                else child
                for key, child in value.items()
            }
        if isinstance(value, list):
            return [self.value(child, path) for child in value]
        return value

    def schema(self, schema: Json) -> Json:
        if not self.names:
            return schema
        if not _SAME_PATH.isdisjoint(schema) or max(map(len, self.names)) > 1:
            return shared_like(schema, rewrite(schema, self._node))
        return shared_like(schema, self._node(schema.copy(), ()))  # only the top changes

    def _node(self, node: Json, path: ArgumentPath | None) -> Json:
        if path is None or _NAMING.isdisjoint(node):
            return node

        def listed(names: Any) -> Any:
            if not isinstance(names, list):
                return names
            return [self.key(path, name) if isinstance(name, str) else name for name in names]

        for keyword, value in node.items():
            if keyword in _NAME_LISTS:
                node[keyword] = listed(value)
            elif keyword in _NAME_MAPS and isinstance(value, dict):
                node[keyword] = {self.key(path, key): listed(child) for key, child in value.items()}
            elif keyword in _VALUES:
                node[keyword] = self.value(value, path)
        return node
