"""The canonical interface: `function_01`, `arg_01`, and no trace of the old names."""

from collections.abc import Collection, Sequence
from typing import Annotated, Literal

from msgspec import Meta

from ..core.jsontext import Json
from ..core.records import ArgumentPath, Sample, Tool
from ..core.renaming import ARGUMENT, PLACES, TOOL, Place, in_order, rename
from ..core.schema import outline, renamable, rewrite, walk
from ..core.sharing import memoized, shared_like
from .step import Context, Step
from .words import as_words

# What schema generators append to a tool's name to title its parameters.
_TITLE_ENDINGS = ("", "arguments", "args", "input", "parameters", "params", "schema")
_DESCRIBED = "a missing description written from the name"


class Canonicalize(Step, frozen=True, kw_only=True):
    """Replace meaningful names with neutral labels. It involves no chance, so a server can repeat it."""

    arguments: Annotated[bool, Meta(description="Label arguments too.")] = False
    mentions: Annotated[tuple[Place, ...], Meta(description="The text to rewrite names in.")] = PLACES
    describe: Annotated[bool, Meta(description="Write a missing description from the old name.")] = True
    same_name: Annotated[
        Literal["distinct", "share"], Meta(description="`share` gives tools of one name one label.")
    ] = "distinct"

    def apply(self, sample: Sample, context: Context | None = None) -> Sample:
        tools, labels = [], []
        notes: set[str] = set()
        for tool in sample.tools:
            labels.append(_argument_labels(tool.parameters) if self.arguments else {})
            tools.append(ready_for_new_names(tool, labels[-1], notes, self.describe))
        if self.same_name == "share":
            keys = dict.fromkeys(tool.name for tool in tools)
            numbered = dict(zip(keys, in_order(TOOL, len(keys)), strict=True))
            names: Sequence[str] = [numbered[tool.name] for tool in tools]
        else:
            names = in_order(TOOL, len(tools))
        return rename(sample.replace(tools=tuple(tools)).noting(*notes), names, labels, self.mentions)


@memoized
def _argument_labels(schema: Json) -> dict[ArgumentPath, str]:
    siblings: dict[ArgumentPath, list[ArgumentPath]] = {}
    for path in renamable(schema):
        siblings.setdefault(path[:-1], []).append(path)
    labels: dict[ArgumentPath, str] = {}
    for paths in siblings.values():
        labels.update(zip(paths, in_order(ARGUMENT, len(paths)), strict=True))
    return labels


def ready_for_new_names(tool: Tool, paths: Collection[ArgumentPath], notes: set[str], describe: bool) -> Tool:
    """Drop the titles that would betray a name, and describe what would mean nothing without one."""
    if not outline(tool.parameters).is_documented:
        name = tool.name if "title" in tool.parameters else ""  # tools of any name may share the rest
        parameters, changes = _ready_schema(tool.parameters, name, paths, describe)
        tool = tool.replace(parameters=parameters)
        notes |= changes
    if describe and not tool.description.strip():
        tool = tool.replace(description=as_words(tool.name))
        notes.add(_DESCRIBED)
    return tool


@memoized
def _ready_schema(
    schema: Json, tool: str, paths: Collection[ArgumentPath], describe: bool
) -> tuple[Json, set[str]]:
    """With notes on what had to change."""
    nodes, notes = walk(schema), set[str]()
    described = {path for node, path in nodes if node.get("description", "").strip()}
    only_required = set(paths) - {path for _, path in nodes}

    def with_description(path: ArgumentPath, schema: Json | bool) -> Json | bool:
        if path in described or path not in paths or schema is False:
            return schema
        notes.add(_DESCRIBED)
        return (schema if isinstance(schema, dict) else {}) | {"description": as_words(path[-1])}

    def visit(node: Json, path: ArgumentPath | None) -> Json:
        name = tool if path == () else path[-1] if path and path in paths else None
        if name and _spells(node.get("title", ""), name):
            del node["title"]
            notes.add("a title that spells a name removed")
        if describe and path is not None:
            given = node.get("properties", {})
            bare = (key for key in node.get("required", ()) if (*path, key) in only_required)
            if properties := given | {key: True for key in bare if key not in given}:
                node["properties"] = {
                    key: with_description((*path, key), value) for key, value in properties.items()
                }
        return node

    return shared_like(schema, rewrite(schema, visit)), notes


def _spells(title: str, name: str) -> bool:
    title, name = (as_words(text).replace(" ", "") for text in (title, name))
    return bool(title) and title in (name + ending for ending in _TITLE_ENDINGS)
