"""From records to paired rows: `PairBuilder.build` in memory, and `build_slice` into a slice's shards.

Every record goes this way, as a pure function of the plan:

    read → split → prepare → canonicalize → steps → row
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import pyarrow as pa
import xxhash

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.linking import anchor
from ..core.pairs import Pair
from ..core.records import Sample, Tool
from ..core.schema import NameClash
from ..core.sharing import Pool, shared, sharing
from ..support.memory import few_collections
from ..support.storage import Storage
from ..transforms import Canonicalize, Context, perturb
from .commit import DONE, scratch
from .plan import Plan, Slice
from .readers.containers import Numbered, RawRecord
from .readers.reader import FileReader, ReaderFailed
from .store import Shard
from .writer import RowBuffer, ShardWriter

_RECORDS_A_REPORT = 64


class Batch(NamedTuple):
    perturbation: str
    split: str
    rows: pa.RecordBatch  # with the columns of a built dataset


@dataclass
class Tally:
    """What became of some records."""

    samples: int = 0
    rejects: list[Json] = field(default_factory=list)  # each with its file, record, line and reason
    notes: Counter[str] = field(default_factory=Counter)
    skipped_in_prepare: Counter[str] = field(default_factory=Counter)
    skipped_steps: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


class _Rejected(Exception):
    """The record cannot be used. A failing step or reader is no fault of the record, and stops the build."""


class _Item(NamedTuple):
    """A record, read and prepared once for all the perturbations."""

    reader: FileReader
    number: int
    split: str
    sample: Sample
    skipped: list[str]  # of the steps of `prepare`

    @property
    def id(self) -> str:
        return f"{self.reader.name}:{self.number}"


class PairBuilder:
    """Keep one for all the records of a plan: it works on a schema once, however often it recurs."""

    def __init__(self, plan: Plan) -> None:
        self.manifest, self._pool, rng = plan.manifest, Pool(), random.Random()
        self._options = list(dict.fromkeys(p.canonicalize for p in self.manifest.perturbations.values()))
        self._readers = [reader.replace(catalog=_shared(reader.catalog)) for reader in plan.readers]
        self._contexts = defaultdict(
            lambda: Context(rng),
            {split: Context(rng, _shared(tools)) for split, tools in plan.donors.items()},
        )

    def build(
        self,
        records: Iterable[Numbered],
        emit: Callable[[Batch], object],
        perturbations: Collection[str] | None = None,
    ) -> Tally:
        """Pair the records under these perturbations, or all. `emit` gets the rows, a megabyte at a time."""
        tally = Tally()
        buffers: dict[tuple[str, str], RowBuffer] = defaultdict(RowBuffer)
        with sharing(self._pool), few_collections():
            for index, raw in records:
                try:
                    item = self._read(self._readers[index], raw)
                    sides = self._canonical_sides(item.sample)
                except _Rejected as reason:
                    place = {"file": self._readers[index].shown, "record": raw.number, "line": raw.line}
                    tally.rejects.append(place | {"reason": str(reason)})
                    continue
                tally.samples += 1
                for note in frozenset[str]().union(*[side.notes for side in sides.values()]):
                    tally.notes[note] += 1
                for step in item.skipped:
                    tally.skipped_in_prepare[step] += 1
                for name in perturbations or self.manifest.perturbations:
                    buffer = buffers[name, item.split]
                    for row in self._rows(item, sides[self.manifest.perturbations[name].canonicalize], name):
                        for step in row["skipped"]:
                            tally.skipped_steps[name][step] += 1
                        if buffer.add(row):
                            emit(Batch(name, item.split, buffer.take()))
            for key, buffer in buffers.items():
                if buffer:
                    emit(Batch(*key, buffer.take()))
        return tally

    def _read(self, reader: FileReader, raw: RawRecord) -> _Item:
        try:
            sample = reader.sample(raw, self.manifest.sources[reader.source])
            split, sample = self.manifest.splits.assign(sample, reader.split)
        except ReaderFailed as error:
            raise _placed(error, reader, raw.number) from error
        except CiprError as error:
            raise _Rejected(error) from None
        item = _Item(reader, raw.number, split, sample, [])
        if not self.manifest.prepare:
            return item
        sample, skipped = self._perturb(item, sample, None, 0)
        return item._replace(sample=anchor(sample), skipped=skipped)

    def _canonical_sides(self, sample: Sample) -> dict[Canonicalize | None, Sample]:
        """Under the options of every perturbation, so that all reject the same records."""
        try:
            return {options: options.apply(sample) if options else sample for options in self._options}
        except NameClash as error:
            raise _Rejected(error) from None

    def _rows(self, item: _Item, canonical: Sample, name: str) -> Iterator[Json]:
        own_id = item.sample.meta.get("id")
        for variant in range(self.manifest.variants):
            perturbed, skipped = self._perturb(item, canonical, name, variant)
            row = Pair(canonical, perturbed).to_row()
            row["id"], row["sample_id"] = f"{item.id}:{variant}", item.id
            row["source"] = item.reader.name
            row["source_id"] = str(own_id) if isinstance(own_id, str | int) else None
            row["variant"], row["skipped"] = variant, item.skipped + skipped
            if not self.manifest.sources[item.reader.source].meta:  # only now, since steps may read it
                row["meta"] = "{}"
            yield row

    def _perturb(
        self, item: _Item, sample: Sample, name: str | None, variant: int
    ) -> tuple[Sample, list[str]]:
        """Apply a perturbation's steps, or with no name those of `prepare`."""
        steps = self.manifest.prepare if name is None else self.manifest.perturbations[name].steps
        key = f"{self.manifest.seed} {name or ''} {variant} {item.id}"
        context = self._contexts[item.split]
        context.rng.seed(xxhash.xxh3_64_intdigest(key.encode()))
        try:
            return perturb(sample, steps, context, aligned=name is not None)
        except CiprError as error:
            raise _placed(error, item.reader, item.number) from error


def _shared(tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
    """Many records offer these tools, whose schemas reach a worker as plain dicts."""
    return tuple(tool.replace(parameters=shared(tool.parameters)) for tool in tools)


def _placed(error: CiprError, reader: FileReader, number: int) -> CiprError:
    return CiprError(f"{reader.shown}, record {number}: {error}")


class Task(NamedTuple):
    """Some of the perturbations of one slice."""

    slice: Slice
    keys: dict[str, str]  # for each perturbation, the key of the finished work
    stride: int = 1  # a trial builds one record in so many


class ShardResult(msgspec.Struct):
    """Written last, when one perturbation of one slice is whole."""

    shards: list[Shard]
    samples: int
    notes: dict[str, int]
    skipped_in_prepare: dict[str, int]
    skipped_steps: dict[str, int]


def result_path(key: str) -> str:
    return f"{DONE}/{key}.json"


def rejects_path(key: str) -> str:
    return f"{DONE}/{key}.jsonl"


def build_slice(
    builder: PairBuilder, out: Storage, task: Task, advance: Callable[[int], None] = lambda _: None
) -> None:
    """Put a shard for each of the task's perturbations and splits in the work folder. Executors run this."""
    records = task.slice.read(out)
    if task.stride > 1:
        count = math.ceil(len(records) / task.stride)
        drawn = random.Random(task.slice.number).sample(range(len(records)), count)
        records = [records[index] for index in sorted(drawn)]
    writers: dict[str, dict[str, ShardWriter]] = {name: {} for name in task.keys}

    def reported() -> Iterator[Numbered]:
        for start in range(0, len(records), _RECORDS_A_REPORT):
            yield from (part := records[start : start + _RECORDS_A_REPORT])
            advance(len(part) * len(task.keys) * builder.manifest.variants)

    def write(batch: Batch) -> None:
        name, split, rows = batch
        if split not in writers[name]:
            writers[name][split] = stack.enter_context(ShardWriter(folder, name, split, task.slice.number))
        writers[name][split].write(rows)

    with scratch(out) as folder, ExitStack() as stack:
        tally = builder.build(reported(), write, task.keys)
        for name, key in task.keys.items():
            shards = []
            for writer in writers[name].values():
                shards.append(writer.finish())
                out.take(writer.file, f"{DONE}/{shards[-1].path}")
            out.write(rejects_path(key), "".join(f"{dumps(reject)}\n" for reject in tally.rejects).encode())
            result = ShardResult(
                shards, tally.samples, tally.notes, tally.skipped_in_prepare, tally.skipped_steps[name]
            )
            out.write(result_path(key), msgspec.json.encode(result))
