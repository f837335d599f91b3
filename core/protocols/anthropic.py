"""Anthropic's Messages API, in which calls and results are blocks of a message's content.

It is decoded into the shape of Chat Completions. Signed reasoning and the provider's own blocks stay with
their message, as `provider_blocks`.
"""

from collections.abc import Iterator

from ..jsontext import Json, expect, objects, without
from .chat_completions import is_assistant, with_system

BLOCKS = frozenset({"tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"})


def chat_request(request: Json) -> Json:
    messages = with_system(request.get("system"), chat_messages(request.get("messages")))
    return without(request, "system") | {"messages": messages}


def chat_messages(listed: object) -> list[Json]:
    return [
        new for n, old in enumerate(objects(listed, "messages")) for new in _messages(old, f"messages[{n}]")
    ]


def _messages(message: Json, place: str) -> Iterator[Json]:
    if not isinstance(message.get("content"), list):
        yield message
        return
    parts: list[Json] = []
    calls, thoughts, unread = [], [], []
    for block in objects(message["content"], f"{place}.content"):
        kind, rest = str(block.get("type")), without(block, "type")
        if kind == "tool_use":
            calls.append(without(rest, "input") | {"arguments": rest.get("input")})
        elif kind == "tool_result":
            yield without(rest, "tool_use_id") | {"role": "tool", "tool_call_id": rest.get("tool_use_id")}
        elif kind == "thinking":
            thoughts.append(expect(rest.get("thinking"), str, f"the thinking in {place}"))
            if rest.get("signature"):
                unread.append(without(block, "thinking"))
        elif kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
            unread.append(block)  # the provider's own
        else:
            parts.append(block)
    if parts or calls or thoughts or unread or is_assistant(message):
        found = {"tool_calls": calls, "reasoning_content": "\n".join(thoughts), "provider_blocks": unread}
        yield message | {"content": parts} | {key: value for key, value in found.items() if value}
