"""Results in a turn's text: in tags, after a heading, or several in one list."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from .....core.errors import CiprError
from .....core.jsontext import as_text
from .....core.literals import value_at
from .....core.records import Call, Message
from .tags import RESULT_TAGS, after_separators

_TAG = re.compile(rf"\s*<({RESULT_TAGS})>", re.IGNORECASE)
_HEADING = re.compile(r"\s*(?:OBSERVATION|Observation|EXECUTION RESULT of \[[^\]\n]*\]):[ \t]*\n?")
_NAMED = ({"name", "content"}, {"name", "results"})


def results_in(message: Message, calls: Sequence[Call], *, is_alone: bool) -> list[Message]:
    """A message for each result that this one holds, or else itself. `is_alone` if none is next to it."""
    text, are_written = message.content, bool(calls) and not any(call.id for call in calls)
    said = []
    if tag := _TAG.match(text):
        inside, closer, rest = text[tag.end() :].rpartition(f"</{tag[1]}>")
        bodies = [body.strip() for body in re.split(rf"{closer}\s*<{tag[1]}>", inside)] if closer else [rest]
        said = [Message("user", rest.strip())] if closer and rest.strip() else []
    elif are_written and message.role == "user" and (heading := _HEADING.match(text)):
        bodies = [text[heading.end() :]]
    elif are_written and message.role == "tool":
        bodies = [text]
    else:
        return [message]

    results = [_result(body, _values(body)) for body in bodies]
    if len(bodies) == 1 and is_alone and are_written:
        values = _values(bodies[0])
        values = values[0] if len(values) == 1 and isinstance(values[0], list) else values
        if len(values) == len(calls) and (len(calls) > 1 or all(map(_is_named, values))):
            results = [_result(as_text(value), [value]) for value in values] or results
    if len(results) == 1 and message.role == "tool":
        call_id = None if are_written else message.call_id  # which the text of the calls did not hold
        results = [results[0].replace(name=results[0].name or message.name, call_id=call_id)]
    return results + said


def _values(text: str) -> list[Any]:
    """Those that the text consists of, one to a line, if it does."""
    values: list[Any] = []
    end = 0
    with contextlib.suppress(CiprError):
        while (start := after_separators(text, end)) < len(text):
            if values and "\n" not in text[end:start]:
                return []
            value, end = value_at(text, start)
            values.append(value)
        return values
    return []


def _is_named(value: object) -> bool:
    return isinstance(value, dict) and value.keys() in _NAMED and isinstance(value["name"], str)


def _result(text: str, values: list[Any]) -> Message:
    """A result that stands with its tool's name is unpacked. Anything else stays as written."""
    if len(values) == 1 and _is_named(named := values[0]):
        return Message("tool", as_text(named.get("content", named.get("results"))), name=named["name"])
    return Message("tool", text)
