"""Undoing what an inferred Arrow struct does to calls: nulls for other calls' keys, and 2.0 for 2."""

from typing import Any

from ....core.conformance import violations
from ....core.errors import CiprError
from ....core.jsontext import Json
from ....core.protocols.chat_completions import SCHEMA_KEYS
from ....core.records import ArgumentPath, Call, Sample
from ....core.schema import rewrite, type_names, walk

_REPAIRED = "padding from inferred structs removed (keys may have been reordered)"
_COUNTS = ("Length", "Items", "Properties")


def without_null_schemas(value: Any, level: int = 0) -> Any:
    """For a table that was saved as JSON. `level` is 1 inside a record's tools, and 2 inside a schema."""
    if isinstance(value, list):
        return [without_null_schemas(item, level) for item in value] if level else value
    if not isinstance(value, dict):
        return value
    deeper = (("tools", "functions", "function"), SCHEMA_KEYS, ())[level]
    return {
        key: without_null_schemas(child, level + (key in deeper))
        for key, child in value.items()
        if child is not None or level < 2
    }


def unpadded(sample: Sample, parts: frozenset[str]) -> Sample:
    notes = {_REPAIRED}
    if "schemas" in parts:
        tools = (
            tool.replace(parameters=rewrite(tool.parameters, _with_whole_numbers)) for tool in sample.tools
        )
        sample = sample.replace(tools=tuple(tools))
    if "arguments" in parts:
        targets = sample.targets()

        def repaired(call: Call) -> Call:
            schema = targets[call.target].parameters if call.target is not None else {}
            return call.replace(arguments=_Repair(schema, notes).value(call.arguments, ()))

        messages = (m.replace(calls=tuple(map(repaired, m.calls))) for m in sample.messages)
        sample = sample.replace(messages=tuple(messages))
    return sample.noting(*notes)


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_whole_numbers(node: Json, _: ArgumentPath | None) -> Json:
    is_integer = "integer" in type_names(node) and "number" not in type_names(node)
    return {
        key: _whole(value) if is_integer or key.endswith(_COUNTS) else value for key, value in node.items()
    }


class _Repair:
    def __init__(self, schema: Json, notes: set[str]) -> None:
        self.notes = notes
        self.nodes: dict[ArgumentPath | None, list[Json]] = {}
        for node, path in walk(schema):
            self.nodes.setdefault(path, []).append(node)

    def value(self, value: Any, path: ArgumentPath) -> Any:
        if isinstance(value, list):
            return [self.value(item, path) for item in value]
        if isinstance(value, dict):
            kept = (key for key, child in value.items() if child is not None or self._is_meant(path, key))
            return {key: self.value(value[key], (*path, key)) for key in kept}
        kinds = {kind for node in self.nodes.get(path, ()) for kind in type_names(node)}
        return _whole(value) if "integer" in kinds and "number" not in kinds else value

    def _is_meant(self, parent: ArgumentPath, key: str) -> bool:
        parents, own = self.nodes.get(parent, []), self.nodes.get((*parent, key))
        if not own:
            if any("properties" in node and not node.get("additionalProperties") for node in parents):
                return False
            raise CiprError(
                "arguments are stored as a struct, and no schema says which of their nulls are padding: "
                "store them as JSON strings"
            )
        if violations(None, own[0]):
            return False
        if not any(key in node.get("required", ()) for node in parents):
            self.notes.add("a null argument kept that may be padding")
        return True
