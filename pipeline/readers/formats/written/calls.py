"""Calls in a turn's text: JSON or Python in tags, `<function=…>` tags, or a list in brackets."""

import re
from collections.abc import Sequence

from .....core.errors import CiprError
from .....core.jsontext import Json
from .....core.literals import value_at
from .....core.notations import NOTATIONS
from .....core.notations.base import MUSING_TAGS, after, after_musing, skip_space
from .....core.protocols.chat_completions import read_sample
from .....core.records import Call, Message, Tool
from .tags import CALL_TAGS, RESULT_TAGS, after_separators, values_until

# Code in a reply may quote any notation.
CODE = r"```.*?```|`[^`\n]+`(?![A-Za-z])"
_OPENER = re.compile(
    rf"{CODE}|<(?P<tag>(?i:{CALL_TAGS}))>(?=(?:\s|\\n)*(?:[\[{{]|<function=|[\w.-]+\())"
    r"|(?P<function><function=[^<>\n]+>)|(?P<bracket>\[)",
    re.DOTALL,
)
_FUNCTION = re.compile(r"<function=[^<>\n]+>\s*(?:<parameter=.*?</parameter>\s*)?</function>", re.DOTALL)
_END_OF_REASONING = re.compile(rf"[<\[]/{MUSING_TAGS}[>\]]", re.IGNORECASE)
_RESULT = re.compile(rf"^[ \t]*(?:<{RESULT_TAGS}>|Observation:)", re.MULTILINE | re.IGNORECASE)
_NAME = re.compile(r"[^()\[\]<>,\n]+(?=\()")
_KEY = re.compile(r"""(["']?)([^=,()'"\n]++)\1\s*+=\s*""")
_ARGUMENTS = re.compile(rf"\(\s*+(?:\)|{_KEY.pattern})")


def with_calls(turn: Message, tools: Sequence[Tool]) -> Message:
    """The turn with the calls that its text holds. It is the same object if there are none."""
    text = turn.content
    if "<" not in text and "[" not in text:
        return turn
    calls: list[Call] = []
    prose, done, position = [], 0, 0
    while opener := _OPENER.search(text, position):
        position = opener.end()
        if found := _block(text, opener, tools):
            prose.append(text[done : opener.start()])
            calls += found[0]
            done = position = found[1]
    if not prose:
        return turn
    later = "\n".join((*prose[1:], text[done:]))
    if _END_OF_REASONING.search(later) or after_musing(text) > len(prose[0]):
        raise CiprError("a call stands in reasoning, and so may only have been considered")
    if _RESULT.search(later):
        raise CiprError("a result stands in the same turn as its call, which would teach to make results up")
    made = [(call.name, call.arguments) for call in turn.calls]
    if made and any((call.name, call.arguments) not in made for call in calls):
        raise CiprError("its text holds other calls than its `tool_calls`")
    content = "\n".join(filter(None, map(str.strip, (*prose, text[done:]))))
    return turn.replace(content=content, calls=turn.calls or tuple(calls))


def _block(text: str, opener: re.Match[str], tools: Sequence[Tool]) -> tuple[list[Call], int] | None:
    start = after_separators(text, opener.end())
    if opener["function"]:
        return _functions(text, opener.start(), tools)
    if opener["bracket"]:
        name = _offered_at(text, start, tools)  # prose has brackets too
        return (
            _pythonic("]", text, start, tools) if name and _ARGUMENTS.match(text, start + len(name)) else None
        )
    if not opener["tag"]:
        return None
    closer = f"</{opener['tag']}>"
    if text.startswith("<", start):
        calls, end = _functions(text, start, tools)
    elif text.startswith("[", start) and re.match(r"\s*\w", text[start + 1 : start + 99]):
        calls, end = _pythonic("]", text, start + 1, tools)
    elif text.startswith(("[", "{"), start):
        values, end = values_until(closer, text, start)
        return list(map(_json_call, values)), end
    else:
        return _pythonic(closer, text, start, tools)
    return calls, after(closer, text, end)


def _json_call(value: object) -> Call:
    read = read_sample({"messages": [{"role": "assistant", "tool_calls": [value]}]})
    (call,) = read.calls()
    if read.meta and not call.arguments:
        raise CiprError(f"a call to {call.name!r} has no `arguments`, but other fields that are not read")
    return call if isinstance(value, dict) and value.get("id") else call.replace(id="")


def _functions(text: str, position: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
    """These are Qwen's, less the tag around each."""
    calls = []
    while text.startswith("<function=", start := skip_space(text, position)):
        if not (block := _FUNCTION.match(text, start)):
            raise CiprError(f"malformed call: expected <parameter=…> or </function> at {text[start:][:40]!r}")
        (call,), _ = NOTATIONS["qwen-xml"].read_calls(f"<tool_call>{block[0]}</tool_call>", 0, tools)
        if any(">" in key for key in call.arguments):
            raise CiprError("malformed call: a parameter's name cannot be told from its value")
        calls.append(call)
        position = block.end()
    return calls, position


def _pythonic(closer: str, text: str, position: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
    """Unlike in our own notation, no name is quoted, whatever it holds."""
    calls = []
    while not text.startswith(closer, position := after_separators(text, position)):
        other = _NAME.match(text, position)
        if not (name := _offered_at(text, position, tools) or (other and other[0])):
            raise CiprError(f"malformed call: expected a name or {closer} at {text[position:][:40]!r}")
        arguments, position = _keywords(text, position + len(name) + 1)
        calls.append(Call(name.strip(), arguments))
    return calls, position + len(closer)


def _offered_at(text: str, position: int, tools: Sequence[Tool]) -> str:
    names = (tool.name for tool in tools if text.startswith(f"{tool.name}(", position))
    return max(names, key=len, default="")


def _keywords(text: str, position: int) -> tuple[Json, int]:
    arguments: Json = {}
    while not text.startswith(")", position := skip_space(text, position)):
        key = _KEY.match(text, position)
        if not key or (name := key[2].strip()) in arguments:
            raise CiprError(f"malformed call: expected a new key=value at {text[position:][:40]!r}")
        arguments[name], position = value_at(text, key.end())
        if not text.startswith(")", skip_space(text, position)):
            position = after(",", text, position)
    return arguments, position + 1
