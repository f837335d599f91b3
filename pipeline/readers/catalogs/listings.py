"""Lists of MCP, OpenAI or Anthropic tools, wherever in a file they were saved."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from ....core.errors import CiprError
from ....core.jsontext import Json, expect
from ....core.records import Tool
from .schemas import valid_schema

_SCHEMA_KEYS = ("inputSchema", "input_schema", "parameters")
_LIST_KEYS = ("tools", "functions")
_CONVERSATION_KEYS = frozenset({"messages", "conversations", "input", "prompt", "query", "question"})
_NO_DEFAULT = "..."  # how Python prints the marker of a required field
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string"}


class Entry(NamedTuple):
    """A tool not yet converted, so that a broken one costs only itself."""

    place: str
    convert: Callable[[set[str]], Tool]  # adds what it had to change to the set


class _Page(NamedTuple):
    place: str
    tools: list[Any]
    has_next: bool


def is_tool(value: object) -> bool:
    if not isinstance(value, dict) or not value.keys().isdisjoint((*_CONVERSATION_KEYS, *_LIST_KEYS)):
        return False
    if isinstance(value.get("function"), dict):
        return "name" in value["function"]
    is_bare = value.keys() - {"type", "title"} == {"name", "description"}
    return is_bare or ("name" in value and not value.keys().isdisjoint(_SCHEMA_KEYS))


def listed_tools(document: Any) -> Iterator[Entry]:
    """The document's own items if they are tools, or else those of every `tools` list inside it."""
    items = document if isinstance(document, list) else [document]
    if any(map(is_tool, items)):
        return _entries(items, "")
    return (entry for page in _pages(document, "") for entry in _entries(page.tools, page.place))


def check_whole(document: Any) -> None:
    """MCP lists tools a page at a time. The pages of one listing stand in like places, and in order."""
    last = {re.sub(r"\[\d+\]", "", page.place): page for page in _pages(document, "")}
    for page in last.values():
        if page.has_next:
            raise CiprError(
                f"`{page.place}` is only one page of a listing, as its `nextCursor` shows: "
                "save all the pages, one to a line, or remove `nextCursor` to use these tools alone"
            )


def _pages(value: Any, place: str) -> Iterator[_Page]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _pages(item, f"{place}[{index}]")
    elif isinstance(value, dict) and _CONVERSATION_KEYS.isdisjoint(value):
        for key, child in value.items():
            below = f"{place}.{key}".lstrip(".")
            if key in _LIST_KEYS and isinstance(child, list) and (not child or any(map(is_tool, child))):
                yield _Page(below, child, bool(value.get("nextCursor") or value.get("next_cursor")))
            else:
                yield from _pages(child, below)


def _entries(items: list[Any], place: str) -> Iterator[Entry]:
    return (Entry(f"{place}[{index}]", partial(_tool, item)) for index, item in enumerate(items))


def _tool(raw: object, notes: set[str]) -> Tool:
    fields = expect(raw, dict, "a tool")
    if fields.get("function") is not None:
        fields = expect(fields["function"], dict, "`function`")
    if fields.keys().isdisjoint(_SCHEMA_KEYS) and fields.get("type") not in (None, "function"):
        raise CiprError("it is run by the provider, and has no schema")
    name = expect(fields.get("name"), str, "`name`")
    if not name.strip():
        raise CiprError("`name` is empty")
    description = expect(fields.get("description") or fields.get("title") or "", str, "`description`")
    schema = next((_as_map(fields[key], f"`{key}`") for key in _SCHEMA_KEYS if fields.get(key)), {})
    if _is_defaults(schema):
        notes.add("a map of default values converted to JSON Schema")
        schema = _from_defaults(schema)
    if isinstance(fields.get("required"), list) and "properties" in schema:
        schema = {"required": fields["required"]} | schema  # beside the schema instead of inside
    return Tool(name, description, valid_schema(schema, notes))


def _as_map(given: object, place: str) -> Json:
    """Arguments may also come as a list, each with its `name`."""
    if not isinstance(given, list):
        return expect(given, dict, place)
    arguments = [dict(expect(argument, dict, f"each of {place}")) for argument in given]
    properties = {expect(a.pop("name", None), str, f"each name in {place}"): a for a in arguments}
    if len(properties) < len(arguments):
        raise CiprError(f"two of {place} share a name")
    return {"type": "object", "properties": properties}


def _is_defaults(schema: Json) -> bool:
    """Whether this is `{argument: default}`, which some crawlers save in place of the schema."""
    values = schema.values()
    if schema.get("type") == "object" or not schema.keys().isdisjoint(("$ref", "additionalProperties")):
        return False
    is_flat = not any(isinstance(value, dict | list) for value in values)
    return is_flat and any(value == _NO_DEFAULT or not isinstance(value, str) for value in values)


def _from_defaults(defaults: Json) -> Json:
    properties = {
        name: {} if value in (None, _NO_DEFAULT) else {"type": _TYPE_OF[type(value)], "default": value}
        for name, value in defaults.items()
    }
    required = [name for name, value in defaults.items() if value == _NO_DEFAULT]
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})
