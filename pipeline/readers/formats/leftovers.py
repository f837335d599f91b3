"""Refusing a sample whose substance lies in what its format did not read. It would teach the wrong thing."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from ....core.errors import CiprError
from ....core.jsontext import Json, as_text
from ....core.records import Message, Sample
from .endings import check_ending, check_record_ending

_MEDIA = frozenset({"images", "videos", "audios"})
_TEXT = re.compile("parts|text|value|message|body")
_CALLS = re.compile(".*(calls?|invocations?|tool_?uses?)")
_CALL_INSIDE = re.compile(r"""["'](?:\w*name|function|tool)["']\s*:|\w\(""", re.IGNORECASE)
_ARGUMENTS = re.compile("(?!output|return|response).*(schema|param(eter)?s|arg(ument)?s|inputs?)")
_REPLIES = ("response", "chosen", "completion", "output", "answer")
_CALLS_BESIDE = ("tool_calls", "tool_call", "function_calls", "function_call")
_PLACE = re.compile(r"(messages|tools|functions)\[(\d+)\](?:\.tool_calls\[(\d+)\])?")


def check_leftovers(sample: Sample) -> None:
    if sample.meta.keys() <= {"id"}:
        return
    _refuse_media(sample.meta)
    check_record_ending(sample.meta)
    if sample.meta.get("kto_tag") is False:
        raise CiprError("its `kto_tag` marks the reply as a bad one")
    is_unanswered = sample.messages and sample.messages[-1].role != "assistant"
    if is_unanswered and (key := next((key for key in _REPLIES if sample.meta.get(key)), None)):
        raise CiprError(f"its last reply seems to be in `{key}`, which is not read: make it the last message")
    if not any(sample.calls()):
        beside = {key: value for key, value in sample.meta.items() if key in _CALLS_BESIDE}
        _refuse_calls(beside, sample, sample.messages, "the record")
    unread = sample.meta.get("unread")
    for place, fields in unread.items() if isinstance(unread, dict) else ():
        if isinstance(fields, dict) and (found := _PLACE.fullmatch(place)):
            _check_part(sample, found, fields)


def _refuse_media(fields: Json) -> None:
    for key in sorted(_MEDIA & fields.keys()):
        if fields[key] and isinstance(fields[key], list | str):
            raise CiprError(f"it has `{key}`, and only text can be read")


def _check_part(sample: Sample, place: re.Match[str], fields: Json) -> None:
    def refuse(names: re.Pattern[str], kinds: Any) -> None:
        for key, value in fields.items():
            if value and isinstance(value, kinds) and names.fullmatch(key.lower()):
                raise CiprError(
                    f"{place[0]} has `{key}`, which is not read: rename it, or name a reader of your own"
                )

    number = int(place[2])
    if place[1] != "messages":
        if "name" not in fields and not all(tool.parameters.get("properties") for tool in sample.tools):
            refuse(_ARGUMENTS, dict | list | str)
    elif number < len(sample.messages):
        message = sample.messages[number]
        if place[3] is None:
            _refuse_media(fields)
            if not message.content:
                refuse(_TEXT, dict | list | str)
            if message.role == "assistant":
                _check_turn(message, fields, place[0])
                if not message.calls:
                    _refuse_calls(fields, sample, [message], place[0])
        elif not all(call.arguments for call in message.calls[int(place[3]) :][:1]):
            refuse(_ARGUMENTS, dict | list | str)


def _check_turn(turn: Message, fields: Json, place: str) -> None:
    if fields.get("invalid_tool_calls"):
        raise CiprError(f"{place} has `invalid_tool_calls`: calls that its framework could not parse")
    if not turn.calls and (key := _calls_in(fields)):
        raise CiprError(f"{place} has `{key}`, which is not read: rename it, or name a reader of your own")
    for said in (fields, fields.get("response_metadata")):
        if turn.weight and isinstance(said, dict):
            check_ending(said, has_calls=bool(turn.calls))


def _calls_in(fields: Json, is_nested: bool = False) -> str | None:
    """The path to what seems to be calls. Deeper down, a count of calls may have such a name too."""
    for key, value in fields.items():
        if value and _CALLS.fullmatch(key.lower()):
            if (isinstance(value, dict | list) and not is_nested) or _CALL_INSIDE.search(as_text(value)):
                return key
        elif isinstance(value, dict) and (inner := _calls_in(value, is_nested=True)):
            return f"{key}.{inner}"
    return None


def _refuse_calls(fields: Json, sample: Sample, turns: Sequence[Message], place: str) -> None:
    """Whatever its name, a field may call a tool on offer. That is only a copy if the text does so too."""
    for key, value in fields.items():
        called = {*_called({key: value})} & {tool.name for tool in sample.tools}
        if any(
            all(turn.role != "assistant" or name not in turn.content for turn in turns) for name in called
        ):
            raise CiprError(
                f"{place} has a call in `{key}`, which is not read: move it to a turn's `tool_calls`"
            )


def _called(value: object) -> Iterator[str]:
    """The texts that stand beside arguments, and recipients. With a description, a tool is only declared."""
    if isinstance(value, dict) and "description" not in value:
        has_arguments = any(_ARGUMENTS.fullmatch(str(key).lower()) for key in value)
        for key, child in value.items():
            if isinstance(child, str) and (has_arguments or key == "recipient"):
                yield child.removeprefix("functions.")
            yield from _called(child)
    elif isinstance(value, list):
        for item in value:
            yield from _called(item)
