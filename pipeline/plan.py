"""The planning pass. It fixes all that shards share, so that any worker can build any of them."""

import hashlib
import itertools
import random
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from ..core.errors import CiprError
from ..core.records import Tool
from ..transforms import Context, Step, perturb
from .containers import Position, RawRecord, read_records
from .inputs import Input
from .manifest import Manifest

SLICE_RECORDS = 8192
SLICE_BYTES = 32 * 2**20
_DONOR_RECORDS = 256
_DONOR_RECORD_BYTES = 2**20
_DONORS = 512


@dataclass
class Span:
    """Consecutive records of one file."""

    file: Input
    start: Position
    count: int = 0

    def records(self) -> Iterator[RawRecord]:
        return itertools.islice(read_records(self.file.path, self.start), self.count)


Slice = list[Span]


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    slices: list[Slice]
    donors: tuple[Tool, ...]
    repeats: int  # records that equal an earlier one, byte for byte

    @property
    def records(self) -> int:
        return sum(span.count for spans in self.slices for span in spans)


def make_plan(manifest: Manifest, inputs: list[Input], limit: int | None = None) -> Plan:
    """One scan, in which only the donors' records are parsed."""
    rng = random.Random(f"{manifest.seed}/donors")
    slices: list[Slice] = []
    reservoir: list[tuple[Input, RawRecord]] = []
    digests = array("Q")
    records = size = 0
    for file, record in itertools.islice(_scan(inputs), limit):
        if not slices or records == SLICE_RECORDS or size >= SLICE_BYTES:
            slices.append([])
            records = size = 0
        if not slices[-1] or slices[-1][-1].file is not file:
            slices[-1].append(Span(file, record.position))
        slices[-1][-1].count += 1
        records, size = records + 1, size + len(record.data)

        digests.frombytes(hashlib.blake2b(record.data, digest_size=digests.itemsize).digest())
        slot = len(reservoir) if len(reservoir) < _DONOR_RECORDS else rng.randrange(len(digests))
        if slot < _DONOR_RECORDS and len(record.data) <= _DONOR_RECORD_BYTES:
            reservoir[slot : slot + 1] = [(file, record)]

    column = pa.Array.from_buffers(pa.uint64(), len(digests), [None, pa.py_buffer(digests)])
    return Plan(
        manifest,
        slices,
        _donors(reservoir, manifest.prepare, rng),
        len(digests) - pc.count_distinct(column).as_py(),
    )


def _scan(inputs: list[Input]) -> Iterator[tuple[Input, RawRecord]]:
    for file in inputs:
        try:
            yield from ((file, record) for record in read_records(file.path))
        except CiprError as error:
            raise CiprError(f"{file.shown}: {error}") from None


def _donors(
    reservoir: list[tuple[Input, RawRecord]], prepare: tuple[Step, ...], rng: random.Random
) -> tuple[Tool, ...]:
    readers = {file: file.reader() for file, _ in reservoir}
    tools: dict[tuple[str, str], Tool] = {}
    for file, record in reservoir:
        with suppress(CiprError):  # its own shard reports it
            # Prepared first, or what `prepare` removes would come back inside twins.
            sample, _ = perturb(readers[file].read(record.parse()), prepare, Context(rng), aligned=False)
            for tool in sample.tools:
                tools[tool.name, tool.description] = Tool(tool.name, tool.description, tool.parameters)
    return tuple(rng.sample(list(tools.values()), min(len(tools), _DONORS)))
