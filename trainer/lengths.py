"""Which of a pair's turns fit the model, found without rendering the history again for each turn."""

import bisect
import functools
import sys
from collections.abc import Collection
from typing import NamedTuple

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..core.records import Message, Sample
from .encoding import Encoder, Turn, trained_turns


class Size(NamedTuple):
    """Of the turns that fit."""

    fitting: list[int]  # numbered among the reference turns
    long_turns: int  # how many others there are
    longest_turn: int  # of those that were rendered in place, which the last one always is
    trained_tokens: int
    turns_with_hidden_text: int
    calls: int


def size_of(
    pair: Pair, encoder: Encoder, max_length: int | None, prompts_only: bool, whole: bool = False
) -> Size | str:
    """Or why the pair cannot be used. Both sides count for any method, so that runs compare fairly."""
    try:
        canonical, perturbed = (
            _Side(side, encoder, max_length, prompts_only) for side in (pair.canonical, pair.perturbed)
        )
        ours, theirs = canonical.fitting(), perturbed.fitting()
        fitting = sorted(ours.keys() & theirs.keys())
        for side in (canonical, perturbed) if fitting else ():
            side.length(fitting[-1])
    except CiprError as error:
        return str(error)
    if len(fitting) < len(canonical.indices) and (whole or not fitting):
        return f"longer than {max_length:,} tokens"
    return Size(
        fitting,
        len(canonical.indices) - len(fitting),
        max((side.measured.get(n, 0) for side in (canonical, perturbed) for n in fitting), default=0),
        sum(ours[n].targets + theirs[n].targets for n in fitting),
        0 if prompts_only else sum(not ours[n].is_whole for n in fitting),
        sum(len(ours[n].message.calls) for n in fitting),
    )


def only_turns(sample: Sample, turns: Collection[int]) -> Sample:
    """The sample up to the last of these reference turns, with the others as mere history."""
    kept = {index for turn, index in enumerate(sample.reference_indices()) if turn in turns}
    messages = tuple(
        message.replace(weight=0) if message.is_reference and index not in kept else message
        for index, message in enumerate(sample.messages[: max(kept) + 1])
    )
    answers = sample.answers if max(kept) == sample.reference_index(-1) else None  # they are the last turn's
    return sample.replace(messages=messages, answers=answers)


class _Side:
    def __init__(self, sample: Sample, encoder: Encoder, max_length: int | None, prompts_only: bool) -> None:
        self._sample, self._encoder, self._prompts_only = sample, encoder, prompts_only
        self._limit = max_length or sys.maxsize
        self.indices = trained_turns(sample)
        self.measured: dict[int, int] = {}
        self._in_place = functools.cache(lambda n: encoder.turn(sample, self.indices[n], decisions=False))

    def length(self, number: int) -> int:
        turn = self._in_place(number)
        self.measured[number] = len(turn.prompt) + (0 if self._prompts_only else len(turn.completion))
        return self.measured[number]

    def fitting(self) -> dict[int, Turn]:
        """A later prompt bounds a turn's own, but for what templates hide as they go on.

        So only a turn that the bound leaves in doubt is rendered after its whole history.
        """
        numbers = range(len(self.indices))
        if numbers and self.length(numbers[-1]) > self._limit:
            end = bisect.bisect(numbers, self._limit, key=lambda n: len(self._in_place(n).prompt))
            numbers = numbers[:end]
        turns, bound, hidden = {}, self._limit, self._hidden_later()
        for number in reversed(numbers):
            # A template may refuse a turn that opens the conversation, and accept all that follow it.
            turn = self._in_place(number) if number in (0, numbers[-1]) else self._alone(number)
            if bound + hidden[self.indices[number]] + turn.targets > self._limit:
                bound = len(self._in_place(number).prompt)
                if self.length(number) > self._limit:
                    continue
            turns[number] = turn
        return turns

    def _alone(self, number: int) -> Turn:
        """After a bare request, which gives the same completion at a fixed cost."""
        message = self._sample.messages[self.indices[number]]
        called = {call.name for call in message.calls}
        tools = tuple(tool for tool in self._sample.tools if tool.name in called)
        return self._encoder.turn(Sample((Message("user", "Go on."), message), tools), 1, decisions=False)

    def _hidden_later(self) -> list[int]:
        """For each message, the bytes of reasoning and of text beside calls since the latest request."""
        sizes = [0]
        for message in self._sample.messages:
            text = message.reasoning * self._encoder.prompter.thinking + message.content * bool(message.calls)
            sizes.append(0 if message.role == "user" else sizes[-1] + len(text.encode()))
        return sizes
