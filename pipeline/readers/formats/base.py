"""What every format does, and helpers for those that rewrite their turns as OpenAI's messages."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from msgspec import Struct

from ....core.errors import CiprError
from ....core.jsontext import Json, peek
from ....core.protocols.chat_completions import is_assistant
from ....core.records import Answers, Sample


class SourceFile(Struct, frozen=True):
    """What a format may know of the file that a record came from."""

    path: PurePath
    companions: dict[str, dict[str, list[Json]]] = {}  # by file, then by the records' `id`


class Format(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A way of writing conversations. A subclass's annotated fields are its options in a manifest."""

    def convert(self, record: Json, file: SourceFile) -> Sample:
        """Raises `CiprError` for a record that cannot be used, which makes it a reject."""
        raise CiprError(f"{type(self).__name__} must define convert(self, record, file)")

    def recognises(self, record: Json) -> bool:
        return True

    def records(self, path: Path) -> Iterable[Json] | None:
        """Override it to cut up a kind of file that is not read already."""
        return None

    def companions(self, path: PurePath) -> list[str]:
        """Other files to read with this one, from its folder. Those that are missing are left out."""
        return []


def part_types(messages: object) -> set[str]:
    return {str(part.get("type")) for message in peek(messages) for part in peek(message.get("content"))}


def as_history(messages: Iterable[Json]) -> list[Json]:
    """Shown to the model, but not trained on."""
    return [message | {"weight": 0} if is_assistant(message) else message for message in messages]


def as_labelled(sample: Sample) -> Sample:
    """Where the last turn is a list of the right calls, an empty one says that none is right."""
    last = sample.messages[-1:]
    is_empty = any(turn.is_reference and not (turn.calls or turn.content) for turn in last)
    return sample.replace(answers=Answers("none")) if is_empty and not sample.answers else sample
