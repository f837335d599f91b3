"""The same requests under a changed catalog: `--tools` and `--rename`.

The dataset stays as it is, so that `compare` pairs the runs. Its rows are changed as they are read.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import xxhash
from msgspec import Struct

from ..core.conformance import UNDECLARED, violations
from ..core.errors import CiprError, suggest
from ..core.grading import Grade
from ..core.jsontext import Json, dumps
from ..core.linking import anchor, as_sent
from ..core.pairs import Pair
from ..core.protocols.chat_completions import read_sample, write_tools
from ..core.records import ArgumentPath, Call, Origin, Sample, Tool
from ..core.renaming import rename, with_real_names
from ..core.schema import declared
from ..pipeline.readers.inputs import load_catalog
from ..pipeline.store import Dataset
from ..transforms import STEPS, Context, Step, perturb
from .constraints import CONSTRAINTS, Constraints


class CatalogChange(Struct, frozen=True):
    tools: list[Json]  # the whole new catalog
    renames: dict[str, str] = {}

    @classmethod
    def read(cls, path: str, renames: Sequence[str]) -> "CatalogChange":
        tools, followed = load_catalog(path, Path()), dict[str, str]()
        names = [tool.name for tool in tools]
        names += dict.fromkeys(path[-1] for tool in tools for path in declared(tool.parameters))
        for given in renames:
            old, _, new = map(str.strip, given.partition("="))
            new = new if new in names else new.rpartition(".")[2]  # as in tool.old=tool.new
            if not (old and new):
                raise CiprError(f"--rename {given}: write it as OLD=NEW, or as TOOL.OLD=NEW for an argument")
            if new not in names:
                raise CiprError(
                    f"--rename {given}: {path} has no tool or argument {new!r}. {suggest(new, names)}"
                )
            if followed.setdefault(old, new) != new:
                raise CiprError(f"--rename gives {old!r} two new names")
        return cls(write_tools(tools), followed)


class Replay:
    def __init__(self, change: CatalogChange) -> None:
        listed = read_sample({"messages": [], "tools": change.tools}).tools
        self.tools = tuple(tool.replace(origin=Origin()) for tool in listed)
        self._tools = {tool.name: tool for tool in self.tools}
        self._renames = change.renames
        self._labels: dict[str, dict[ArgumentPath, str]] = {}
        self.unused = set(change.renames)  # renames that no sample so far has needed
        self.removed: set[str] = set()  # tools that the samples so far offered, and the catalog lacks

    def swapped(self, side: Sample) -> tuple[Sample, list[Grade | None]]:
        """An unperturbed side with the new catalog, in real names, and why that refuses each reference."""
        side = with_real_names(side)
        stand_ins = tuple(Tool(name, "", {}) for name in sorted(side.undeclared_names()))
        old = anchor(side.replace(tools=side.tools + stand_ins))
        names = [self._new_name(tool.name) for tool in old.tools]
        self.removed.update(name for name in names[: len(side.tools)] if name not in self._tools)
        old = rename(old, names, [self._new_arguments(tool.name) for tool in old.tools])

        answers = old.answers and old.answers.replace(
            alternatives=tuple(map(_unlinked, old.answers.alternatives)), types=_unlinked(old.answers.types)
        )
        new = as_sent(old.replace(tools=self.tools))
        if CONSTRAINTS in new.meta:
            new = new.replace(meta=new.meta | Constraints.of(new).renamed(self._new_name).as_meta())
        turns = range(len(old.reference_indices()))
        return anchor(new.replace(answers=answers)), [self._refusal(old, turn) for turn in turns]

    def _new_name(self, name: str) -> str:
        if self._renames.get(name) not in self._tools:
            return name
        self.unused.discard(name)
        return self._renames[name]

    def _new_arguments(self, name: str) -> dict[ArgumentPath, str]:
        """By their old paths, which are worked out from the new schema: a log may have no old one."""
        if name not in self._labels:
            tool = self._tools.get(self._new_name(name))
            paths = declared(tool.parameters) if tool else []
            was: dict[ArgumentPath, ArgumentPath] = {(): ()}
            for path in sorted(paths, key=len):
                parent = was.get(path[:-1], path[:-1])
                was[path] = (*parent, self._old_key(name, parent, path, paths))
            self._labels[name] = {old: new[-1] for new, old in was.items() if new and old[-1] != new[-1]}
        return self._labels[name]

    def _old_key(self, name: str, parent: ArgumentPath, path: ArgumentPath, paths: list[ArgumentPath]) -> str:
        scopes = {
            ".".join((tool, *keys)) for tool in (name, self._new_name(name)) for keys in (parent, path[:-1])
        }
        for old in (old for old, new in self._renames.items() if new == path[-1]):
            scope, _, key = old.rpartition(".")
            # A bare name leaves alone the tools that still have an argument of that name.
            is_gone = (*path[:-1], key) not in paths or key in self._renames.values()
            if scope in scopes or (not scope and is_gone):
                self.unused.discard(old)
                return key
        return path[-1]

    def _refusal(self, old: Sample, turn: int) -> Grade | None:
        """Faults that a reference had under its own schema are not the new catalog's doing."""
        schemas = {target: tool.parameters for target, tool in old.targets().items()}
        for call in old.messages[old.reference_index(turn)].calls:
            if call.name not in self._tools:
                return Grade("unknown_tool", f"{call.name} is not in the catalog")
            before, after = schemas[call.target], self._tools[call.name].parameters
            lost = set(declared(before)) - set(declared(after))
            faults = violations(call.arguments, after) - violations(call.arguments, before)
            faults |= {UNDECLARED for key in call.arguments if (key,) in lost}
            if faults:
                return Grade("wrong_value", f"in the catalog, calls to {call.name} have {min(faults)}")
        return None


def _unlinked(calls: Iterable[Call]) -> tuple[Call, ...]:
    return tuple(call.replace(target=None) for call in calls)


class ReplayedPerturbation:
    """Its steps, run again on the new catalog with the build's own seeds."""

    def __init__(self, replay: Replay, dataset: Dataset, name: str, rows: Iterable[Json]) -> None:
        self._replay, self._name, self._seed = replay, name, dataset.info.manifest["seed"]
        self._canonicalize = dataset.config(name).canonicalize
        self._steps = list(_steps(dataset, name))
        self._context = Context(random.Random(), _donors(rows) + replay.tools)

    def unperturbed(self, side: Sample) -> tuple[Sample, list[Grade | None]]:
        real, stale = self._replay.swapped(side)
        return self._canonicalize.apply(real) if self._canonicalize else real, stale

    def perturbed(self, row: Json, stored: Sample) -> tuple[Sample | None, list[Grade | None]]:
        """None if a step cannot apply."""
        side, stale = self.unperturbed(stored)
        key = f"{self._seed} {self._name} {row['variant']} {row['sample_id']}"
        self._context.rng.seed(xxhash.xxh3_64_intdigest(key.encode()))
        perturbed, skipped = perturb(side, self._steps, self._context)
        return None if skipped else perturbed, stale


def _steps(dataset: Dataset, name: str) -> Iterator[Step]:
    for written in dataset.info.recorded_manifest().perturbations[name].steps:
        ((step, options),) = written.items()
        if step not in STEPS:
            raise CiprError(
                f"--tools cannot repeat your own step {step} in {name!r}, as stored code is never run: "
                "choose others with --perturbation"
            )
        yield msgspec.convert(options, STEPS[step])


def _donors(rows: Iterable[Json]) -> tuple[Tool, ...]:
    """The build's are not stored. These are the tools that it borrowed for these rows."""
    added = (
        tool.replace(origin=Origin())
        for row in rows
        if any(entry["role"] == "distractor" for entry in row["alignment"])
        for tool in Pair.from_row(row).perturbed.tools
        if tool.origin.role == "distractor"
    )
    return tuple({dumps([tool.description, tool.parameters]): tool for tool in added}.values())
