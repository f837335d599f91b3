"""Helpers for formats that rewrite their turns as OpenAI's messages."""

from collections.abc import Iterable

from ....core.jsontext import Json, expect
from ....core.protocols.chat_completions import role_of
from ....core.records import Answers, Sample


def objects(listed: object, place: str) -> list[Json]:
    return [expect(item, dict, f"{place}[{n}]") for n, item in enumerate(expect(listed, list, place))]


def peek(listed: object) -> list[Json]:
    """For recognising a record, which may hold anything."""
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []


def part_types(messages: object) -> set[str]:
    return {str(part.get("type")) for message in peek(messages) for part in peek(message.get("content"))}


def without(fields: Json, *keys: str) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def with_system(prompt: object, messages: list[Json]) -> list[Json]:
    return [{"role": "system", "content": prompt}, *messages] if prompt else messages


def is_assistant(message: Json) -> bool:
    return role_of(message.get("role")) == "assistant"


def as_history(messages: Iterable[Json]) -> list[Json]:
    """Shown to the model, but not trained on."""
    return [message | {"weight": 0} if is_assistant(message) else message for message in messages]


def as_labelled(sample: Sample) -> Sample:
    """Where the last turn is a list of the right calls, an empty one says that none is right."""
    last = sample.messages[-1:]
    is_empty = any(turn.is_reference and not (turn.calls or turn.content) for turn in last)
    return sample.replace(answers=Answers("none")) if is_empty and not sample.answers else sample
