"""The planning pass. It fixes all that shards share, so that any worker can build any of them.

Whatever the container, the records are cut into slices and put in the work folder. So a worker needs no
access to the input, and no way to seek in a gzip stream or a JSON array.
"""

import contextlib
import itertools
from array import array
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from ..core.records import Tool
from ..support.console import progress
from ..support.storage import Storage
from .donors import Donors
from .manifest import Manifest
from .output import SLICES
from .readers.containers.raw import Numbered, in_batches
from .readers.inputs import Input
from .readers.reader import FileReader
from .selection import Selection

SLICE_RECORDS = 8192
SLICE_BYTES = 32 * 2**20


class Slice(NamedTuple):
    number: int
    records: int
    size: int
    digest: str

    @property
    def path(self) -> str:
        return f"{SLICES}/{self.digest}"

    def read(self, out: Storage) -> list[Numbered]:
        if (data := out.read(self.path)) is None:
            raise OSError(f"a worker cannot see {out}/{self.path}: every node must share the output")
        return msgspec.msgpack.decode(pa.decompress(data, self.size, "lz4"), type=list[Numbered])


@dataclass(frozen=True)
class Plan:
    """What every worker is told."""

    manifest: Manifest
    readings: list[FileReader]
    donors: dict[str, tuple[Tool, ...]]  # by split


@dataclass(frozen=True)
class Scan:
    slices: list[Slice]
    kept: Counter[int]  # records, by input
    filtered: Counter[tuple[int, str]]  # by input and cause
    repeats: int  # kept records that equal an earlier one, byte for byte


def make_plan(
    manifest: Manifest, inputs: list[Input], donor_catalog: tuple[Tool, ...], out: Storage, limit: int | None
) -> tuple[Plan, Scan]:
    """One scan, which parses only the donors' records and those that `where` or `dedupe` must see."""
    readings, kept = [file.reader for file in inputs], Counter[int]()
    donors = Donors(manifest, readings, donor_catalog)
    digests = array("Q")
    stored: list[Future[Slice]] = []
    with (
        contextlib.closing(Selection(manifest)) as selection,
        ThreadPoolExecutor(1) as storer,
        progress("Reading", None, "records") as advance,
    ):
        chosen = itertools.islice(selection.records(inputs), limit)
        for number, records in enumerate(in_batches(chosen, SLICE_RECORDS, SLICE_BYTES)):
            if stored:
                stored[-1].result()  # or slices would pile up in memory
            stored.append(storer.submit(_store, number, records, out))
            donors.consider(records)
            digests.extend([xxhash.xxh3_64_intdigest(raw.data) for _, raw in records if raw.data])
            kept.update([index for index, _ in records])
            advance(len(records))

    ordered = np.frombuffer(digests, np.uint64)
    ordered.sort()
    repeats = int((ordered[1:] == ordered[:-1]).sum())
    scan = Scan([each.result() for each in stored], kept, selection.filtered, repeats)
    return Plan(manifest, readings, donors.draw()), scan


def _store(number: int, records: list[Numbered], out: Storage) -> Slice:
    data = msgspec.msgpack.encode(records)
    stored = Slice(number, len(records), len(data), xxhash.xxh3_128_hexdigest(data))
    out.write(stored.path, pa.compress(data, "lz4", asbytes=True))
    return stored
