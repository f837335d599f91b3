"""Making a tool useless for its task, by swapping a needed argument for another tool's."""

import re
from collections.abc import Iterator
from typing import Any

from ..core.conformance import violations
from ..core.jsontext import Json
from ..core.records import Tool
from ..core.schema import ArgumentRenaming, declared, renamable, rewrite, type_names, walk
from .labels import ARGUMENT, is_label
from .step import Context

Uses = dict[str, list[Any]]  # the values that a tool's calls give to each argument

_DONOR_TRIES = 24
_EXAMPLES = {"string": "text", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_SAYS_OPTIONAL = re.compile(r"optional|default|if (not|omitted|none)", re.IGNORECASE)
_STOP_WORD = re.compile(
    "the|and|for|are|this|that|with|from|which|will|should|must|can|not|default|optional|required|"
    "specified|given|whether|such|any|its|you"
)


def swap_needed_argument(tool: Tool, used: Uses | None, context: Context) -> Tool | None:
    """None if no argument is needed, or if no donor has one that is sure not to do in its place."""
    needed = _needed(tool.parameters, used)
    if not (needed and context.donors):
        return None
    key = context.rng.choice(list(needed))
    old = tool.parameters["properties"][key]
    texts = (node.get("description", "") for node, _ in walk(tool.parameters))
    words = _words(" ".join((tool.description, *texts)))
    taken = {path[0] for path in declared(tool.parameters)}

    def cannot_stand_in(name: str, new: Json) -> bool:
        # Different words alone prove little: "location" would do for "city".
        refuses = all(violations(form, new) for value in needed[key] for form in (value, [value]))
        return refuses and name not in taken and words.isdisjoint(_words(new["description"]))

    for _ in range(_DONOR_TRIES):
        offered = _plain_arguments(context.rng.choice(context.donors))
        if fitting := [
            (n, new) for n, new in offered if _looks(new) == _looks(old) and cannot_stand_in(n, new)
        ]:
            return _swapped(tool, key, *context.rng.choice(fitting))
    return None


def _needed(schema: Json, used: Uses | None) -> Uses:
    """The described arguments that the calls depend on, each with values that its replacement must refuse."""
    if not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "if")):
        return {}  # a branch may declare them again
    paths, needed = set(renamable(schema)), {}
    for key, node in schema.get("properties", {}).items():
        if (key,) not in paths or not isinstance(node, dict) or not node.get("description"):
            continue
        if used is None:
            is_needed = key in (schema.get("required") or [key])
        else:  # an empty value, or the default, could have been left out
            is_needed = key in used and all(
                v not in (None, "", [], {}, node.get("default")) for v in used[key]
            )
        typical = [_EXAMPLES.get(kind) for kind in type_names(node)]
        if is_needed and (values := typical + (used[key] if used else [])):
            needed[key] = values
    return needed


def _looks(schema: Json) -> tuple[bool, bool]:
    """A required argument that has a default, or says that it is optional, would give the twin away."""
    return "default" in schema, bool(_SAYS_OPTIONAL.search(schema["description"]))


def _plain_arguments(donor: Tool) -> Iterator[tuple[str, Json]]:
    """Described arguments that bring no names along: nested ones, titles or mentions would stand out."""
    for name, schema in donor.parameters.get("properties", {}).items():
        if isinstance(schema, dict) and schema.get("description") and "_" not in schema["description"]:
            has_names = any(node.keys() & {"properties", "required", "$ref"} for node, _ in walk(schema))
            if not has_names:
                yield name, {keyword: value for keyword, value in schema.items() if keyword != "title"}


def _swapped(tool: Tool, key: str, name: str, schema: Json) -> Tool:
    parameters = tool.parameters | {"properties": tool.parameters["properties"] | {key: schema}}
    if not is_label(ARGUMENT, key):  # a label stays, but a real name would promise the old meaning
        parameters = rewrite(parameters, ArgumentRenaming({(key,): name}).node)
    kept = {path: source for path, source in tool.origin.arguments.items() if path[0] != key}
    return tool.replace(parameters=parameters, origin=tool.origin.replace(arguments=kept))


def _words(text: str) -> set[str]:
    words = set(re.findall(r"\w{3,}", text.lower()))
    return {word.removesuffix("s") for word in words if not _STOP_WORD.fullmatch(word)}
