"""Calls as a Python list: `[f(a='x', b=True), g()]`.

Names that Python would refuse are quoted, so this has a parser of its own. Nothing is evaluated.
"""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import CiprError
from ..jsontext import Json
from ..literals import STRING, python_value
from ..records import Call, Tool
from .base import Notation, after, skip_space, write_arguments

_BARE = r"[\w.\-]+"
_NAME = re.compile(rf"{_BARE}|{STRING}")
_OPENING = re.compile(rf"(?m)^[ \t]*(\[)\s*(?:{_BARE}|{STRING})\(")
_LEXEME = re.compile(rf"{STRING}|[^'\"]", re.DOTALL)


class Pythonic(Notation):
    name = "pythonic"
    opener = "["
    how_to_call = "Write your calls as one Python list: [name(key=value, ...), ...]"

    def spell(self, name: str) -> str:
        return name if re.fullmatch(_BARE, name) else repr(name)

    def write_calls(self, calls: Sequence[Call]) -> str:
        def keywords(arguments: Json) -> str:
            return ", ".join(f"{self.spell(key)}={value!r}" for key, value in arguments.items())

        written = (f"{self.spell(call.name)}({write_arguments(call, keywords)})" for call in calls)
        return f"[{', '.join(written)}]"

    def find_calls(self, text: str, start: int) -> int:
        """Prose has brackets too: calls begin a line, with a name and a parenthesis."""
        opening = _OPENING.search(text[start:])
        return start + opening.start(1) if opening else -1

    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        calls, position = [], start + len(self.opener)
        while not text.startswith("]", position):
            name, position = _read_name(text, position)
            arguments, position = read_keywords(text, after("(", text, position))
            calls.append(Call(name, arguments))
            position = _after_item(text, position, "]")
        return calls, position + 1


def read_keywords(text: str, position: int) -> tuple[Json, int]:
    """`key=value, ...` up to and past the closing parenthesis."""
    arguments, position = {}, skip_space(text, position)
    while not text.startswith(")", position):
        key, position = _read_name(text, position)
        arguments[key], position = _read_value(text, after("=", text, position))
        position = _after_item(text, position, ")")
    return arguments, position + 1


def _after_item(text: str, position: int, closer: str) -> int:
    position = skip_space(text, position)
    return position if text.startswith(closer, position) else skip_space(text, after(",", text, position))


def _read_name(text: str, position: int) -> tuple[str, int]:
    name = _NAME.match(text, skip_space(text, position))
    if not name:
        raise CiprError(f"malformed call: expected a name at {text[position : position + 20]!r}")
    return _literal(name[0]) if name[0][0] in "'\"" else name[0], name.end()


def _read_value(text: str, start: int) -> tuple[Any, int]:
    depth, end = 0, start
    while (lexeme := _LEXEME.match(text, end)) and (depth or lexeme[0] not in (",", ")")):
        depth += (lexeme[0] in ("(", "[", "{")) - (lexeme[0] in (")", "]", "}"))
        end = lexeme.end()
    return _literal(text[start:end].strip()), end


def _literal(source: str) -> Any:
    try:
        return python_value(source)
    except CiprError:
        raise CiprError(f"malformed call: {source[:40]!r} is not a literal") from None
