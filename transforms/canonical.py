"""The canonical interface: `function_01`, `arg_01`, and no trace of the old names."""

import re
from collections import Counter
from typing import Literal

from msgspec import Struct

from ..core.jsontext import Json
from ..core.records import ArgumentPath, Sample, Tool
from ..core.renaming import PLACES, Place, rename
from ..core.schema import renamable, rewrite, walk
from .labels import ARGUMENT, TOOL, label

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# What schema generators append to a tool's name to title its parameters.
_TITLE_ENDINGS = ("", "arguments", "args", "input", "parameters", "params", "schema")


class Canonicalize(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Replace meaningful names with neutral labels. It involves no chance, so a server can repeat it."""

    arguments: bool = True
    mentions: tuple[Place, ...] = PLACES
    describe: bool = True
    same_name: Literal["distinct", "share"] = "distinct"

    def apply(self, sample: Sample) -> Sample:
        labels = [_argument_labels(tool.parameters) if self.arguments else {} for tool in sample.tools]
        notes: set[str] = set()
        tools = tuple(
            self._annotated(tool, own, notes) for tool, own in zip(sample.tools, labels, strict=True)
        )
        keys = [tool.name if self.same_name == "share" else index for index, tool in enumerate(tools)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys), 1)}
        names = [label(TOOL, numbers[key], len(numbers)) for key in keys]
        return rename(sample.replace(tools=tools), names, labels, self.mentions).noting(*notes)

    def _annotated(self, tool: Tool, labels: dict[ArgumentPath, str], notes: set[str]) -> Tool:
        """Drop the titles that would betray a name, and describe what would mean nothing without one."""
        described = {path for node, path in walk(tool.parameters) if node.get("description", "").strip()}
        only_required = labels.keys() - {path for _, path in walk(tool.parameters)}

        def describe(path: ArgumentPath, schema: Json | bool) -> Json | bool:
            if path in described or path not in labels or schema is False:
                return schema
            notes.add("a missing description written from the name")
            return (schema if isinstance(schema, dict) else {}) | {"description": _as_words(path[-1])}

        def visit(node: Json, path: ArgumentPath | None) -> Json:
            name = tool.name if path == () else path[-1] if path in labels else None
            if name and _spells(node.get("title", ""), name):
                del node["title"]
                notes.add("a title that spells a name removed")
            if self.describe and path is not None:
                given = node.get("properties", {})
                bare = (key for key in node.get("required", ()) if (*path, key) in only_required)
                if properties := given | {key: True for key in bare if key not in given}:
                    node["properties"] = {
                        key: describe((*path, key), value) for key, value in properties.items()
                    }
            return node

        if self.describe and not tool.description.strip():
            tool = tool.replace(description=_as_words(tool.name))
            notes.add("a missing description written from the name")
        return tool.replace(parameters=rewrite(tool.parameters, visit))


def _argument_labels(schema: Json) -> dict[ArgumentPath, str]:
    paths = renamable(schema)
    totals = Counter(path[:-1] for path in paths)
    seen: Counter[ArgumentPath] = Counter()
    labels = {}
    for path in paths:
        seen[path[:-1]] += 1
        labels[path] = label(ARGUMENT, seen[path[:-1]], totals[path[:-1]])
    return labels


def _as_words(name: str) -> str:
    return " ".join(filter(None, _WORD_BREAK.split(name))).lower() or name


def _spells(title: str, name: str) -> bool:
    title, name = (_as_words(text).replace(" ", "") for text in (title, name))
    return bool(title) and title in (name + ending for ending in _TITLE_ENDINGS)
