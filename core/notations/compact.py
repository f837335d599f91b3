"""A line for each tool, for when tokens are dear: `What it does. (key: type, other?: type) => name`

The name comes last, so that in a causal model its tokens have seen all that tells this tool from another.
A small model learns to choose much sooner that way. Calls are those of `pythonic`.

An argument's description is left out, unless its name is a label and so says nothing.
"""

from collections.abc import Sequence
from typing import Any

from ..jsontext import Json
from ..records import Tool
from ..renaming import ARGUMENT, is_label
from ..schema import type_names
from .pythonic import Pythonic

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_TYPING = frozenset({"type", "const", "enum", "$ref", "properties", "items", "anyOf", "oneOf", "allOf"})


class Compact(Pythonic):
    name = "compact"
    how_to_call = "Call as [name(key=value)]"

    def instructions(self, tools: Sequence[Tool]) -> str:
        return "\n".join([*map(self._signature, tools), self.how_to_call])

    def _signature(self, tool: Tool) -> str:
        # Only recursive types are still defined apart, after reading.
        types = [
            f"{self.spell(name)} = {self._type(own)}"
            for name, own in tool.parameters.get("$defs", {}).items()
        ]
        arguments = "; ".join([self._arguments(tool.parameters), *types])
        return f"{_one_line(tool.description)} ({arguments}) => {self.spell(tool.name)}".lstrip()

    def _arguments(self, schema: Json) -> str:
        properties, required = _members(schema)
        written = []
        for name in dict.fromkeys([*properties, *required]):
            own = properties.get(name)
            text = f"{self.spell(name)}{'' if name in required else '?'}: {self._type(own)}"
            about = _description(own)
            written.append(f"{text} ({about})" if about and is_label(ARGUMENT, name) else text)
        return ", ".join(written)

    def _type(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return "any"
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            return "|".join(map(repr, values))
        if str(schema.get("$ref")).startswith("#/$defs/"):
            return self.spell(schema["$ref"].removeprefix("#/$defs/"))
        branches = _alternatives(schema)
        if branches and "properties" not in schema and all(map(_has_a_type, branches)):
            return "|".join(dict.fromkeys(map(self._type, branches)))
        if names := type_names(schema) or _implied_types(schema):
            return "|".join(self._named(name, schema) for name in dict.fromkeys(names))
        return self._type(next(filter(_has_a_type, schema.get("allOf", ())), None))

    def _named(self, name: str, schema: Json) -> str:
        if name == "object":
            return f"{{{arguments}}}" if (arguments := self._arguments(schema)) else "dict"
        if name != "array":
            return _TYPES.get(name, name)
        items = schema.get("prefixItems") or schema.get("items")
        inner = ", ".join(map(self._type, items)) if isinstance(items, list) else self._type(items)
        return "list" if inner in ("", "any") else f"list[{inner}]"


def _alternatives(schema: Json) -> list[Any]:
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]


def _has_a_type(schema: Any) -> bool:
    return isinstance(schema, dict) and not _TYPING.isdisjoint(schema)


def _implied_types(schema: Json) -> list[str]:
    if any(_members(schema)):
        return ["object"]
    return ["array"] if "items" in schema or "prefixItems" in schema else []


def _members(schema: Any) -> tuple[Json, list[str]]:
    """An object's properties, with those of its branches, and the names that it requires in any case."""
    if not isinstance(schema, dict):
        return {}, []
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for own, needed in map(_members, schema.get("allOf", ())):
        properties |= {name: own[name] for name in own if name not in properties}
        required += needed
    forms: dict[str, list[Any]] = {}
    for own, _ in map(_members, _alternatives(schema)):
        for name in (key for key in own if key not in properties):
            forms.setdefault(name, []).append(own[name])
    for name, each in forms.items():
        properties[name] = {"anyOf": each, "description": _description(each[0])}
    return properties, required


def _description(schema: Any) -> str:
    return _one_line(schema.get("description")) if isinstance(schema, dict) else ""


def _one_line(text: object) -> str:
    return " ".join(text.split()) if isinstance(text, str) else ""
