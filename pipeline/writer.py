"""Rows to Arrow batches, and batches to a Parquet shard."""

from array import array
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..core.jsontext import Json
from ..support.storage import sha256
from .store import SCHEMA, Shard

_ROW_GROUP_BYTES = 8 * 2**20  # the Hub's viewer reads a whole group to show a row
_BATCH_BYTES = 2**20  # few enough rows that they are still in the processor's cache
_NAMES = ("original", "canonical", "perturbed")
_REPEATING = [
    "source",
    "variant",
    "skipped.list.element",
    *(f"alignment.list.element.{field}" for field in (*_NAMES, "canonical_index", "role")),
    *(f"alignment.list.element.arguments.list.element.{field}" for field in _NAMES),
]


class RowBuffer:
    """Rows that wait to become a batch."""

    def __init__(self) -> None:
        self._rows: list[Json] = []
        self._size = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, row: Json) -> bool:
        """Whether the buffer is now full."""
        self._rows.append(row)
        self._size += len(row["perturbed_tools"]) + len(row["perturbed_messages"]) + len(row["meta"])
        return self._size >= _BATCH_BYTES

    def take(self) -> pa.RecordBatch:
        rows, self._rows, self._size = self._rows, [], 0
        return pa.RecordBatch.from_arrays(_columns(rows, list(SCHEMA)), schema=SCHEMA)


def _columns(items: Sequence[Json], fields: list[pa.Field]) -> list[pa.Array]:
    """Through flat buffers, since `pyarrow.array` would import pandas in each worker."""
    return [_array([*map(itemgetter(field.name), items)], field.type) for field in fields]


def _array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        return _strings(values)
    if kind == pa.int32():
        numbers = array("i", [value or 0 for value in values])
        return pa.Array.from_buffers(kind, len(values), [_validity(values), pa.py_buffer(numbers)])
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(_columns(values, list(kind)), fields=list(kind))
    items = _array([*chain.from_iterable(values)], kind.value_type)
    return pa.Array.from_buffers(kind, len(values), [None, _offsets(values)], children=[items])


def _strings(values: Sequence[str | None]) -> pa.Array:
    validity = _validity(values)
    texts: Any = [value or "" for value in values] if validity else values
    if all(map(str.isascii, texts)):  # then characters are bytes, and one call encodes the column
        offsets, data = _offsets(texts), "".join(texts).encode()
    else:
        encoded = [*map(str.encode, texts)]
        offsets, data = _offsets(encoded), b"".join(encoded)
    return pa.Array.from_buffers(pa.string(), len(values), [validity, offsets, pa.py_buffer(data)])


def _offsets(values: Sequence[Any]) -> pa.Buffer:
    offsets = np.zeros(len(values) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, values), np.int32, len(values)), out=offsets[1:])
    return pa.py_buffer(offsets)


def _validity(values: Sequence[Any]) -> pa.Buffer | None:
    if all(values) or None not in values:
        return None
    return pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))


class ShardWriter(AbstractContextManager["ShardWriter"]):
    """A shard's name holds its hash, so it never replaces a different one."""

    def __init__(self, folder: Path, perturbation: str, split: str, index: int) -> None:
        self._perturbation, self._split, self._index = perturbation, split, index
        self.file = folder / f"{perturbation}.{split}"
        self._parquet = pq.ParquetWriter(
            self.file,
            SCHEMA,
            compression="zstd",
            use_dictionary=_REPEATING,
            write_statistics=["id", "sample_id", "source", "variant"],
            write_page_index=True,
        )
        self._batches: list[pa.RecordBatch] = []
        self._rows = self._bytes = 0

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the error that brought us here is the one to report
            self._parquet.close()

    def write(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)
        self._rows += len(batch)
        self._bytes += batch.get_total_buffer_size()
        if self._bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def finish(self) -> Shard:
        self._flush()
        self._parquet.close()
        digest = sha256(self.file)
        path = f"data/{self._perturbation}/{self._split}-{self._index:05d}-{digest[:12]}.parquet"
        return Shard(path, self._perturbation, self._split, self._rows, digest)

    def _flush(self) -> None:
        if self._batches:
            self._parquet.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._bytes = [], 0
