"""An application's request, as the upstream is to see it. Fields that we do not know stay as they are."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ..core.errors import CiprError, OverLimit
from ..core.jsontext import MAX_DEPTH, Json, expect, loads, spaced, wrong_kind
from ..core.notations.base import Unparsed, thinking_switches, write_arguments
from ..core.ordering import call_order, with_one_system_message
from ..core.protocols.chat_completions import read_messages, write_messages
from ..core.records import Call, Message, Tool
from .asides import asides_in, reworded
from .catalog import Catalog, with_unread
from .parts import is_reasoning, reworded_parts, texts_of
from .repair import Followup
from .settings import Prompting

Fields = dict[str, msgspec.Raw]  # each still the client's own JSON

REASONING = ("reasoning_content", "reasoning")
_READ_OF_MESSAGE = ("role", "content", "tool_calls", "function_call", "name", "tool_call_id", *REASONING)
_READ_OF_CALL = ("id", "type", "index", "function", "name", "arguments", "parameters")
_ABOUT_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")


def read_fields(body: bytes) -> Fields:
    """Parsing stops at the top level, so that tools which were seen before need none."""
    try:
        fields = msgspec.json.decode(body, type=Fields)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise wrong_kind(loads(body), dict, "the request") from None  # unless `loads` says what is wrong
    for key in fields.keys() - {"tools"}:
        _check_depth(bytes(fields[key]))
    if field(fields, "functions"):
        raise CiprError("`functions` is the deprecated form of `tools`, and is not translated: send `tools`")
    return fields


def _check_depth(text: bytes) -> None:
    try:
        if text.count(b"[") + text.count(b"{") >= MAX_DEPTH:
            loads(text, MAX_DEPTH - 1)
    except OverLimit:
        raise
    except CiprError:
        pass  # such as a number out of range: it is the upstream's to judge, unless we read the field


def field(fields: Fields, key: str) -> Any:
    return loads(bytes(fields[key])) if key in fields else None


def offers_tools(fields: Fields) -> bool:
    return bytes(fields.get("tools", b"null")).translate(None, b" \t\r\n") not in (b"null", b"[]")


class Outbound:
    def __init__(self, fields: Fields, catalog: Catalog, prompting: Prompting) -> None:
        self._fields, self._catalog = fields, catalog
        self.notation, self.thinking = prompting.notation, prompting.thinking
        self._one_system_message = prompting.one_system_message
        if self.notation and catalog.has_provider_tools:
            raise CiprError("tools: only functions can be put in the prompt")
        listed = expect(field(fields, "messages"), list, "messages")
        self._given = [expect(message, dict, f"messages[{n}]") for n, message in enumerate(listed)]
        self._real = read_messages([_readable(given, bool(self.notation)) for given in self._given])
        self.exchange = catalog.adapt(self._real)
        self.callable: Sequence[Tool] = catalog.tools
        self.must_call = False
        self._choice = self._choose(field(fields, "tool_choice"))
        self.one_call = field(fields, "parallel_tool_calls") is False
        self._switches = self._template_switches()
        self.expects_reasoning = self._switches.get("enable_thinking") is True
        self.body = self._body(self._fields, (), self.callable, self._catalog.wire, self._choice)

    def followup_body(self, followup: Followup) -> bytes:
        """It asks for one whole reply."""
        fields = {k: v for k, v in self._fields.items() if k not in ("n", "stream", "stream_options")}
        tools, choice = self._catalog.wire_of(followup.tools), "required" if followup.must_call else None
        return self._body(fields, followup.messages, followup.tools, tools, choice)

    def _body(
        self, fields: Fields, more: Sequence[Message], tools: Sequence[Tool], wire: object, choice: object
    ) -> bytes:
        messages = self.exchange.request.messages
        if self.thinking is False:
            messages = tuple(message.replace(reasoning="") for message in messages)
        joins = self._one_system_message and any(message.role == "system" for message in messages[1:])
        body: Json = {k: v for k, v in fields.items() if k != "tool_choice"}
        if self.notation:
            body = {key: value for key, value in body.items() if key not in _ABOUT_TOOLS}
            shown = [*map(self._with_garbled_calls, self._given, messages), *more]
            body["messages"] = self.notation.render(with_one_system_message(shown) if joins else shown, tools)
        else:
            written = list(map(self._wire, self._given, self._real, messages))
            written = [written[place] for place in call_order(messages)]
            if joins:
                system = write_messages(with_one_system_message(messages)[:1])
                written = [*system, *(message for message in written if message["role"] != "system")]
            body["messages"] = [*written, *write_messages(more)]
            body |= {"tools": wire} | ({} if choice is None else {"tool_choice": choice})
        if self.thinking is not None:
            body["chat_template_kwargs"] = self._switches
        return msgspec.json.encode(body)

    def _template_switches(self) -> Json:
        own = expect(field(self._fields, "chat_template_kwargs") or {}, dict, "chat_template_kwargs")
        thinking = own.get("enable_thinking", own.get("thinking", self.thinking))
        return thinking_switches(thinking is True) | own

    def _choose(self, choice: Any) -> Any:
        """`tool_choice` in the model's names."""
        match choice:
            case None | "auto" | "required" | "none":
                self.callable = () if choice == "none" else self.callable
                self.must_call = choice == "required"
                return choice
            case {"function": {"name": str()}}:
                self.callable, self.must_call = self._named(choice), True
                return self._renamed(choice)
            case {"allowed_tools": {"tools": list(listed)} as allowed}:
                chosen = {tool.name for each in listed for tool in self._named(each)}
                self.callable = [tool for tool in self.callable if tool.name in chosen]
                self.must_call = allowed.get("mode") == "required"
                return choice | {"allowed_tools": allowed | {"tools": list(map(self._renamed, listed))}}
            case {"type": str(kind)} if kind not in ("function", "allowed_tools") and not self.notation:
                return choice  # one of the provider's tools
        raise CiprError("tool_choice should be auto, none, required, a function or allowed_tools")

    def _named(self, choice: Any) -> list[Tool]:
        match choice:
            case {"function": {"name": str(name)}}:
                if tools := self._catalog.shown_as(name):
                    return tools
                raise CiprError(f"tool_choice names {name[:100]!r}, which is not among the tools")
        return []

    def _renamed(self, choice: Any) -> Any:
        tools = self._named(choice)
        return choice | {"function": choice["function"] | {"name": tools[0].name}} if tools else choice

    def _wire(self, given: Json, real: Message, message: Message) -> Json:
        def as_content(text: str) -> str:
            return self._shown(real.replace(content=text)).content

        def as_reasoning(text: str) -> str:
            return self._shown(real.replace(reasoning=text)).reasoning

        calls = tuple(
            call.replace(arguments=write_arguments(call, spaced))
            for call in self._with_garbled_calls(given, message).calls
        )
        (written,) = write_messages([message.replace(calls=calls, reasoning="", weight=1)])
        if message.reasoning:
            written |= dict.fromkeys([k for k in REASONING if k in given] or REASONING[:1], message.reasoning)
        if _has_rich_parts(given):
            # A stream's reasoning has gone out in real names before its signature came.
            written["content"] = reworded_parts(given["content"], as_content, as_reasoning, signed=True)
        if calls and isinstance(given.get("tool_calls"), list):
            for place, call in enumerate(given["tool_calls"]):
                sent = with_unread(expect(call, dict, "a call"), written["tool_calls"][place], _READ_OF_CALL)
                written["tool_calls"][place] = sent
        asides = reworded(asides_in(given), as_content, as_reasoning)
        return with_unread(given, written, _READ_OF_MESSAGE) | asides

    def _with_garbled_calls(self, given: Json, message: Message) -> Message:
        """Arguments that are not JSON are shown as the model wrote them, so that it can do better."""

        def shown(call: Call, own: Any) -> Call:
            if not _is_garbled(own):
                return call
            return call.replace(arguments=Unparsed(self.exchange.relabel(call, own["function"]["arguments"])))

        if not (message.calls and isinstance(listed := given.get("tool_calls"), list)):
            return message
        return message.replace(calls=(*map(shown, message.calls, listed), *message.calls[len(listed) :]))

    def _shown(self, message: Message) -> Message:
        (shown,) = self._catalog.adapt([message]).request.messages
        return shown


def _readable(message: Json, in_notation: bool) -> Json:
    """Less what a sample cannot hold, and is put back later: images, and arguments that are not JSON."""
    if _has_rich_parts(message):
        parts = message["content"]
        if not in_notation:
            message = message | {"content": [part for part in parts if part["type"] == "text"]}
        elif any(map(is_reasoning, parts)):
            rest, (_, reasoning) = [p for p in parts if not is_reasoning(p)], texts_of(parts, signed=True)
            message = {REASONING[0]: reasoning} | message | {"content": rest}
    if isinstance(calls := message.get("tool_calls"), list):
        bare = [c | {"function": c["function"] | {"arguments": {}}} if _is_garbled(c) else c for c in calls]
        message = message | {"tool_calls": bare}
    return message


def _has_rich_parts(message: Json) -> bool:
    """Whether its content would lose something if it were joined into one text."""
    parts = message.get("content")
    if not (isinstance(parts, list) and all(isinstance(part, dict) and "type" in part for part in parts)):
        return False
    return any(part["type"] != "text" or part.keys() - {"type", "text"} for part in parts)


def _is_garbled(call: object) -> bool:
    match call:
        case {"function": {"arguments": str(text)}} if text:
            try:
                return not isinstance(loads(text), dict)
            except CiprError:
                return True
    return False
