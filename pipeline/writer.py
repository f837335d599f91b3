"""Streaming rows into a Parquet shard."""

from contextlib import AbstractContextManager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ..core.jsontext import Json
from ..support.storage import sha256
from .columns import Columns
from .store import SCHEMA, Shard

_ROW_GROUP_BYTES = 8 * 2**20  # the Hub's viewer reads a whole group to show a row
_BATCH_BYTES = 2**20  # few enough rows that they are still in the processor's cache
_COLUMNS = Columns()
_NAMES = ("original", "canonical", "perturbed")
_REPEATING = [
    "source",
    "variant",
    "skipped.list.element",
    *(f"alignment.list.element.{field}" for field in (*_NAMES, "canonical_index", "role")),
    *(f"alignment.list.element.arguments.list.element.{field}" for field in _NAMES),
]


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
        self._pending: list[Json] = []
        self._batches: list[pa.RecordBatch] = []
        self._rows = self._pending_bytes = self._bytes = 0

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # the error that brought us here is the one to report
            self._parquet.close()

    def add(self, row: Json) -> None:
        self._pending.append(row)
        self._pending_bytes += len(row["perturbed_tools"]) + len(row["perturbed_messages"]) + len(row["meta"])
        if self._pending_bytes >= _BATCH_BYTES:
            self._convert()
            if self._bytes >= _ROW_GROUP_BYTES:
                self._flush()

    def finish(self) -> Shard:
        self._convert()
        self._flush()
        self._parquet.close()
        digest = sha256(self.file)
        path = f"data/{self._perturbation}/{self._split}-{self._index:05d}-{digest[:12]}.parquet"
        return Shard(path, self._perturbation, self._split, self._rows, digest)

    def _convert(self) -> None:
        if self._pending:
            self._batches.append(_COLUMNS.batch(self._pending))
            self._rows += len(self._pending)
            self._bytes += self._batches[-1].get_total_buffer_size()
        self._pending, self._pending_bytes = [], 0

    def _flush(self) -> None:
        if self._batches:
            self._parquet.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._bytes = [], 0
