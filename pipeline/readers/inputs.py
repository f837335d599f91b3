"""From a manifest's sources to files, each with a format and a unique name."""

import contextlib
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...core.errors import CiprError
from ...core.jsontext import Json
from ...core.records import Tool
from ...support.console import logger
from ...support.storage import sha256
from ..manifest import Manifest
from ..synthetic import Generator
from .catalogs import read_catalog
from .containers import RawRecord, padded_parts, read_records
from .detection import damage_of, format_of, records_of
from .fields import fields_of
from .folders import data_files, exports_among
from .formats import FORMATS, SourceFile
from .locations import Location, Name, locate, one_file
from .reader import FileReader


class Watched:
    """A file that must stay as it was when the build began."""

    def __init__(self, place: Location, name: Name) -> None:
        self.place, self.name = place, name
        self._version = place.version(name)
        self.path = place.get(name)
        self.sha256 = sha256(self.path)

    def check(self) -> None:
        place, name = self.place, self.name
        if not place.has(name) or (
            place.version(name) != self._version and sha256(place.get(name)) != self.sha256
        ):
            raise CiprError(
                f"{place.shown(name)} changed during the build: run it again once the file is at rest"
            )


@dataclass(frozen=True, eq=False)
class Input:
    reader: FileReader  # all that a worker needs
    file: Watched | None  # None where the records are generated
    companions: dict[str, Watched] = field(default_factory=dict)

    def records(self, manifest: Manifest) -> Iterator[RawRecord]:
        source = manifest.sources[self.reader.source]
        try:
            if self.file:
                yield from records_of(self.file.path, source.format)
            elif source.synthetic:
                # Or two sources with the same options would repeat each other.
                seed = zlib.crc32(f"{manifest.seed} {self.reader.name}".encode())
                generator = Generator(source.synthetic, self.reader.catalog or None, seed)
                _report(self.reader.name, generator.notes)
                for number in range(1, source.synthetic.samples + 1):
                    yield RawRecord.of(number, None, generator.record(number))
        except CiprError as error:
            raise CiprError(f"{self.reader.shown}: {error}") from None

    def watched(self) -> list[Watched]:
        return [self.file, *self.companions.values()] if self.file else []

    def named(self, name: str) -> "Input":
        return replace(self, reader=self.reader.replace(name=name))


def find_inputs(manifest: Manifest) -> tuple[list[Input], dict[str, str]]:
    """What to read, and why each other file that a folder or glob matched is skipped."""
    inputs: list[Input] = []
    skipped: dict[Path, tuple[str, str]] = {}
    for index, source in enumerate(manifest.sources):
        catalog = load_catalog(source.tools, manifest.folder_of(source.tools)) if source.tools else ()
        start = FileReader(index, "synthetic", "synthetic", "openai", source.split, catalog)
        patterns = [source.path] if isinstance(source.path, str) else source.path or []
        found = [file for pattern in patterns for file in _match(pattern, start, manifest, skipped)]
        companions = {each.path for file in found for each in file.companions.values()}
        found = [file for file in found if file.file and file.file.path not in companions]
        found = found or [Input(start, None)]
        inputs += _named_after(source.name, found) if source.name else found
    _check(inputs, manifest)
    used = {each.path.resolve() for file in inputs for each in file.watched()}
    return _named_apart(inputs), dict(why for path, why in skipped.items() if path not in used)


def load_donors(manifest: Manifest) -> tuple[Tool, ...]:
    return tuple(tool for path in manifest.donors for tool in load_catalog(path, manifest.folder_of(path)))


def load_catalog(written: str, folder: Path) -> tuple[Tool, ...]:
    path = one_file(written, folder)
    try:
        catalog = read_catalog(path)
    except CiprError as error:
        raise CiprError(f"{written}: {error}") from None
    _report(written, catalog.notes)
    return catalog.tools


def _report(place: str, notes: dict[str, int]) -> None:
    for note, count in notes.items():
        logger.warning(f"{place}: {note} ({count:,})")


def _check(inputs: list[Input], manifest: Manifest) -> None:
    seen = set()
    for file in inputs:
        source = manifest.sources[file.reader.source]
        if (key := file.file and (file.file.path.resolve(), source.where)) and key in seen:
            raise CiprError(f"{file.reader.shown} is matched by more than one path of `sources`")
        seen.add(key)
        if manifest.splits.by == "source" and not file.reader.split:
            raise CiprError(
                f"{file.reader.shown}: its name does not say which split it is: give its source a `split`"
            )


def _match(
    written: str, start: FileReader, manifest: Manifest, skipped: dict[Path, tuple[str, str]]
) -> list[Input]:
    place, pattern = locate(written, manifest.folder_of(written))
    source, inputs, first_skipped = manifest.sources[start.source], [], ""
    files = list(data_files(place, pattern))
    exported = exports_among(place, pattern, [file.name for file in files])
    for name, label, split in files:
        shown = place.shown(name)
        try:
            if name in exported:
                raise CiprError("`cipr-data export` wrote it: to read it, name its folder as a source")
            if not place.has(name):
                raise CiprError("not a regular file")
            format_name = format_of(place.get(name), shown, source)
        except CiprError as error:
            if name == Name(pattern):
                raise CiprError(f"{shown}: {error}") from None
            if damage := damage_of(place.get(name), name.name):
                raise CiprError(f"{shown}: {damage}\nMend it, or move it out of {written}.") from None
            skipped[place.get(name).resolve()] = shown, str(error)
            first_skipped = first_skipped or f" ({shown}: {error})"
            continue
        file, form = Watched(place, name), source.format or FORMATS[format_name]
        beside = (each for each in form.companions(name) if place.has(name.parent / each))
        companions = {each: Watched(place, name.parent / each) for each in beside}
        reader = start.replace(
            shown=shown,
            name=label,
            format=format_name,
            split=start.split or (split if manifest.splits.by == "source" else None),
            file=SourceFile(name, {each: _by_id(found.path) for each, found in companions.items()}),
            padded=padded_parts(file.path),
        )
        inputs.append(Input(reader, file, companions))
    if not inputs:
        raise CiprError(f"{written}: holds no readable data{first_skipped}")
    return inputs


def _by_id(path: Path) -> dict[str, list[Json]]:
    """What cannot be read is left out here, and counted with the record that needs it."""
    found: dict[str, list[Json]] = {}
    with contextlib.suppress(CiprError):
        for raw in read_records(path):
            with contextlib.suppress(CiprError):
                record = fields_of(raw, {})
                found.setdefault(str(record.get("id")), []).append(record)
    return found


def _named_after(source: str, inputs: list[Input]) -> list[Input]:
    if len(inputs) == 1:
        return [inputs[0].named(source)]
    return [file.named(f"{source}/{file.reader.name}") for file in _named_apart(inputs)]


def _named_apart(inputs: list[Input]) -> list[Input]:
    """Files of one name take as much of their written paths as it needs to tell them apart."""
    readers = Counter(file.reader.shown for file in inputs)  # sources may read one file, each with a `where`

    def longer(file: Input, depth: int) -> Input:
        shown = file.reader.shown
        number = f"#{file.reader.source + 1}" if readers[shown] > 1 else ""
        return file.named("/".join(shown.split("/")[-depth:]) + number)

    for depth in itertools.count(1):
        bearers = Counter(file.reader.name for file in inputs)
        if len(bearers) == len(inputs):
            break
        inputs = [longer(file, depth) if bearers[file.reader.name] > 1 else file for file in inputs]
    return inputs
