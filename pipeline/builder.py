"""The build, from top to bottom: find the files, plan, build the shards, and switch the output over."""

import functools
import importlib.metadata
import multiprocessing
import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from ..core.errors import CiprError
from ..core.jsontext import loads
from ..support.console import progress, warn
from ..support.files import sha256, write_json
from .card import dataset_card
from .inputs import Input, find_inputs
from .manifest import Manifest, load_manifest
from .output import CARD, REJECTS, commit, staging
from .plan import Plan, make_plan
from .shards import SliceResult, Task, build_slice
from .store import INDEX, BuildInfo, Config, Counts, Dataset, InputFile

_ROWS_WORTH_A_PROCESS = 2000


def build(
    manifest: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    workers: int = 1,
    limit: int | None = None,
) -> Dataset:
    """Build the dataset that a manifest, a YAML file or a mapping, describes.

    The bytes written do not depend on `workers`. `limit` reads only the first records.
    """
    parsed = load_manifest(manifest)
    folder = Path(out) if out is not None else parsed.output
    if folder is None:
        raise CiprError("there is nowhere to write: set `output` in the manifest, or pass --out")
    if workers < 1 or (limit is not None and limit < 1):
        raise CiprError("workers and limit should be at least 1")
    inputs, skipped_files = find_inputs(parsed)
    for path, cause in skipped_files.items():
        warn(f"skipped {path}: {cause}")

    with staging(folder) as stage:
        plan = make_plan(parsed, inputs, limit)
        results = _build_slices(plan, stage, workers)
        info = BuildInfo(
            cipr_version=importlib.metadata.version("cipr-toolkit"),
            manifest=parsed.resolved,
            limit=limit,
            counts=_count(plan, results[: len(plan.slices)], stage / REJECTS),  # later tasks read them again
            configs={name: _config(parsed, name, results) for name in parsed.perturbations},
            inputs=_describe_inputs(inputs, plan),
            skipped_files=skipped_files,
            shards=sorted((shard for result in results for shard in result.shards), key=lambda s: s.path),
        )
        _check_splits(parsed, info)
        (stage / CARD).write_text(dataset_card(info, parsed), encoding="utf-8", newline="\n")
        write_json(stage / INDEX, info)
        commit(stage, folder, info)
    return Dataset(folder)


def _tasks(plan: Plan, workers: int) -> list[Task]:
    """Where slices are too few to occupy the workers, their perturbations are shared out as well.

    The first tasks cover each slice once.
    """
    names, slices = tuple(plan.manifest.perturbations), range(len(plan.slices))
    rows = plan.records * len(names) * plan.manifest.variants
    shares = max(1, min(len(names), workers // len(slices), rows // _ROWS_WORTH_A_PROCESS))
    return [Task(index, names[share::shares]) for share in range(shares) for index in slices]


def _build_slices(plan: Plan, stage: Path, workers: int) -> list[SliceResult]:
    tasks = _tasks(plan, workers)
    with progress("Building", plan.records * len(tasks) // len(plan.slices)) as advance:
        if min(workers, len(tasks)) == 1:
            return [build_slice(plan, task, stage, advance) for task in tasks]
        results = []
        # Not forked: Arrow's threads do not survive it.
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            try:
                for result in pool.map(functools.partial(build_slice, plan, folder=stage), tasks):
                    results.append(result)
                    advance(result.samples + result.rejects)
            except BrokenProcessPool:
                raise CiprError("a worker process died: try fewer --workers") from None
        return results


def _count(plan: Plan, results: list[SliceResult], rejects_file: Path) -> Counts:
    """Gather the slices' counts, and their rejects into one file. Too many rejects fail the build."""
    reasons: Counter[str] = Counter()
    examples: dict[str, str] = {}
    with rejects_file.open("wb") as gathered:
        for line in (
            line for result in results for line in result.rejects_file.read_bytes().splitlines(True)
        ):
            gathered.write(line)
            reject = loads(line)
            kind = re.sub(r"\[\d+\]| \(byte \d+\)|:? line \d+.*| at ['\"].*", "", reject["reason"])
            reasons[kind] += 1
            examples.setdefault(kind, f"{reject['file']}, record {reject['record']}: {reject['reason']}")

    samples, rejects = sum(result.samples for result in results), reasons.total()
    if not samples or rejects / (samples + rejects) > plan.manifest.max_rejects:
        causes = "".join(f"\n  {n:,} like {examples[kind]}" for kind, n in reasons.most_common(10))
        advice = f"Mend them, or raise `max_rejects` from {plan.manifest.max_rejects:g}." if samples else ""
        raise CiprError(
            f"{rejects:,} of {samples + rejects:,} records are unusable. {advice}".strip() + causes
        )
    notes = sum((result.notes for result in results), Counter[str]())
    return Counts(samples + rejects, samples, rejects, plan.repeats, _ranked(reasons), _ranked(notes))


def _ranked(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _config(manifest: Manifest, name: str, results: list[SliceResult]) -> Config:
    rows: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for result in results:
        rows.update({shard.split: shard.rows for shard in result.shards if shard.perturbation == name})
        skipped.update({step: n for (owner, step), n in result.skipped_steps.items() if owner == name})
    perturbation = manifest.perturbations[name]
    by_split = {split: rows[split] for split in manifest.splits if rows[split]}
    return Config(perturbation.group, perturbation.canonicalize, by_split, _ranked(skipped))


def _describe_inputs(inputs: list[Input], plan: Plan) -> list[InputFile]:
    records: Counter[Input] = Counter()
    for span in (span for spans in plan.slices for span in spans):
        records[span.file] += span.count

    def companions(file: Input) -> dict[str, str]:
        return {p.relative_to(file.path.parent).as_posix(): sha256(p) for p in file.reader().companions()}

    return [
        InputFile(file.shown, file.name, file.format, records[file], sha256(file.path), companions(file))
        for file in inputs
        if records[file]
    ]


def _check_splits(manifest: Manifest, info: BuildInfo) -> None:
    filled = {shard.split for shard in info.shards}
    for split in (split for split in manifest.splits if split not in filled):
        message = f"none of the {info.counts.samples:,} samples fell into the split {split!r}"
        if info.limit is None:
            raise CiprError(f"{message}: give it a larger share, or remove it")
        warn(message)
