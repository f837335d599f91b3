"""Tool catalogs: files that describe tools and hold no conversations.

A catalog is a list of MCP, OpenAI or Anthropic tools, or an OpenAPI description, in JSON or YAML.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from ...core.drafts import REMOTE_REF, valid_schema
from ...core.errors import CiprError, OverLimit
from ...core.jsontext import MAX_DEPTH, MAX_RECORD_BYTES, Json, dumps, expect, loads, loads_at
from ...core.normalize import local_refs
from ...core.protocols.chat_completions import MAX_TOOLS, SCHEMA_KEYS, TOO_MANY_TOOLS
from ...core.records import ArgumentPath, Tool
from ...core.schema import TYPE_OF, pointed_at, rewrite
from ...support.config import parse_yaml
from ...transforms.words import as_sentence, unused
from .containers import TOO_LARGE, RawRecord, json_lines

_HEAD_BYTES = 2**20
_JSON_START = re.compile(r'\s*(\[|\{\s*["}])')
_JSON_LINES = re.compile(r"\{[^\n]*\}[ \t\r]*\n\s*\{")
_YAML_OPENAPI = re.compile(r"""^["']?(openapi|swagger)["']?:""", re.MULTILINE)


class Catalog(Struct, frozen=True):
    tools: tuple[Tool, ...]  # with distinct names, and self-contained JSON Schemas of draft 2020-12
    notes: dict[str, int]  # what was converted or left out, and in how many tools


class _Entry(NamedTuple):
    """A tool not yet converted, so that a broken one costs only itself."""

    place: str
    convert: Callable[[set[str]], Tool]  # adds what it had to change to the set


def read_catalog(path: Path) -> Catalog:
    document = _load_document(path)
    entries = list(_operations(document) if _is_openapi(document) else _listed_tools(document))
    if not entries:
        raise CiprError(
            "no tools found: expected OpenAPI with operations under `paths`, "
            "or MCP, OpenAI or Anthropic tools in a list"
        )
    if len(entries) > MAX_TOOLS:
        raise OverLimit(TOO_MANY_TOOLS)
    if not _is_openapi(document):
        _check_whole(document)
    return _catalog(entries)


def _catalog(entries: Iterable[_Entry]) -> Catalog:
    tools: dict[str, Tool] = {}
    counts: Counter[str] = Counter()
    faults: dict[str, list[str]] = {}  # the places of each cause
    size = 0
    for place, convert in entries:
        notes: set[str] = set()
        try:
            tool = convert(notes)
        except OverLimit as error:  # thousands more might each take as long to refuse
            raise OverLimit(f"{place}: {error}") from None
        except CiprError as error:
            faults.setdefault(str(error), []).append(place)
            continue
        if (size := size + len(dumps(tool))) > MAX_RECORD_BYTES:
            raise OverLimit(f"its tools expand past the limit of {MAX_RECORD_BYTES >> 20} MB")
        if tool.name not in tools:
            tools[tool.name] = tool
            counts.update(notes)
        elif tool == tools[tool.name]:
            counts["listed again, and kept once"] += 1
        else:
            faults.setdefault("an earlier tool has its name", []).append(place)
    if not tools:
        cause, places = next(iter(faults.items()))
        raise CiprError(f"none of its tools can be used. {places[0]}: {cause}")
    counts.update(
        {f"left out: {cause} (first at {places[0]})": len(places) for cause, places in faults.items()}
    )
    return Catalog(tuple(tools.values()), dict(sorted(counts.items())))


def is_catalog(path: Path) -> bool:
    """Whether the file is meant as a catalog. Of a list of records, only the first is read."""
    try:
        record, is_alone = _first_record(path)
    except CiprError:
        return False
    if _is_openapi(record) or _is_tool(record):
        return True
    # One of many records with a `tools` field is a conversation, whatever its other fields are called.
    return (is_alone or "jsonrpc" in record) and any(_listed_tools(record))


def _load_document(path: Path) -> Any:
    data = _read(path, MAX_RECORD_BYTES + 1)
    if len(data) > MAX_RECORD_BYTES:
        raise OverLimit(TOO_LARGE)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise CiprError("not UTF-8 text: unpack the file, or save it as UTF-8") from None
    if not _JSON_START.match(text) and path.suffix.lower() not in (".json", ".jsonl"):
        value = parse_yaml(text, MAX_RECORD_BYTES)
        try:
            return loads(dumps(value))  # an explicit tag can make a set or a date
        except (TypeError, ValueError) as error:
            raise CiprError(f"holds a value that JSON cannot: {error}") from None
    if _JSON_LINES.match(text.lstrip()):
        return [_parsed(record) for record in json_lines(io.BytesIO(text.encode()))]
    return loads(text)


def _first_record(path: Path) -> tuple[Json, bool]:
    """The object that the file is or begins with, and whether it is the whole file."""
    data = _read(path, _HEAD_BYTES)
    head = data.decode(json.detect_encoding(data), "replace").lstrip()
    if not _JSON_START.match(head):
        if path.suffix.lower() not in (".yaml", ".yml"):  # nearly any text would parse as YAML, slowly
            raise CiprError("neither JSON nor YAML")
        if found := _YAML_OPENAPI.search(head):
            return {found[1]: ""}, True  # which spares parsing it
    elif head[0] == "[" or _JSON_LINES.match(head):
        first, _ = loads_at(head, 1 if head[0] == "[" else 0)
        return expect(first, dict, "the first record"), False
    document = _load_document(path)
    if isinstance(document, list) and document:
        return expect(document[0], dict, "the first record"), False
    return expect(document, dict, "the file"), True


def _read(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise CiprError(f"cannot be read: {error.strerror}") from None


def _parsed(record: RawRecord) -> Any:
    try:
        return record.parse()
    except CiprError as error:
        raise CiprError(f"line {record.line}: {error}") from None


# Lists of tools, wherever in a file they were saved.

_LIST_KEYS = ("tools", "functions")
_CONVERSATION_KEYS = frozenset({"messages", "conversations", "input", "prompt", "query", "question"})
_NO_DEFAULT = "..."  # how Python prints the marker of a required field


class _Page(NamedTuple):
    place: str
    tools: list[Any]
    has_next: bool


def _is_tool(value: object) -> bool:
    if not isinstance(value, dict) or not value.keys().isdisjoint((*_CONVERSATION_KEYS, *_LIST_KEYS)):
        return False
    if isinstance(value.get("function"), dict):
        return "name" in value["function"]
    is_bare = value.keys() - {"type", "title"} == {"name", "description"}
    return is_bare or ("name" in value and not value.keys().isdisjoint(SCHEMA_KEYS))


def _listed_tools(document: Any) -> Iterator[_Entry]:
    """The document's own items if they are tools, or else those of every `tools` list inside it."""
    items = document if isinstance(document, list) else [document]
    if any(map(_is_tool, items)):
        return _entries(items, "")
    return (entry for page in _pages(document, "") for entry in _entries(page.tools, page.place))


def _check_whole(document: Any) -> None:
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
            if key in _LIST_KEYS and isinstance(child, list) and (not child or any(map(_is_tool, child))):
                yield _Page(below, child, bool(value.get("nextCursor") or value.get("next_cursor")))
            else:
                yield from _pages(child, below)


def _entries(items: list[Any], place: str) -> Iterator[_Entry]:
    return (_Entry(f"{place}[{index}]", partial(_tool, item)) for index, item in enumerate(items))


def _tool(raw: object, notes: set[str]) -> Tool:
    fields = expect(raw, dict, "a tool")
    if fields.get("function") is not None:
        fields = expect(fields["function"], dict, "`function`")
    if fields.keys().isdisjoint(SCHEMA_KEYS) and fields.get("type") not in (None, "function"):
        raise CiprError("it is run by the provider, and has no schema")
    name = expect(fields.get("name"), str, "`name`")
    if not name.strip():
        raise CiprError("`name` is empty")
    description = expect(fields.get("description") or fields.get("title") or "", str, "`description`")
    schema = next((_as_map(fields[key], f"`{key}`") for key in SCHEMA_KEYS[::-1] if fields.get(key)), {})
    if _is_defaults(schema):
        notes.add("a map of default values converted to JSON Schema")
        schema = _from_defaults(schema)
    if isinstance(fields.get("required"), list) and "properties" in schema:
        schema = {"required": fields["required"]} | schema  # beside the schema instead of inside
    return Tool(name, description, valid_schema(schema, notes), strict=fields.get("strict") is True)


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
        name: {} if value in (None, _NO_DEFAULT) else {"type": TYPE_OF[type(value)], "default": value}
        for name, value in defaults.items()
    }
    required = [name for name, value in defaults.items() if value == _NO_DEFAULT]
    return {"type": "object", "properties": properties} | ({"required": required} if required else {})


# OpenAPI 2 and 3: each operation is a tool, whose arguments are its parameters and its body's fields.

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
# In version 2, a parameter's other keys are its schema.
_NOT_SCHEMA = frozenset({"name", "in", "required", "collectionFormat", "allowEmptyValue", "style", "explode"})
_CLIENT_HEADERS = frozenset({"accept", "content-type", "authorization"})
# A body with any other keyword says something of the whole that its fields alone would lose.
_PLAIN_OBJECT = frozenset({"type", "properties", "required", "title", "description", "example", "examples"})


def _is_openapi(document: object) -> bool:
    return isinstance(document, dict) and any(
        isinstance(document.get(key), str | int | float) for key in ("openapi", "swagger")
    )


def _operations(document: Json) -> Iterator[_Entry]:
    api = _Api(document)
    for path, item in expect(document.get("paths") or {}, dict, "`paths`").items():
        if path.startswith("x-"):
            continue
        try:
            item = api.resolved(item, "it")
        except CiprError as error:
            yield _Entry(path, partial(_refuse, error))
            continue
        for method in (key for key in item if key in _METHODS):
            yield _Entry(f"{method.upper()} {path}", partial(api.tool, path, method, item))


def _refuse(error: CiprError, _: set[str]) -> Tool:
    raise error


class _Api:
    def __init__(self, document: Json) -> None:
        self._document = document
        self._names: set[str] = set()

    def tool(self, path: str, method: str, item: Json, notes: set[str]) -> Tool:
        operation = expect(item[method], dict, "the operation")
        arguments = _Arguments(notes)
        parameters = self._parameters(item) | self._parameters(operation)
        bodies = [parameter for (_, place), parameter in parameters.items() if place == "body"]
        for (name, place), parameter in parameters.items():
            if place == "cookie" or (place == "header" and _is_for_the_client(name, parameter)):
                notes.add("cookies, and optional or standard headers, left to the HTTP client")
            elif place != "body":
                is_required = place == "path" or parameter.get("required") is True
                arguments.add(name, place, _schema_of(parameter), is_required)
        if operation.get("requestBody"):
            bodies.append(self.resolved(operation["requestBody"], "`requestBody`"))
        for body in bodies:
            self._add_body(body, arguments, notes)
        schema = valid_schema(self._with_definitions(arguments.schema()), notes)
        schema = rewrite(schema, lambda node, _: _without_read_only(node, notes))
        description = _description(operation, item) or f"{method.upper()} {path}"
        return Tool(self._name(operation, f"{method} {path}", notes), description, schema)

    def resolved(self, value: object, what: str) -> Json:
        """A path, parameter or body, any of which may be a reference."""
        node = expect(value, dict, what)
        for _ in range(MAX_DEPTH):
            if "$ref" not in node:
                return node
            beside = {key: value for key, value in node.items() if key != "$ref"}
            node = expect(self._target(expect(node["$ref"], str, "`$ref`")), dict, what) | beside
        raise CiprError(f"the $refs of {what} go round in a circle")

    def _target(self, ref: str) -> Any:
        if not ref.startswith("#"):
            raise CiprError(REMOTE_REF)
        if not ref.startswith("#/") or (node := pointed_at(self._document, ref)) is None:
            raise CiprError(f"$ref {ref!r} points at nothing")
        return node

    def _parameters(self, owner: Json) -> dict[tuple[str, str], Json]:
        listed = expect(owner.get("parameters") or [], list, "`parameters`")
        return {
            (expect(p.get("name"), str, "a parameter's `name`"), expect(p.get("in"), str, "its `in`")): p
            for p in (self.resolved(parameter, "a parameter") for parameter in listed)
        }

    def _add_body(self, body: Json, arguments: "_Arguments", notes: set[str]) -> None:
        schema = _schema_of(body)
        fields = self._fields(schema, MAX_DEPTH)
        if fields is None or not fields[0] or not arguments.properties.keys().isdisjoint(fields[0]):
            arguments.add("body", "request", schema, body.get("required") is True)
            return
        properties, required = fields
        notes.add("the fields of its body made arguments")
        for name in dict.fromkeys([*properties, *required]):
            arguments.add(name, "body", properties.get(name, {}), name in required)

    def _fields(self, schema: Any, allowance: int) -> tuple[Json, list[str]] | None:
        """The properties and required names of an object and its `allOf`, or None for anything else."""
        if not isinstance(schema, dict) or not allowance:
            return None
        schema = self.resolved(schema, "the body's schema")
        others = {key for key in schema.keys() - _PLAIN_OBJECT if not key.startswith("x-")}
        if schema.get("additionalProperties", False) is False:
            others.discard("additionalProperties")
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        parts = schema.get("allOf") or []
        is_sound = isinstance(properties, dict) and isinstance(required, list) and isinstance(parts, list)
        if not is_sound or others - {"allOf", "xml", "nullable"} or schema.get("type", "object") != "object":
            return None
        required = [expect(name, str, "each name in `required`") for name in required]
        for part in parts:
            fields = self._fields(part, (allowance - 1) // len(parts))  # an `allOf` may hold itself
            if fields is None or not properties.keys().isdisjoint(fields[0]):
                return None
            properties, required = properties | fields[0], required + fields[1]
        return properties, required

    def _with_definitions(self, schema: Json) -> Json:
        """The schema with the parts of the document that it refers to as its own `$defs`."""
        names: dict[str, str] = {}
        pending: list[str] = []

        def repointed(node: Json, _: ArgumentPath | None) -> Json:
            for ref in local_refs({"$ref": node.get("$ref")}):
                if ref not in names:
                    names[ref] = unused(re.sub(r"\W", "_", ref.rpartition("/")[2]), names.values())
                    pending.append(ref)
                node["$ref"] = f"#/$defs/{names[ref]}"
            return node

        top: Json = rewrite(schema, repointed)
        definitions = {}
        for ref in pending:  # which grows meanwhile
            definitions[names[ref]] = rewrite(self._target(ref), repointed)
        return top | {"$defs": definitions} if definitions else top

    def _name(self, operation: Json, fallback: str, notes: set[str]) -> str:
        given = expect(operation.get("operationId") or "", str, "`operationId`")
        name = re.sub(r"[^\w-]+", "_", given).strip("_") or re.sub(r"\W+", "_", fallback).strip("_")
        name = unused(name, self._names)
        if name != given:
            notes.add("`operationId` respelled" if given else "named by its method and path")
        self._names.add(name)
        return name


class _Arguments:
    def __init__(self, notes: set[str]) -> None:
        self.properties: Json = {}
        self._required: list[str] = []
        self._notes = notes

    def add(self, name: str, place: str, schema: Any, is_required: bool) -> None:
        if name in self.properties:
            name = unused(f"{place}_{name}", self.properties)
            self._notes.add("an argument prefixed with its place, because two share a name")
        self.properties[name] = schema
        if is_required:
            self._required.append(name)

    def schema(self) -> Json:
        required = {"required": self._required} if self._required else {}
        return {"type": "object", "properties": self.properties} | required


def _without_read_only(node: Json, notes: set[str]) -> Json:
    """The server sets such a field, and a request must not."""
    properties = node.get("properties", {})
    if gone := {k for k, child in properties.items() if isinstance(child, dict) and child.get("readOnly")}:
        notes.add("read-only fields removed")
        node["properties"] = {name: child for name, child in properties.items() if name not in gone}
        if "required" in node:
            node["required"] = [name for name in node["required"] if name not in gone]
    return node


def _is_for_the_client(name: str, header: Json) -> bool:
    return name.lower() in _CLIENT_HEADERS or header.get("required") is not True


def _schema_of(holder: Json) -> Any:
    """The schema of a parameter or body. Of several media types, JSON is preferred."""
    if "content" in holder:
        content = expect(holder["content"], dict, "`content`")
        media = min(content, key=lambda kind: ("json" not in kind, "form" not in kind), default="")
        schema = expect(content.get(media) or {}, dict, f"`{media}`").get("schema") or {}
    else:
        schema = holder.get("schema", {key: v for key, v in holder.items() if key not in _NOT_SCHEMA})
    if isinstance(schema, dict):
        return schema | {key: holder[key] for key in ("description", "example") if holder.get(key)}
    return schema


def _description(operation: Json, item: Json) -> str:
    owner = operation if operation.get("summary") or operation.get("description") else item
    summary, details = (expect(owner.get(k) or "", str, f"`{k}`").strip() for k in ("summary", "description"))
    text = details if details.startswith(summary) else f"{as_sentence(summary)} {details}".strip()
    return f"{as_sentence(text)} Deprecated.".strip() if operation.get("deprecated") is True else text
