"""Which rows of a dataset a run covers, and how its perturbations relate."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from ..core.errors import CiprError, suggest
from ..core.jsontext import Json, dumps
from ..core.pairs import Pair
from ..core.records import Sample
from ..pipeline.store import Dataset
from ..transforms import Canonicalize
from ..transforms.words import split_words

ORIGINAL, CANONICAL, IN_DISTRIBUTION = "original", "original:canonical", "in-distribution"


class Perturbation(Struct, frozen=True):
    name: str
    group: str | None
    type: str  # shared by perturbations that differ only in the order of the tools
    order: str | None
    baseline: str  # what its unperturbed side is called in the results
    adapted: bool  # whether it goes through the adapter
    hash: str  # of its rows


class Selection(Struct, frozen=True):
    folder: str  # the dataset's. In a stored run, a relative one starts from the run's own folder.
    split: str
    limit: int | None
    perturbations: list[Perturbation]


def select(
    dataset: Dataset,
    wanted: Sequence[str],
    split: str | None,
    limit: int | None,
    adapter: Canonicalize | None,
) -> Selection:
    configs = dataset.info.configs
    names = _names(dataset, wanted)
    splits = configs[names[0]].rows
    split = split or next(name for name in ("test", "validation", *splits) if name in splits)
    if split not in splits:
        raise CiprError(f"{dataset} has no split {split!r}. {suggest(split, splits)}")

    # Configs may canonicalize in several ways, and each way has an unperturbed side of its own.
    forms = dict.fromkeys(filter(None, (configs[name].canonicalize for name in names)))
    baselines: dict[Canonicalize | None, str] = {None: ORIGINAL}
    baselines |= {form: f"{CANONICAL}-{n}" if n > 1 else CANONICAL for n, form in enumerate(forms, 1)}

    types = _types(dataset, names)
    perturbations = [
        Perturbation(
            name,
            configs[name].group,
            *types[name],
            baseline=baselines[configs[name].canonicalize],
            adapted=bool(adapter and not configs[name].canonicalize),
            hash=_hash([s.sha256 for s in dataset.info.shards if (s.perturbation, s.split) == (name, split)]),
        )
        for name in names
    ]
    return Selection(dataset.location, split, limit, perturbations)


class Rows:
    """The selected rows. A limit takes samples by hash, so that they come from every source."""

    def __init__(self, selection: Selection) -> None:
        self.dataset, self._split = Dataset(selection.folder), selection.split
        rows = Counter(
            row["sample_id"] for row in self.dataset.rows(selection.perturbations[0].name, self._split)
        )
        self.samples = set(sorted(rows, key=_hash)[: selection.limit])
        self.per_perturbation = sum(rows[sample] for sample in self.samples)
        self._prepare = Counter(map(_plain_name, _step_names(self.dataset.info.manifest["prepare"])))

    def of(self, perturbation: str) -> Iterator[Json]:
        return (
            row for row in self.dataset.rows(perturbation, self._split) if row["sample_id"] in self.samples
        )

    def unperturbed(self, perturbation: str) -> Iterator[tuple[str, Sample]]:
        """Each sample's id, and its unperturbed side."""
        rows = (row for row in self.of(perturbation) if row["variant"] == 0)
        return ((row["sample_id"], Pair.from_row(row).canonical) for row in rows)

    def is_skipped(self, row: Json) -> bool:
        """Whether one of the perturbation's own steps could not apply. `prepare` changes both sides alike."""
        is_unchanged = all(row[part] == row[f"perturbed_{part}"] for part in ("messages", "tools"))
        own = Counter(map(_plain_name, row["skipped"])) - self._prepare
        return bool(own or (row["skipped"] and is_unchanged))


def _names(dataset: Dataset, wanted: Sequence[str]) -> list[str]:
    """A perturbation may be asked for by any line of the tables that it is part of."""
    configs = dataset.info.configs
    types = _types(dataset, list(configs))
    labels = {
        name: (name, types[name][0], config.group or IN_DISTRIBUTION) for name, config in configs.items()
    }
    known = dict.fromkeys(label for own in labels.values() for label in own)
    for name in wanted:
        if name not in known:
            raise CiprError(f"{dataset} has no perturbation or group {name!r}. {suggest(name, known)}")
    return [name for name, own in labels.items() if not wanted or not set(wanted).isdisjoint(own)]


def _types(dataset: Dataset, names: list[str]) -> dict[str, tuple[str, str | None]]:
    """Each perturbation's type and tool order. A type is named by what its members' names share."""
    members: dict[str, dict[str, str | None]] = {}
    for name in names:
        written = msgspec.to_builtins(dataset.info.manifest["perturbations"][name])
        orders = [step.get("costlier_equivalent", {}).pop("order", None) for step in written["steps"]]
        members.setdefault(dumps(written), {})[name] = next(filter(None, orders), None)

    types: dict[str, tuple[str, str | None]] = {}
    for family in members.values():
        shared = os.path.commonprefix(list(family)).rstrip("-_")  # noqa: RUF071  # of names, not paths
        is_free = shared not in ("", ORIGINAL, *names, *(kind for kind, _ in types.values()))
        is_pair = len(family) == len(set(family.values())) == 2
        for name, order in family.items():
            types[name] = (shared if is_free else " / ".join(family), order) if is_pair else (name, None)
    return types


def _step_names(steps: list[Json]) -> Iterator[str]:
    return (name for step in steps for name in step)


def _plain_name(step: str) -> str:
    """The same for `my_steps.py:AddDecoy` and `add_decoy`."""
    return "".join(split_words(step.rpartition(":")[2]))


def _hash(value: object) -> str:
    return hashlib.sha256(dumps(value).encode()).hexdigest()
