"""Runs side by side, on the turns that all of them answered."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ..core.errors import CiprError
from ..support.console import counted
from ..support.tables import Table
from .folder import RunInfo
from .layout import TURNS, Level, Line, lines
from .results import Result, read_results
from .selection import Perturbation
from .statistics import Estimate, Observations, difference, mcnemar, proportion
from .tables import LEGEND, TITLES, percent, words

Key = tuple[str, str, int, int]  # perturbation, sample, variant and turn
Run = dict[Key, Result]


class Score(Struct, frozen=True):
    accuracy: Estimate
    runs: list[float]  # each pooled run's own accuracy
    same_tool: Estimate | None
    # Against the first arm.
    difference: Estimate | None = None
    gains: int | None = None
    losses: int | None = None
    p_value: float | None = None


class Row(Struct, frozen=True):
    level: Level
    name: str
    order: str | None
    turns: int
    scores: dict[str, Score]


class Comparison(Struct, frozen=True):
    arms: dict[str, list[str]]
    left_out: int  # turns that some run lacks, or has no answer for
    rows: dict[str, list[Row]]  # for each kind of turn

    def __str__(self) -> str:
        first, *_ = self.arms
        notes = [
            LEGEND,
            f"Differences are from {first}. Each p is from an exact McNemar test, and is not corrected.",
        ]
        if any(len(runs) > 1 for runs in self.arms.values()):
            notes.append("Intervals cover the choice of samples. The range shows how pooled runs differ.")
        if self.left_out:
            notes.append(f"Left out, as not every run has an answer: {counted(self.left_out, 'turn')}.")
        tables = (
            Table.of(TITLES[kind] + suffix, records)
            for kind, rows in self.rows.items()
            for level, suffix in (
                ("overview", ""),
                ("type", ", by type"),
                ("order", ", by the order of the tools"),
            )
            if (records := [record for row in rows if row.level == level for record in _records(row)])
        )
        return "\n\n".join([*map(str, tables), "\n".join(notes)])


def compare(arms: Mapping[str, Sequence[str | Path] | str | Path]) -> Comparison:
    """Compare each arm with the first. An arm is a run's folder, or several to pool, such as one per seed."""
    folders = {
        arm: list(map(Path, [runs] if isinstance(runs, str | Path) else runs)) for arm, runs in arms.items()
    }
    if not (folders and all(folders.values())):
        raise CiprError("there is nothing to compare: every arm needs a run")
    perturbations = _shared_perturbations(
        {folder: RunInfo.read(folder) for own in folders.values() for folder in own}
    )
    runs = {arm: [_by_key(read_results(folder)) for folder in own] for arm, own in folders.items()}
    everyone = [run for own in runs.values() for run in own]
    shared = [
        key for key in everyone[0] if all(key in run and run[key].correct is not None for run in everyone)
    ]
    if not shared:
        raise CiprError("no turn was answered in all of these runs")

    rows = {}
    for call_expected, kind in TURNS.items():
        keys: dict[str, list[Key]] = {}
        for key in (key for key in shared if everyone[0][key].call_expected == call_expected):
            keys.setdefault(key[0], []).append(key)
        if found := [row for line in lines(perturbations) if (row := _row(line, keys, runs))]:
            rows[kind] = found
    names = {name for each in perturbations for name in (each.name, each.baseline)}
    left_out = len(set[Key]().union(*everyone)) - sum(key[0] in names for key in shared)
    return Comparison({arm: list(map(str, own)) for arm, own in folders.items()}, left_out, rows)


def _shared_perturbations(infos: Mapping[Path, RunInfo]) -> list[Perturbation]:
    (first, model), *_ = infos.items()
    shared = model.selection.perturbations
    for folder, info in infos.items():
        if info.command != "run":
            raise CiprError(f"{folder} holds an audit, not a run")
        if info.asking.mode != model.asking.mode:
            raise CiprError(f"{first} and {folder} differ in --mode, and so in what counts as right")
        hashes = {each.name: each.hash for each in info.selection.perturbations}
        shared = [each for each in shared if each.name in hashes]
        for each in (each for each in shared if each.hash != hashes[each.name]):
            raise CiprError(
                f"{first} and {folder} differ in the rows of {each.name!r}: use one dataset and split"
            )
    if not shared:
        raise CiprError("these runs have no perturbation in common")
    return shared


def _by_key(results: list[Result]) -> Run:
    return {(each.perturbation, each.sample_id, each.variant, each.turn): each for each in results}


def _row(line: Line, keys: Mapping[str, list[Key]], arms: Mapping[str, list[Run]]) -> Row | None:
    parts = list(
        filter(None, ([key for name in names for key in keys.get(name, ())] for names in line.parts))
    )
    if not parts:
        return None

    def observed(runs: list[Run], measure: str) -> list[Observations]:
        """Each turn's mean over the runs."""
        values = ([(key[1], [getattr(run[key], measure) for run in runs]) for key in part] for part in parts)
        means = ([(id_, sum(own) / len(own)) for id_, own in part if None not in own] for part in values)
        return list(filter(None, means))

    scores: dict[str, Score] = {}
    first = observed(next(iter(arms.values())), "correct")
    for arm, runs in arms.items():
        correct, agreeing = observed(runs, "correct"), observed(runs, "same_tool")
        own = [
            statistics.fmean(statistics.fmean(bool(run[key].correct) for key in part) for part in parts)
            for run in runs
        ]
        changes = [
            [(id_, new - old) for (id_, new), (_, old) in zip(*sides, strict=True)]
            for sides in zip(correct, first, strict=True)
        ]
        tests = (difference(*changes), *mcnemar(*changes)) if scores else ()
        scores[arm] = Score(proportion(*correct), own, proportion(*agreeing) if agreeing else None, *tests)
    return Row(line.level, line.name, line.order, sum(map(len, parts)), scores)


def _records(row: Row) -> Iterator[dict[str, str]]:
    heading = {
        "interface": row.name + (f", {words(row.order)}" if row.order else ""),
        "turns": f"{row.turns:,}",
    }
    for arm, score in row.scores.items():
        is_pooled = len(score.runs) > 1
        yield heading | {
            "arm": arm,
            "accuracy": percent(score.accuracy),
            "range": f"{100 * min(score.runs):.1f} to {100 * max(score.runs):.1f}" if is_pooled else "",
            "same tool": percent(score.same_tool, interval=False),
            "difference": percent(score.difference),
            "gains/losses": f"{score.gains}/{score.losses}" if score.difference else "",
            "p": "" if score.p_value is None else f"{score.p_value:.2g}",
        }
        heading = dict.fromkeys(heading, "")
