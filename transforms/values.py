"""The values that a sample's calls take from its text."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..core.records import Sample


def value_texts(sample: Sample) -> Iterator[str]:
    """The text inside the arguments of every call and accepted answer."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            for child in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from texts(child)
        elif isinstance(value, str) and value:
            yield value

    for call in itertools.chain(sample.calls(), *(sample.answers.alternatives if sample.answers else ())):
        yield from texts(list(call.arguments.values()))


def requests_of(sample: Sample) -> str:
    return "\n".join(message.content for message in sample.messages if message.role == "user")


def unless_a_value_is_lost(sample: Sample, changed: Sample) -> Sample | None:
    """None if the user no longer says something that the answer must repeat."""
    before, after = requests_of(sample), requests_of(changed)
    is_lost = before != after and any(
        value in before and value not in after for value in value_texts(changed)
    )
    return None if is_lost else changed
