"""A message that arrives in pieces: putting it together, and telling how much of it may go out already."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..core.interface import Interface
from ..core.jsontext import Json, as_text, expect, without
from ..core.protocols.chat_completions import (
    DETAIL_LISTS,
    Reword,
    is_object,
    reword_parts,
    texts_in,
    unsigned_text_key,
)
from ..core.records import Message
from ..core.renaming import ARGUMENT, TOOL
from ..core.replies import LOOK_BACK, unsettled_from

_BEGINNINGS = "|".join(f"{stem}_"[:n] for stem in (TOOL, ARGUMENT) for n in range(1, len(stem) + 2))
# The next character may still lengthen a label, or make it part of another word.
_OPEN_LABEL = re.compile(rf"(?:(?:{TOOL}|{ARGUMENT})_\d+\.?)*(?:{_BEGINNINGS})?\Z")
_ARGUMENT_LABEL = re.compile(rf"(?<![^\W_nrt]){ARGUMENT}_\d\d+", re.ASCII)
_LABEL = re.compile(rf"(?:{TOOL}|{ARGUMENT})_\d")


def before_any_label(text: str) -> str:
    """As much of a growing text as reads the same whether or not it is restored."""
    return text[: label.start() if (label := _LABEL.search(text)) else unsettled_from(_OPEN_LABEL, text)]


class StreamBuffer:
    """Gives out one growing text in real names, each part once."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._sent = 0
        self.is_waiting = False

    def settled(self, text: str, is_over: bool = False) -> str:
        """Labels of arguments repeat in every tool. Unless the tools named so far agree on one, it waits."""
        if self.is_waiting:
            return ""
        end, arguments = len(text) if is_over else unsettled_from(_OPEN_LABEL, text, self._sent), {}
        for label in _ARGUMENT_LABEL.finditer(text, self._sent, end):
            before = text[: label.start()]
            meant = self._interface.arguments_meant(Message("assistant", before))
            if label[0] in meant:
                arguments[label[0]] = meant[label[0]]
            elif self._interface.is_renamed_argument(label[0]):
                end, self.is_waiting = unsettled_from(_OPEN_LABEL, before, self._sent), True
                break
        return self.rest(text[:end], arguments)

    def rest(self, text: str, arguments: Mapping[str, str]) -> str:
        if len(text) <= self._sent:
            return ""
        # What went before decides whether a label stands by itself.
        start, restore = max(0, self._sent - LOOK_BACK), self._interface.restore_text
        sent, self._sent = restore(text[start : self._sent], arguments), len(text)
        return restore(text[start:], arguments)[len(sent) :]


class PartBuffer:
    """Content that comes as a list of parts. They go out again with the text that is ready by then."""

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
        text, reasoning = texts_in(content)
        self._waiting += content
        self._text_is_in_parts |= bool(text)
        if reasoning:
            self.reasoning += reasoning
            self._reasoning_part = next(part for part in content if texts_in([part])[1])
        return text

    def filled(self, text: str, reasoning: str) -> str | list[Any]:
        """Each text goes into the first part of its kind, and parts that are left empty are dropped."""
        parts, self._waiting = self._waiting, []
        if not (parts or reasoning or (text and self._text_is_in_parts)):
            return text
        own_text, own_reasoning = texts_in(parts)
        before = [self._reasoning_part] if reasoning and not own_reasoning else []
        after = [{"type": "text", "text": text}] if text and not own_text else []
        filled = reword_parts([*before, *parts, *after], _once(text), _once(reasoning))
        return list(filter(_says_something, filled))

    def reworded(self, reword: Reword) -> list[Any]:
        """For a whole reply, whose texts all stay in their own parts."""
        return reword_parts(self._waiting, reword, reword)


def _once(text: str) -> Reword:
    left = iter([text])
    return lambda _: next(left, "")


def _says_something(part: Any) -> bool:
    if isinstance(part, dict) and "text" in part:
        return any(without(part, "type").values())
    return bool(part != "")


class CallAssembler:
    """Servers may give all calls one index or id, or none, and may repeat a call's name in every piece.

    So the pieces' own text decides where a call ends, unless an index or an id does.
    """

    def __init__(self, offered: Collection[str]) -> None:
        self.calls: list[Json] = []
        self._offered = offered
        self._by_index: dict[object, Json] = {}  # the latest of each
        self._by_id: dict[tuple[object, str], Json] = {}
        self._named_again: dict[object, Json] = {}  # by index: a repeat, unless further arguments follow

    def add(self, piece: Json, is_whole: bool) -> None:
        index = None if piece.get("index") is None else expect(piece["index"], int, "a call's index")
        function = expect(piece.get("function") or {}, dict, "a call's function")
        name = expect(function.get("name") or "", str, "a call's name")
        arguments = "" if function.get("arguments") is None else as_text(function["arguments"])
        call = self._by_id.get((index, str(piece.get("id")))) or self._by_index.get(index)
        if is_whole or not call or (name and self._is_another(call, name, piece.get("id"))):
            call = self._begin("")
        elif arguments.lstrip().startswith("{") and is_object(call["function"]["arguments"]):
            if name or self._named_again.get(index) is call:
                call = self._begin(call["function"]["name"])
        elif name and not arguments.strip() and call["function"]["arguments"]:
            self._named_again[index] = call
        self._by_index[index] = self._by_index[None] = call
        if piece.get("id"):
            self._by_id[index, str(piece["id"])] = call

        own = call["function"]
        own["name"] += "" if name == own["name"] else name
        own["arguments"] += arguments
        for fields, kept in ((function, own), (piece, call)):
            kept |= {k: v for k, v in fields.items() if v and k not in kept and k != "index"}

    def distinct(self) -> list[Json]:
        """Only the first call that bears an id keeps it, or their results could not be told apart."""
        first = {str(call.get("id")): call for call in reversed(self.calls)}
        return [call if first[str(call.get("id"))] is call else without(call, "id") for call in self.calls]

    def _begin(self, name: str) -> Json:
        self.calls.append({"function": {"name": name, "arguments": ""}})
        return self.calls[-1]

    def _is_another(self, call: Json, name: str, given_id: object) -> bool:
        """Whether a piece with this name begins a call. It may also hold the rest of a name."""
        if given_id and call.get("id") not in (None, given_id):
            return True
        so_far = call["function"]["name"]
        if so_far in ("", name) or any(each.startswith(so_far + name) for each in self._offered):
            return False
        return bool(call["function"]["arguments"]) or name in self._offered


def extend_side_texts(texts: Json, delta: Json) -> None:
    """Add the next chunk's, joining the pieces of each text."""
    if "refusal" in delta:
        texts["refusal"] = texts.get("refusal", "") + delta["refusal"]
    for field, piece in ((name, each) for name in DETAIL_LISTS for each in delta.get(name, ())):
        details = texts.setdefault(field, [])
        if details and (key := unsigned_text_key(details[-1])) and _continues(piece, details[-1], key):
            so_far, new = details[-1][key], piece.get(key) or ""
            is_repeat = so_far and piece.get("signature") and new.endswith(so_far)  # LiteLLM's last piece
            text = so_far if is_repeat else so_far + new
            details[-1] |= {name: value for name, value in piece.items() if value} | {key: text}
        else:
            details.append(dict(piece))


def _continues(piece: Json, detail: Json, key: str) -> bool:
    is_same = all(piece.get(name) == detail.get(name) for name in ("type", "index"))
    return is_same and isinstance(piece.get(key) or "", str)
