"""Requests and replies in the wire shape of OpenAI's chat completions."""

import re
from collections.abc import Collection, Iterable

from ..core.chat import read_messages, write_messages, write_tools
from ..core.errors import CiprError
from ..core.jsontext import Json, spaced
from ..core.notations import Notation
from ..core.notations.base import END_THINK, THINK
from ..core.records import Message, Sample

_LONGEST_NAME = 64
_REFUSED = re.compile(r"[^a-zA-Z0-9_-]")


class ChatRequest:
    """With no notation, the endpoint is given the tools and parses the calls itself."""

    def __init__(self, request: Sample, notation: Notation | None, thinking: bool = False) -> None:
        self._tools, self._notation = request.tools, notation
        self._messages = [m if thinking else m.replace(reasoning="") for m in request.messages]
        names = [tool.name for tool in request.tools] + [call.name for call in request.calls()]
        self._sent = {} if notation else api_names(names)

    def body(self) -> Json:
        if self._notation:
            return {"messages": self._notation.render(self._messages, self._tools)}
        tools = write_tools(tool.replace(name=self._sent[tool.name]) for tool in self._tools)
        return {"messages": list(map(self._wire, self._messages))} | ({"tools": tools} if tools else {})

    def parse(self, message: Json) -> Message:
        """The turn in a response's message. Raises `CiprError` if a call in it is malformed."""
        (reply,) = read_messages([message | {"role": "assistant"}])
        if isinstance(refusal := message.get("refusal"), str) and not reply.content:
            reply = reply.replace(content=refusal)
        if not reply.reasoning and END_THINK in reply.content:  # the prompt has opened it
            reasoning, _, content = reply.content.partition(END_THINK)
            reply = reply.replace(reasoning=reasoning.strip(), content=content.strip())
        elif reply.content.lstrip().startswith(THINK):  # never closed
            reply = reply.replace(reasoning=reply.content, content="")
        if self._notation and not reply.calls:  # some servers parse calls even when given no tools
            parsed = self._notation.parse(reply.content, self._tools)
            return parsed.replace(reasoning=reply.reasoning)
        real = {sent: name for name, sent in self._sent.items()}
        return reply.replace(
            calls=tuple(call.replace(name=real.get(call.name, call.name)) for call in reply.calls)
        )

    def _wire(self, message: Message) -> Json:
        calls = (c.replace(name=self._sent[c.name], arguments=spaced(c.arguments)) for c in message.calls)
        name = self._sent.get(message.name or "", message.name) if message.role == "tool" else message.name
        (written,) = write_messages([message.replace(calls=tuple(calls), name=name, weight=1)])
        return written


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


def check_abstains(reply: Message, names: Collection[str], cut_off: bool) -> None:
    """Refuse a reply that made no call only because the call failed."""
    if reply.calls:
        return
    if cut_off and not reply.content.strip():
        raise CiprError("cut off before it answered")
    listed = "|".join(map(re.escape, {*names, *api_names(names).values()})) or "(?!)"
    attempt = re.search(
        r"</?tool_call|<function[=_]|\[TOOL_CALLS]|<\|(python_tag|tool_call)"
        rf"""|["'](name|function|tool)["']\s*:\s*["']({listed})["']"""
        rf"|(?m:^)[ \t`\[]*({listed})\(",
        reply.content,
    )
    if attempt:
        raise CiprError(f"a call that does not parse, at {reply.content[attempt.start() :][:40]!r}")
