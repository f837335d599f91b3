"""Canonical names on the way to a model, and real ones on the way back."""

import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..core.errors import CiprError
from ..core.jsontext import dumps
from ..core.linking import as_sent
from ..core.mentions import Names, replace_mentions, unambiguous
from ..core.protocols.chat_completions import write_tools
from ..core.records import ArgumentPath, Call, Message, Sample, Tool
from ..core.renaming import ARGUMENT, TOOL
from ..support.model_info import ModelInfo
from ..transforms import Canonicalize

_LABEL = re.compile(rf"{TOOL}_\d+|{ARGUMENT}_\d+")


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
        return Exchange(request, self.options.apply(as_sent(request)))


class Exchange:
    """One request in canonical form, and the way back for its replies."""

    def __init__(self, original: Sample, request: Sample) -> None:
        self.request = request
        self._original = original

    def restore(self, reply: Message) -> Message:
        """The reply in real names. A name that the request did not offer stays as it is."""
        arguments = self.arguments_meant(reply)
        return reply.replace(
            content=self.restore_text(reply.content, arguments),
            reasoning=self.restore_text(reply.reasoning, arguments),
            calls=tuple(map(self.restore_call, reply.calls)),
        )

    def restore_call(self, call: Call) -> Call:
        tool = self._tool(call)
        if tool is None:
            return call
        return call.replace(name=tool.origin.name, arguments=self._value(call.arguments, tool))

    def restore_text(self, text: str, arguments: Mapping[str, str]) -> str:
        if f"{TOOL}_" not in text and f"{ARGUMENT}_" not in text:
            return text
        arguments = {label: name for label, name in arguments.items() if label not in self._own_words}
        return replace_mentions(text, self._real_names, Names(arguments))

    def relabel(self, call: Call, text: str) -> str:
        """The text of arguments that did not parse, in the labels of the tool that this call goes to."""
        tool = self.request.targets().get(call.target)
        paths = tool.origin.arguments.items() if tool else ()
        return replace_mentions(text, Names(unambiguous((source[-1], path[-1]) for path, source in paths)))

    def arguments_meant(self, reply: Message) -> dict[str, str]:
        """Real names by label, going by the tools that the reply calls, or else names, or else by all."""
        offered = self.request.tools
        meant = (
            [tool for call in reply.calls if (tool := self._tool(call))]
            or [tool for tool in offered if tool.name in reply.content]
            or [tool for tool in offered if tool.name in reply.reasoning]
            or offered
        )
        labels = (each for tool in meant for each in tool.origin.arguments.items())
        return unambiguous((path[-1], source[-1]) for path, source in labels)

    def _tool(self, call: Call) -> Tool | None:
        """A shared label means the first tool that has the call's arguments."""
        return min(
            (tool for tool in self.request.tools if tool.name == call.name),
            key=lambda tool: sum((key,) not in tool.origin.arguments for key in call.arguments),
            default=None,
        )

    def _value(self, value: Any, tool: Tool, path: ArgumentPath = ()) -> Any:
        if isinstance(value, dict):
            real = _real_keys(value, tool, path)
            return {real[key]: self._value(child, tool, (*path, key)) for key, child in value.items()}
        if isinstance(value, list):
            return [self._value(child, tool, path) for child in value]
        return self.restore_text(value, {}) if isinstance(value, str) else value

    @functools.cached_property
    def _real_names(self) -> Names:
        pairs = zip(self.request.tools, self._original.tools, strict=True)
        return Names({new.name: old.name for new, old in pairs if new.name not in self._own_words})

    @functools.cached_property
    def _own_words(self) -> set[str]:
        """The labels that the application happens to use for something else, and which therefore stay.

        A model's earlier words, and its calls' ids and keys, are left out: labels there slipped through.
        """
        messages, tools = self._original.messages, self._original.tools
        said = [message.content for message in messages if message.role != "assistant"]
        values = [value for call in self._original.calls() for value in call.arguments.values()]
        text = dumps([said, values, write_tools(tools)])
        if not (spelled := set(_LABEL.findall(text))):
            return set()
        names = {tool.name for tool in tools} | {path[-1] for tool in tools for path in tool.origin.arguments}
        # Only labels that stand by themselves get the marks, which JSON cannot hold.
        marked = replace_mentions(text, Names({label: f"\0{label}\0" for label in spelled - names}))
        return set(marked.split("\0")[1::2])


def _real_keys(keys: Collection[str], tool: Tool, path: ArgumentPath) -> dict[str, str]:
    """A key that is no label stays, but gains `_` if it is the real name of another: neither is lost."""
    declared = tool.origin.arguments
    real = {key: declared[(*path, key)][-1] for key in keys if (*path, key) in declared}
    taken = set(real.values())
    for key in keys:
        if key not in real:
            real[key] = key
            while real[key] in taken:
                real[key] += "_"
            taken.add(real[key])
    return real
