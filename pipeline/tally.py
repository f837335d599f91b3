"""Adding up what the slices report."""

import re
from collections import Counter
from collections.abc import Iterable

from ..core.errors import CiprError
from ..core.jsontext import loads
from .manifest import Perturbation
from .plan import Scan
from .readers.inputs import Input
from .shards import ShardResult
from .store import Config, Counts, InputFile


def count(scan: Scan, receipts: list[ShardResult], rejects: bytes) -> Counts:
    """`receipts` are those of any one perturbation."""
    reasons = Counter(_kind(loads(line)["reason"]) for line in rejects.splitlines())
    filtered = _total({cause: n} for (_, cause), n in scan.filtered.items())
    samples = sum(receipt.samples for receipt in receipts)
    return Counts(
        records=samples + reasons.total() + sum(filtered.values()),
        samples=samples,
        rejects=reasons.total(),
        repeats=scan.repeats,
        reject_reasons=_total([reasons]),
        notes=_total(receipt.notes for receipt in receipts),
        filtered=filtered,
        skipped_in_prepare=_total(receipt.skipped_in_prepare for receipt in receipts),
    )


def check_rejects(counts: Counts, rejects: bytes, most: float) -> None:
    tried = counts.samples + counts.rejects
    if counts.samples and counts.rejects / tried <= most:
        return
    examples: dict[str, str] = {}
    for reject in map(loads, rejects.splitlines()):
        examples.setdefault(
            _kind(reject["reason"]), f"{reject['file']}, record {reject['record']}: {reject['reason']}"
        )
    causes = "".join(
        f"\n  {n:,} like {examples[kind]}" for kind, n in list(counts.reject_reasons.items())[:10]
    )
    advice = f"Mend them, or raise `max_rejects` from {most:g}." if counts.samples else ""
    raise CiprError(f"{counts.rejects:,} of {tried:,} records are unusable. {advice}".strip() + causes)


def describe_config(
    perturbation: Perturbation, receipts: list[ShardResult], order: tuple[str, ...]
) -> Config:
    rows = _total({shard.split: shard.rows} for receipt in receipts for shard in receipt.shards)
    by_split = {split: rows[split] for split in order if split in rows}
    skipped = _total(receipt.skipped_steps for receipt in receipts)
    return Config(perturbation.group, perturbation.canonicalize, by_split, skipped)


def describe_inputs(inputs: list[Input], scan: Scan) -> list[InputFile]:
    records = scan.kept.copy()
    for (index, _), filtered in scan.filtered.items():
        records[index] += filtered
    return [
        InputFile(
            file.reader.shown,
            file.reader.name,
            file.reader.format if file.file else "synthetic",
            records[index],
            file.file.sha256 if file.file else "",
            {name: each.sha256 for name, each in file.companions.items()},
        )
        for index, file in enumerate(inputs)
        if records[index]
    ]


def _kind(reason: str) -> str:
    return re.sub(r"\[\d+\]| \(byte \d+\)|:? line \d+.*| at ['\"].*", "", reason)


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    """The largest first."""
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(sorted(total.items(), key=lambda item: (-item[1], item[0])))
