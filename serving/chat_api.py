"""Requests and replies in the wire shape of OpenAI's chat completions."""

import re
from collections.abc import Iterable

from ..core.errors import CiprError
from ..core.jsontext import Json, spaced
from ..core.notations import Notation
from ..core.notations.base import split_reasoning
from ..core.ordering import in_call_order, with_one_system_message
from ..core.protocols.chat_completions import read_messages, write_messages, write_tools
from ..core.records import Message, Sample
from .parts import texts_of
from .replies import opened

_LONGEST_NAME = 64
_REFUSED = re.compile(r"[^a-zA-Z0-9_-]")


class ChatRequest:
    """With no notation, the endpoint is given the tools and parses the calls itself."""

    def __init__(
        self,
        request: Sample,
        notation: Notation | None,
        thinking: bool = False,
        one_system_message: bool = False,
    ) -> None:
        self._tools, self._notation, self._thinking = request.tools, notation, thinking
        messages = with_one_system_message(request.messages) if one_system_message else request.messages
        self._messages = [m if thinking else m.replace(reasoning="") for m in in_call_order(messages)]
        names = [tool.name for tool in request.tools] + [call.name for call in request.calls()]
        self._sent = {} if notation else api_names(names)

    @property
    def names(self) -> list[str]:
        """All by which a reply may try to call a tool."""
        return [*self._sent.values(), *(tool.name for tool in self._tools)]

    def body(self) -> Json:
        if self._notation:
            return {"messages": self._notation.render(self._messages, self._tools)}
        tools = write_tools(tool.replace(name=self._sent[tool.name]) for tool in self._tools)
        return {"messages": list(map(self._wire, self._messages))} | ({"tools": tools} if tools else {})

    def parse(self, message: Json, ending: object) -> Message:
        """The turn in a message that has this `finish_reason`. Raises `CiprError` if it is malformed."""
        calls = {key: message.get(key) for key in ("tool_calls", "function_call")}
        (reply,) = read_messages([{"role": "assistant", **calls}])
        text, reasoning = _texts(message)
        if not reasoning:
            text = opened(text, self._notation, self._thinking, cut_off=ending == "length")
        leading, text = split_reasoning(text)
        reply = reply.replace(reasoning=reasoning.strip() or leading, content=text.strip())
        if self._notation and not reply.calls:  # some servers parse calls even when given no tools
            reply = self._notation.parse(reply.content, self._tools).replace(reasoning=reply.reasoning)
        if ending == "tool_calls" and not reply.calls:
            raise CiprError("the endpoint saw a call, and could not parse it")
        real = {sent: name for name, sent in self._sent.items()}
        return reply.replace(
            calls=tuple(call.replace(name=real.get(call.name, call.name)) for call in reply.calls)
        )

    def _wire(self, message: Message) -> Json:
        calls = (c.replace(name=self._sent[c.name], arguments=spaced(c.arguments)) for c in message.calls)
        name = self._sent.get(message.name or "", message.name) if message.role == "tool" else message.name
        (written,) = write_messages([message.replace(calls=tuple(calls), name=name, weight=1)])
        return written


def _texts(message: Json) -> tuple[str, str]:
    """Its content, and the reasoning that the endpoint has set apart."""
    content = message.get("content") or message.get("refusal") or ""
    text, reasoning = texts_of(content, signed=True) if isinstance(content, list) else (str(content), "")
    return text, str(message.get("reasoning_content") or message.get("reasoning") or reasoning)


def api_names(names: Iterable[str]) -> dict[str, str]:
    """For each name, a distinct one that APIs accept. Those that they accept already stay."""
    names = list(dict.fromkeys(names))
    sent = {name: name for name in names if len(name) <= _LONGEST_NAME and not _REFUSED.search(name)}
    taken = set(sent)
    for name in (name for name in names if name not in sent):
        plain, suffix, number = _REFUSED.sub("_", name), "", 1
        # A long name keeps its end, where the action stands.
        while (candidate := (plain + suffix)[-_LONGEST_NAME:]) in taken:
            number += 1
            suffix = f"_{number}"
        sent[name] = candidate
        taken.add(candidate)
    return sent
