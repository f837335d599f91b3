"""OpenAPI 2 and 3: each operation is a tool, whose arguments are its parameters and its body's fields."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

from ....core.errors import CiprError
from ....core.jsontext import MAX_DEPTH, Json, expect
from ....core.normalize import local_refs
from ....core.records import ArgumentPath, Tool
from ....core.schema import from_pointer, rewrite
from ....transforms.words import as_sentence, unused
from .listings import Entry
from .schemas import REMOTE, valid_schema

_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace", "query")
# In version 2, a parameter's other keys are its schema.
_NOT_SCHEMA = frozenset({"name", "in", "required", "collectionFormat", "allowEmptyValue", "style", "explode"})
_CLIENT_HEADERS = frozenset({"accept", "content-type", "authorization"})
# A body with any other keyword says something of the whole that its fields alone would lose.
_PLAIN_OBJECT = frozenset({"type", "properties", "required", "title", "description", "example", "examples"})


def is_openapi(document: object) -> bool:
    return isinstance(document, dict) and any(
        isinstance(document.get(key), str | int | float) for key in ("openapi", "swagger")
    )


def operations(document: Json) -> Iterator[Entry]:
    api = _Api(document)
    for path, item in expect(document.get("paths") or {}, dict, "`paths`").items():
        if path.startswith("x-"):
            continue
        try:
            item = api.resolved(item, "it")
        except CiprError as error:
            yield Entry(path, partial(_refuse, error))
            continue
        for method in (key for key in item if key in _METHODS):
            yield Entry(f"{method.upper()} {path}", partial(api.tool, path, method, item))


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
        schema = rewrite(schema, partial(_without_read_only, notes))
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
            raise CiprError(REMOTE)
        node: Any = self._document
        try:
            for key in from_pointer(unquote(ref[1:])) or [ref]:
                node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            raise CiprError(f"$ref {ref!r} points at nothing") from None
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
        name = unused(re.sub(r"[^\w-]+", "_", given).strip("_") or _identifier(fallback), self._names)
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


def _without_read_only(notes: set[str], node: Json, _: ArgumentPath | None) -> Json:
    """The server sets such a field, and a request must not."""
    properties = node.get("properties", {})
    if gone := {k for k, child in properties.items() if isinstance(child, dict) and child.get("readOnly")}:
        notes.add("read-only fields removed")
        node["properties"] = {name: child for name, child in properties.items() if name not in gone}
        if "required" in node:
            node["required"] = [name for name in node["required"] if name not in gone]
    return node


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")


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
