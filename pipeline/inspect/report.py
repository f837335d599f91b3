"""A dataset's `report.html`."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from ...core.jsontext import Json
from ...core.pairs import Pair
from ...core.records import Message, Sample
from ...support.pages import message_text, render_page, tool_text
from ...support.tables import Table
from ..store import REPEAT, Dataset
from .leaks import WORD
from .overlap import Overlap
from .survey import Finding, SourceCounts, Survey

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


def is_report(page: bytes) -> bool:
    return bool(_HEAD.match(page))


def report_page(dataset: Dataset, found: Survey) -> str:
    info, counts = dataset.info, dataset.info.counts

    def share(number: int) -> str:
        return _share(number, counts.samples)

    def findings(kinds: Mapping[str, Finding]) -> list[tuple[str, Finding]]:
        return sorted(kinds.items(), key=lambda item: (item[0].startswith(WORD), -item[1].samples))

    tallies = {
        "Rejected": counts.reject_reasons,
        "Filtered on request": counts.filtered,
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
        {"number": "{:,}".format, "share": share},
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

    def text(message: Message) -> str:
        thought = f"(thinks) {message.reasoning}\n" if message.reasoning else ""
        if_empty = "(no call)" if message.is_reference else ""
        return thought + (message_text(message) or if_empty)

    known = {tool.description for tool in canonical.tools} | set(map(text, canonical.messages))
    called = {tool.origin.position for tool in sample.called_tools()}
    kept = sorted(enumerate(sample.tools), key=lambda item: item[1].origin.position not in called)
    return {
        "messages": [(m.role, text(m), text(m) not in known) for m in sample.messages[-_MOST_MESSAGES:]],
        "more_messages": max(0, len(sample.messages) - _MOST_MESSAGES),
        "tools": [
            (tool, tool_text(tool)[2], tool.origin.role != "same" or tool.description not in known)
            for _, tool in sorted(kept[:_MOST_TOOLS])
        ],
        "more_tools": len(kept[_MOST_TOOLS:]),
    }
