"""A list of tools, translated once for all the requests that offer it."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..core.errors import CiprError
from ..core.jsontext import MAX_DEPTH, Json, expect, loads
from ..core.linking import link_calls
from ..core.protocols.chat_completions import read_sample, write_tools
from ..core.records import ArgumentPath, Message, Sample, Tool
from ..core.renaming import rename
from ..core.schema import declared, outline, renamable, rewrite
from ..core.sharing import Pool, sharing
from ..transforms import Canonicalize
from .adapter import Exchange

_KEPT_BYTES = 4 * 2**20  # of JSON. Parsed, it takes about ten times as much.
_READ = ("type", "function", "name", "description", "parameters", "input_schema", "required")


class _Essence(NamedTuple):
    """All of a tool that renaming a message depends on."""

    tool: Tool  # its name, and the values that text may spell
    label: str
    arguments: dict[ArgumentPath, str]
    lists_a_name: bool  # as a value, which then stays in all text

    @classmethod
    def of(cls, real: Tool, shown: Tool, renames_arguments: bool, names: set[str]) -> "_Essence":
        values = outline(real.parameters).values
        labels = {source: path[-1] for path, source in shown.origin.arguments.items()}
        return cls(
            Tool(real.name, "", {"enum": list(values)}, real.origin.replace(arguments={})),
            shown.name,
            {path: labels[path] for path in renamable(real.parameters)} if renames_arguments else {},
            not names.isdisjoint(values),
        )


class Catalog:
    """Gives what `Adapter.adapt` gives, at a cost that does not grow with the tools' schemas."""

    def __init__(self, text: bytes, options: Canonicalize | None) -> None:
        given = expect(loads(text, MAX_DEPTH - 1), list, "tools")
        listed = [expect(tool, dict, f"tools[{n}]") for n, tool in enumerate(given)]
        if any(tool.get("type") == "custom" for tool in listed):
            raise CiprError("tools: a custom tool cannot be translated: declare it as a function")
        # The reader passes over a provider's tool, and counting it keeps the places in its errors right.
        functions = [tool if _is_function(tool) else {"type": ""} for tool in listed]
        with sharing(pool := Pool()):  # which has each schema walked once, instead of at every step
            own = read_sample({"messages": [], "tools": functions})
        self._real, self._options = own.tools, options
        self.tools = options.apply(own).tools if options else own.tools
        self.has_provider_tools = len(self.tools) < len(listed)

        written = iter(write_tools(self.tools))
        self._written = [_wire(t, next(written)) if _is_function(t) else t for t in listed]
        self.wire = msgspec.Raw(msgspec.json.encode(self._written))
        self.size = len(text) + len(self.wire)

        renames_arguments, names = bool(options and options.arguments), {tool.name for tool in self._real}
        self._essences = [
            _Essence.of(real, shown, renames_arguments, names)
            for real, shown in zip(self._real, self.tools, strict=True)
        ]
        pool.clear()  # or all that it remembers would be kept with the catalog

    def adapt(self, messages: Sequence[Message]) -> Exchange:
        original = link_calls(Sample(tuple(messages), self._real))
        if not self._options:
            return Exchange(original, original)
        involved = self._involved(original)
        renamed = rename(
            original.replace(tools=tuple(each.tool for each in involved)),
            [each.label for each in involved],
            [each.arguments for each in involved],
            self._options.mentions,
        )
        return Exchange(original, renamed.replace(tools=self.tools))

    def _involved(self, request: Sample) -> list[_Essence]:
        """The tools that can have a bearing on these messages. Reasoning may mention any argument."""
        if any(message.reasoning for message in request.messages):
            return self._essences
        words = [call.name for call in request.calls()]
        text = "\n".join([*words, *(f"{m.name} {m.content}" for m in request.messages)])
        return [e for e in self._essences if e.tool.name in text or e.label in words or e.lists_a_name]

    def shown_as(self, name: str) -> list[Tool]:
        """The tools that bear this real name."""
        return [tool for tool in self.tools if tool.origin.name == name]

    def wire_of(self, tools: Sequence[Tool]) -> list[Json]:
        functions = list(filter(_is_function, self._written))
        return [functions[tool.origin.position or 0] for tool in tools]


class Catalogs:
    """The most recently used ones, by their JSON. Forgetting one changes no answer."""

    def __init__(self) -> None:
        self._kept: OrderedDict[bytes, Catalog] = OrderedDict()
        self._size = 0

    def get(self, text: bytes) -> Catalog | None:
        if text in self._kept:
            self._kept.move_to_end(text)
        return self._kept.get(text)

    def keep(self, text: bytes, catalog: Catalog) -> None:
        if text in self._kept or catalog.size > _KEPT_BYTES:
            return
        self._kept[text] = catalog
        self._size += catalog.size
        while self._size > _KEPT_BYTES:
            self._size -= self._kept.popitem(last=False)[1].size


def with_unread(given: Json, written: Json, read: Sequence[str]) -> Json:
    """`written`, and the fields of `given` and of its `function` that were not `read` into it."""
    merged = written | {key: value for key, value in given.items() if key not in read}
    if "function" in written and isinstance(given.get("function"), dict):
        merged["function"] = with_unread(given["function"], written["function"], read)
    return merged


def _wire(given: Json, written: Json) -> Json:
    """A strict tool keeps to OpenAI's rules for its schema, which are narrower than JSON Schema's."""
    tool = with_unread(given, written, _READ)
    function = tool["function"]
    if function.get("strict") or tool.get("strict"):
        schema = rewrite(function["parameters"], _ref_alone)
        if not declared(schema):
            schema = {"required": [], "additionalProperties": False} | schema
        tool["function"] = function | {"parameters": schema}
    return tool


def _ref_alone(node: Json, _: object) -> Json:
    """Its description may be all that says what a label means, so it stays, one level up."""
    if "$ref" not in node or len(node) == 1 or "anyOf" in node:
        return node
    return {"anyOf": [{"$ref": node.pop("$ref")}]} | node


def _is_function(tool: Json) -> bool:
    return "function" in tool or tool.get("type") in ("function", None)
