"""What every notation does."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ..errors import CiprError
from ..jsontext import Json, expect, spaced
from ..ordering import in_call_order
from ..records import Call, Message, Tool

THINK, END_THINK = "<think>", "</think>"
# Other models' tags for reasoning. Such a block stays in the text, but a call in it was only considered.
MUSING_TAGS = r"(?:\w+:think|think(?:ing)?|thoughts?|reasoning|scratch_?pad)"
_MUSING = re.compile(rf"(?is)\s*(?:<({MUSING_TAGS})>.*?(?:</\1>|\Z)|(?-i:\[THINK]).*?(?:\[/THINK]|\Z))")
_SPACE = re.compile(r"\s*")


class Unparsed(dict[str, object]):
    """No arguments, but the text of some that did not parse. A notation shows it in their place."""

    def __init__(self, text: str) -> None:
        self.text = text


class Syntax(ABC):
    """How calls stand in a model's output."""

    name: str
    opener: str  # the text that commits a turn to calling

    @abstractmethod
    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        """The calls of the block whose opener stands at `start`, and where the block ends."""

    def spell(self, name: str) -> str:
        """A tool's name as it stands in a call."""
        return spaced(name)[1:-1]

    def find_calls(self, text: str, start: int) -> int:
        """Where the next block of calls opens, or -1."""
        return text.find(self.opener, start)

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> Message:
        """The assistant turn in a model's output. Raises `CiprError` if a call in it is malformed."""
        reasoning, text = split_reasoning(text)
        calls: list[Call] = []
        prose, done = [], 0
        decided = after_musing(text)
        while (start := self.find_calls(text, max(done, decided))) >= 0:
            prose.append(text[done:start])
            found, done = self.read_calls(text, start, tools)
            calls += found
        content = "\n".join(filter(None, map(str.strip, (*prose, text[done:]))))
        return Message("assistant", content, reasoning, tuple(calls))


class Notation(Syntax):
    """A syntax that we also write, for chat templates that know nothing of tools."""

    how_to_call: str

    @abstractmethod
    def write_calls(self, calls: Sequence[Call]) -> str:
        """The calls of one turn, beginning with the opener."""

    def instructions(self, tools: Sequence[Tool]) -> str:
        listed = "\n".join(
            spaced({"name": tool.name, "description": tool.description, "parameters": tool.parameters})
            for tool in tools
        )
        return f"Tools:\n<tools>\n{listed}\n</tools>\n{self.how_to_call}"

    def write_turn(self, message: Message) -> str:
        """What a model generates for an assistant turn."""
        calls = self.write_calls(message.calls) if message.calls else ""
        return write_reasoning(message.reasoning) + "\n".join(filter(None, (message.content, calls)))

    def render(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Json]:
        """The conversation as plain system, user and assistant messages. Earlier reasoning is not shown."""
        chat = [{"role": "system", "content": self.instructions(tools)}] if tools else []
        if chat and messages and messages[0].role == "system":
            chat[0]["content"] = f"{messages[0].content}\n\n{chat[0]['content']}"
            messages = messages[1:]
        for message in in_call_order(messages):
            role, text = message.role, message.content
            if role == "assistant":
                text = self.write_turn(message.replace(reasoning=""))
            elif role == "tool":
                role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
            if chat and chat[-1]["role"] == role:  # many templates insist that roles alternate
                chat[-1]["content"] += f"\n{text}"
            else:
                chat.append({"role": role, "content": text})
        return chat


def write_arguments(call: Call, write: Callable[[Json], str]) -> str:
    return call.arguments.text if isinstance(call.arguments, Unparsed) else write(call.arguments)


def write_json_call(call: Call, key: str) -> str:
    return f'{{"name": {spaced(call.name)}, "{key}": {write_arguments(call, spaced)}}}'


def thinking_switches(thinking: bool) -> Json:
    """What chat templates are told. DeepSeek's has a name of its own for it, and is off without."""
    return {"enable_thinking": thinking} | ({"thinking": True} if thinking else {})


def write_reasoning(reasoning: str) -> str:
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n" if reasoning else ""


def split_reasoning(text: str) -> tuple[str, str]:
    """Reasoning, which may quote any other tag, and the rest."""
    if not text.lstrip().startswith(THINK):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return reasoning.strip(), rest


def after_musing(text: str) -> int:
    """Where a leading block of reasoning in any usual tags ends, or 0."""
    return musing.end() if (musing := _MUSING.match(text)) else 0


def skip_space(text: str, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]  # matches everywhere


def after(literal: str, text: str, start: int) -> int:
    """The position past `literal`, which must come next apart from white space."""
    start = skip_space(text, start)
    if not text.startswith(literal, start):
        raise CiprError(f"malformed call: expected {literal!r} at {text[start : start + 20]!r}")
    return start + len(literal)


def json_call(value: object) -> Call:
    """A call written as `{name, arguments}` or `{name, parameters}`."""
    fields = expect(value, dict, "a call")
    arguments = fields.get("arguments", fields.get("parameters", {}))
    return Call(
        expect(fields.get("name"), str, "a call's name"), expect(arguments, dict, "a call's arguments")
    )
