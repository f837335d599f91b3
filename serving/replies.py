"""The turn in a reply's text, when the server's chat template is not known."""

import re
from collections.abc import Sequence

from ..core.errors import CiprError
from ..core.notations import Notation
from ..core.notations.base import END_THINK, THINK
from ..core.records import Message, Tool
from .faults import Garbled
from .flow import open_from

_OPEN_TAG = re.compile(r"(?:</?\w*)?\Z")
_OPEN_TAG_OR_LIST = re.compile(r"""(?:</?\w*|\[\s*(?:[\w.\-]*|["'].*))?\Z""")


def opened(text: str, notation: Notation | None, thinking: bool, cut_off: bool = False) -> str:
    """The text with the `<think>` that a chat template has put in the prompt, as some do unasked."""
    before, closing, _ = text.partition(END_THINK)
    if text.lstrip().startswith(THINK) or (THINK in before and not thinking):
        return text
    is_reasoning = _closes(text, notation) if closing else thinking and cut_off
    return THINK + text if is_reasoning else text


def read_so_far(text: str, notation: Notation, thinking: bool, may_reason: bool = True) -> Message:
    """The reasoning and content that have arrived.

    `read_whole` will begin with them, unless `thinking` is off and the content proves to be reasoning.
    """
    if may_reason and not text.lstrip().startswith(THINK):
        call, tag = notation.find_calls(text, 0), text.find(END_THINK)
        if not 0 <= call < tag:  # or else only the whole call shows whether the tag is part of a value
            text = opened(text, notation, thinking)
        if thinking and not text.startswith(THINK):
            return Message("assistant")  # a closing tag may yet turn it all into reasoning
    if (end := _first_call(text, notation)) < 0:
        end = open_from(_OPEN_TAG_OR_LIST if notation.opener == "[" else _OPEN_TAG, text)
    return notation.parse(text[:end])


def read_whole(text: str, notation: Notation, tools: Sequence[Tool]) -> tuple[Message, Garbled | None]:
    """The turn. If its calls do not parse, or no tool may be called, it is what comes before them."""
    start, cause = _first_call(text, notation), "no tool is on offer"
    try:
        if tools or start < 0:
            return notation.parse(text, tools), None
    except CiprError as error:
        cause = str(error)
    return notation.parse(text[:start]), Garbled(text[start:].strip(), cause)


def _closes(text: str, notation: Notation | None) -> bool:
    """Whether a closing tag stands outside the calls, whose values may hold any text."""
    try:
        return not notation or END_THINK in notation.parse(text).content
    except CiprError:
        return True


def _first_call(text: str, notation: Notation) -> int:
    """Where it opens, or -1. Reasoning may quote any tag."""
    if not text.lstrip().startswith(THINK):
        return notation.find_calls(text, 0)
    end = text.find(END_THINK)
    return -1 if end < 0 else notation.find_calls(text, end + len(END_THINK))
