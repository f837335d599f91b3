"""The rows of one record: a pure function of the plan."""

import random
from collections.abc import Iterator

import xxhash

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.linking import anchor
from ..core.pairs import Pair
from ..core.records import Sample
from ..core.schema import NameClash
from ..core.sharing import shared
from ..transforms import Canonicalize, Context, perturb
from .plan import Plan
from .readers.containers import RawRecord
from .readers.reader import FileReader, ReaderFailed


class Rejected(Exception):
    """The record cannot be used. A failing step or reader is no fault of the record, and stops the build."""


class TaskSetup:
    """What the records of one task share."""

    def __init__(self, plan: Plan) -> None:
        self.manifest, self.donors, self.rng = plan.manifest, plan.donors, random.Random()
        self.readings = [_with_shared_catalog(reading) for reading in plan.readings]


def _with_shared_catalog(reading: FileReader) -> FileReader:
    """Every record offers these tools, and they reach a worker as plain dicts."""
    return reading.replace(catalog=tuple(t.replace(parameters=shared(t.parameters)) for t in reading.catalog))


class Sides:
    """One sample, prepared and canonicalized once for all the perturbations that share the options."""

    def __init__(self, setup: TaskSetup, reading: FileReader, raw: RawRecord) -> None:
        self._setup, self._reading, self._number = setup, reading, raw.number
        self._sample_id = f"{reading.name}:{raw.number}"
        manifest, source = setup.manifest, setup.manifest.sources[reading.source]
        try:
            sample = reading.sample(raw, source)
            self.split, sample = manifest.splits.assign(sample, reading.split)
        except ReaderFailed as error:
            raise self._placed(error) from error
        except CiprError as error:
            raise Rejected(error) from None

        self.skipped_in_prepare: list[str] = []
        if manifest.prepare:
            sample, self.skipped_in_prepare = self._run(sample, None, 0)
            sample = anchor(sample)
        own_id = sample.meta.get("id")
        self._source_id = str(own_id) if isinstance(own_id, str | int) else None
        self._keeps_meta = source.meta
        self._canonical: dict[Canonicalize | None, Sample] = {}
        self.notes: set[str] = set()
        try:
            for options in dict.fromkeys(each.canonicalize for each in manifest.perturbations.values()):
                self._canonical[options] = side = options.apply(sample) if options else sample
                self.notes |= side.notes
        except NameClash as error:
            raise Rejected(error) from None

    def rows(self, name: str) -> Iterator[Json]:
        manifest = self._setup.manifest
        canonical = self._canonical[manifest.perturbations[name].canonicalize]
        for variant in range(manifest.variants):
            perturbed, skipped = self._run(canonical, name, variant)
            row = Pair(canonical, perturbed).to_row()
            row["id"], row["sample_id"] = f"{self._sample_id}:{variant}", self._sample_id
            row["source"], row["source_id"] = self._reading.name, self._source_id
            row["variant"], row["skipped"] = variant, self.skipped_in_prepare + skipped
            if not self._keeps_meta:  # only now, since steps may read it
                row["meta"] = "{}"
            yield row

    def _context(self, name: str | None, variant: int) -> Context:
        key = f"{self._setup.manifest.seed} {name or ''} {variant} {self._sample_id}"
        self._setup.rng.seed(xxhash.xxh3_64_intdigest(key.encode()))
        return Context(self._setup.rng, self._setup.donors.get(self.split, ()))

    def _run(self, sample: Sample, name: str | None, variant: int) -> tuple[Sample, list[str]]:
        """Apply a perturbation's steps, or with no name those of `prepare`."""
        manifest = self._setup.manifest
        steps = manifest.prepare if name is None else manifest.perturbations[name].steps
        try:
            return perturb(sample, steps, self._context(name, variant), aligned=name is not None)
        except CiprError as error:
            raise self._placed(error) from error

    def _placed(self, error: CiprError) -> CiprError:
        return CiprError(f"{self._reading.shown}, record {self._number}: {error}")
