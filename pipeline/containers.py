"""Streaming the records of a file, from its start or from any record whose position is known.

JSON is cut into records here and parsed by us. Arrow's and datasets' JSON readers infer one struct for all
records, which pads, reorders and retypes schemas and arguments.
"""

import codecs
import mmap
import re
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, Json, dumps, expect, loads

_PARQUET_BATCH_ROWS = 256
_UNREADABLE = {
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
    b"PK\x03\x04": "a zip archive: unpack it first",
    codecs.BOM_UTF16_LE: "UTF-16 text: save it as UTF-8",
    codecs.BOM_UTF16_BE: "UTF-16 text: save it as UTF-8",
}
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+([\[\]{}])' % _STRING, re.DOTALL)
_SCALAR = re.compile(rb"%s|[^\s,\]]+" % _STRING, re.DOTALL)
_NEXT_VALUE = re.compile(rb"[^\s,]")
_NOT_SPACE = re.compile(rb"\S")
_OBJECT_ON_MANY_LINES = re.compile(rb"\{[ \t]*\r?\n\s*\"")


class Position(NamedTuple):
    number: int  # of the record in its file, from 1
    offset: int  # in bytes, or in rows for Parquet
    line: int | None


class RawRecord(NamedTuple):
    position: Position
    data: bytes  # JSON, cut just past the size limit

    def parse(self) -> Json:
        if len(self.data) > MAX_RECORD_BYTES:
            raise CiprError(f"larger than the limit of {MAX_RECORD_BYTES >> 20} MB")
        return expect(loads(self.data), dict, "a record")


def read_records(path: Path, start: Position | None = None) -> Generator[RawRecord, None, None]:
    """The records of a JSON, JSON Lines or Parquet file, whatever its extension."""
    with path.open("rb") as file:
        head = file.read(4)
        for magic, cause in _UNREADABLE.items():
            if head.startswith(magic):
                raise CiprError(cause)
        if head == b"PAR1":
            yield from _parquet_records(path, start.offset if start else 0)
        elif head:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield from _json_records(data, start)


def _json_records(data: mmap.mmap, start: Position | None) -> Iterator[RawRecord]:
    first = _search(_NOT_SPACE, data, len(codecs.BOM_UTF8) if data[:3] == codecs.BOM_UTF8 else 0)
    is_array = data[first : first + 1] == b"["
    number, offset, line = start or Position(1, first + is_array, data[:first].count(b"\n") + 1)
    is_lines = not is_array and not _OBJECT_ON_MANY_LINES.match(data, first)
    for begin, end in _lines(data, offset) if is_lines else _values(data, offset, is_array):
        line = (line or 1) + data[offset:begin].count(b"\n")
        yield RawRecord(Position(number, begin, line), data[begin : min(end, begin + MAX_RECORD_BYTES + 1)])
        number, offset = number + 1, begin


def _search(pattern: re.Pattern[bytes], data: mmap.mmap, start: int) -> int:
    found = pattern.search(data, start)
    return found.start() if found else len(data)


def _lines(data: mmap.mmap, end: int) -> Iterator[tuple[int, int]]:
    while (begin := _search(_NOT_SPACE, data, end)) < len(data):
        newline = data.find(b"\n", begin)
        end = newline if newline >= 0 else len(data)
        yield begin, end


def _values(data: mmap.mmap, end: int, in_array: bool) -> Iterator[tuple[int, int]]:
    """Values found by counting brackets, so that one with bad contents costs only itself."""
    while (begin := _search(_NEXT_VALUE, data, end)) < len(data) and data[begin] != ord("]"):
        end = _value_end(data, begin)
        yield begin, end
    if data[begin : begin + 1] != (b"]" if in_array else b""):
        raise CiprError("its JSON brackets do not match: is the file cut short?")
    if (extra := _search(_NOT_SPACE, data, min(begin + 1, len(data)))) < len(data):
        raise CiprError(f"more text follows the end of its JSON array, at byte {extra:,}")


def _value_end(data: mmap.mmap, begin: int) -> int:
    if data[begin] not in b"[{" and (scalar := _SCALAR.match(data, begin)):
        return scalar.end()
    depth, end = 0, begin
    while bracket := _NEXT_BRACKET.match(data, end):
        depth, end = depth + (1 if bracket[1] in b"[{" else -1), bracket.end()
        if depth == 0:
            return end
    raise CiprError(f"the JSON value at byte {begin:,} never closes: is the file cut short?")


def _parquet_records(path: Path, start: int) -> Iterator[RawRecord]:
    try:
        with pq.ParquetFile(path) as file:
            _refuse_inferred_structs(file.schema_arrow)
            row, groups = 0, list(range(file.num_row_groups))
            while groups and row + (rows := file.metadata.row_group(groups[0]).num_rows) <= start:
                row, groups = row + rows, groups[1:]
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, groups) if groups else ():
                skip = min(max(start - row, 0), len(batch))
                for index, fields in enumerate(batch.slice(skip).to_pylist(), row + skip):
                    yield RawRecord(Position(index + 1, index, None), dumps(fields).encode())
                row += len(batch)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise CiprError(f"unreadable Parquet: {error}") from None


def _refuse_inferred_structs(fields: pa.Schema | pa.StructType) -> None:
    for field in fields:
        kind = field.type
        while hasattr(kind, "value_type"):
            kind = kind.value_type
        if pa.types.is_struct(kind):
            if field.name in ("parameters", "input_schema", "arguments"):
                raise CiprError(
                    f"`{field.name}` is stored as a struct, which mixes up the keys of different tools: "
                    "store it as a JSON string"
                )
            _refuse_inferred_structs(kind)
