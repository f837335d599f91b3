"""Content that comes as a list of parts: text, reasoning, and whatever else a provider puts there."""

from collections.abc import Callable
from typing import Any

from ..core.jsontext import Json

Reword = Callable[[str], str]

_TEXT_KEYS = ("text", "refusal", "thinking", "reasoning", "summary")  # each holds a string, or further parts


def is_reasoning(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def reworded_parts(
    parts: list[Any], as_content: Reword, as_reasoning: Reword, signed: bool = False
) -> list[Any]:
    """The same parts with other texts. A provider checks what it has `signed`, so by default that stays."""

    def reworded(value: Any, reword: Reword) -> Any:
        if isinstance(value, list):
            return [reworded(part, as_reasoning if is_reasoning(part) else reword) for part in value]
        if isinstance(value, dict) and (signed or not value.get("signature")):
            return value | {key: reworded(value[key], reword) for key in _TEXT_KEYS if key in value}
        return reword(value) if isinstance(value, str) else value

    return list(reworded(parts, as_content))


def texts_of(parts: list[Any], signed: bool = False) -> tuple[str, str]:
    """Their content and their reasoning."""
    content: list[str] = []
    reasoning: list[str] = []
    reworded_parts(parts, _noting(content), _noting(reasoning), signed)
    return "".join(content), "".join(reasoning)


class Parts:
    """The parts that have come in. They go out again with the text that is ready by then."""

    def __init__(self) -> None:
        self.reasoning = ""
        self._waiting: list[Any] = []
        self._text_is_in_parts = False
        self._reasoning_part: Json = {}  # the latest, whose shape serves for text that was held back

    def add(self, content: str | list[Any]) -> str:
        """Returns its text."""
        if isinstance(content, str):
            self._text_is_in_parts &= not content
            return content
        text, reasoning = texts_of(content)
        self._waiting += content
        self._text_is_in_parts |= bool(text)
        if reasoning:
            self.reasoning += reasoning
            self._reasoning_part = next(part for part in content if texts_of([part])[1])
        return text

    def filled(self, text: str, reasoning: str) -> str | list[Any]:
        """Each text goes into the first part of its kind, and parts that are left empty are dropped."""
        parts, self._waiting = self._waiting, []
        if not (parts or reasoning or (text and self._text_is_in_parts)):
            return text
        own_text, own_reasoning = texts_of(parts)
        before = [self._reasoning_part] if reasoning and not own_reasoning else []
        after = [{"type": "text", "text": text}] if text and not own_text else []
        filled = reworded_parts([*before, *parts, *after], _once(text), _once(reasoning))
        return list(filter(_says_something, filled))

    def each(self, reword: Reword) -> list[Any]:
        """For a whole reply, whose texts all stay in their own parts."""
        return reworded_parts(self._waiting, reword, reword)


def _noting(texts: list[str]) -> Reword:
    def note(text: str) -> str:
        texts.append(text)
        return text

    return note


def _once(text: str) -> Reword:
    left = iter([text])
    return lambda _: next(left, "")


def _says_something(part: Any) -> bool:
    if isinstance(part, dict) and "text" in part:
        return any(value for key, value in part.items() if key != "type")
    return bool(part != "")
