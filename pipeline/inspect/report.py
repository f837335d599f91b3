"""A dataset's `report.html`: its profile, from one pass over a config, and the page that shows it."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from ...core.conformance import violations
from ...core.jsontext import Json, dumps, spaced
from ...core.pairs import Pair
from ...core.records import Sample
from ...core.schema import declared
from ...support.pages import render_page, tool_text, turn_text
from ...support.tables import Table
from ..store import REPEAT, Dataset
from .overlap import Overlap, TraitTable, samples_of, split_pairs
from .query import Connection, database, rejects_of

_EXAMPLES, _MOST_CALLED, _EXCERPT = 3, 15, 60
_TOOL, _ARGUMENT, _WORD = "a tool's name", "an argument's name", "plain words that name a tool"
_PAIRS, _PAIRS_LOOKED_AT = 8, 2000
_MOST_TOOLS, _MOST_MESSAGES, _MOST_LINES = 12, 8, 200
_EXACT_BELOW = 8
_CHARTS = {
    "canonical tools": "Tools on offer, canonical",
    "perturbed tools": "Tools on offer, perturbed",
    "calls": "Calls in the references",
    "messages": "Messages",
    "canonical characters": "Characters of JSON, canonical",
    "perturbed characters": "Characters of JSON, perturbed",
}
_HEAD = re.compile(rb"<!doctype html>.{0,300}default-src 'none'.{0,200}<title>Dataset ", re.DOTALL)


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
class Profile:
    perturbation: str
    sources: dict[str, SourceCounts] = field(default_factory=dict)  # by file
    sizes: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    most_called: dict[str, int] = field(default_factory=dict)
    leaks: dict[str, Finding] = field(default_factory=lambda: defaultdict(Finding))
    broken_references: dict[str, Finding] = field(default_factory=lambda: defaultdict(Finding))
    overlaps: list[Overlap] = field(default_factory=list)


def profile(dataset: Dataset, perturbation: str, others: Sequence[Dataset] = ()) -> Profile:
    found, config = Profile(perturbation), dataset.config(perturbation)
    by_source: dict[str, Counter[str]] = defaultdict(lambda: Counter(dict.fromkeys(config.rows, 0)))
    with database() as connection:
        traits = TraitTable(connection)
        for split, row, pair in samples_of(dataset, perturbation):
            by_source[row["source"]][split] += 1
            traits.add(split, row["sample_id"], pair.canonical)
            for name, size in _sizes(row, pair):
                found.sizes[name][size] += 1
            _count(found.broken_references, row["sample_id"], _broken_references(pair.canonical))
            if config.canonicalize:
                _count(found.leaks, row["sample_id"], _leaks(pair.canonical))
        splits = list(config.rows)
        found.most_called = traits.most_called(splits, _MOST_CALLED)
        found.sources = _sources(dataset, by_source, connection)
        compared = split_pairs(splits)
        for other in {other.location: other for other in others}.values():
            name = other.info.first_config
            parts = {split: f"{other} ({split})" for split in other.config(name).rows}
            for split, row, pair in samples_of(other, name):
                traits.add(parts[split], row["sample_id"], pair.canonical)
            compared += itertools.product(splits, parts.values())
        found.overlaps = [traits.overlap(part, other) for part, other in compared]
    return found


def _sizes(row: Json, pair: Pair) -> Iterator[tuple[str, int]]:
    yield "canonical tools", len(pair.canonical.tools)
    yield "perturbed tools", len(pair.perturbed.tools)
    yield "messages", len(pair.canonical.messages)
    yield "calls", sum(len(message.calls) for message in pair.canonical.messages if message.is_reference)
    for side, prefix in (("canonical", ""), ("perturbed", "perturbed_")):
        characters = len(row[f"{prefix}messages"]) + len(row[f"{prefix}tools"])
        yield f"{side} characters", 2 ** (characters.bit_length() - 1)  # rounded down, so that few are kept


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


def _broken_references(sample: Sample) -> Iterator[tuple[str, str]]:
    targets = sample.targets()
    for call in (call for message in sample.messages if message.is_reference for call in message.calls):
        tool = targets.get(call.target)
        for fault in sorted(violations(call.arguments, tool.parameters)) if tool else ["an undeclared tool"]:
            yield fault, f"{call.name}({spaced(call.arguments)})"


def _leaks(sample: Sample) -> Iterator[tuple[str, str]]:
    """Original names that a model can still read. Arguments named by a plain word would be everywhere."""
    names: dict[str, str] = {}
    for tool in sample.tools:
        olds = (path[-1] for path in tool.origin.arguments.values())
        names = {old: _ARGUMENT for old in olds if not _is_plain(old)} | names
        if old := tool.origin.name:
            names[old] = _WORD if _is_plain(old) else _TOOL
    for tool in sample.tools:  # these were kept on purpose, or are labels by chance
        for name in (tool.name, *(path[-1] for path in declared(tool.parameters))):
            names.pop(name, None)
    for place, text in _texts(sample):
        for name in filter(text.__contains__, names):
            if found := re.search(rf"(?:(?<!\w)|(?<=\\[nrt])){re.escape(name)}(?!\w)", text, re.ASCII):
                before, after = text[: found.start()], text[found.end() :]
                yield f"{names[name]} in {place}", f"…{before[-_EXCERPT:]}«{name}»{after[:_EXCERPT]}…"


def _is_plain(name: str) -> bool:
    return len(name) < 2 or (name.isalpha() and (name.isupper() or name[1:] == name[1:].lower()))


def _texts(sample: Sample) -> Iterator[tuple[str, str]]:
    for tool in sample.tools:
        yield "descriptions", tool.description
        yield "schemas", "\n".join(_strings(tool.parameters))
    for message in sample.messages:
        yield "results" if message.role == "tool" else f"{message.role} messages", message.content
        yield "reasoning", message.reasoning
        yield from (("calls", dumps(call.arguments)) for call in message.calls)


def _strings(value: object) -> Iterator[str]:
    """Less the keys and the names of types, which are JSON Schema's own words."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if key != "type" or isinstance(child, dict):
                yield from _strings(child)


def is_report(page: bytes) -> bool:
    return bool(_HEAD.match(page))


def report_page(dataset: Dataset, found: Profile) -> str:
    info, counts = dataset.info, dataset.info.counts

    def findings(kinds: Mapping[str, Finding]) -> list[tuple[str, Finding]]:
        return sorted(kinds.items(), key=lambda item: (item[0].startswith(_WORD), -item[1].samples))

    tallies = {
        "Rejected": counts.reject_reasons,
        "Filtered": counts.filtered,
        "Kept, with": counts.sample_notes() | {REPEAT: counts.repeats},
    }
    tables = [
        Table.of("By source", map(_source, itertools.islice(found.sources.values(), _MOST_LINES))),
        *(_tally(title, numbers) for title, numbers in tallies.items()),
        Table.of("Files skipped", ({"file": file, "cause": why} for file, why in info.skipped_files.items())),
        Table.of("Rows by config", _configs(dataset)),
    ]
    return render_page(
        __package__,
        {"number": "{:,}".format, "share": lambda number: _share(number, counts.samples)},
        name=PurePath(dataset.location).name,
        hash=dataset.hash[:12],
        info=info,
        found=found,
        tables=[table for table in tables if table.rows],
        more_sources=max(0, len(found.sources) - _MOST_LINES),
        charts={title: _binned(found.sizes[name]) for name, title in _CHARTS.items()},
        leaks=findings(found.leaks),
        broken_references=findings(found.broken_references),
        overlap=Table.of("Overlap", map(_overlap, found.overlaps)),
        pairs=list(_pairs(dataset, found.perturbation)),
    )


def _share(number: int, total: int) -> str:
    return f"{number:,} [{number / total:.1%}]" if number else "0"


def _source(counts: SourceCounts) -> dict[str, str]:
    numbers = {"records": counts.records, "rejects": counts.rejects, "filtered": counts.filtered or None}
    numbers |= {"samples": counts.samples.total()} | {f"in {split}": n for split, n in counts.samples.items()}
    shown = {name: "" if number is None else f"{number:,}" for name, number in numbers.items()}
    return {"source": ", ".join(counts.names), "format": counts.format} | shown


def _tally(title: str, numbers: Mapping[str, int]) -> Table:
    rows = [(what, n) for what, n in numbers.items() if n]
    if rest := sum(n for _, n in rows[_MOST_LINES:]):
        rows[_MOST_LINES:] = [("of other kinds", rest)]
    return Table(title, ["reason", "records"], [[what, f"{n:,}"] for what, n in rows])


def _configs(dataset: Dataset) -> Iterator[dict[str, str]]:
    for name, config in dataset.info.configs.items():
        skipped = ", ".join(f"{step} {n:,}" for step, n in dataset.info.own_skips(name).items())
        about = {"config": name, "held-out group": config.group or ""}
        about["names"] = "canonical" if config.canonicalize else "original"
        yield about | {f"in {split}": f"{n:,}" for split, n in config.rows.items()} | {"skipped": skipped}


def _overlap(overlap: Overlap) -> dict[str, str]:
    shared = {kind: _share(number, overlap.samples) for kind, number in overlap.shared.items()}
    return {"samples": f"{overlap.part} in {overlap.other}", "of": f"{overlap.samples:,}"} | shared


def _binned(sizes: Counter[int]) -> dict[str, int]:
    """Small sizes each have a bar, and larger ones share one up to the next power of two."""
    bars, low = {}, 0
    while low <= max(sizes):
        high = low if low < _EXACT_BELOW else 2 * low - 1
        if high >= min(sizes):
            label = f"{low:,}" if low == high else f"{low:,}\N{EN DASH}{high:,}"
            bars[label] = sum(samples for size, samples in sizes.items() if low <= size <= high)
        low = high + 1
    return bars


def _pairs(dataset: Dataset, main: str) -> Iterator[Json]:
    """Several of the main config, spread over its first rows, and one of each other."""
    for name in dict.fromkeys([main, *dataset.info.configs]):
        split, total = max(dataset.config(name).rows.items(), key=lambda item: item[1])
        looked_at = min(total, _PAIRS_LOOKED_AT)
        rows = itertools.islice(dataset.rows(name, split), looked_at)
        if name == main:
            chosen = itertools.islice(rows, 0, None, math.ceil(looked_at / _PAIRS))
        else:
            chosen = itertools.islice((row for row in rows if not row["skipped"]), 1)
        for row in chosen:
            pair = Pair.from_row(row)
            yield {
                "config": name,
                "id": row["id"],
                "request": next((m.content for m in pair.canonical.messages if m.role == "user"), "")[:160],
                "sides": {
                    "canonical": _side(pair.canonical, pair.canonical),
                    "perturbed": _side(pair.perturbed, pair.canonical),
                },
            }


def _side(sample: Sample, canonical: Sample) -> Json:
    """Added tools and changed texts are marked. Where not all tools fit, those of the calls are kept."""
    known = {tool.description for tool in canonical.tools} | set(map(turn_text, canonical.messages))
    called = {tool.origin.position for tool in sample.called_tools()}
    kept = sorted(enumerate(sample.tools), key=lambda item: item[1].origin.position not in called)
    return {
        "messages": [
            (m.role, turn_text(m), turn_text(m) not in known) for m in sample.messages[-_MOST_MESSAGES:]
        ],
        "more_messages": max(0, len(sample.messages) - _MOST_MESSAGES),
        "tools": [
            (tool, tool_text(tool)[2], tool.origin.role != "same" or tool.description not in known)
            for _, tool in sorted(kept[:_MOST_TOOLS])
        ],
        "more_tools": len(kept[_MOST_TOOLS:]),
    }
