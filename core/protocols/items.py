"""What Responses and Messages share: a turn is a list of items, which a stream sends piece by piece.

An item is what Anthropic calls a block. Each protocol's module is a `Codec`.
"""

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, Protocol

from ..errors import CiprError
from ..jsontext import Json, dumps, expect, loads, objects, peek, without
from .chat_completions import DETAIL_LISTS, REASONING_KEYS, texts_in

# A summary is of reasoning, but is never signed. A name is a tool's, by itself.
TextKind = Literal["content", "reasoning", "summary", "name"]
TextEdit = Callable[[TextKind, str], str]
Edit = Callable[[str, Any], Any]  # from a role and its item, which may be a bare string, to an item or None

_PACKED = "cipr:"


class Codec(Protocol):
    """Fields that it does not know stay as they are. What it cannot translate raises `CiprError`."""

    ROUTE: str
    SYSTEM: str  # a request's field for the system prompt
    HISTORY: str  # a request's field for the conversation
    OUTPUT: str  # a reply's field for its items
    CALL_ID: str  # a result's field for the call that it answers
    INDEX: str  # an event's field for the place of its item

    def headers(self, key: str) -> dict[str, str]: ...

    # Requests
    def from_chat_request(self, request: Json) -> Json: ...
    def from_chat_messages(self, messages: list[Json]) -> Json: ...
    def from_chat_tools(self, tools: list[Json]) -> list[Json]: ...
    def from_chat_choice(self, choice: Any) -> Any: ...
    def to_chat_request(self, request: Json) -> Json: ...
    def to_chat_messages(self, request: Json) -> list[Json]: ...
    def to_chat_tools(self, tools: list[Json]) -> list[Json]: ...
    def to_chat_choice(self, request: Json) -> Json: ...
    def edited(self, request: Json, edit: Edit) -> Json: ...

    # Items
    def reworded(self, item: Json, reword: TextEdit) -> Json: ...
    def call_in(self, item: Json) -> Json | None: ...
    def call_item(self, call: Json, given: Json | None = None) -> Json: ...
    def text_item(self, kind: str, text: str, token: str) -> Json: ...
    def sealed_item(self, data: str) -> Json: ...

    # Replies
    def to_chat_reply(self, reply: Json) -> Json: ...
    def new_reply(self, request: Json) -> Json: ...
    def from_chat_ending(self, choice: Json, usage: object) -> Json: ...
    def finished(self, reply: Json, items: list[Json], request: Json) -> Json: ...
    def error(self, status: int, body: Json) -> Json: ...

    # Streams
    def read_event(self, event: Json, incoming: "Incoming") -> Json | None: ...
    def opening_events(self, reply: Json) -> list[Json]: ...
    def growth_events(self, index: int, item: Json, before: Json | None) -> Iterator[Json]: ...
    def closing_events(self, index: int, item: Json) -> Iterator[Json]: ...
    def ending_events(self, reply: Json, last: Json) -> list[Json]: ...
    def error_event(self, body: Json) -> Json: ...
    def numbered(self, event: Json, number: int) -> Json: ...


class Incoming:
    """A reply as far as its events have told it, in answer to the `request`."""

    def __init__(self, request: Json) -> None:
        self.request = request
        self.reply: Json = {}  # less its items
        self.items: list[Json] = []
        self.places: dict[str, int] = {}  # of the items, by what events call them
        self.done: set[int] = set()
        self.passing: dict[int, list[Json]] = {}  # events about an item that add no text or call to it
        self.last: Json = {}  # the event that said how it ended
        self.is_over = False


class Outgoing:
    """A reply's items, and the events that tell a client what is new in them."""

    def __init__(self, codec: Codec, is_streamed: bool) -> None:
        self._codec, self._is_streamed = codec, is_streamed
        self.items: list[Json] = []
        self.done: set[object] = set()
        self._places: dict[object, int] = {}
        self._events: list[Json] = []
        self._kind = self._text = self._token = ""  # of the item that `say` has open

    def put(self, key: object, item: Json, is_done: bool = True, passing: Iterable[Json] = ()) -> None:
        """Add the item, or a longer form of the one with this `key`."""
        if key not in self._places:
            if key != self._token:
                self.close()
            self._places[key], before = len(self.items), None
            self.items.append(item)
        else:
            before, self.items[self._places[key]] = self.items[self._places[key]], item
        if self._is_streamed and key not in self.done:
            index = self._places[key]
            self._events += self._codec.growth_events(index, item, before)
            self._events += (event | {self._codec.INDEX: index} for event in passing)
            self._events += self._codec.closing_events(index, item) if is_done else ()
        if is_done:
            self.done.add(key)

    def say(self, delta: Json) -> None:
        """Add a message of Chat Completions, or a delta whose calls are whole."""
        content, calls = delta.get("content") or "", delta.get("tool_calls") or []
        text, in_parts = texts_in(content, signed=True) if isinstance(content, list) else (content, "")
        self._write("reasoning", next(filter(None, map(delta.get, REASONING_KEYS)), in_parts))
        if sealed := _packed(delta):
            self.put(object(), self._codec.sealed_item(sealed))
        self._write("content", text)
        self._write("refusal", delta.get("refusal"))
        for call in calls:
            self.put(object(), self._codec.call_item(call))

    def _write(self, kind: str, text: object) -> None:
        if text and isinstance(text, str):
            if kind != self._kind:
                self.close()
                self._kind, self._text, self._token = kind, "", new_token()
            self._text += text
            self.put(self._token, self._codec.text_item(kind, self._text, self._token), is_done=False)

    def close(self) -> None:
        """End the text that `say` has begun."""
        if self._kind:
            self._kind = ""
            self.put(self._token, self.items[self._places[self._token]])

    def take(self) -> list[Json]:
        """The events since the last time."""
        events, self._events = self._events, []
        return events


def new_token() -> str:
    return secrets.token_hex(12)


def grown(text: str, before: str) -> str:
    return text[len(before) :] if text.startswith(before) else ""


def filled(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def count(fields: object, *path: str) -> int:
    """A number of tokens, or 0."""
    for key in path:
        fields = fields.get(key) if isinstance(fields, dict) else None
    return fields if type(fields) is int else 0


def message_in(text: str) -> str:
    """The message in an error's body, wherever the server has put it, or else the body."""
    with contextlib.suppress(CiprError):
        match loads(text):
            case {"error": {"metadata": {"raw": str(passed_on)}}}:  # by a gateway
                return message_in(passed_on)
            case (
                {"error": {"message": str(message)}}
                | [{"error": {"message": str(message)}}]
                | {"error": str(message)}
                | {"detail": str(message)}
                | {"message": str(message)}
            ):
                return message
    return text


def error_in(body: Json) -> Json:
    """The error in a body, wherever the server has put it. It has a `message`."""
    error = body["error"] if isinstance(body.get("error"), dict) else {}
    return error | {"message": message_in(dumps(body))}


# Chat Completions, as the other protocols are translated to it


def untranslatable(what: str) -> CiprError:
    return CiprError(f"{what} cannot be translated to Chat Completions, nor written in a notation")


def stateful(what: str) -> CiprError:
    return CiprError(f"{what} needs state that the proxy does not keep: send all in each request instead")


def refuse_state(request: Json, *keys: str) -> None:
    if key := next((key for key in keys if request.get(key)), None):
        raise stateful(f"`{key}`")


def only_functions(tools: list[Json]) -> list[Json]:
    """Translated tools, less the hints that only their own protocol takes."""
    for number, tool in enumerate(tools):
        if "function" not in tool:
            raise untranslatable(f"tools[{number}], of the type {tool.get('type')},")
        if "namespace" in tool["function"]:
            raise untranslatable("tools: a namespace")
    hints = "cache_control", "eager_input_streaming", "defer_loading"
    return [tool | {"function": filled(**without(tool["function"], *hints))} for tool in tools]


def chat_content(content: object, convert: Callable[[Json], Json | str | None], place: str) -> Any:
    """One text if it can be. `convert` gives a part's text, another part, or None if it has no equivalent."""
    if not isinstance(content, list):
        return "" if content is None else expect(content, str, place)
    parts = []
    for part in objects(content, place):
        if (converted := convert(part)) is None:
            raise untranslatable(f"{place}: this {part.get('type')}")
        parts.append({"type": "text", "text": converted} if isinstance(converted, str) else converted)
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def chat_call(call_id: object, name: object, arguments: str) -> Json:
    return filled(id=call_id, type="function", function={"name": name, "arguments": arguments})


def chat_turns(messages: Iterable[Json]) -> list[Json]:
    """The assistant's messages in a row become one. Each may bring `sealed` data of `Outgoing.say`."""
    turns: list[Json] = []
    for is_assistant, run in itertools.groupby(messages, lambda message: message["role"] == "assistant"):
        said = list(run)
        turns += [_unpacked(_one_turn(said))] if is_assistant else said
    return turns


def _one_turn(messages: Iterable[Json]) -> Json:
    turn: Json = {"role": "assistant", "content": ""}
    for message in messages:
        if isinstance(message.get("content"), list):
            raise untranslatable("an assistant's image or file")
        for key, value in without(message, "role").items():
            if value and turn.get(key):
                turn[key] += f"\n{value}" if isinstance(value, str) else value
            elif value:
                turn[key] = value
    return turn


def _packed(message: Json) -> str:
    """What a chat endpoint wants back unchanged. A client keeps it for us, as encrypted reasoning."""
    sealed = {
        key: message[key]
        for key in DETAIL_LISTS
        if any(each.get("signature") or each.get("data") for each in peek(message.get(key)))
    }
    calls = peek(message.get("tool_calls"))
    if extras := {call["id"]: call["extra_content"] for call in calls if call.get("extra_content")}:
        sealed["calls"] = extras  # Gemini's
    return _PACKED + dumps(sealed) if sealed else ""


def _unpacked(turn: Json) -> Json:
    for data in turn.pop("sealed", ()):
        if not expect(data, str, "encrypted reasoning").startswith(_PACKED):
            sealed: Json = {"reasoning_details": [{"type": "reasoning.encrypted", "data": data}]}
        else:
            sealed = expect(loads(data.removeprefix(_PACKED)), dict, "encrypted reasoning")
        for key in DETAIL_LISTS:
            if details := peek(sealed.get(key)):
                turn[key] = [*turn.get(key, ()), *details]
        extras = expect(sealed.get("calls", {}), dict, "encrypted reasoning")
        for call in turn.get("tool_calls", ()):
            call |= filled(extra_content=extras.get(str(call.get("id"))))
    return turn


def completion(reply: Json, said: Json, finish_reason: object, usage: Json | None) -> Json:
    """A reply of one choice, in which the assistant has `said` these fields."""
    message = {"role": "assistant", "content": ""} | {key: value for key, value in said.items() if value}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    known = filled(id=reply.get("id"), model=reply.get("model"), error=reply.get("error"), usage=usage)
    return known | {"object": "chat.completion", "choices": [choice]}


def chat_usage(read: int, cached: int, written: int, reasoned: int) -> Json:
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoned},
    }
