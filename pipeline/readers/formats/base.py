"""What every format does."""

from collections.abc import Iterable
from pathlib import Path, PurePath

from msgspec import Struct

from ....core.errors import CiprError
from ....core.jsontext import Json
from ....core.records import Sample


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
