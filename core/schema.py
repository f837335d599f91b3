"""Walking and renaming the arguments of a JSON Schema.

Keywords are told from argument names by where they stand, so arguments may be called `type` or `properties`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .errors import CiprError
from .jsontext import Json
from .records import ArgumentPath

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

_NAME_LISTS = frozenset({"required", "optional", "propertyOrdering"})
_NAME_MAPS = frozenset({"properties", "dependentSchemas", "dependentRequired", "dependencies"})
_VALUES = frozenset({"default", "example", "examples"})

Visitor = Callable[[Json, ArgumentPath | None], Json]


class NameClash(CiprError):
    """A new name is one that the data already uses without declaring it."""


def _below(path: ArgumentPath | None, keyword: str, key: str | None = None) -> ArgumentPath | None:
    if path is None or keyword in _NO_PATH:
        return None
    return (*path, key) if keyword == "properties" and key is not None else path


def walk(schema: Any, path: ArgumentPath | None = ()) -> Iterator[tuple[Json, ArgumentPath | None]]:
    """Every subschema with its path, parents first."""
    if not isinstance(schema, dict):
        return
    yield schema, path
    for keyword, value in schema.items():
        if keyword not in _NESTING:
            continue
        if keyword in _MAPS and isinstance(value, dict):
            for key, child in value.items():
                yield from walk(child, _below(path, keyword, key))
        else:
            for child in value if isinstance(value, list) else [value]:
                yield from walk(child, _below(path, keyword))


def rewrite(schema: Any, visit: Visitor, before: Callable[[Json], Json] | None = None) -> Any:
    """A new schema. `visit` gets a copy of each subschema after its children, `before` ahead of them."""

    def rebuilt(old: Any, path: ArgumentPath | None) -> Any:
        if not isinstance(old, dict):
            return old
        node = before(dict(old)) if before else dict(old)
        for keyword, value in node.items():
            if keyword not in _NESTING:
                continue
            if keyword in _MAPS and isinstance(value, dict):
                node[keyword] = {k: rebuilt(child, _below(path, keyword, k)) for k, child in value.items()}
            elif isinstance(value, list):
                node[keyword] = [rebuilt(child, _below(path, keyword)) for child in value]
            else:
                node[keyword] = rebuilt(value, _below(path, keyword))
        return visit(node, path)

    return rebuilt(schema, ())


def declared(schema: Json) -> list[ArgumentPath]:
    """Each argument at any depth, once, in order. A name in `required` alone counts."""
    paths = (
        (*path, name)
        for node, path in walk(schema)
        if path is not None
        for name in (*node.get("properties", ()), *node.get("required", ()))
    )
    return list(dict.fromkeys(paths))


def renamable(schema: Json) -> list[ArgumentPath]:
    """The declared arguments, less those inside a recursive type or an enum of objects.

    Neither can follow a rename: the first has no end of paths, and the second holds values.
    """
    fixed = {
        path
        for node, path in walk(schema)
        if "$ref" in node or any(isinstance(v, dict) for v in (node.get("const"), *node.get("enum", ())))
    }
    paths = declared(schema)
    return [p for p in paths if not any(p[:n] in fixed for n in range(len(p)))] if fixed else paths


def type_names(schema: Json) -> list[str]:
    """A schema's `type`, which may be one name, several or absent."""
    given = schema.get("type", [])
    return [given] if isinstance(given, str) else list(given)


def listed_values(schema: Json) -> set[str]:
    """The strings that a schema names as values."""
    return {
        value
        for node, _ in walk(schema)
        for value in (node.get("const"), node.get("default"), *node.get("enum", ()))
        if isinstance(value, str)
    }


def to_pointer(path: ArgumentPath) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def from_pointer(pointer: str) -> ArgumentPath:
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:])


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
        return tuple(self.names.get(path[: depth + 1], key) for depth, key in enumerate(path))

    def value(self, value: Any, path: ArgumentPath = ()) -> Any:
        if isinstance(value, dict):
            return {self.key(path, key): self.value(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, list):
            return [self.value(child, path) for child in value]
        return value

    def node(self, node: Json, path: ArgumentPath | None) -> Json:
        """A visitor for `rewrite`."""
        if path is None or not self.names:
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
