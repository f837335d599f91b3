"""Streaming the records of a file, whose kind is told from its first bytes and never from its extension.

JSON is cut into records here and parsed by us. Arrow's and datasets' JSON readers infer one struct for all
records, which pads, reorders and retypes schemas and arguments.
"""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import CiprError
from ...core.jsontext import MAX_DEPTH, MAX_RECORD_BYTES, Json, dumps, loads, peek
from ...core.protocols.chat_completions import SCHEMA_KEYS

TOO_LARGE = f"larger than the limit of {MAX_RECORD_BYTES >> 20} MB"
WRAPPERS = ("data", "rows", "records", "examples", "samples", "simulations")

_HEAD_BYTES = _CHUNK_BYTES = 2**20
_BOM = b"\xef\xbb\xbf"
_, _ARROW_FILE, _ARROW_STREAM = _TABLES = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    b"BZh": "compressed with bzip2: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}
_STRING_OR_NOT_FINITE = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity', re.DOTALL)


class RawRecord(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A record as it comes out of its file."""

    number: int  # in its file, from 1
    line: int | None
    data: bytes  # JSON
    problem: str = ""  # why there is no data
    turns: dict[int, str] | None = None  # the reasoning of each earlier one that its trace saw the model make

    @classmethod
    def of(cls, number: int, line: int | None, value: object) -> "RawRecord":
        try:
            data = msgspec.json.encode(value, enc_hook=_iso_format)
        except UnicodeError:
            return cls(number, line, b"", "not UTF-8 text: save the file as UTF-8")
        except (TypeError, RecursionError) as error:
            return cls(number, line, b"", f"it holds a value that JSON cannot: {error}")
        return cls(number, line, data) if len(data) <= MAX_RECORD_BYTES else cls(number, line, b"", TOO_LARGE)

    def finite(self, stand_in: bytes = b"null") -> "RawRecord":
        """With `stand_in` for each NaN and Infinity, as Python writes them. Itself, if it has none."""
        if b"NaN" not in self.data and b"Infinity" not in self.data:
            return self
        data = _STRING_OR_NOT_FINITE.sub(lambda match: match[1] or stand_in, self.data)
        return self if data == self.data else RawRecord(self.number, self.line, data)

    def parse(self) -> Any:
        if self.problem:
            raise CiprError(self.problem)
        return loads(self.data)


def _iso_format(value: object) -> str:
    """Arrow gives times with nanoseconds as pandas' own type."""
    if not isinstance(value, datetime):
        raise TypeError(f"a {type(value).__name__}")
    return value.isoformat()


Numbered = tuple[int, RawRecord]  # with the index of its input


def in_batches(records: Iterable[Numbered], most: int, most_bytes: int) -> Iterator[list[Numbered]]:
    batch, size = [], 0
    for numbered in records:
        batch.append(numbered)
        size += len(numbered[1].data)
        if len(batch) == most or size >= most_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def read_records(path: Path) -> Iterator[RawRecord]:
    """A fault of the whole file is a `CiprError`. One that costs a single record is that record's."""
    with cast(io.BufferedReader, path.open("rb", _HEAD_BYTES)) as file:
        try:
            if file.peek().startswith(_TABLES):
                yield from _table_records(*_open_table(file))
            elif delimiter := _delimiter((text := _as_utf8(file)).peek()):
                yield from _csv_records(text, delimiter)
            else:
                yield from _unwrapped(_json_records(text))
        except UnicodeError as error:
            raise CiprError(f"its text is damaged ({error}): save it as UTF-8") from None
        except (pa.ArrowException, OSError, MemoryError) as error:  # a damaged length can ask for any memory
            cause = str(error) or type(error).__name__
            raise CiprError(f"damaged or cut short: {cause}".splitlines()[0]) from None


def _as_utf8(stream: io.BufferedReader) -> io.BufferedReader:
    """The file's text. Invalid UTF-8 is carried as far as its record, which alone is refused."""
    start = stream.peek()
    if compression := next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None):
        stream = io.BufferedReader(pa.input_stream(stream, compression), _HEAD_BYTES)
        start = stream.peek()
    for magic, cause in _UNREADABLE.items():
        if start.startswith(magic):
            raise CiprError(cause)
    if start.startswith(_TABLES):
        raise CiprError(f"a table compressed with {compression}: unpack it first")
    if (encoding := json.detect_encoding(start)).startswith("utf-8"):
        stream.read(len(_BOM) if start.startswith(_BOM) else 0)
        return stream
    decoded = pa.transcoding_input_stream(pa.input_stream(stream, None), encoding, "utf-8")
    return io.BufferedReader(decoded, _HEAD_BYTES)


# JSON: cut into records without being parsed, so that a bad record costs only itself.

_OBJECT_ON_MANY_LINES = re.compile(rb'\s*\{[ \t]*\r?\n\s*"')
_LISTS_ON_LINES = re.compile(rb"\s*\[[^\n]*\]\r?\n\s*\[")
_RECORD_ON_A_LINE = re.compile(rb'^\s*"*\{', re.MULTILINE)
_NEXT_OBJECT = re.compile(rb"[\r\n]\{")
_IS_MARK = np.zeros(256, bool)
_IS_MARK[list(b'"[]{},')] = True
_NESTS = np.zeros(256, np.int8)
_NESTS[list(b"[{")], _NESTS[list(b"]}")] = 1, -1
_NAN = rb'"\u0000NaN"'  # carries one through the parser, to the record that must answer for it
_SMALL_BYTES, _SMALL_FIELDS = 256, 32
_BATCH_DEPTH = 4 * MAX_DEPTH  # OTLP takes four levels to write one


def _json_records(stream: io.BufferedReader) -> Iterator[RawRecord]:
    """JSON Lines, one array, or objects that follow each other."""
    head = stream.peek()
    if not _LISTS_ON_LINES.match(head):
        if head.lstrip().startswith(b"["):
            return _json_values(stream, in_array=True)
        if head.strip() and not _RECORD_ON_A_LINE.search(head):
            raise CiprError("not JSON, JSON Lines, CSV, Parquet or Arrow")
    if _OBJECT_ON_MANY_LINES.match(head) or (b"\r" in head and b"\n" not in head):
        return _json_values(stream, in_array=False)
    return json_lines(stream)


def json_lines(stream: BinaryIO) -> Iterator[RawRecord]:
    """Less the blank ones."""
    numbers = itertools.count(1)
    for line, data in enumerate(iter(lambda: stream.readline(MAX_RECORD_BYTES + 2), b""), 1):
        if len(data) > MAX_RECORD_BYTES + 1:
            while data and not data.endswith(b"\n"):
                data = stream.readline(_CHUNK_BYTES)
            yield RawRecord(next(numbers), line, b"", TOO_LARGE)
        elif data := data.strip().removeprefix(_BOM):  # files joined by `cat` keep their marks
            yield RawRecord(next(numbers), line, data)


def _json_values(stream: BinaryIO, in_array: bool) -> Iterator[RawRecord]:
    number, line, size = 0, 1, 0
    first_line: int | None = None  # of the value that is being gathered
    parts: list[bytes] = []
    for part, is_last in _pieces(stream, in_array):
        text = part if first_line else part.lstrip(b" \t\r\n,")
        if text and not first_line:
            first_line = line + part.count(b"\n", 0, len(part) - len(text))
        line, size = line + part.count(b"\n"), size + len(text)
        if text and size <= MAX_RECORD_BYTES:
            parts.append(text)
        if is_last and first_line:
            number += 1
            fits = size <= MAX_RECORD_BYTES
            yield RawRecord(number, first_line, b"".join(parts) if fits else b"", "" if fits else TOO_LARGE)
            first_line, size, parts = None, 0, []
    if first_line and (size > MAX_RECORD_BYTES or _NEXT_OBJECT.search(b"".join(parts))):
        raise CiprError(f"line {first_line}: this record never closes, and hides those after it")
    if first_line:
        yield RawRecord(number + 1, first_line, b"", "the file ends inside this record: is it cut short?")


def _pieces(stream: BinaryIO, in_array: bool) -> Iterator[tuple[bytes, bool]]:
    """The text in pieces, and whether each ends a value. The array's own brackets and commas are left out."""
    is_open = is_closed = False
    for chunk, places, marks, depths in _structure(stream):
        closes = (depths == 0) & (_NESTS[marks] < 0)
        ends = closes | ((depths == 1) & (marks == ord(","))) if in_array else closes
        done = 0
        if in_array and not is_open and len(places):
            is_open, done = True, places[0] + 1
            yield chunk[: places[0]], False
        for place, is_close in zip(places[ends].tolist(), closes[ends].tolist(), strict=True):
            if is_closed:
                break
            yield chunk[done : place if in_array else place + 1], True
            done, is_closed = place + 1, in_array and is_close
        if is_closed and chunk[done:].strip():
            raise CiprError("more text follows the end of its JSON array")
        yield chunk[done:], False
    if in_array and not is_closed:
        raise CiprError("its JSON array never closes: is the file cut short?")


def _structure(stream: BinaryIO) -> Iterator[tuple[bytes, np.ndarray, np.ndarray, np.ndarray]]:
    """Each chunk, with the place, byte and following depth of its brackets and commas outside strings."""
    depth, quotes, is_escaped = 0, 0, False
    while chunk := stream.read(_CHUNK_BYTES):
        plain = (b"_" + chunk[1:] if is_escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        codes = np.frombuffer(plain, np.uint8)
        places = np.flatnonzero(_IS_MARK.take(codes))
        is_quote = codes[places] == ord('"')
        places = places[((np.cumsum(is_quote) + quotes) % 2 == 0) & ~is_quote]
        depths = np.cumsum(_NESTS[codes[places]], dtype=np.int64) + depth
        if (depths < 0).any():
            raise CiprError("its JSON brackets do not match")
        yield chunk, places, codes[places], depths
        depth = int(depths[-1]) if len(depths) else depth
        quotes, is_escaped = quotes + int(is_quote.sum()), plain.endswith(b"\\")


def _unwrapped(records: Iterator[RawRecord]) -> Iterator[RawRecord]:
    """A file that is one object, such as `{"data": [...]}`, stands for the records in that list."""
    first, whole = list(itertools.islice(records, 2)), None
    with contextlib.suppress(CiprError):
        whole = loads(first[0].finite(_NAN).data) if len(first) == 1 else None
    if not isinstance(whole, dict) or "messages" in whole or "conversations" in whole:
        whole = {}
    if not (key := next((key for key in WRAPPERS if _is_records(whole.get(key))), None)):
        yield from itertools.chain(first, records)
        return
    shared = _shared_fields(whole, key)
    for number, item in enumerate(whole[key], 1):
        if isinstance(item, dict):
            item |= {name: value for name, value in shared.items() if item.get(name) is None}
        yield _part(number, None, item)


def _is_records(value: object) -> bool:
    """As opposed to the turns of one."""
    return isinstance(value, list) and not any(
        each.get("role") in ("system", "user") and "content" in each for each in peek(value[:1])
    )


def split_records(
    records: Iterable[RawRecord], split: Callable[[Json], Iterable[Json]]
) -> Iterator[RawRecord]:
    """Each record's parts, numbered anew. What cannot be split stays whole."""
    numbers = itertools.count(1)
    for raw in records:
        whole, parts = None, []
        try:
            whole = loads(raw.finite(_NAN).data, _BATCH_DEPTH)
            parts = list(split(whole)) if isinstance(whole, dict) else [whole]
        except CiprError as error:
            raw, parts = RawRecord(raw.number, raw.line, b"", raw.problem or str(error)), [whole]
        for part in parts:
            number = next(numbers)
            yield (
                msgspec.structs.replace(raw, number=number)
                if part is whole
                else _part(number, raw.line, part)
            )


def _part(number: int, line: int | None, value: object) -> RawRecord:
    raw = RawRecord.of(number, line, value)
    return msgspec.structs.replace(raw, data=raw.data.replace(_NAN, b"NaN"))


def _shared_fields(whole: Json, key: str) -> Json:
    """What every record gets of the object around them: the tools, a policy, and whatever is small."""
    small = {k: v for k, v in whole.items() if k != key and len(dumps(v)) <= _SMALL_BYTES}
    always = ("tools", "system", "info") if key == "simulations" else ("tools", "system")
    shared = dict(itertools.islice(small.items(), _SMALL_FIELDS)) | {
        k: whole[k] for k in always if k in whole
    }
    others = [k for k in whole if k != key and k not in shared]
    return shared | ({"fields_not_read": others[:_SMALL_FIELDS]} if others else {})


# CSV and TSV, with a header. Cells stay text here: `fields_of` decodes those that hold JSON.

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$')
_ONE_NAME = re.compile(r'"?[A-Za-z_][\w.]*"?')
_TITLE_LINES = 30


def _delimiter(head: bytes) -> str | None:
    """None unless the text begins with a row of column names."""
    header = next(iter(head.lstrip(b"\r\n")[:4096].decode(errors="replace").splitlines()), "")
    if hint := _EXCEL_HINT.match(header):
        return hint[1]
    if header.lstrip('" \t').startswith(("{", "[", "#", "/")) or '":' in header:
        return None
    delimiter = max(",\t;", key=header.count)
    return delimiter if delimiter in header or _ONE_NAME.fullmatch(header) else None


def _csv_records(stream: BinaryIO, delimiter: str) -> Iterator[RawRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    text, size = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline=""), 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(MAX_RECORD_BYTES + 1):
            if (size := size + len(line)) > MAX_RECORD_BYTES:
                raise CiprError(f"line {rows.line_num}: a row is {TOO_LARGE}, or a quote never closes")
            yield line

    rows: Any = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    numbers = itertools.count(1)
    while True:
        line, size = rows.line_num + 1, 0
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if not names or rows.line_num > line:  # there is no telling how many rows it ran into
                raise CiprError(f"line {line}: a quote does not close, or not at its cell's end") from None
            yield RawRecord(next(numbers), line, b"", f"a cell is not quoted properly: {error}")
            continue
        if not any(map(str.strip, cells)):
            continue
        if names:
            yield _csv_record(next(numbers), line, names, cells)
        elif not cells[0].startswith("sep="):
            names = [cell.strip() or f"column_{place}" for place, cell in enumerate(cells, 1)]


def _csv_record(number: int, line: int, names: list[str], cells: list[str]) -> RawRecord:
    if len(cells) < len(names) or any(cells[len(names) :]):
        problem = f"its cells do not match the header's {len(names)}: is it cut short, or a cell not quoted?"
        return RawRecord(number, line, b"", problem)
    fields = dict(zip(names, cells, strict=False))
    # pandas repeats an index, which does no harm.
    if len(fields) < len(names) and list(map(fields.get, names)) != cells[: len(names)]:
        raise CiprError("two columns of its header have the same name")
    return RawRecord.of(number, line, {name: cell for name, cell in fields.items() if cell})


def header_below(path: Path, headings: Collection[str]) -> int | None:
    """The line on which a row names some of these columns, if other text stands above it."""
    with path.open("rb") as file:
        lines = file.read(2**14).decode(errors="replace").splitlines()[:_TITLE_LINES]
    wanted = {heading.lower() for heading in headings}
    for index, line in enumerate(lines):
        if len(wanted & {cell.strip('\ufeff" ').lower() for cell in re.split("[,\t;]", line)}) > 1:
            has_title = any(above.strip() and "sep=" not in above for above in lines[:index])
            return index + 1 if has_title else None
    return None


# Parquet and Arrow. Where a writer inferred one struct for every tool or call, each is padded with the
# others' keys as nulls. In a schema these are dropped here. In a call it takes the tool's schema to tell.

_BATCH_ROWS = 32


def padded_parts(path: Path) -> frozenset[str]:
    """Which of `schemas` and `arguments` are stored as inferred structs."""
    with path.open("rb") as file:
        return frozenset(_inferred(_open_table(file)[0]) if file.peek().startswith(_TABLES) else ())


def _table_records(kind: pa.StructType, batches: Iterable[pa.RecordBatch]) -> Iterator[RawRecord]:
    """`kind` is the type of the rows."""
    is_padded = any(_inferred(kind))
    is_plain = not is_padded and "arrow.json" not in str(kind)
    for number, row in enumerate(_table_rows(batches), 1):
        try:
            yield RawRecord.of(number, None, row if is_plain else _plain(row, kind, is_padded))
        except CiprError as error:
            yield RawRecord(number, None, b"", str(error))


def _open_table(file: io.BufferedReader) -> tuple[pa.StructType, Iterator[pa.RecordBatch]]:
    if file.peek().startswith(_ARROW_STREAM):
        reader = pa.ipc.open_stream(file)
        return pa.struct(reader.schema), reader
    if file.peek().startswith(_ARROW_FILE):
        reader = pa.ipc.open_file(file)
        return pa.struct(reader.schema), map(reader.get_batch, range(reader.num_record_batches))
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    # A page is unpacked whole, so rows that are too large must be refused before they are read.
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    size = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows > 0), default=0)
    if size > MAX_RECORD_BYTES:
        raise CiprError(f"some of its rows are {TOO_LARGE}")
    rows_at_once = min(_BATCH_ROWS, MAX_RECORD_BYTES // max(size, 1))
    return pa.struct(table.schema_arrow), table.iter_batches(rows_at_once, use_threads=False)


def _table_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Json]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            try:
                part = batch.slice(start, _BATCH_ROWS)
                part.validate(full=True)  # Arrow trusts its files' offsets
                yield from part.to_pylist(maps_as_pydicts="strict")
            except (ValueError, OverflowError, KeyError) as error:
                raise CiprError(f"it holds a value that cannot be read: {error}") from None


def _inferred(kind: pa.DataType) -> Iterator[str]:
    if hasattr(kind, "value_type"):
        yield from _inferred(kind.value_type)
    for field in kind if pa.types.is_struct(kind) else ():
        if _is_arguments(field, kind) or (pa.types.is_struct(field.type) and field.name in SCHEMA_KEYS):
            yield "schemas" if field.name in SCHEMA_KEYS else "arguments"
        else:
            yield from _inferred(field.type)


def _is_arguments(field: pa.Field, parent: pa.StructType) -> bool:
    is_named = field.name in ("arguments", "input") or (field.name == "args" and "name" in parent.names)
    return is_named and pa.types.is_struct(field.type)


def _plain(value: Any, kind: pa.DataType, unpad: bool, in_schema: bool = False) -> Any:
    """With Arrow's JSON type decoded and, if `unpad`, no nulls outside calls' arguments."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_plain(item, kind.value_type, unpad, in_schema) for item in value]
    if not pa.types.is_struct(kind):
        return value
    fields = {}
    for field in kind:
        if value[field.name] is not None or not unpad:
            is_call = not in_schema and _is_arguments(field, kind)
            is_schema = in_schema or field.name in SCHEMA_KEYS
            fields[field.name] = _plain(value[field.name], field.type, unpad and not is_call, is_schema)
    return fields
