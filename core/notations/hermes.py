"""JSON in `<tool_call>` tags, as Hermes, Qwen2.5 and Qwen3 write it."""

from collections.abc import Sequence

from ..jsontext import loads_at
from ..records import Call, Tool
from .base import Notation, after, json_call, write_json_call


class Hermes(Notation):
    name = "hermes"
    opener = "<tool_call>"
    how_to_call = 'Write each call as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'

    def write_calls(self, calls: Sequence[Call]) -> str:
        bodies = (write_json_call(call, "arguments") for call in calls)
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)

    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        value, end = loads_at(text, start + len(self.opener))
        return [json_call(value)], after("</tool_call>", text, end)
