"""Changes to what the user writes."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta

from ..core.records import Sample
from .step import Context, Step
from .words import mistyped, split_words, word_set

Rewording = Literal["whitespace", "prefix", "wrap", "suffix"]

_SHORTEST = 4
# These supply values that do not spell them.
_NUMBERS_AND_DATES = word_set(
    "zero three four five seven eight nine eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million "
    "billion dozen half quarter once twice first second third fourth fifth sixth seventh eighth ninth tenth "
    "january february march april june july august september october november december monday tuesday "
    "wednesday thursday friday saturday sunday today tonight tomorrow yesterday noon midnight"
)
# Each leaves it open whether a tool is needed, so that a turn with no call keeps its answer.
_REWORDINGS: dict[Rewording, Callable[[str], str]] = {
    "whitespace": lambda text: " ".join(text.split()),
    "prefix": "Use the tools on offer where they help. {}".format,
    "wrap": "Request:\n{}\nEnd of request.".format,
    "suffix": "{}\nIf a tool fits, answer with a function call.".format,
}


class Typos(Step, frozen=True):
    """Mistype words of four letters or more in the user's messages."""

    rate: Annotated[float, Meta(gt=0, le=1)] = 0.2
    protect_values: bool = True

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        values = list(_value_texts(sample))
        stems = {word[:_SHORTEST] for value in values for word in split_words(value)}
        # Some scripts have no spaces, so that one "word" holds a whole phrase.
        unspaced = [value for value in values if not value.isascii()]
        eligible = 0

        def is_needed(word: str) -> bool:
            return (
                word.lower() in _NUMBERS_AND_DATES
                or any(part[:_SHORTEST] in stems for part in (word.lower(), *split_words(word)))
                or any(value in word or word in value for value in unspaced)
            )

        def typed(token: re.Match[str]) -> str:
            nonlocal eligible
            word = token[0]
            if len(word) < _SHORTEST or not word.isalpha() or (self.protect_values and is_needed(word)):
                return word
            eligible += 1
            return mistyped(word, context.rng) if context.rng.random() < self.rate else word

        changed = _with_requests(sample, lambda text: re.sub(r"\S+", typed, text))
        return changed if eligible else None


class RewordRequest(Step, frozen=True):
    """Say the same in another way: the four variants of the Noise Floor Audit (arXiv 2608.22331)."""

    variant: Rewording

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        changed = _with_requests(sample, _REWORDINGS[self.variant])
        before, after = (
            "\n".join(message.content for message in side.messages if message.role == "user")
            for side in (sample, changed)
        )
        loses_a_value = any(value in before and value not in after for value in _value_texts(sample))
        return None if before == after or loses_a_value else changed


def _with_requests(sample: Sample, change: Callable[[str], str]) -> Sample:
    messages = (m.replace(content=change(m.content)) if m.role == "user" else m for m in sample.messages)
    return sample.replace(messages=tuple(messages))


def _value_texts(sample: Sample) -> Iterator[str]:
    """The text inside the arguments of every call and accepted answer."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            for child in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from texts(child)
        elif isinstance(value, str) and value:
            yield value

    for call in itertools.chain(sample.calls(), *(sample.answers.alternatives if sample.answers else ())):
        yield from texts(list(call.arguments.values()))
