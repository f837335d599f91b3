"""Leaving records out on request: by `where`, then `dedupe`, then `limit`."""

import contextlib
import itertools
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec
import xxhash

from ..core.errors import CiprError
from ..core.jsontext import Json
from .manifest import Manifest, Source
from .readers.containers.raw import Numbered, RawRecord, in_batches
from .readers.fields import fields_of
from .readers.inputs import Input
from .readers.reader import FileReader, ReaderFailed
from .where import Where

_BATCH_RECORDS, _BATCH_BYTES = 1024, 2**22

Condition = Callable[[list[Json]], list[bool]]


class Selection:
    """A record that cannot be read is always passed on, to be counted as a reject."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.filtered: Counter[tuple[int, str]] = Counter()  # by input and cause
        self._seen = sqlite3.connect("")  # a temporary file, so that memory stays flat
        self._seen.execute("create table seen (digest blob primary key) without rowid")

    def close(self) -> None:
        self._seen.close()

    def records(self, inputs: list[Input]) -> Iterator[Numbered]:
        for number, source in enumerate(self._manifest.sources):
            where = Where(source.where, f"sources[{number}].where") if source.where else None
            taken = 0
            for index, file in ((n, each) for n, each in enumerate(inputs) if each.reader.source == number):
                records: Iterable[Numbered] = zip(itertools.repeat(index), file.records(self._manifest))
                if file.reader.format == "cipr":
                    records = self._matching(records, _are_first_variants, source, "variants")
                if where:
                    records = self._matching(records, where.holds_for, source, "where")
                for _, record in records:
                    if taken == source.limit:
                        self.filtered[index, "limit"] += 1
                    elif source.dedupe and self._is_repeat(record, file.reader, source):
                        self.filtered[index, "dedupe"] += 1
                    else:
                        taken += 1
                        yield index, record
            if where:
                where.check_fields()

    def _matching(
        self, records: Iterable[Numbered], condition: Condition, source: Source, cause: str
    ) -> Iterator[Numbered]:
        for batch in in_batches(records, _BATCH_RECORDS, _BATCH_BYTES):
            readable = {}
            for _, record in batch:
                with contextlib.suppress(CiprError):
                    readable[record.number] = fields_of(record.finite(), source.columns, keep=True)
            verdicts = dict(zip(readable, condition(list(readable.values())), strict=True))
            for index, record in batch:
                if verdicts.get(record.number, True):
                    yield index, record
                else:
                    self.filtered[index, cause] += 1

    def _is_repeat(self, record: RawRecord, reading: FileReader, source: Source) -> bool:
        """Ids, other fields and the format do not count."""
        try:
            sample = reading.sample(record, source)
        except ReaderFailed:
            raise
        except CiprError:
            return False
        turns = [
            (m.role, m.content, m.reasoning, m.weight, [(call.name, call.arguments) for call in m.calls])
            for m in sample.messages
        ]
        tools = [(tool.name, tool.description, tool.parameters) for tool in sample.tools]
        digest = xxhash.xxh3_128_digest(msgspec.json.encode([turns, tools, sample.answers], order="sorted"))
        return not self._seen.execute("insert or ignore into seen values (?)", (digest,)).rowcount


def _are_first_variants(rows: list[Json]) -> list[bool]:
    """A built sample's variants share their canonical side, so one will do. In a CSV file it is text."""
    return [row.get("variant") in (0, "0") for row in rows]
