"""From rows to requests: which rows a run covers, and each of their turns under its two interfaces."""

import functools
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
from msgspec import Struct

from ..core.errors import CiprError, suggest
from ..core.grading import Grade
from ..core.jsontext import Json, dumps
from ..core.linking import as_sent
from ..core.pairs import Pair
from ..core.protocols.chat_completions import write_messages, write_tools
from ..core.records import Message, Sample
from ..core.renaming import with_real_names
from ..pipeline.store import Dataset
from ..serving.adapter import Adapter, Exchange
from ..serving.repair import Followup
from ..transforms import Canonicalize
from ..transforms.words import split_words
from .constraints import Constraints
from .replay import CatalogChange, Replay, ReplayedPerturbation
from .settings import Mode

ORIGINAL, CANONICAL, IN_DISTRIBUTION = "original", "original:canonical", "in-distribution"
HELD_OUT = "held-out"  # asks for every group
REVERSED, REVERSED_CANONICAL = "reversed", "reversed-canonical"  # what `check` adds to the first two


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
    change: CatalogChange | None = None
    rotate: int | None = None  # how many of the perturbations each sample meets


def select(
    dataset: Dataset,
    wanted: Sequence[str],
    split: str | None,
    limit: int | None,
    adapter: Canonicalize | None,
    change: CatalogChange | None = None,
    rotate: int | None = None,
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
    return Selection(dataset.location, split, limit, perturbations, change, rotate)


def _names(dataset: Dataset, wanted: Sequence[str]) -> list[str]:
    """A perturbation may be asked for by any line of the tables that it is part of."""
    configs = dataset.info.configs
    types = _types(dataset, list(configs))
    labels = {
        name: (name, types[name][0], *((config.group, HELD_OUT) if config.group else (IN_DISTRIBUTION,)))
        for name, config in configs.items()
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


class Rows:
    """The selected rows. A limit takes samples by hash, so that they come from every source."""

    def __init__(self, selection: Selection) -> None:
        self.dataset, self._split = Dataset(selection.folder), selection.split
        rows = Counter(
            row["sample_id"] for row in self.dataset.rows(selection.perturbations[0].name, self._split)
        )
        # With their places in the order, of which a lower limit keeps the first.
        self.samples = {sample: n for n, sample in enumerate(sorted(rows, key=_hash)[: selection.limit])}
        self._rotate, self._names = selection.rotate, [each.name for each in selection.perturbations]
        self.per_perturbation = sum(rows[sample] for sample in self.samples)
        names = (name for step in self.dataset.info.manifest["prepare"] for name in step)
        self._prepare = Counter(map(_plain_name, names))

    def of(self, perturbation: str) -> Iterator[Json]:
        return (
            row for row in self.dataset.rows(perturbation, self._split) if row["sample_id"] in self.samples
        )

    def meets(self, sample_id: str, perturbation: str) -> bool:
        """In a rotation, each sample takes the perturbations after those of the sample before."""
        if not self._rotate:
            return True
        first = self.samples[sample_id] * self._rotate
        return (self._names.index(perturbation) - first) % len(self._names) < self._rotate

    def unperturbed(self, perturbation: str) -> Iterator[tuple[str, Sample]]:
        """Each sample's id, and its unperturbed side."""
        rows = (row for row in self.of(perturbation) if row["variant"] == 0)
        return ((row["sample_id"], Pair.from_row(row).canonical) for row in rows)

    def is_skipped(self, row: Json) -> bool:
        """Whether one of the perturbation's own steps could not apply. `prepare` changes both sides alike."""
        is_unchanged = all(row[part] == row[f"perturbed_{part}"] for part in ("messages", "tools"))
        own = Counter(map(_plain_name, row["skipped"])) - self._prepare
        return bool(own or (row["skipped"] and is_unchanged))


def _plain_name(step: str) -> str:
    """The same for `my_steps.py:AddDecoy` and `add_decoy`."""
    return "".join(split_words(step.rpartition(":")[2]))


def _hash(value: object) -> str:
    return hashlib.sha256(dumps(value).encode()).hexdigest()


@dataclass(frozen=True)
class EvalRequest:
    """One reference turn under one interface. Its properties raise `CiprError` if the adapter refuses it."""

    perturbation: str
    sample_id: str
    variant: int
    turn: int
    sample: Sample  # as stored
    adapter: Adapter | None
    mode: Mode
    repeat: str = ""  # tells apart requests that are asked again on purpose
    baseline: str | None = None  # if it is perturbed: the name of its unperturbed side
    followup: Followup | None = None  # what is said next, once the reply has been found invalid
    client: str = "model"
    stale: Grade | None = None  # the best that a reply can get, where a changed catalog refuses the reference

    def __str__(self) -> str:
        return f"{self.perturbation}, {self.sample_id}"

    @functools.cached_property
    def shown(self) -> Sample:
        """What the model is shown. To read a choice, the reference's bare calls follow the history."""
        shown = self._exchange.request if self._exchange else as_sent(self._history)
        if more := self.followup:
            return shown.replace(messages=shown.messages + more.messages, tools=tuple(more.tools))
        return shown

    @functools.cached_property
    def key(self) -> str:
        """Made from the content, so that a response is used wherever it applies, and only there."""
        return hashlib.sha256(self.content()).hexdigest()[:32]

    def content(self) -> bytes:
        messages = (message.replace(weight=1) for message in self.shown.messages)
        parts = [self.repeat, write_messages(messages), write_tools(self.shown.tools)]
        return dumps(parts if self.constraints == Constraints() else [*parts, self.constraints]).encode()

    @functools.cached_property
    def constraints(self) -> Constraints:
        """A follow-up has its own."""
        return Constraints() if self.followup else Constraints.of(self.sample).at(self.sample, self.turn)

    def restore(self, reply: Message) -> Message:
        return self._exchange.restore(reply) if self._exchange else reply

    @property
    def with_roles(self) -> Sample:
        """What is shown, with each tool's role and place in the alignment."""
        tools = zip(self.shown.tools, self.sample.tools, strict=True)
        return self.shown.replace(tools=tuple(shown.replace(origin=own.origin) for shown, own in tools))

    @functools.cached_property
    def _exchange(self) -> Exchange | None:
        return self.adapter.adapt(self._history) if self.adapter else None

    @property
    def _history(self) -> Sample:
        index = self.sample.reference_index(self.turn)
        messages = self.sample.messages[:index]
        if self.mode == "choice":  # only the calls: the reference's reasoning and text would name the tool
            messages += (Message("assistant", calls=self.sample.messages[index].calls),)
        return self.sample.replace(messages=messages)


class Requests:
    """Those of a selection. Each unperturbed one comes once, before the first that is compared with it."""

    def __init__(self, selection: Selection, adapter: Canonicalize | None, mode: Mode) -> None:
        self.rows = Rows(selection)
        self.skipped: Counter[str] = Counter()  # rows of each perturbation, in the last iteration
        self._adapter, self._mode = Adapter(adapter) if adapter else None, mode
        is_canonical = {name: bool(c.canonicalize) for name, c in self.rows.dataset.info.configs.items()}
        self._perturbations = sorted(selection.perturbations, key=lambda each: is_canonical[each.name])
        # The real interface is asked even if nothing is compared with it: best from a config that kept it.
        self._has_original = any(each.baseline == ORIGINAL for each in selection.perturbations)
        self._original_from = min(is_canonical, key=is_canonical.__getitem__)
        self.total_rows = self.rows.per_perturbation * len(selection.perturbations)
        self.total_rows += 0 if self._has_original else len(self.rows.samples)

        self.replay = Replay(selection.change) if selection.change else None
        self._replayed = {
            name: ReplayedPerturbation(self.replay, self.rows.dataset, name, self.rows.of(name))
            for name in (each.name for each in selection.perturbations)
            if self.replay
        }

    def by_row(self) -> Iterator[list[EvalRequest]]:
        """A list for each of the `total_rows`, one sample after another."""
        yield from () if self._has_original else self.originals()
        seen: set[tuple[str, str]] = set()
        self.skipped.clear()
        for rows in zip(*(self.rows.of(each.name) for each in self._perturbations), strict=True):
            for each, row in zip(self._perturbations, rows, strict=True):
                pair, sample_id, requests = Pair.from_row(row), row["sample_id"], []
                if (each.baseline, sample_id) not in seen:
                    seen.add((each.baseline, sample_id))
                    requests += self._baseline(each, sample_id, pair.canonical)
                yield requests + self._perturbed(each, row, pair)

    def by_interface(self) -> Iterator[list[EvalRequest]]:
        """The same requests, one interface after another, so that a server can cache their prefixes."""
        yield from () if self._has_original else self.originals()
        seen: set[str] = set()
        for each in self._perturbations:
            if each.baseline not in seen:
                seen.add(each.baseline)
                yield from (self._baseline(each, *sample) for sample in self.rows.unperturbed(each.name))
            yield from (self._perturbed(each, row, Pair.from_row(row)) for row in self.rows.of(each.name))

    def originals(self) -> Iterator[list[EvalRequest]]:
        for sample_id, stored in self.rows.unperturbed(self._original_from):
            side, stale = self.replay.swapped(stored) if self.replay else (with_real_names(stored), [])
            yield self._turns(ORIGINAL, sample_id, 0, side, True, stale)

    def _baseline(self, perturbation: Perturbation, sample_id: str, stored: Sample) -> list[EvalRequest]:
        replayed = self._replayed.get(perturbation.name)
        side, stale = replayed.unperturbed(stored) if replayed else (stored, [])
        return self._turns(perturbation.baseline, sample_id, 0, side, perturbation.adapted, stale)

    def _perturbed(self, perturbation: Perturbation, row: Json, pair: Pair) -> list[EvalRequest]:
        name = perturbation.name
        if not self.rows.meets(row["sample_id"], name):
            return []
        if name in self._replayed:
            side, stale = self._replayed[name].perturbed(row, pair.canonical)
        else:
            side, stale = None if self.rows.is_skipped(row) else pair.perturbed, []
        if side is None:
            self.skipped[name] += 1
            return []
        own = self._turns(name, row["sample_id"], row["variant"], side, perturbation.adapted, stale)
        paired = own[: len(pair.canonical.reference_indices())]
        return [replace(request, baseline=perturbation.baseline) for request in paired]

    def unperturbed(self) -> list[EvalRequest]:
        first = self._perturbations[0]
        return [
            request
            for sample_id, side in self.rows.unperturbed(first.name)
            for request in self._turns(first.baseline, sample_id, 0, side, first.adapted)
        ]

    def _turns(
        self,
        name: str,
        sample_id: str,
        variant: int,
        side: Sample,
        adapted: bool,
        stale: Sequence[Grade | None] = (),
    ) -> list[EvalRequest]:
        adapter, refusals = self._adapter if adapted else None, dict(enumerate(stale))
        return [
            EvalRequest(name, sample_id, variant, turn, side, adapter, self._mode, stale=refusals.get(turn))
            for turn in range(len(side.reference_indices()))
        ]
