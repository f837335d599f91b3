"""Samples to and from the OpenAI chat shape."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from ..errors import CiprError, OverLimit, suggest
from ..jsontext import MAX_RECORD_BYTES, Json, dumps, expect, spaced, wrong_kind
from ..linking import link_calls, source_origin
from ..normalize import INLINED, json_schema
from ..records import Call, Message, Sample, Tool

MAX_TOOLS = 5000
TOO_MANY_TOOLS = f"more tools than the limit of {MAX_TOOLS:,}"
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")

_SPELLINGS = {
    "system": ("developer",),
    "user": ("human",),
    "assistant": ("gpt", "agent", "model", "ai", "bot"),
    "tool": (
        "function",
        "observation",
        "function_response",
        "tool_response",
        "tool_result",
        "ipython",
        "environment",
    ),
}
_ROLES: dict[str, Any] = {name: role for role, others in _SPELLINGS.items() for name in (role, *others)}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_MASKS = ("train", "training", "loss_mask", "step_loss_mask")  # as other trainers spell `weight`
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "file", "input_file", "document")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def read_sample(record: Json) -> Sample:
    """A sample from `{messages, tools}`. Whatever has no place in it is kept in `meta`."""
    reader = _Reader(split_turns=True)
    meta = dict(record)
    tools = reader.tools(meta.pop("tools", None), "tools")
    if "functions" in meta:
        tools += reader.tools(meta.pop("functions"), "functions")
    messages = reader.messages(meta.pop("messages", None))
    sample = Sample(messages, tools, None, meta | reader.leftovers, frozenset(reader.notes))
    return link_calls(sample) if None in reader.positions.values() else sample


def role_of(spelled: object) -> str | None:
    if not isinstance(spelled, str):
        return None
    return _ROLES.get(spelled) or _ROLES.get(spelled.strip().lower())


def split_thought(content: str) -> tuple[str, str]:
    """What a leading `<think>` block holds, and the rest."""
    thought = _THOUGHT.match(content)
    return (thought[1].strip(), content[thought.end() :]) if thought else ("", content)


def read_messages(messages: object) -> tuple[Message, ...]:
    return _Reader().messages(messages)


def write_messages(messages: Iterable[Message]) -> list[Json]:
    return [_write_message(message) for message in messages]


def write_tools(tools: Iterable[Tool], encode: Callable[[Json], object] | None = None) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {
                "name": t.name,
                "description": t.description,
                "parameters": encode(t.parameters) if encode else t.parameters,
            },
        }
        for t in tools
    ]


def _write_message(message: Message) -> Json:
    written: Json = {"role": message.role, "content": message.content}
    if message.reasoning:
        written["reasoning_content"] = message.reasoning
    if message.calls:
        written["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    if message.name:
        written["name"] = message.name
    if message.call_id:
        written["tool_call_id"] = message.call_id
    if not message.weight:
        written["weight"] = 0
    return written


def _optional_text(value: object, place: str) -> str | None:
    if type(value) is int:
        return str(value)
    return None if value is None else expect(value, str, place)


class _Reader:
    """Reads one record. Fields are popped from copies, so what remains is what we did not understand."""

    def __init__(self, split_turns: bool = False) -> None:
        self._split_turns = (
            split_turns  # whether assistant messages in a row may share the results after them
        )
        self._is_in_turn = False
        self.notes: set[str] = set()
        self.leftovers: Json = {}
        self.positions: dict[str, int | None] = {}  # of the tools, or None for a name that several share
        self._tools = self._calls = self._expanded = 0
        self._unanswered: list[Call] = []

    def _keep(self, fields: Json, place: str) -> None:
        if not fields:
            return
        if filled := {key: value for key, value in fields.items() if value not in (None, [], {})}:
            self.leftovers.setdefault("unread", {})[place] = filled
            self.notes.add("unknown fields or provider tools moved to meta")

    def tools(self, listed: object, key: str) -> tuple[Tool, ...]:
        if listed is None or listed == "":
            return ()
        tools = [self._tool(tool, f"{key}[{n}]") for n, tool in enumerate(expect(listed, list, key))]
        return tuple(filter(None, tools))

    def _tool(self, raw: object, place: str) -> Tool | None:
        fields = dict(expect(raw, dict, place))
        is_ours = not fields.keys().isdisjoint(("function", *SCHEMA_KEYS))
        if not is_ours and fields.get("type") not in ("function", None):
            self._keep(fields, place)  # run by the provider, such as web search
            return None
        fields.pop("type", None)
        if "function" in fields:
            inner = expect(fields.pop("function"), dict, f"{place}.function")
            fields |= inner
        name = _name(fields.pop("name", None), place)
        description = _optional_text(fields.pop("description", None), f"{place}.description")
        given: object = next((fields.pop(key) for key in SCHEMA_KEYS if fields.get(key)), {})
        if isinstance(fields.get("required"), list) and isinstance(given, dict) and "properties" in given:
            given = {"required": fields.pop("required")} | given  # beside `parameters` instead of inside
        self._keep(fields, place)
        return self._offered(name, description or "", given, place)

    def _offered(self, name: str, description: str, given: object, place: str) -> Tool:
        if (position := self._tools) == MAX_TOOLS:
            raise OverLimit(TOO_MANY_TOOLS)
        try:
            parameters = json_schema(expect(given, dict, "it"), self.notes)
        except CiprError as error:
            raise CiprError(f"{place}.parameters: {error}") from None
        if INLINED in self.notes:  # each schema keeps to the limit alone
            self._expanded += len(dumps(parameters))
            if self._expanded > MAX_RECORD_BYTES:
                raise OverLimit(
                    f"{place}: the tools' $refs expand past the limit of {MAX_RECORD_BYTES >> 20} MB"
                )
        self._tools += 1
        self.positions[name] = None if name in self.positions else position
        return Tool(name, description, parameters, source_origin(position, name, parameters))

    def messages(self, listed: object) -> tuple[Message, ...]:
        turns = enumerate(expect(listed, list, "messages"))
        return tuple([self._message(message, f"messages[{n}]") for n, message in turns])

    def _message(self, raw: object, place: str) -> Message:
        fields = dict(expect(raw, dict, place))
        spelled = expect(fields.pop("role", None), str, f"{place}.role")
        role: Any = role_of(spelled)
        if role is None:
            raise CiprError(f"{place}.role: unknown role {spelled!r}. {suggest(spelled, _SPELLINGS)}")
        message = Message(
            role,
            self._content(fields.pop("content", None), role, f"{place}.content"),
            name=_optional_text(fields.pop("name", None), f"{place}.name"),
        )
        if role == "assistant":
            message = self._assistant(message, fields, place)
        elif role == "tool":
            message = self._result(
                message, _optional_text(fields.pop("tool_call_id", None), f"{place}.tool_call_id")
            )
        self._is_in_turn = self._split_turns and role == "assistant"
        self._keep(fields, place)
        return message

    def _content(self, content: object, role: str, place: str) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        parts: list[Any] = content if isinstance(content, list) else [content]
        kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
        if media := next((kind for kind in kinds if kind in _MEDIA_PARTS), None):
            raise CiprError(f"{place} holds something other than text: a part of the type {media}")
        if role == "tool" and not (parts and all(kind in _TEXT_PARTS for kind in kinds)):
            self.notes.add("result written as JSON text")
            return spaced(content)
        return "\n".join(self._text(part, f"{place}[{number}]") for number, part in enumerate(parts))

    def _text(self, part: object, place: str) -> str:
        if isinstance(part, str):
            return part
        if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS:
            raise CiprError(f"{place} holds something other than text")
        key = next((key for key in ("text", "value", "refusal") if part.get(key) is not None), "text")
        self._keep({k: v for k, v in part.items() if k not in ("type", key)}, place)
        return expect(part.get(key), str, f"the text in {place}")

    def _assistant(self, message: Message, fields: Json, place: str) -> Message:
        if isinstance(fields.get("additional_kwargs"), dict):
            _lift_kwargs(fields)
        given = fields.pop("reasoning_content", None) or fields.pop("reasoning", None)
        if not given and isinstance(fields.get("thinking"), str):
            given = fields.pop("thinking")
        reasoning, content = _optional_text(given, f"{place}.reasoning_content") or "", message.content
        if not reasoning:
            reasoning, content = split_thought(content)
        if not content and isinstance(fields.get("refusal"), str):
            content = fields.pop("refusal")
        is_masked = any(fields.get(key) == 0 for key in _MASKS) or fields.get("loss") is False
        weight = 0 if is_masked else fields.pop("weight", None)
        if weight not in (None, 0, 1):
            raise CiprError(f"{place}.weight should be 0 or 1")
        listed = expect(fields.pop("tool_calls", None) or [], list, f"{place}.tool_calls")
        calls = [self._call(call, f"{place}.tool_calls[{n}]") for n, call in enumerate(listed)]
        if (legacy := fields.pop("function_call", None)) is not None:
            calls.append(self._call(legacy, f"{place}.function_call"))
        if not self._is_in_turn:
            self._unanswered = []
        self._unanswered += calls
        return message.replace(
            content=content, reasoning=reasoning, calls=tuple(calls), weight=int(weight != 0)
        )

    def _call(self, raw: object, place: str) -> Call:
        fields = dict(expect(raw, dict, place))
        fields.pop("type", None)
        fields.pop("index", None)
        if "function" in fields:
            inner = expect(fields.pop("function"), dict, f"{place}.function")
            fields |= inner
        self._calls += 1
        key = next((key for key in _ARGUMENT_KEYS if fields.get(key) is not None), "arguments")
        given = fields.pop(key, None)
        name = _name(fields.pop("tool" if fields.get("name") is None else "name", None), place)
        call = Call(
            name,
            {} if given in (None, "") else expect(given, dict, f"{place}.{key}"),
            # Nine letters and digits, as Mistral's templates demand.
            _optional_text(fields.pop("id", None), f"{place}.id") or f"call{self._calls:05d}",
            self.positions.get(name),
        )
        self._keep(fields, place)
        return call

    def _result(self, message: Message, call_id: str | None) -> Message:
        """A result with no id answers the first open call of its name."""
        for call in self._unanswered:
            if call.id == call_id or (call_id is None and message.name in (None, call.name)):
                self._unanswered.remove(call)
                return message.replace(call_id=call.id)
        return message.replace(call_id=call_id)


def _lift_kwargs(fields: Json) -> None:
    """LangChain keeps the provider's own fields apart, and may or may not have a parsed copy of the calls."""
    inner = fields["additional_kwargs"] = dict(fields["additional_kwargs"])
    calls = {key: inner.pop(key, None) for key in ("tool_calls", "function_call")}
    if not any(map(fields.get, calls)):
        fields |= calls
    for key in ("reasoning_content", "refusal"):
        if inner.get(key) and not fields.get(key):
            fields[key] = inner.pop(key)


def _name(value: object, place: str) -> str:
    if not isinstance(value, str):
        raise wrong_kind(value, str, f"{place}.name")
    if not value.strip():
        raise CiprError(f"{place}.name is empty")
    return value
