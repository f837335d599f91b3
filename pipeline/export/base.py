"""What every export format does."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, NamedTuple

import pyarrow as pa

from ...core.jsontext import Json
from ...core.ordering import in_call_order
from ...core.records import Message, Sample
from ..readers.formats.references import flaws


class Example(NamedTuple):
    """One side of a row, or that side up to one of its reference turns."""

    id: str
    source: str
    split: str
    sample: Sample


class NotExportable(Exception):
    """The format cannot hold this example. The message is the reason under which it is counted."""


class Exporter(ABC):
    by_turn: ClassVar[bool] = False  # whether each reference turn is an example of its own
    schema: ClassVar[pa.Schema | None] = None  # of Parquet files; without one, they are JSON Lines

    @abstractmethod
    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        """The records to append, by file. Whatever had to change is added to `notes`."""

    def finish(self, folder: Path, files: list[str]) -> None:  # noqa: B027  # few formats need it
        """Write what describes the files."""


class Unweighted(Exporter):
    """A format in which every assistant turn is trained on."""

    def __init__(self, train_on_history: bool) -> None:
        self._train_on_history = train_on_history

    def imitated(self, sample: Sample, notes: set[str]) -> tuple[Message, ...]:
        messages = to_imitate(sample, notes)
        for _, flaw in flaws(messages):
            raise NotExportable(f"it would teach {flaw}")
        if any(message.weight == 0 for message in messages):
            if not self._train_on_history:
                raise NotExportable("it would teach a turn with `weight: 0` (--train-on-history allows that)")
            notes.add("`weight: 0` dropped, so that history is trained on too")
        return messages


def to_imitate(sample: Sample, notes: set[str]) -> tuple[Message, ...]:
    """The conversation for supervised training, less the references that would teach the wrong thing."""
    messages = in_call_order(sample.messages)
    if messages != list(sample.messages):
        notes.add("results put in the order of their calls")
    note_other_answers(sample, notes)
    for index, flaw in flaws(messages):
        if messages[index].weight:
            messages[index] = messages[index].replace(weight=0)
            notes.add(f"{flaw}, not trained on")
    while messages and not messages[-1].is_reference:
        messages.pop()
    if not messages:
        raise NotExportable("the reference is empty, and would teach an empty reply")
    return tuple(messages)


def note_other_answers(sample: Sample, notes: set[str]) -> None:
    calls = sample.messages[-1].calls
    only = [[(call.name, {key: [value] for key, value in call.arguments.items()}) for call in calls]]
    alternatives = sample.answers.alternatives if sample.answers else ()
    if alternatives and [[(call.name, call.arguments) for call in each] for each in alternatives] != only:
        notes.add("other accepted answers dropped")
