"""The figures of a dataset's report, from one pass over a config."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...core.conformance import violations
from ...core.jsontext import Json, spaced
from ...core.pairs import Pair
from ...core.records import Sample
from ..store import Dataset
from .leaks import leaks
from .overlap import Overlap, Traits, samples_of, split_pairs
from .query import Connection, database, rejects_of

_EXAMPLES, _MOST_CALLED = 3, 15


@dataclass
class Finding:
    samples: int = 0
    examples: list[tuple[str, str]] = field(default_factory=list)  # a sample's id, and what it holds


@dataclass
class SourceCounts:
    """Files that are read twice, under two names, share a line: a reject names only its file."""

    names: list[str] = field(default_factory=list)
    format: str = ""
    records: int = 0
    rejects: int | None = None  # unknown unless rejects.jsonl is whole
    filtered: int | None = None
    samples: Counter[str] = field(default_factory=Counter)  # by split


@dataclass
class Survey:
    perturbation: str
    sources: dict[str, SourceCounts] = field(default_factory=dict)  # by file
    sizes: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    most_called: dict[str, int] = field(default_factory=dict)
    leaks: dict[str, Finding] = field(default_factory=lambda: defaultdict(Finding))
    broken_references: dict[str, Finding] = field(default_factory=lambda: defaultdict(Finding))
    overlaps: list[Overlap] = field(default_factory=list)


def survey(dataset: Dataset, perturbation: str, others: Sequence[Dataset] = ()) -> Survey:
    found, config = Survey(perturbation), dataset.config(perturbation)
    by_source: dict[str, Counter[str]] = defaultdict(lambda: Counter(dict.fromkeys(config.rows, 0)))
    totals: Counter[str] = Counter()
    with database() as connection:
        traits = Traits(connection)
        for split, row, pair in samples_of(dataset, perturbation):
            by_source[row["source"]][split] += 1
            totals[split] += 1
            traits.add(split, row["sample_id"], pair.canonical)
            for name, size in _sizes(row, pair):
                found.sizes[name][size] += 1
            _count(found.broken_references, row["sample_id"], _broken_references(pair.canonical))
            if config.canonicalize:
                _count(found.leaks, row["sample_id"], leaks(pair.canonical))
        splits = list(config.rows)
        found.most_called = traits.most_called(splits, _MOST_CALLED)
        found.sources = _sources(dataset, by_source, connection)
        compared = split_pairs(splits)
        for other in {other.location: other for other in others}.values():
            name = next(iter(other.info.configs))
            parts = {split: f"{other} ({split})" for split in other.config(name).rows}
            for split, row, pair in samples_of(other, name):
                traits.add(parts[split], row["sample_id"], pair.canonical)
            compared += itertools.product(splits, parts.values())
        found.overlaps = [traits.overlap(part, other, totals[part]) for part, other in compared]
    return found


def _sizes(row: Json, pair: Pair) -> Iterator[tuple[str, int]]:
    yield "canonical tools", len(pair.canonical.tools)
    yield "perturbed tools", len(pair.perturbed.tools)
    yield "messages", len(pair.canonical.messages)
    yield "calls", sum(len(message.calls) for message in pair.canonical.messages if message.is_reference)
    for side, prefix in (("canonical", ""), ("perturbed", "perturbed_")):
        characters = len(row[f"{prefix}messages"]) + len(row[f"{prefix}tools"])
        yield f"{side} characters", 2 ** (characters.bit_length() - 1)  # rounded down, so that few are kept


def _broken_references(sample: Sample) -> Iterator[tuple[str, str]]:
    targets = sample.targets()
    for call in (call for message in sample.messages if message.is_reference for call in message.calls):
        tool = targets.get(call.target)
        for fault in sorted(violations(call.arguments, tool.parameters)) if tool else ["an undeclared tool"]:
            yield fault, f"{call.name}({spaced(call.arguments)})"


def _count(findings: dict[str, Finding], sample_id: str, seen: Iterator[tuple[str, str]]) -> None:
    """A sample counts once for each kind."""
    for kind, text in dict(seen).items():
        findings[kind].samples += 1
        if len(findings[kind].examples) < _EXAMPLES:
            findings[kind].examples.append((sample_id, text))


def _sources(dataset: Dataset, samples: dict[str, Counter[str]], sql: Connection) -> dict[str, SourceCounts]:
    files: dict[str, SourceCounts] = {}
    for file in dataset.info.inputs:
        counts = files.setdefault(file.path, SourceCounts(format=file.format))
        counts.names.append(file.source)
        counts.records += file.records
        counts.samples.update(samples[file.source])
    query = rejects_of(dataset)
    rejects = dict(
        sql.execute(f"select file, count(*) from ({query}) group by file").fetchall() if query else ()
    )
    if sum(rejects.get(path, 0) for path in files) == dataset.info.counts.rejects:
        for path, counts in files.items():
            counts.rejects = rejected = rejects.get(path, 0)
            counts.filtered = counts.records - counts.samples.total() - rejected
    return files
