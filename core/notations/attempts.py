"""Telling a reply that declines to call from a call that failed to parse."""

import re
from collections.abc import Collection

from ..errors import CiprError
from ..records import Message
from .base import after_musing

_ANY_CALL = (
    r"</?tool_call|<function[=_]|<invoke name=|\[TOOL_CALLS]|<\W(?:python_tag|tool.call)|to=functions\.",
    r"""["']name["']\s*:\s*["'][^"'\n]*["']\s*,\s*["'](?:arguments|parameters)["']""",
    r"\[[\w.]+\(\w+=",
)
_CALL_TO = (
    r"""["'](?:name|function|tool)["']\s*:\s*["']{0}["']|(?<![\w.]){0}(?:\(\s*(?:\w+\s*=|\{{|\)]|\Z)|\{{")"""
)
_UNFINISHED = r"""<t(?:o(?:ol?\w*)?)?\Z|\A\s*(?:\[[\w.]*|\[?\s*\{\s*(?:["'].*)?)\Z"""


def check_abstains(reply: Message, names: Collection[str], cut_off: bool) -> None:
    """Refuse a reply that makes no call only because something went wrong. `names` are those on offer."""
    if reply.calls:
        return
    answer = reply.content[(mused := after_musing(reply.content)) :]
    if (cut_off or reply.reasoning or mused) and not answer.strip():
        raise CiprError("it ends before any answer")
    offered = f"(?:{'|'.join(map(re.escape, names)) or '(?!)'})"
    patterns = [*_ANY_CALL, _CALL_TO.format(offered)]
    if cut_off:
        patterns.append(_UNFINISHED)
    if attempt := re.search("|".join(patterns), answer, re.DOTALL):
        raise CiprError(f"a call that does not parse, at {answer[attempt.start() :][:40]!r}")
