"""OpenAI's chat fine-tuning format."""

import re

from ...core.jsontext import Json, spaced
from ...core.protocols.chat_completions import write_messages, write_tools
from .base import Example, Exporter, to_imitate

_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


class OpenAI(Exporter):
    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        tools, messages = example.sample.tools, write_messages(to_imitate(example.sample, notes))
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = spaced(call["function"]["arguments"])
            if "reasoning_content" in message:
                notes.add("`reasoning_content`, which OpenAI's own API does not define")
        if not all(_NAME.fullmatch(tool.name) for tool in tools):
            notes.add("a tool name that OpenAI's own API refuses")
        record = {"messages": messages} | ({"tools": write_tools(tools)} if tools else {})
        return {f"{example.split}.jsonl": record}
