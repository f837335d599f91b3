"""Canonical names on the way to a model, and real ones on the way back."""

import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..core.errors import CiprError
from ..core.interface import Interface
from ..core.jsontext import MAX_DEPTH, Json, dumps, loads, objects
from ..core.linking import as_sent, link_calls
from ..core.mentions import Names, replace_mentions
from ..core.protocols.chat_completions import forward_tool, is_function, read_sample, write_tools
from ..core.records import Call, Message, Sample, Tool
from ..core.renaming import ARGUMENT, TOOL
from ..core.sharing import Pool, sharing
from ..support.model_info import ModelInfo
from ..transforms import Canonicalize
from .labels import Labels, Meaning, id_suffix, labels_in, with_earlier_labels

_LABEL = re.compile(rf"{TOOL}_\d+|{ARGUMENT}_\d+")
_CACHE_BYTES = 4 * 2**20  # of JSON. Parsed, it takes about ten times as much.

Convert = Callable[[list[Json]], list[Json]]


class Adapter:
    """Keeps nothing between requests, so that one may serve any number at once."""

    def __init__(self, options: Canonicalize | None = None) -> None:
        self.options = options or Canonicalize()

    @classmethod
    def from_model(cls, folder: str | Path) -> "Adapter":
        """The adapter that shows a saved model the names it was trained on."""
        info = ModelInfo.require(folder)
        if info.canonicalize is None:
            raise CiprError(f"{folder} was trained on original names, and needs no adapter")
        return cls(info.canonicalize)

    def adapt(self, request: Sample) -> "Exchange":
        shown = self.options.apply(as_sent(request))
        return Exchange(request, shown, _interface(request.tools, shown.tools, self.options))


class Exchange:
    """One request in canonical form, and the way back for its replies."""

    def __init__(self, original: Sample, request: Sample, interface: Interface) -> None:
        self.original, self.request, self._interface = original, request, interface

    def restore(self, reply: Message) -> Message:
        """The reply in real names. A name that the request did not offer stays as it is."""
        return self.interface.restore(reply)

    @functools.cached_property
    def interface(self) -> Interface:
        """Labels that the application itself wrote mean something else, and therefore stay.

        A model's earlier words, and its calls' ids and keys, do not count: labels there slipped through.
        """
        said = [message.content for message in self.original.messages if message.role != "assistant"]
        values = [value for call in self.original.calls() for value in call.arguments.values()]
        return self._interface.reserving(_labels_in([said, values]))


def _interface(real: Sequence[Tool], shown: Sequence[Tool], options: Canonicalize | None) -> Interface:
    return Interface(shown, options.mentions if options else ()).reserving(_labels_in(write_tools(real)))


def _labels_in(value: object) -> set[str]:
    """Those that stand by themselves. They are found by a mark that JSON cannot hold."""
    text = dumps(value)
    if f"{TOOL}_" not in text and f"{ARGUMENT}_" not in text:
        return set()
    marks = Names({label: f"\0{label}\0" for label in _LABEL.findall(text)})
    return set(replace_mentions(text, marks).split("\0")[1::2])


def with_texts(value: Any, reword: Callable[[str], str], only: str = "", key: str = "") -> Any:
    """Each string in some JSON, or `only` those under that key."""
    if isinstance(value, dict):
        return {name: with_texts(child, reword, only, name) for name, child in value.items()}
    if isinstance(value, list):
        return [with_texts(child, reword, only) for child in value]
    return reword(value) if isinstance(value, str) and only in ("", key) else value


class Catalog:
    """A request's `tools`, translated once for all the requests that offer them.

    `adapt` gives what `Adapter.adapt` does, at a cost that does not grow with the tools' schemas. Tools
    that are not in the shape of Chat Completions are converted to it by `read`, and from it by `write`.
    `earlier` is the `id_suffix` of the reply that a request goes on from.
    """

    def __init__(
        self,
        text: bytes,
        options: Canonicalize | None,
        read: Convert = list,
        write: Convert = list,
        earlier: str = "",
    ) -> None:
        listed, self._write = read(objects(loads(text, MAX_DEPTH - 1), "tools")), write
        if any(tool.get("type") == "custom" for tool in listed):
            raise CiprError("tools: a custom tool cannot be translated: declare it as a function")
        # The reader passes over a provider's tool, and counting it keeps the places in its errors right.
        functions = [tool if is_function(tool) else {"type": ""} for tool in listed]
        with sharing(pool := Pool()):  # which has each schema walked once, instead of at every step
            real = read_sample({"messages": [], "tools": functions})
        self.namespaces = [_namespace(tool) for tool in listed if is_function(tool)]
        labelled = options.apply(real) if options else real
        self._real, self.tools, self._gone = real.tools, labelled.tools, Labels()
        if options and earlier:
            self.tools, self._gone = with_earlier_labels(
                labelled, self.namespaces, labels_in(earlier), options.mentions
            )
        pool.clear()  # or all that it remembers would be kept with the catalog
        gone = (meaning.as_tool(name, n) for n, (name, meaning) in enumerate(self._gone, len(self.tools)))
        self._interface = _interface(self._real, [*self.tools, *gone], options)
        self.provider_tools = [tool.get("name") for tool in listed if not is_function(tool)]  # their names

        shown = iter(self.tools)
        forwarded = [forward_tool(tool, next(shown)) if is_function(tool) else tool for tool in listed]
        self._functions = list(filter(is_function, forwarded))
        for position, tool in enumerate(self._functions):
            if examples := tool["function"].get("input_examples"):
                shown_examples = [
                    self._example(position, each) for each in objects(examples, "input_examples")
                ]
                tool["function"]["input_examples"] = shown_examples
            for key in tool["function"].keys() & {"namespace", "output_schema"}:
                tool["function"][key] = with_texts(tool["function"][key], self._shown, only="description")
        self.encoded = msgspec.Raw(msgspec.json.encode(write(forwarded)))
        self.size = len(text) + len(self.encoded) + len(dumps(self._gone))

    @functools.cached_property
    def id_suffix(self) -> str:
        """For a reply that the upstream may keep."""
        meanings = map(Meaning.of, self.tools, self.namespaces)
        return id_suffix([*zip((tool.name for tool in self.tools), meanings, strict=True), *self._gone])

    def _shown(self, text: str) -> str:
        return self._interface.show(Message("system", text)).content

    def _example(self, position: int, arguments: Json) -> Json:
        call = Call(self._real[position].name, arguments, target=position)
        return self._interface.show(Message("assistant", calls=(call,))).calls[0].arguments

    def adapt(self, messages: Sequence[Message]) -> Exchange:
        original = link_calls(Sample(tuple(messages), self._real))
        shown = Sample(self._interface.show_all(original.messages), self.tools)
        return Exchange(original, shown, self._interface)

    def written(self, tools: Sequence[Tool]) -> list[Json]:
        """Some of the tools, as `encoded` has them."""
        return self._write([self._functions[tool.origin.position or 0] for tool in tools])


def _namespace(tool: Json) -> object:
    match tool:
        case {"function": {"namespace": {"name": name}}}:
            return name
    return None


class CatalogCache:
    """The most recently used catalogs, by their JSON. Forgetting one changes no answer."""

    def __init__(self) -> None:
        self._catalogs: OrderedDict[bytes, Catalog] = OrderedDict()
        self._size = 0

    def get(self, text: bytes) -> Catalog | None:
        if text in self._catalogs:
            self._catalogs.move_to_end(text)
        return self._catalogs.get(text)

    def put(self, text: bytes, catalog: Catalog) -> None:
        if text in self._catalogs or catalog.size > _CACHE_BYTES:
            return
        self._catalogs[text] = catalog
        self._size += catalog.size
        while self._size > _CACHE_BYTES:
            self._size -= self._catalogs.popitem(last=False)[1].size
