"""Anthropic's Messages API, in which calls and results are blocks of a message's content."""

from collections.abc import Iterator

from ....core.jsontext import Json, expect
from ....core.protocols.chat_completions import read_sample
from ....core.records import Sample
from .base import Format, SourceFile
from .turns import is_assistant, objects, part_types, with_system, without

_BLOCKS = {"tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use"}


class Anthropic(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        """Without such blocks, the `openai` format reads it the same."""
        return not _BLOCKS.isdisjoint(part_types(record.get("messages")))

    def convert(self, record: Json, file: SourceFile) -> Sample:
        messages = with_system(record.get("system"), chat_messages(record.get("messages")))
        return read_sample(without(record, "system") | {"messages": messages})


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
