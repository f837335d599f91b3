"""Text that is still arriving: how much of it can be restored without waiting for the rest."""

import re
from collections.abc import Mapping

from ..core.records import Message
from ..core.renaming import ARGUMENT, TOOL
from .adapter import Exchange

_LOOK_BACK = 256  # more than a label, a tag or a tool's name, with what decides its meaning
_BEGINNINGS = "|".join(f"{stem}_"[:n] for stem in (TOOL, ARGUMENT) for n in range(1, len(stem) + 2))
# The next character may still lengthen a label, or make it part of another word.
_OPEN_LABEL = re.compile(rf"(?:(?:{TOOL}|{ARGUMENT})_\d+\.?)*(?:{_BEGINNINGS})?\Z")
_ARGUMENT_LABEL = re.compile(rf"(?<![^\W_nrt]){ARGUMENT}_\d\d+", re.ASCII)


class Flow:
    """Gives out one growing text in real names, each part once."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._done = 0
        self._is_waiting = False

    def settled(self, text: str, is_over: bool = False) -> str:
        """Labels of arguments repeat in every tool. Unless the tools named so far agree on one, it waits."""
        if self._is_waiting:
            return ""
        end, arguments = len(text) if is_over else open_from(_OPEN_LABEL, text, self._done), {}
        for label in _ARGUMENT_LABEL.finditer(text, self._done, end):
            meant = self._exchange.arguments_meant(Message("assistant", text[: label.start()]))
            if label[0] in meant:
                arguments[label[0]] = meant[label[0]]
            elif self._is_offered(label[0]):
                end, self._is_waiting = open_from(_OPEN_LABEL, text[: label.start()], self._done), True
                break
        return self.rest(text[:end], arguments)

    def rest(self, text: str, arguments: Mapping[str, str]) -> str:
        if len(text) <= self._done:
            return ""
        # What went before decides whether a label stands by itself.
        start, restore = max(0, self._done - _LOOK_BACK), self._exchange.restore_text
        given, self._done = restore(text[start : self._done], arguments), len(text)
        return restore(text[start:], arguments)[len(given) :]

    def _is_offered(self, label: str) -> bool:
        paths = (each for tool in self._exchange.request.tools for each in tool.origin.arguments.items())
        return any(path[-1] == label != source[-1] for path, source in paths)


def open_from(ending: re.Pattern[str], text: str, start: int = 0) -> int:
    """Where the `ending` begins that more text may still change."""
    found = ending.search(text, max(start, len(text) - _LOOK_BACK))
    return found.start() if found else len(text)
