"""Turning the parameter lists found in real data into self-contained JSON Schema."""

import ast
import functools
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from .errors import CiprError, OverLimit
from .jsontext import (
    MAX_DEPTH,
    MAX_RECORD_BYTES,
    TOO_DEEP,
    Json,
    check_depth,
    dumps,
    expect,
    loads,
    wrong_kind,
)
from .records import ArgumentPath
from .schema import pointed_at, rewrite, to_pointer, walk
from .sharing import CURRENT_POOL

_SPELLINGS = {
    "string": ("str", "char", "text"),
    "integer": ("int", "long", "short", "byte", "bigint"),
    "number": ("float", "double", "decimal"),
    "boolean": ("bool",),
    "array": ("list", "tuple", "set", "sequence", "arraylist", "queue", "stack"),
    "object": ("dict", "map", "mapping", "hashmap", "hashtable"),
    "null": ("none",),
}
_TYPES = {spelling: name for name, others in _SPELLINGS.items() for spelling in (name, *others)}
_SCHEMA = (dict, bool)
_NUMBER = (int, float)
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("description", "title", "format", "pattern", "$ref"), (str,)),
    **dict.fromkeys(("enum", "examples", "anyOf", "oneOf", "allOf", "prefixItems"), (list,)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), _NUMBER),
    **dict.fromkeys(
        ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), (int,)
    ),
    **dict.fromkeys(("additionalProperties", "not", "if", "then", "else", "contains"), _SCHEMA),
    "items": (*_SCHEMA, list),
    "uniqueItems": (bool,),
}
_ROOT_KEYWORDS = {"type", "properties", "required", "$ref", "$schema", *_SHAPES}
INLINED = "$refs inlined"
_CONVERTED = "parameters converted to JSON Schema"
_DEFINITIONS = ("$defs", "definitions")


def json_schema(parameters: Json, notes: set[str]) -> Json:
    """A tool's parameters as a self-contained JSON Schema. What had to change is added to `notes`."""
    if pool := CURRENT_POOL.get():
        return pool.read(msgspec.json.encode(parameters), lambda own: _converted(parameters, own), notes)
    return _converted(parameters, notes)


def json_schema_of(text: bytes, depth: int, notes: set[str]) -> Json:
    """The same, from JSON text that lies so deep in its record."""

    def convert(own: set[str]) -> Json:
        return _converted(expect(loads(text, MAX_DEPTH - depth), dict, "it"), own)

    return pool.read(text, convert, notes) if (pool := CURRENT_POOL.get()) else convert(notes)


def _converted(parameters: Json, notes: set[str]) -> Json:
    if _is_plain(parameters):
        return parameters
    if _is_flat_map(parameters):
        if parameters:
            notes.add(_CONVERTED)
        properties = {key: {"type": v} if isinstance(v, str) else v for key, v in parameters.items()}
        parameters = {"type": "object", "properties": properties}
    elif _ROOT_KEYWORDS.isdisjoint(parameters):
        raise CiprError("it is neither a JSON Schema nor a map from arguments to their schemas or types")

    def visit(node: Json, path: ArgumentPath | None) -> Json:
        try:
            return _standard(node, notes)
        except CiprError as error:
            raise CiprError(f"{error} (in argument {to_pointer(path)})" if path else str(error)) from None

    inlined = inline_refs(parameters)
    if inlined is not parameters:
        notes.add(INLINED)
    schema: Json = rewrite(inlined, visit, before=_gather_required)
    if schema != inlined:
        notes.add(_CONVERTED)
    return schema


class _Plain(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    """A schema that is standard as it stands, and uses only the commonest keywords."""

    type: Literal["string", "integer", "number", "boolean", "array", "object", "null"]
    properties: dict[str, "_Plain"] | UnsetType = UNSET
    items: "_Plain | UnsetType" = UNSET
    required: list[str] | UnsetType = UNSET
    enum: list[Any] | UnsetType = UNSET
    default: Any = None
    additional_properties: bool = True
    description: str = ""
    title: str = ""
    format: str = ""
    pattern: str = ""
    minimum: float = 0
    maximum: float = 0
    min_length: int = 0
    max_length: int = 0
    min_items: int = 0
    max_items: int = 0

    def __post_init__(self) -> None:
        if self.required and len(set(self.required)) < len(self.required):
            raise ValueError("a name is repeated")


def _is_plain(parameters: Json) -> bool:
    try:
        return parameters.get("type") == "object" and bool(msgspec.convert(parameters, _Plain))
    except msgspec.ValidationError:
        return False


def _is_flat_map(parameters: Json) -> bool:
    """Whether this is `{argument: schema or type}`. Keys cannot tell: an argument may be called `type`."""

    def is_argument(value: object) -> bool:
        return isinstance(value, dict) or (isinstance(value, str) and "type" in _parse_type(value))

    if not all(map(is_argument, parameters.values())) or parameters.get("type") in ("object", "dict"):
        return False
    inner = parameters.get("properties")
    return not isinstance(inner, dict) or any(
        isinstance(inner.get(k), str | list) for k in ("type", "description")
    )


def _standard(node: Json, notes: set[str]) -> Json:
    if None in node.values():
        node = {key: value for key, value in node.items() if value is not None or key in ("default", "const")}
    if isinstance(node.get("items"), str):
        node["items"] = _parse_type(node["items"])
    for keyword, value in [*node.items()]:
        if keyword in _SHAPES and (
            type(value) not in _SHAPES[keyword] or (not value and keyword.endswith("Of"))
        ):
            node[f"x-{keyword}"] = node.pop(keyword)  # invalid, but it may still tell the model something
            notes.add("an invalid schema keyword kept under `x-`")
    if "properties" in node or "required" in node:
        _check_members(node)
    spelled = node.get("type")
    return node if spelled is None or (type(spelled) is str and spelled in _SPELLINGS) else _retyped(node)


def _check_members(node: Json) -> None:
    """And drop the repeats from `required`."""
    for keyword, kind in (("properties", dict), ("required", list)):
        if not isinstance(node.get(keyword, kind()), kind):
            raise wrong_kind(node[keyword], kind, f"`{keyword}`")
    for name, child in node.get("properties", {}).items():
        if not isinstance(child, _SCHEMA):
            raise wrong_kind(child, dict, f"the schema of {name!r}")
    if "required" in node:
        names = (expect(name, str, "each name in `required`") for name in node["required"])
        node["required"] = list(dict.fromkeys(names))


def _gather_required(node: Json) -> Json:
    """List the arguments that say `required: true` of themselves. The node's own flag was its parent's."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties = node.get("properties")
    if isinstance(properties, dict) and isinstance(listed := node.get("required") or [], list):
        flagged = [
            name
            for name, child in properties.items()
            if isinstance(child, dict) and child.get("required") is True
        ]
        if flagged:
            node["required"] = listed + flagged
    return node


def _retyped(node: Json) -> Json:
    spelled = node["type"]
    if isinstance(spelled, list):
        parsed = _union([_parse_type(expect(kind, str, "each `type`")) for kind in spelled])
    else:
        parsed = _parse_type(expect(spelled, str, "`type`"))
    if "type" in parsed:
        node["type"] = parsed["type"]
    else:
        del node["type"]
    return node | {keyword: value for keyword, value in parsed.items() if keyword not in node}


@functools.lru_cache(maxsize=1024)
def _parse_type(spelled: str) -> Json:
    """A schema for a Python, Java or JavaScript type such as `List[int], optional`."""
    text = re.sub(r",\s*(optional|default)\b.*", "", spelled.lower(), flags=re.DOTALL).strip()
    if text in ("", "any"):
        return {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's, about text that was never meant as code
            return _type_schema(ast.parse(text.translate(str.maketrans("<>()", "[][]")), mode="eval").body)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        return {"x-type": spelled}  # not a JSON type, but it still tells the model something


def _type_schema(node: ast.expr) -> Json:
    match node:
        case ast.Name("any"):
            return {}
        case ast.Name(name):
            return {"type": _TYPES[name]}
        case ast.BinOp(left, ast.BitOr(), right):
            return _union([_type_schema(left), _type_schema(right)])
        case ast.Subscript(ast.Name(name), inner):
            members = [_type_schema(m) for m in (inner.elts if isinstance(inner, ast.Tuple) else [inner])]
            if name == "union":
                return _union(members)
            if name == "optional":
                return _union([*members, {"type": "null"}])
            items = _union(members) if _TYPES[name] == "array" else {}
            return {"type": _TYPES[name]} | ({"items": items} if items else {})
    raise ValueError(node)


def _union(members: list[Json]) -> Json:
    members = [member for index, member in enumerate(members) if member not in members[:index]]
    if not members or not all(members):
        return {}
    if len(members) == 1:
        return members[0]
    if all(isinstance(member.get("type"), str) and len(member) == 1 for member in members):
        return {"type": [member["type"] for member in members]}
    return {"anyOf": members}


# References. Inlining them gives every argument a path of its own.


def inline_refs(root: Json) -> Json:
    """`root` with its local references expanded. Recursive ones stay, and point into a new `$defs`."""
    if not local_refs(root) and not any(keyword in root for keyword in _DEFINITIONS):
        return root
    schema = _Inliner(root).inlined()
    check_depth(schema)
    return schema


def local_refs(schema: Json) -> list[str]:
    return [ref for node, _ in walk(schema) if (ref := _local_ref(node))]


def _local_ref(node: Json) -> str | None:
    ref = node.get("$ref")
    return ref if isinstance(ref, str) and ref.startswith("#") else None


def _body(schema: Json) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword not in _DEFINITIONS}


def _merged(target: Json, node: Json) -> Json:
    """What a reference with keywords of its own beside it means."""
    beside = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
    clashes = {keyword for keyword in beside.keys() & target.keys() if beside[keyword] != target[keyword]}
    if clashes - {"description", "title", "default", "examples"}:
        return {"allOf": [target, beside]}
    return target | beside


class _Inliner:
    def __init__(self, root: Json) -> None:
        self._root, self._top = root, _body(root)
        # A recursive type at the top is opened once, or the tool would have no arguments.
        if _local_ref(self._top) not in (None, "#"):
            self._top = _merged(self._target(self._top["$ref"]), self._top)
        self._recursive = on_cycles(local_refs(self._top), lambda ref: local_refs(self._target(ref)))
        self._names: dict[str, str] = {}  # of the recursive references, in the new $defs
        self._taken: set[str] = set()
        self._undefined: deque[str] = deque()
        self._expanded: dict[str, tuple[Json, int]] = {}
        self._bytes = 0

    def inlined(self) -> Json:
        schema, definitions = self._expand(self._top), {}
        while self._undefined:
            ref = self._undefined.popleft()
            definitions[self._names[ref]] = self._expand(self._target(ref))
        return schema | {"$defs": definitions} if definitions else schema

    def _target(self, ref: str) -> Json:
        node = pointed_at(self._root, ref) if ref[1:2] in ("", "/") else self._anchors.get(ref[1:])
        if isinstance(node, bool):
            return {} if node else {"not": {}}
        if not isinstance(node, dict):
            raise CiprError(f"$ref {ref!r} points at no schema")
        return _body(node)

    @functools.cached_property
    def _anchors(self) -> dict[str, Json]:
        """Of two with one name, the first counts."""
        nodes = [node for node, _ in walk(self._root) if isinstance(node.get("$anchor"), str)]
        return {node["$anchor"]: node for node in reversed(nodes)}

    def _expand(self, schema: Json) -> Json:
        expanded: Json = rewrite(schema, self._visit)
        return expanded

    def _visit(self, node: Json, _: ArgumentPath | None) -> Json:
        node.pop("discriminator", None)  # a hint that points into the old definitions
        node.pop("$anchor", None)
        ref = _local_ref(node)
        if ref is None:
            return node
        if ref in self._recursive:
            return node | {"$ref": f"#/$defs/{self._name_of(ref)}"}
        if ref not in self._expanded:
            try:
                expanded = self._expand(self._target(ref))
            except RecursionError:
                raise OverLimit(f"$refs are {TOO_DEEP}") from None
            check_depth(expanded)
            self._expanded[ref] = expanded, len(dumps(expanded))
        expanded, size = self._expanded[ref]
        self._bytes += size
        if self._bytes > MAX_RECORD_BYTES:
            raise OverLimit(f"$refs expand past the limit of {MAX_RECORD_BYTES >> 20} MB")
        return _merged(expanded, node)

    def _name_of(self, ref: str) -> str:
        if ref not in self._names:
            name = "root" if ref == "#" else re.sub(r"\W", "_", ref.rpartition("/")[2])
            while name in self._taken:
                name += "_"
            self._names[ref] = name
            self._taken.add(name)
            self._undefined.append(ref)
        return self._names[ref]


def on_cycles(starts: Iterable[str], successors: Callable[[str], Iterable[str]]) -> set[str]:
    """The nodes within reach of `starts` that lead back to themselves, by Kosaraju's algorithm."""
    finished, predecessors = _explore(starts, successors)
    found: set[str] = set()
    placed: set[str] = set()
    for node in reversed(finished):
        if node in placed:
            continue
        placed.add(node)
        component = [node]
        for member in component:  # which grows meanwhile
            new = predecessors[member] - placed
            placed |= new
            component += new
        if len(component) > 1 or node in predecessors[node]:
            found.update(component)
    return found


def _explore(
    starts: Iterable[str], successors: Callable[[str], Iterable[str]]
) -> tuple[list[str], dict[str, set[str]]]:
    """The nodes in the order in which a depth-first search finishes them, and what leads to each."""
    finished = []
    predecessors: dict[str, set[str]] = {}
    for start in starts:
        if start in predecessors:
            continue
        predecessors[start] = set()
        trail = [(start, iter(successors(start)))]
        while trail:
            node, onward = trail[-1]
            if (child := next(onward, None)) is None:
                finished.append(node)
                trail.pop()
            elif child in predecessors:
                predecessors[child].add(node)
            else:
                predecessors[child] = {node}
                trail.append((child, iter(successors(child))))
    return finished, predecessors
