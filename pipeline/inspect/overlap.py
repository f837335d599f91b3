"""What the samples of one split, or of another dataset, have in common with those of the next."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ...core.jsontext import Json
from ...core.pairs import Pair
from ...core.records import Sample
from ...core.renaming import TOOL
from ...support.console import progress
from ..store import Dataset
from .query import Connection, database

REQUEST, TOOLS, CALLED = KINDS = ("first request", "set of tools", "called tool")
_LABEL = re.compile(rf"{TOOL}_\d\d+")
_COLUMNS = ("part", "sample", "kind", "value")
_BATCH = 16384


@dataclass(frozen=True)
class Overlap:
    """How many of a part's samples share something of each kind with the other part."""

    part: str
    other: str
    samples: int
    shared: dict[str, int]
    examples: list[tuple[str, str]]  # a sample, and one of the other part's with the same first request


class TraitTable:
    """The samples' traits, in a table that may outgrow memory."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._pending: list[tuple[str, ...]] = []
        self._samples: Counter[str] = Counter()  # by part
        connection.execute(f"create table traits ({', '.join(f'{name} varchar' for name in _COLUMNS)})")

    def add(self, part: str, sample_id: str, sample: Sample) -> None:
        self._samples[part] += 1
        self._pending += [(part, sample_id, kind, value) for kind, value in _traits(sample)]
        if len(self._pending) >= _BATCH:
            self._flush()

    def overlap(self, part: str, other: str) -> Overlap:
        shared = """
            from (from traits where part = $1) as own join (
                select kind, value, min(sample) as match from traits where part = $2 group by all
            ) using (kind, value)"""
        counts = f"select kind, count(distinct sample) {shared} group by kind"
        examples = f"select sample, match {shared} where kind = $3 order by all limit 3"
        by_kind = dict.fromkeys(KINDS, 0) | dict(self._ask(counts, part, other))
        return Overlap(part, other, self._samples[part], by_kind, self._ask(examples, part, other, REQUEST))

    def most_called(self, parts: list[str], most: int) -> dict[str, int]:
        query = """select value, count(*) from traits where kind = ? and list_contains(?, part)
                   group by value order by 2 desc, 1 limit ?"""
        return dict(self._ask(query, CALLED, parts, most))

    def _ask(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        self._flush()
        return self._connection.execute(query, parameters).fetchall()

    def _flush(self) -> None:
        if self._pending:
            batch = pa.table(list(zip(*self._pending, strict=True)), names=_COLUMNS)
            self._connection.from_arrow(batch).insert_into("traits")
        self._pending = []


def split_overlaps(dataset: Dataset) -> list[Overlap]:
    """Between the splits of one dataset."""
    config = dataset.config(name := dataset.info.first_config)
    if len(config.rows) < 2:
        return []
    with database() as connection:
        traits = TraitTable(connection)
        for split, row, pair in samples_of(dataset, name):
            traits.add(split, row["sample_id"], pair.canonical)
        return [traits.overlap(part, other) for part, other in split_pairs(config.rows)]


def split_pairs(splits: Iterable[str]) -> list[tuple[str, str]]:
    """Each split with each earlier one: test is looked up in train."""
    return [(later, earlier) for earlier, later in itertools.combinations(splits, 2)]


def samples_of(dataset: Dataset, perturbation: str) -> Iterator[tuple[str, Json, Pair]]:
    """Each sample once, in its first variant."""
    splits = dataset.config(perturbation).rows
    with progress("Reading", sum(splits.values())) as advance:
        for split in splits:
            for row in dataset.rows(perturbation, split):
                advance()
                if not row["variant"]:
                    yield split, row, Pair.from_row(row)


def _traits(sample: Sample) -> Iterator[tuple[str, str]]:
    """Under the original names, so that datasets compare however they were canonicalized."""
    originals = {tool.name: tool.origin.name or tool.name for tool in reversed(sample.tools)}
    for message in itertools.islice((m for m in sample.messages if m.role == "user"), 1):
        request = _LABEL.sub(lambda label: originals.get(label[0], label[0]), message.content)
        yield REQUEST, _digest(" ".join(request.casefold().split()))
    if originals:
        yield TOOLS, _digest("\n".join(sorted(set(originals.values()))))
    yield from ((CALLED, name) for name in {originals[tool.name] for tool in sample.called_tools()})


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=9).hexdigest()
