"""Finding what a chat template loses, by rendering a conversation with a mark on each of its parts.

The texts themselves could not be searched for: templates escape them, and a short one stands everywhere.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.records import Tool

_MARK = "ciprmark{}x"
_FOUND = re.compile(_MARK.format(r"\d+"))
_NOUNS = {"system": "a system message", "user": "a request", "assistant": "a reply", "tool": "a result"}
_BESIDE_A_CALL = "the text beside a call"


class _Part(NamedTuple):
    noun: str
    marks: list[str]
    has_its_place: bool  # in the course of the conversation


class Marked:
    def __init__(self, chat: list[Json], tools: Sequence[Tool], with_arguments: bool) -> None:
        self._parts: list[_Part] = []
        self.tools = [self._tool(tool, with_arguments) for tool in tools]
        self.chat = list(map(self._message, chat))

    def check(self, rendered: str) -> None:
        """Templates may move system messages, and hide reasoning and the text beside a call."""
        places = {mark: place for place, mark in enumerate(dict.fromkeys(_FOUND.findall(rendered)))}
        latest, before = -1, ""
        for noun, marks, has_its_place in self._parts:
            found = [places[mark] for mark in marks if mark in places]
            if not found and noun == _BESIDE_A_CALL:
                continue
            if len(found) < len(marks):
                raise CiprError(f"the chat template leaves out {'part of ' if found else ''}{noun}")
            if has_its_place:
                if found[0] < latest:
                    raise CiprError(f"the chat template moves {before} after {noun}")
                latest, before = found[-1], noun

    def _marks(self, noun: str, count: int, has_its_place: bool = False) -> list[str]:
        marks = [_MARK.format(2 * len(self._parts) + n) for n in range(count)]
        self._parts.append(_Part(noun, marks, has_its_place))
        return marks

    def _tool(self, tool: Tool, with_arguments: bool) -> Tool:
        (mark,), schema = self._marks("a tool", 1), tool.parameters
        if with_arguments and "properties" in schema:
            schema = schema | {"properties": {k: self._argument(v) for k, v in schema["properties"].items()}}
        return tool.replace(description=mark, parameters=schema)

    def _argument(self, schema: Json | bool) -> Json | bool:
        if not isinstance(schema, dict):
            return schema
        return schema | {"description": self._marks("an argument of a tool", 1)[0]}

    def _message(self, message: Json) -> Json:
        marked, role, calls = dict(message), message["role"], message.get("tool_calls")
        if message["content"].strip():
            first, last = self._marks(_BESIDE_A_CALL if calls else _NOUNS[role], 2, role != "system")
            marked["content"] = f"{first} {message['content']} {last}"
        if calls:
            marked["tool_calls"] = list(map(self._call, calls))
        return marked

    def _call(self, call: Json) -> Json:
        (mark,) = self._marks("a call", 1)
        return call | {"function": call["function"] | {"arguments": {"key": mark}}}
