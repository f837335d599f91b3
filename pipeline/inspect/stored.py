"""A stored row and its schemas as validation reads them: strictly, and with none of the code that wrote them.

So a fault of the build's own reader or walker cannot hide itself.
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import unquote

import msgspec
from jsonschema import Draft202012Validator
from msgspec import Meta, Struct

from ...core.jsontext import Json, dumps, loads

T = TypeVar("T")
_Name = Annotated[str, Meta(min_length=1)]
# Without a format checker: patterns are JavaScript's, which Python cannot judge.
_METASCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)
_NAMED = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
_PATHLESS = {"additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"}
_PATHLESS |= {"$defs", "definitions"}
_HOLDERS = _NAMED | _PATHLESS | {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
_HOLDERS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}


class Fault(Exception):
    """A broken rule, in words that are the same for every row, and what broke it in this one."""

    def __init__(self, rule: str, detail: str = "") -> None:
        self.rule, self.detail = rule, detail


def require(holds: object, rule: str, detail: object = "") -> None:
    if not holds:
        raise Fault(rule, str(detail))


class Call(Struct):
    name: _Name
    arguments: Json


class _ToolCall(Struct):
    id: _Name
    type: Literal["function"]
    function: Call


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: list[_ToolCall] = []
    name: str | None = None
    tool_call_id: str | None = None
    weight: Literal[0, 1] = 1

    @property
    def is_reference(self) -> bool:
        return self.role == "assistant" and self.weight == 1


class Tool(Struct, dict=True):
    name: _Name
    description: str
    parameters: Json

    @functools.cached_property
    def arguments(self) -> dict[str, set[str]]:
        return _argument_types(self.parameters)


class _Offer(Struct):
    type: Literal["function"]
    function: Tool


class Answers(Struct):
    expect: Literal["calls", "none", "any"]
    alternatives: list[list[Call]]
    language: str
    types: list[Call]
    rules: Literal["bfcl", "exact"] = "bfcl"


class Argument(Struct):
    original: str | None
    canonical: str | None
    perturbed: str | None


class Entry(Struct):
    original: str | None
    canonical: str | None
    perturbed: str
    canonical_index: int | None
    role: Literal["same", "twin", "decoy", "duplicate", "distractor"]
    arguments: list[Argument]


class Side:
    def __init__(self, row: Json, prefix: str, schemas: "SchemaChecker") -> None:
        self.messages = column(row, f"{prefix}messages", list[Message])
        self.tools = [offer.function for offer in column(row, f"{prefix}tools", list[_Offer])]
        self.answers = None if row[f"{prefix}answers"] is None else column(row, f"{prefix}answers", Answers)
        for tool in self.tools:
            for fault in schemas.faults(tool.parameters):
                raise Fault("parameters are not valid JSON Schema", f"{prefix}tools, {tool.name}, {fault}")
        is_graded = self.messages and self.messages[-1].is_reference
        require(is_graded, "the last message is not a reference turn", f"{prefix}messages")


def column(row: Json, name: str, kind: type[T]) -> T:
    value = row[name]
    try:
        if isinstance(value, str):
            return msgspec.json.decode(value, type=kind)
        return msgspec.convert(value, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Fault("a column does not have its documented shape", f"{name}: {error}") from None


def below(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"


def _argument_types(schema: Json) -> dict[str, set[str]]:
    """The path of each argument that a valid schema declares, with every type named at that path."""
    found: dict[str, set[str]] = {}
    for node, pointer in _nodes(schema, ""):
        if pointer is not None:
            for key in (*node.get("properties", ()), *node.get("required", ())):
                found.setdefault(below(pointer, key), set())
        if pointer and (named := node.get("type")):
            found[pointer].update([named] if isinstance(named, str) else named)
    return found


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


class SchemaChecker:
    """By draft 2020-12, with the older list of `items` too. A remote `$ref` is not followed."""

    def __init__(self) -> None:
        # The metaschema judges each keyword alone, and slowly. Less their content, keywords repeat.
        self._judge = functools.lru_cache(maxsize=4096)(_metaschema_fault)

    def faults(self, schema: Json) -> Iterator[str]:
        for node, pointer in _nodes(schema, ""):
            for keyword, value in node.items():
                if fault := self._fault(keyword, value) or (keyword == "$ref" and _dangling(value, schema)):
                    yield f"`{keyword}`{f' of {pointer}' if pointer else ''}: {fault}"

    def _fault(self, keyword: str, value: Any) -> str | None:
        def hollow(child: Any) -> Any:
            return {} if isinstance(child, dict) else child

        if keyword in ("default", "const") or (
            keyword in ("description", "title") and isinstance(value, str)
        ):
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
        return self._judge(dumps({keyword: value}))


def _metaschema_fault(schema: str) -> str | None:
    return next((error.message for error in _METASCHEMA.iter_errors(loads(schema))), None)


def _dangling(ref: str, root: Json) -> str | None:
    node: Any = root
    try:
        for key in unquote(ref).split("/")[1:] if ref.startswith("#/") else ():
            node = node[int(key) if isinstance(node, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return f"{ref!r} points at nothing"
    return None
