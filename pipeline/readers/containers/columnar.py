"""Parquet and Arrow files.

Where a writer inferred one struct for every tool or call, each is padded with the others' keys as nulls. In
a schema such a null is dropped here. In a call it takes the tool's schema to tell, so `sources.padding` does.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ....core.errors import CiprError
from ....core.jsontext import MAX_RECORD_BYTES, loads
from ....core.protocols.chat_completions import SCHEMA_KEYS
from .raw import TOO_LARGE, RawRecord

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
_BATCH_ROWS = 32
_ARGUMENTS = ("arguments", "input")


def is_columnar(magic: bytes) -> bool:
    return magic.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def padded_parts(path: Path) -> set[str]:
    """Which of `schemas` and `arguments` are stored as inferred structs."""
    with path.open("rb") as file:
        magic = file.read(8)
    if not is_columnar(magic):
        return set()
    with _opened(path, magic) as (schema, _):
        return set(_inferred(pa.struct(schema)))


def records(path: Path, magic: bytes) -> Iterator[RawRecord]:
    with _opened(path, magic) as (schema, batches):
        kind, number = pa.struct(schema), 0
        is_padded = any(_inferred(kind))
        needs_work = is_padded or "arrow.json" in str(kind)
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                for fields in _rows(batch.slice(start, _BATCH_ROWS)):
                    number += 1
                    try:
                        yield RawRecord.of(
                            number, None, _plain(fields, kind, is_padded) if needs_work else fields
                        )
                    except CiprError as error:
                        yield RawRecord(number, None, b"", str(error))


def _rows(batch: pa.RecordBatch) -> list[Any]:
    try:
        batch.validate(full=True)  # Arrow trusts its files' offsets
        return list(batch.to_pylist(maps_as_pydicts="strict"))
    except (ValueError, OverflowError, KeyError) as error:
        raise CiprError(f"it holds a value that cannot be read: {error}") from None


@contextlib.contextmanager
def _opened(path: Path, magic: bytes) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with path.open("rb") as file:
        if magic.startswith(_PARQUET):
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield table.schema_arrow, table.iter_batches(_rows_at_once(table.metadata), use_threads=False)
        elif magic.startswith(_ARROW_FILE):
            reader = pa.ipc.open_file(file)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(file)
            yield reader.schema, reader


def _rows_at_once(described: pq.FileMetaData) -> int:
    """A page is unpacked whole, so rows that are too large must be refused before they are read."""
    groups = map(described.row_group, range(described.num_row_groups))
    size = max((group.total_byte_size // group.num_rows for group in groups if group.num_rows > 0), default=0)
    if size > MAX_RECORD_BYTES:
        raise CiprError(f"some of its rows are {TOO_LARGE}")
    return min(_BATCH_ROWS, MAX_RECORD_BYTES // max(size, 1))


def _inferred(kind: pa.DataType) -> Iterator[str]:
    if hasattr(kind, "value_type"):
        yield from _inferred(kind.value_type)
    for field in kind if pa.types.is_struct(kind) else ():
        if pa.types.is_struct(field.type) and field.name in (*SCHEMA_KEYS, *_ARGUMENTS):
            yield "schemas" if field.name in SCHEMA_KEYS else "arguments"
        else:
            yield from _inferred(field.type)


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
            is_call = not in_schema and field.name in _ARGUMENTS and pa.types.is_struct(field.type)
            is_schema = in_schema or field.name in SCHEMA_KEYS
            fields[field.name] = _plain(value[field.name], field.type, unpad and not is_call, is_schema)
    return fields
