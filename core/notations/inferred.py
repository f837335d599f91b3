"""The syntax of a model's own chat template, learned from how it writes known calls."""

import contextlib
import re
from collections.abc import Sequence

from ..errors import CiprError
from ..jsontext import Json, expect, loads_at
from ..records import Call, Tool
from . import NOTATIONS
from .base import Syntax, after
from .pythonic import read_keywords

_OPENER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]|\S+")


def infer_syntax(text: str, calls: Sequence[Call]) -> Syntax:
    """The syntax in which `text` makes one or two `calls` and says nothing else."""
    known = (notation for notation in NOTATIONS.values() if notation.write_calls(calls) == text)
    return next(known, None) or Framed(text, calls)


class Framed(Syntax):
    """Names and arguments between fixed pieces of text, as Llama, Mistral, LFM2 and OLMo write them.

    Any such call can be trained on. To be parsed, its arguments must be JSON or Python keywords.
    """

    name = "auto"

    def __init__(self, text: str, calls: Sequence[Call]) -> None:
        self.lead, _, rest = text.partition(calls[0].name)
        opener = _OPENER.match(self.lead)
        if not opener:
            raise CiprError("calls have no opening text")
        self.opener = opener[0]
        self.middle = "(" if rest.startswith("(") else rest.partition("{")[0]
        self.between = self.tail = ""
        with contextlib.suppress(CiprError):  # arguments in some other syntax
            self.tail = rest[self._arguments(rest, len(self.middle))[1] :]
            if len(calls) > 1:
                self.between, _, rest = self.tail.partition(calls[1].name)
                self.tail = rest[self._arguments(rest, len(self.middle))[1] :]

    def spell(self, name: str) -> str:
        return super().spell(name) if self.lead.endswith('"') else name

    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        names = {self.spell(tool.name): tool.name for tool in tools}
        calls, position = [], after(self.lead, text, start)
        while (end := text.find(self.middle, position)) > position:
            name = text[position:end]
            arguments, position = self._arguments(text, end + len(self.middle))
            calls.append(Call(names.get(name, name), arguments))
            if not (self.between and text.startswith(self.between, position)):
                return calls, after(self.tail.strip(), text, position)
            position += len(self.between)
        raise CiprError(f"malformed call: expected a name and then {self.middle!r}")

    def _arguments(self, text: str, start: int) -> tuple[Json, int]:
        if self.middle == "(":
            return read_keywords(text, start)
        value, end = loads_at(text, start)
        return expect(value, dict, "a call's arguments"), end
