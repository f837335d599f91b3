"""The tools that steps may borrow: those of some records drawn from the whole input, or of a catalog."""

import contextlib
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator

from ..core.errors import CiprError
from ..core.linking import as_sent
from ..core.records import Call, Message, Origin, Sample, Tool
from ..transforms import Context, perturb
from .manifest import Manifest
from .readers.containers.raw import Numbered
from .readers.reader import FileReader

_RECORDS, _MOST_RECORDS = 512, 2048  # for one split, and for all that share their sources
_RECORD_BYTES = 2**18
_TOOLS = 512


class Donors:
    """Each split lends to itself. So nothing leaks into training, and no tool stands out as familiar."""

    def __init__(self, manifest: Manifest, readings: list[FileReader], catalog: tuple[Tool, ...]) -> None:
        self._manifest, self._readings, self._catalog = manifest, readings, catalog
        self._rng = random.Random(f"{manifest.seed}/donors")
        # By the split that a source fixes. The others' records do not show theirs until they are parsed.
        self._reservoirs: dict[str | None, list[Numbered]] = {reading.split: [] for reading in readings}
        self._seen = Counter[str | None]()
        least = min(manifest.splits.shares.values(), default=_RECORDS / _MOST_RECORDS)
        self._unsplit_records = min(math.ceil(_RECORDS / least), _MOST_RECORDS)

    def consider(self, records: Iterable[Numbered]) -> None:
        for index, raw in records:
            split = self._readings[index].split
            reservoir, size = self._reservoirs[split], _RECORDS if split else self._unsplit_records
            self._seen[split] += 1
            slot = int(self._rng.random() * self._seen[split]) if len(reservoir) == size else len(reservoir)
            if slot < size and len(raw.data) <= _RECORD_BYTES:
                reservoir[slot : slot + 1] = [(index, raw)]

    def draw(self) -> dict[str, tuple[Tool, ...]]:
        splits = self._manifest.splits
        found: dict[str, dict[tuple[str, str], Tool]] = {
            split: {} for split in (*splits.names, *self._reservoirs) if split
        }
        for own, sample in self._catalog_samples() if self._catalog else self._samples():
            # Prepared first, or what `prepare` removes would come back inside twins.
            with contextlib.suppress(CiprError):  # a shard reports a step that fails
                prepared, _ = perturb(sample, self._manifest.prepare, Context(self._rng), aligned=False)
                for split in [own] if own else found:
                    for tool in prepared.tools:
                        if splits.may_lend(tool.name, split):
                            found[split][tool.name, tool.description] = tool.replace(origin=Origin())
        if splits.by == "request" and None in self._reservoirs:
            # All these splits are alike, and a small one has too few tools of its own.
            for split in splits.names:
                found[split] |= found.get("train", {})
        return {
            split: tuple(self._rng.sample(list(tools.values()), min(len(tools), _TOOLS)))
            for split, tools in found.items()
        }

    def _samples(self) -> Iterator[tuple[str | None, Sample]]:
        lent = Counter[str]()
        for reservoir in self._reservoirs.values():
            for index, raw in self._rng.sample(reservoir, len(reservoir)):
                reading = self._readings[index]
                with contextlib.suppress(CiprError):  # its own shard reports it
                    sample = reading.sample(raw, self._manifest.sources[reading.source])
                    split, sample = self._manifest.splits.assign(sample, reading.split)
                    lent[split] += 1
                    if lent[split] <= _RECORDS:
                        yield split, sample

    def _catalog_samples(self) -> Iterator[tuple[str | None, Sample]]:
        """They are of no one split. Each tool is called, so that a step which drops idle tools keeps it."""
        for tool in self._rng.sample(self._catalog, min(len(self._catalog), _MOST_RECORDS)):
            turns = Message("user", tool.description), Message("assistant", calls=(Call(tool.name, {}),))
            yield None, as_sent(Sample(turns, (tool,)))
