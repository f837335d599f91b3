"""ToolRL's layout (Qian et al., arXiv 2504.13958): its tags and headings, with instructions in our words."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import CiprError
from ..jsontext import Json, loads, loads_at, spaced
from ..ordering import in_call_order
from ..records import Call, Message, Tool
from .base import END_THINK, THINK, Notation, json_call, skip_space, write_json_call

TOOLS_HEADING = "**Available Tools**"
HISTORY_HEADING = "**Dialogue Records History**"


class ToolRL(Notation):
    name = "toolrl"
    opener = "<tool_call>"
    how_to_call = (
        "**Output Format**\n"
        "Put any reasoning in <think> </think>. Then call tools, one on each line, or reply, or do both:\n"
        '<tool_call>\n{"name": ..., "parameters": {...}}\n</tool_call>\n<response> ... </response>'
    )

    def instructions(self, tools: Sequence[Tool]) -> str:
        listed = (
            f"{n}. Name: {tool.name}\nDescription: {tool.description}\nParameters: {_flat(tool.parameters)}"
            for n, tool in enumerate(tools, 1)
        )
        return "\n".join((TOOLS_HEADING, *listed, "", self.how_to_call))

    def write_calls(self, calls: Sequence[Call]) -> str:
        lines = (write_json_call(call, "parameters") for call in calls)
        return "\n".join(("<tool_call>", *lines, "</tool_call>"))

    def write_turn(self, message: Message) -> str:
        blocks = (
            message.reasoning and f"{THINK} {message.reasoning} {END_THINK}",
            self.write_calls(message.calls) if message.calls else "",
            message.content and f"<response> {message.content} </response>",
        )
        return "\n".join(filter(None, blocks))

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Json]:
        """The whole history, reasoning included, goes into one user message."""
        system = [message.content for message in messages if message.role == "system"]
        names = {call.id: call.name for message in messages for call in message.calls}
        history = HISTORY_HEADING
        for role, group in itertools.groupby(in_call_order(messages), lambda message: message.role):
            if role == "tool":
                history += f"\n<obs> {spaced(_observations(group, names))} </obs>"
            elif role != "system":
                for message in group:
                    text = f"<user> {message.content} </user>" if role == "user" else self.write_turn(message)
                    history += ("\n" if history == HISTORY_HEADING else "\n\n") + text
        instructions = "\n\n".join((*system, self.instructions(tools)))
        return [{"role": "system", "content": instructions}, {"role": "user", "content": history}]

    def find_calls(self, text: str, start: int) -> int:
        """Calls come before the reply, which may quote the tag."""
        found, reply = text.find(self.opener, start), text.find("<response>", start)
        return -1 if 0 <= reply < found < text.rfind("</response>") else found

    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        calls, end = [], start + len(self.opener)
        while not text.startswith("</tool_call>", end := skip_space(text, end)):
            value, end = loads_at(text, end)
            calls.append(json_call(value))
        return calls, end + len("</tool_call>")

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> Message:
        turn = super().parse(text, tools)
        return turn.replace(
            content=turn.content.removeprefix("<response>").removesuffix("</response>").strip()
        )


def _flat(schema: Json) -> str:
    """ToolRL shows a map of the arguments, with no list of the required ones."""
    if "properties" not in schema:
        return spaced(schema)
    shown = schema["properties"]
    return spaced(shown | {name: {} for name in schema.get("required", ()) if name not in shown})


def _observations(results: Iterable[Message], names: dict[str, str]) -> list[Json]:
    def value(text: str) -> Any:
        try:
            return loads(text)
        except CiprError:
            return text

    return [{"name": r.name or names.get(r.call_id or ""), "results": value(r.content)} for r in results]
