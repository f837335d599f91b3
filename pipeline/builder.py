"""The build, from top to bottom: find the files, plan, build what is not built yet, and switch over."""

import contextlib
import hashlib
import importlib.metadata
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ..core.errors import CiprError
from ..support.console import counted, logger, progress
from ..support.memory import few_collections
from ..support.storage import Storage, json_bytes
from . import keys, tally
from .card import dataset_card
from .engines import Engine, open_engine
from .export.publishing.scrubbing import settings_without_credentials, without_keys
from .manifest import Manifest, load_manifest
from .output import DONE, commit, edited_file, is_whole, previous, staging
from .ownership import Owner, named_sources, owner_of, store_owner, stored_owner
from .plan import SLICE_BYTES, Plan, Scan, make_plan
from .readers.inputs import find_inputs, load_catalog
from .shards import ShardResult, Task, rejects_path, result_path
from .store import CARD, INDEX, REJECTS, BuildInfo, Dataset, Keys

_ROWS_WORTH_A_PROCESS = 2000
_TRIAL_RECORDS = 4096


def build(
    manifest: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    workers: int = 1,
    limit: int | None = None,
    engine: str = "local",
    address: str | None = None,
    reuse: bool | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Build the dataset that a manifest, a YAML file or a mapping, describes.

    The bytes written depend on neither `workers` nor `engine`. `limit` reads only the first records.
    Work that an earlier build into `out` finished is not done again, unless `reuse` is off. What the user's
    own code made is kept only if it is on. Without `overwrite`, a build replaces neither
    another manifest's dataset, nor a whole one by a limited one, nor an edited card.
    """
    parsed = load_manifest(manifest)
    place = out if out is not None else parsed.output
    if place is None:
        raise CiprError("there is nowhere to write: set `output` in the manifest, or pass --out")
    if workers < 1 or (limit is not None and limit < 1):
        raise CiprError("workers and limit should be at least 1")
    storage = Storage(place)
    owner = None if isinstance(manifest, Mapping) else owner_of(Path(manifest), storage)
    with few_collections(), open_engine(engine, workers, address) as opened:
        _Build(parsed, storage, opened, limit).run(owner, reuse, overwrite)
    return Dataset(place)


def try_out(manifest: Path, folder: Path, limit: int | None) -> tuple[Dataset, float]:
    """A build of some thousand records drawn from the whole input, and how many records each stands for."""
    with open_engine("local", 1, None) as engine:
        trial = _Build(load_manifest(manifest), Storage(folder), engine, limit, is_trial=True)
        trial.run(None, reuse=False, overwrite=False)
    return Dataset(folder), trial.scale


class _Build:
    def __init__(
        self, manifest: Manifest, out: Storage, engine: Engine, limit: int | None, is_trial: bool = False
    ) -> None:
        self.manifest, self.out, self.engine, self.limit = manifest, out, engine, limit
        self.is_trial, self.scale, self.spares_work = is_trial, 1.0, False
        self.work: list[dict[str, str]] = []  # for each slice, the key of each perturbation
        self.unsure: list[
            str
        ] = []  # perturbations whose earlier work may be stale, though its key is the same
        self.inputs, self.skipped_files = find_inputs(manifest)
        for path, cause in self.skipped_files.items():
            logger.warning(f"skipped {path}: {cause}")
        self.files = [each for file in self.inputs for each in file.watched()]
        if any(file.path.resolve().parent.parent == out.mirror.resolve() / "data" for file in self.files):
            raise CiprError(f"{out} is a source too, and would be replaced: choose another folder")
        self.donor_catalog = tuple(
            tool for path in manifest.donors for tool in load_catalog(path, manifest.folder)
        )
        self.plan_key = keys.plan_key(manifest, self.inputs, self.donor_catalog, limit)
        self.keys = {name: keys.config_key(manifest, self.plan_key, name) for name in manifest.perturbations}
        fixed = (file.reader.split for file in self.inputs if file.reader.split)
        by_rule = manifest.splits.names if not all(file.reader.split for file in self.inputs) else ()
        self.splits = tuple(dict.fromkeys((*by_rule, *fixed)))

    def run(self, owner: Owner | None, reuse: bool | None, overwrite: bool) -> None:
        with staging(self.out) as lock:
            old = previous(self.out)
            if not overwrite:
                self._check_nothing_is_lost(old, owner)
            if reuse is False:
                self.out.remove(DONE)
            self.unsure = [
                name for name in self.keys if not reuse and keys.runs_own_code(self.manifest, name)
            ]
            self.spares_work = bool(self.limit) and self.out.exists(DONE)  # a whole build may be waiting
            try:
                info, rejects = self._dataset(None if reuse is False else old)
                for file in self.files:
                    file.check()
                if not overwrite:
                    self._check_nothing_is_lost(old, owner)  # the card may have been edited meanwhile
            except BaseException:
                self._keep_or_drop_work()
                raise
            lock.confirm()
            card = dataset_card(info).encode()
            info = msgspec.structs.replace(info, card=hashlib.sha256(card).hexdigest())
            commit(self.out, old, info.shards, {REJECTS: rejects, CARD: card, INDEX: json_bytes(info)})
            store_owner(self.out, owner)
            self._drop_work()

    def _check_nothing_is_lost(self, old: BuildInfo | None, owner: Owner | None) -> None:
        advice = "choose another folder with --out, or pass --overwrite to replace it"
        if old and self.limit and not old.limit:
            raise CiprError(f"{self.out} holds a whole dataset, and this build has a --limit: {advice}")
        if old and not self._is_ours(old, recorded := stored_owner(self.out), owner):
            name = f" ({recorded.name})" if recorded else ""
            raise CiprError(f"{self.out} holds the dataset of another manifest{name}: {advice}")
        if edited := edited_file(self.out, old):
            raise CiprError(f"{self.out}/{edited} is not as a build left it: move it, or pass --overwrite")

    def _is_ours(self, old: BuildInfo, recorded: Owner | None, owner: Owner | None) -> bool:
        """It came from this manifest before an edit, or from one that says and reads the same."""
        manifest = settings_without_credentials(self.manifest.resolved)
        if not recorded:
            return named_sources(settings_without_credentials(old.manifest)) <= named_sources(manifest)
        read = {file.sha256 for file in old.inputs if file.sha256}
        return recorded == owner or (
            old.manifest == manifest and read <= {file.sha256 for file in self.files}
        )

    def _dataset(self, old: BuildInfo | None) -> tuple[BuildInfo, bytes]:
        """All is built, and waits in the work folder."""
        rejects = self.out.read(REJECTS) or b""
        kept = self._reusable(old, rejects) if old else []
        configs = {name: old.configs[name] for name in kept} if old else {}
        shards = [shard for shard in old.shards if shard.perturbation in kept] if old else []
        if missing := [name for name in self.keys if name not in kept]:
            scan, receipts, rejects = self._build(missing)
            counts = tally.count(scan, receipts[missing[0]], rejects)
            inputs = tally.describe_inputs(self.inputs, scan)
            self.scale = scan.kept.total() / (counts.samples + counts.rejects)
            for name in missing:
                configs[name] = tally.describe_config(
                    self.manifest.perturbations[name], receipts[name], self.splits
                )
                shards += [shard for receipt in receipts[name] for shard in receipt.shards]
        else:
            assert old  # or nothing could be kept
            counts, inputs = old.counts, old.inputs
        tally.check_rejects(counts, rejects, self.manifest.max_rejects)

        info = BuildInfo(
            cipr_version=importlib.metadata.version("cipr-toolkit"),
            manifest=settings_without_credentials(self.manifest.resolved),
            limit=self.limit,
            counts=counts,
            configs={
                name: msgspec.structs.replace(configs[name], group=perturbation.group)
                for name, perturbation in self.manifest.perturbations.items()
            },
            inputs=inputs,
            skipped_files=self.skipped_files,
            shards=sorted(shards, key=lambda shard: shard.path),
            code={name: without_keys(text) for name, text in self.manifest.code.items()},
            keys=Keys(self.keys, hashlib.sha256(rejects).hexdigest()),
        )
        self._check_splits(info)
        return info, rejects

    def _reusable(self, old: BuildInfo, rejects: bytes) -> list[str]:
        """The configs that would come out as they stand."""
        if not old.keys or old.keys.rejects != hashlib.sha256(rejects).hexdigest():
            return []
        kept = [
            name
            for name, key in self.keys.items()
            if old.keys.configs.get(name) == key
            and all(self.out.sha256(s.path) == s.sha256 for s in old.shards if s.perturbation == name)
        ]
        if kept := self._trusted(kept):
            logger.info(f"Up to date: {', '.join(kept)}.")
        return kept

    def _trusted(self, names: list[str]) -> list[str]:
        if unsure := [name for name in names if name in self.unsure]:
            logger.info(
                f"Building again, since what your own code reads may have changed: {', '.join(unsure)}. "
                "--reuse keeps them."
            )
        return [name for name in names if name not in unsure]

    def _build(self, names: list[str]) -> tuple[Scan, dict[str, list[ShardResult]], bytes]:
        size = sum(file.path.stat().st_size for file in self.files)
        if not self.limit and size > SLICE_BYTES * self.engine.workers:
            self.engine.warm_up()
        plan, scan = make_plan(self.manifest, self.inputs, self.donor_catalog, self.out, self.limit)
        if not scan.slices:
            raise CiprError(f"`where` keeps none of the {counted(scan.filtered.total(), 'record')}")
        donors = keys.digest({split: keys.listed(tools) for split, tools in plan.donors.items()})
        work = [{name: keys.digest(self.keys[name], donors, part) for name in names} for part in scan.slices]
        self.work = work

        begun = [name for name in names if any(self.out.exists(result_path(own[name])) for own in work)]
        for name, own in itertools.product(set(begun).difference(self._trusted(begun)), work):
            self.out.remove(result_path(own[name]))  # now, or a later --reuse could mix two builds
        undone = [{name: key for name, key in own.items() if not self._is_done(key)} for own in work]
        if finished := sum(map(len, work)) - sum(map(len, undone)):
            logger.info(
                f"Resuming: {finished:,} of {counted(sum(map(len, work)), 'part')} were finished before."
            )
        stride = math.ceil(scan.kept.total() / _TRIAL_RECORDS) if self.is_trial else 1
        self._schedule(
            plan, [Task(part, own, stride) for part, own in zip(scan.slices, undone, strict=True) if own]
        )

        receipts = {name: [self._receipt(own[name]) for own in work] for name in names}
        return scan, receipts, b"".join(self.out.read(rejects_path(own[names[0]])) or b"" for own in work)

    def _schedule(self, plan: Plan, tasks: list[Task]) -> None:
        """Where slices are too few to occupy the workers, their perturbations are shared out as well."""
        rows = (
            sum(task.slice.records * len(task.keys) // task.stride for task in tasks) * self.manifest.variants
        )
        shares = max(1, min(self.engine.workers // max(1, len(tasks)), rows // _ROWS_WORTH_A_PROCESS))
        tasks = [
            task._replace(keys=dict(list(task.keys.items())[share::shares]))
            for task in tasks
            for share in range(min(shares, len(task.keys)))
        ]
        with progress("Building", rows, "rows") as advance:
            self.engine.run(plan, self.out, tasks, advance)

    def _receipt(self, key: str) -> ShardResult:
        return msgspec.json.decode(self.out.read(result_path(key)) or b"", type=ShardResult)

    def _is_done(self, key: str) -> bool:
        with contextlib.suppress(msgspec.DecodeError):
            shards = self._receipt(key).shards
            return self.out.exists(rejects_path(key)) and all(is_whole(self.out, shard) for shard in shards)
        return False

    def _keep_or_drop_work(self) -> None:
        """Finished work is kept for the next build, unless all of it is one slice."""
        self.engine.close()
        with contextlib.suppress(OSError):
            if len(self.work) == 1:
                self._drop_work()
            elif self.out.exists(DONE) and not self.is_trial:
                logger.info("The finished shards are kept: the same command continues from them.")
                if self.unsure:
                    logger.info("Those of your own code are used only if you pass --reuse.")

    def _drop_work(self) -> None:
        keys = [key for own in self.work for key in own.values()]
        for path in [*map(result_path, keys), *map(rejects_path, keys)] if self.spares_work else [DONE]:
            self.out.remove(path)

    def _check_splits(self, info: BuildInfo) -> None:
        filled = {shard.split for shard in info.shards}
        for split in dict.fromkeys((*self.manifest.splits.names, *self.splits)):
            if split in filled:
                continue
            if split not in self.splits and self.manifest.splits.names == ("train",):
                continue  # the default, and every source names another
            message = f"none of the {info.counts.samples:,} samples fell into the split {split!r}"
            if self.limit is None and self.scale == 1:
                raise CiprError(f"{message}: give it a larger share, or remove it")
            logger.warning(message)
