"""Building the shards of one slice: a pure function of the plan."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.linking import anchor
from ..core.pairs import Pair
from ..core.records import Sample
from ..core.schema import NameClash
from ..transforms import Canonicalize, Context, perturb
from .containers import Position
from .inputs import Input
from .plan import Plan
from .store import Shard, ShardWriter


@dataclass
class SliceResult:
    rejects_file: Path
    shards: list[Shard] = field(default_factory=list)
    samples: int = 0
    rejects: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    skipped_steps: Counter[tuple[str, str]] = field(default_factory=Counter)  # by perturbation and step


class Task(NamedTuple):
    """Some of the perturbations of one slice."""

    slice: int
    perturbations: tuple[str, ...]


def build_slice(
    plan: Plan, task: Task, folder: Path, advance: Callable[[], None] = lambda: None
) -> SliceResult:
    """Write one shard under `folder` for each perturbation and split that the task has rows for."""
    index = task.slice
    result = SliceResult(folder / f"rejects-{index}-{task.perturbations[0]}.jsonl")
    writers: dict[tuple[str, str], ShardWriter] = {}
    with ExitStack() as stack:
        rejects = stack.enter_context(result.rejects_file.open("w", encoding="utf-8", newline="\n"))
        for file, position, sides in _read(plan, index):
            advance()
            if isinstance(sides, CiprError):
                reject = {"file": file.shown, "record": position.number, "line": position.line}
                rejects.write(dumps(reject | {"reason": str(sides)}) + "\n")
                result.rejects += 1
                continue
            result.samples += 1
            result.notes.update(sides.notes())
            for name, row in sides.rows(task.perturbations):
                if (key := (name, sides.split)) not in writers:
                    writers[key] = stack.enter_context(ShardWriter(folder, *key, index))
                writers[key].add(row)
                result.skipped_steps.update((name, step) for step in row["skipped"])
        result.shards = [writer.finish() for writer in writers.values()]
    return result


def _read(plan: Plan, index: int) -> Iterator[tuple[Input, Position, "_Sides | CiprError"]]:
    """Each record's canonical sides, or why it is rejected. A failing step is no fault of the record."""
    for span in plan.slices[index]:
        reader = span.file.reader()
        for record in span.records():
            outcome: _Sides | CiprError
            try:
                sample = reader.read(record.parse())
            except CiprError as error:
                outcome = error
            else:
                try:
                    outcome = _Sides(plan, span.file, record.position.number, sample)
                except NameClash as error:
                    outcome = error
            yield span.file, record.position, outcome


class _Sides:
    """One sample, prepared and canonicalized once for all the perturbations that share the options."""

    def __init__(self, plan: Plan, file: Input, number: int, sample: Sample) -> None:
        self.plan, self.file, self.number = plan, file, number
        self.sample_id = f"{file.name}:{number}"
        self.split = choose_split(sample, plan.manifest.splits)
        own_id = sample.meta.get("id")
        self.source_id = str(own_id) if isinstance(own_id, str | int) else None
        self.skipped: list[str] = []
        if plan.manifest.prepare:
            sample, self.skipped = self._run(sample, None, 0)
            sample = anchor(sample)
        wanted = {perturbation.canonicalize for perturbation in plan.manifest.perturbations.values()}
        self.canonical: dict[Canonicalize | None, Sample] = {
            options: options.apply(sample) if options else sample for options in wanted
        }

    def notes(self) -> set[str]:
        return {note for sample in self.canonical.values() for note in sample.notes}

    def rows(self, perturbations: Iterable[str]) -> Iterator[tuple[str, Json]]:
        for name in perturbations:
            canonical = self.canonical[self.plan.manifest.perturbations[name].canonicalize]
            for variant in range(self.plan.manifest.variants):
                perturbed, skipped = self._run(canonical, name, variant)
                row = {
                    "id": f"{self.sample_id}:{variant}",
                    "sample_id": self.sample_id,
                    "source": self.file.name,
                    "source_id": self.source_id,
                    "variant": variant,
                    "skipped": self.skipped + skipped,
                    **Pair(canonical, perturbed).to_row(),
                }
                yield name, row

    def _run(self, sample: Sample, name: str | None, variant: int) -> tuple[Sample, list[str]]:
        """Apply a perturbation's steps, or with no name those of `prepare`."""
        manifest = self.plan.manifest
        steps = manifest.prepare if name is None else manifest.perturbations[name].steps
        context = Context(
            random.Random(dumps([manifest.seed, self.sample_id, name, variant])), self.plan.donors
        )
        try:
            return perturb(sample, steps, context, aligned=name is not None)
        except CiprError as error:
            raise CiprError(f"{self.file.shown}, record {self.number}: {error}") from error


def choose_split(sample: Sample, shares: dict[str, float]) -> str:
    """By the first request alone, so that repeats stay together whatever their file or the seed."""
    request = next((m for m in sample.messages if m.role == "user"), sample.messages[0]).content
    digest = hashlib.sha256(" ".join(request.casefold().split()).encode()).digest()
    point = int.from_bytes(digest[:8]) / 2**64
    for name in shares:
        point -= shares[name]
        if point < 0:
            break
    return name
