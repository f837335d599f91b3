"""Refusing a logged reply that did not end as its model meant it to."""

import re

from ....core.errors import CiprError
from ....core.jsontext import Json

# Providers keep adding reasons for an early end, so it is the good ones that are listed.
_CALLING = frozenset({"toolcalls", "toolcall", "tooluse", "functioncall"})
_FINISHED = _CALLING.union(
    (
        "stop",
        "stopsequence",
        "endturn",
        "end",
        "eos",
        "eostoken",
        "complete",
        "completed",
        "finished",
        "normal",
    )
)
_REASONS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_UNFINISHED = re.compile(
    "incomplete|in_progress|queued|failed|cancell?ed|error|length|max_?(output_?)?tokens|content_filter", re.I
)


def check_ending(reply: Json, *, has_calls: bool) -> None:
    """`reply` holds what a provider says of one reply. Beside a `finish_reason`, vLLM's next is a token."""
    check_status(reply)
    reason = next((reply[key] for key in _REASONS if reply.get(key)), "stop")
    word = re.sub("[^a-z]", "", str(reason).lower())
    if word not in _FINISHED:
        raise CiprError(f"the reply was cut off: {str(reason)[:40]}")
    if word in _CALLING and not has_calls:
        raise CiprError(f"the reply ended in a call ({reason}), but none could be read")


def check_status(fields: Json, keys: tuple[str, ...] = ("status",)) -> None:
    """These fields may also be the user's own, so only the known words for an early end count."""
    for key in keys:
        if isinstance(fields.get(key), str) and _UNFINISHED.fullmatch(fields[key]):
            raise CiprError(f"the reply was cut off: {fields[key]}")
    if fields.get("incomplete_details"):
        raise CiprError("the reply was cut off: incomplete")


def check_record_ending(fields: Json) -> None:
    check_status(fields, _REASONS)
