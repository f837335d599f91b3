"""Checking a built dataset: its files, its counts, each row, and the rows against each other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import CiprError
from ...support.console import Advance, counted, logger, progress
from ...support.storage import sha256
from ...transforms import STEPS
from ..store import INDEX, REJECTS, SCHEMA, Dataset, Shard
from .invariants import Promises, check_row
from .overlap import REQUEST, split_overlaps
from .query import database, rows_of, streamed
from .stored import Fault, require

_EXAMPLES = 3
_VALUE_KEEPING_STEPS = STEPS.keys() - {"redact"}
# Each query finds what breaks its rule. `pairs` holds one config, and `first` the dataset's first.
_ACROSS_ROWS = {
    "an `id` is used twice": "select id from pairs group by id having count(*) > 1",
    "a sample does not have each of its variants": """
        select sample_id from pairs group by sample_id
        having count(distinct variant) filter (variant between 0 and getvariable('variants') - 1)
            <> getvariable('variants')""",
    "a sample's variants differ in split or in their canonical side": """
        select sample_id from pairs group by sample_id
        having min(hash(split, messages, tools, answers)) <> max(hash(split, messages, tools, answers))""",
    "a row is not in the same split of the first config": """
        select id from pairs anti join first using (id, split)""",
}


@dataclass
class Broken:
    """How often one rule is broken, and the first places."""

    count: int = 0
    examples: list[str] = field(default_factory=list)


class Faults(dict[str, Broken]):
    def add(self, rule: str, place: str, detail: str = "") -> None:
        broken = self.setdefault(rule, Broken())
        broken.count += 1
        if len(broken.examples) < _EXAMPLES:
            broken.examples.append(f"{place}: {detail[:300]}" if detail else place)

    def refuse(self, dataset: Dataset) -> None:
        """Raises a `CiprError` that lists the faults, if there are any."""
        if not self:
            return
        lines = [f"{dataset} has {counted(sum(b.count for b in self.values()), 'fault')}:"]
        for rule, broken in self.items():
            lines += [f"{broken.count:9,}  {rule}", *(f"{'':13}{place}" for place in broken.examples)]
        raise CiprError("\n".join(lines))


def check_dataset(dataset: Dataset) -> None:
    find_faults(dataset).refuse(dataset)


def find_faults(dataset: Dataset) -> Faults:
    faults, info = Faults(), dataset.info
    for detail in _miscounts(dataset):
        faults.add("the counts do not add up", INDEX, detail)
    if not info.shards:
        faults.add("there are no shards", INDEX)
    can_compare = not faults
    with progress("Validating", sum(shard.rows for shard in info.shards)) as advance:
        for shard in (shard for shard in info.shards if shard.perturbation in info.configs):
            try:
                _check_shard(dataset, shard, faults, advance)
            except Fault as fault:
                faults.add(fault.rule, shard.path, fault.detail)
                can_compare = False
    if can_compare:
        _check_across_rows(dataset, faults)
    if not faults:
        _note_shared_requests(dataset)
    return faults


def _miscounts(dataset: Dataset) -> Iterator[str]:
    info, counts = dataset.info, dataset.info.counts
    if counts.records != (outcomes := counts.samples + counts.rejects + sum(counts.filtered.values())):
        yield f"{counts.records:,} records, but {outcomes:,} samples, rejects and filtered records"
    if (path := dataset.folder / REJECTS).is_file():
        with path.open("rb") as file:
            if counts.rejects != (lines := sum(1 for line in file if line.strip())):
                yield f"{counted(counts.rejects, 'reject')}, but {lines:,} in {REJECTS}"
    stored: Counter[tuple[str, str]] = Counter()
    for shard in info.shards:
        stored[shard.perturbation, shard.split] += shard.rows
    stated = Counter({(name, split): n for name, c in info.configs.items() for split, n in c.rows.items()})
    for key in sorted(key for key in stated | stored if stated[key] != stored[key]):
        yield f"{'/'.join(key)} has {counted(stated[key], 'row')}, but its shards have {stored[key]:,}"
    variants = info.recorded_manifest().variants
    for name, config in info.configs.items():
        if (rows := sum(config.rows.values())) != counts.samples * variants:
            yield f"{name} has {counted(rows, 'row')}, not {variants} for each of {counts.samples:,} samples"


def _check_shard(dataset: Dataset, shard: Shard, faults: Faults, advance: Advance) -> None:
    path, promises = dataset.file(shard), _promises(dataset, shard.perturbation)
    require(path.is_file(), "a shard is missing")
    require(sha256(path) == shard.sha256, f"a shard does not have the hash in {INDEX}")
    is_placed = shard.path.startswith(f"data/{shard.perturbation}/{shard.split}-")
    require(is_placed, "a shard is listed under another config or split")
    try:
        with pq.ParquetFile(path) as file:
            require(file.schema_arrow.equals(SCHEMA), "a shard does not have the documented columns")
            require(file.metadata.num_rows == shard.rows, f"a shard does not have the rows in {INDEX}")
            for batch in file.iter_batches(256):
                for row in batch.to_pylist():
                    try:
                        check_row(row, promises)
                    except Fault as fault:
                        faults.add(fault.rule, f"{shard.perturbation}, row {row['id']}", fault.detail)
                advance(len(batch))
    except pa.ArrowException as error:
        raise Fault("a shard is not readable Parquet", str(error)) from None


def _promises(dataset: Dataset, perturbation: str) -> Promises:
    manifest = dataset.info.recorded_manifest()
    return Promises(
        dataset.config(perturbation).canonicalize,
        keeps_names=not manifest.prepare,
        keeps_values=_VALUE_KEEPING_STEPS.issuperset(manifest.step_names(perturbation)),
    )


def _check_across_rows(dataset: Dataset, faults: Faults) -> None:
    first = rows_of(dataset, next(iter(dataset.info.configs)))
    with database() as connection:
        connection.execute("set variable variants = ?", [dataset.info.recorded_manifest().variants])
        for name in dataset.info.configs:
            tables = f"with first as ({first}), pairs as not materialized ({rows_of(dataset, name)})"
            for rule, query in _ACROSS_ROWS.items():
                for (place,) in streamed(connection.sql(f"{tables} {query} order by 1")):
                    faults.add(rule, f"{name}, {place}")


def _note_shared_requests(dataset: Dataset) -> None:
    """No fault: only a split by request promises to keep repeats together."""
    for overlap in split_overlaps(dataset):
        if shared := overlap.shared[REQUEST]:
            own, other = overlap.examples[0]
            logger.info(
                f"Note: {overlap.other} also has the first request of {counted(shared, 'sample')} "
                f"in {overlap.part}, as {other} has that of {own}."
            )
