"""`summary.json`: a run's figures."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec import Struct

from ..core.errors import CiprError
from ..core.grading import FAILURES, Failure, Grade
from ..support.console import counted
from .completion import Incomplete, shortfall
from .folder import NOT_ASKED, RunInfo
from .layout import MEAN, TURNS, Level, Line, lines
from .recovery import Recovery, recoveries
from .results import Result
from .statistics import Estimate, difference, mean, proportion


class Measures(Struct, frozen=True, kw_only=True):
    """One line of a table. Shares run from 0 to 1, and None stands where a measure does not apply."""

    level: Level
    name: str
    order: str | None
    turns: int
    errors: int  # further turns, which lack an answer on either side
    accuracy: Estimate | None
    baseline: Estimate | None  # the accuracy on the unperturbed side of the same turns
    drop: Estimate | None
    same_tool: Estimate | None
    same_arguments: Estimate | None
    call_rate: Estimate | None
    tool_selection: Estimate | None
    parameter_identification: Estimate | None
    twin_mass: Estimate | None
    kl: Estimate | None
    failures: dict[Failure, int]


class Health(Struct, frozen=True):
    """What happened apart from right and wrong answers, counted in turns."""

    turns: int
    errors: dict[str, int]
    cut_off: int
    served_by: dict[str, int]
    followup_errors: dict[str, int] = {}

    @classmethod
    def of(cls, results: list[Result]) -> "Health":
        return cls(
            len(results),
            dict(Counter(result.error for result in results if result.error).most_common()),
            sum(result.cut_off for result in results),
            dict(Counter(result.served_by for result in results if result.served_by).most_common()),
            dict(Counter(result.followup_error for result in results if result.followup_error).most_common()),
        )

    def check_answered(self, stopped: CiprError | None = None) -> None:
        if sum(self.errors.values()) == self.turns:
            raise stopped or CiprError(f"no question was answered: {next(iter(self.errors))}")

    def shortfall(self, run: RunInfo, result: object) -> Incomplete | None:
        """What a local model cannot take, such as a prompt beyond its context, is no failure of the run."""
        errors = Counter(self.errors) + Counter(self.followup_errors)
        return shortfall(
            errors if run.endpoint else {NOT_ASKED: errors[NOT_ASKED]}, self.turns, "turn", result
        )

    def warnings(self) -> Iterator[str]:
        if errors := sum(self.errors.values()):
            causes = "; ".join(f"{n:,}: {cause}" for cause, n in list(self.errors.items())[:3])
            yield (
                f"{errors:,} of {counted(self.turns, 'turn')} have no answer, and are in no figure "
                f"({causes}). Resuming the run asks them again."
            )
        if self.cut_off:
            yield f"{self.cut_off:,} of {counted(self.turns, 'turn')} were cut off at the length limit."
        if len(self.served_by) > 1:
            identities = "; ".join(f"{name} ({n:,})" for name, n in self.served_by.items())
            yield f"The served model's identity changed during the run: {identities}."


class Summary(Struct, frozen=True, kw_only=True):
    format_version: int  # the run's
    run: RunInfo
    health: Health
    skipped: dict[str, int]  # rows of each perturbation whose step could not apply
    gap: dict[str, Estimate]  # for each kind of turn: the drop of the held-out mean
    measures: dict[str, list[Measures]]  # for each kind of turn
    repair: dict[str, list[Recovery]] = {}  # for each kind of turn

    def warnings(self) -> Iterator[str]:
        yield from self.health.warnings()
        yield from self.run.warnings()
        if errors := self.health.followup_errors:
            yield (
                f"A repair or retry got no answer in {counted(sum(errors.values()), 'turn')}, where the "
                f"first reply stands ({next(iter(errors))}). Resuming the run asks again."
            )
        if self.run.trained_on:
            yield f"The model was trained on {self.run.trained_on:,} of these samples."

    def __str__(self) -> str:
        from .tables import summary_text

        return summary_text(self)


def summarize(info: RunInfo, results: list[Result], skipped: Mapping[str, int]) -> Summary:
    measures, repair = {}, {}
    for call_expected, kind in TURNS.items():
        rows: dict[str, list[Result]] = {}
        for result in results:
            if result.call_expected == call_expected:
                rows.setdefault(result.perturbation, []).append(result)
        has_stages = call_expected and info.asking.mode == "generate"
        found = (_measure(line, rows, has_stages) for line in lines(info.selection.perturbations))
        if rows:
            measures[kind] = [each for each in found if each.turns or each.errors]
        if rows and info.repair:
            repair[kind] = list(recoveries(lines(info.selection.perturbations), rows))
    gaps = {kind: m.drop for kind, own in measures.items() for m in own if m.name == MEAN and m.drop}
    health = Health.of(results)
    return Summary(
        format_version=info.format_version,
        run=info,
        health=health,
        skipped=dict(skipped),
        gap=gaps,
        measures=measures,
        repair=repair,
    )


def _measure(line: Line, rows: Mapping[str, list[Result]], has_stages: bool) -> Measures:
    everything = [[row for name in names for row in rows.get(name, ())] for names in line.parts]
    parts = [[row for row in part if row.is_scored] for part in everything]

    def estimate(kind: Callable[..., Estimate], value: Callable[[Result], float | None]) -> Estimate | None:
        observed = ([(row.sample_id, v) for row in part if (v := value(row)) is not None] for part in parts)
        return kind(*filled) if (filled := list(filter(None, observed))) else None

    def stage(last_check: Failure) -> Estimate | None:
        return estimate(proportion, lambda row: Grade(row.failure).passed(last_check)) if has_stages else None

    turns = sum(map(len, parts))
    return Measures(
        level=line.level,
        name=line.name,
        order=line.order,
        turns=turns,
        errors=sum(map(len, everything)) - turns,
        accuracy=estimate(proportion, lambda row: row.correct),
        baseline=estimate(proportion, lambda row: row.baseline_correct),
        drop=estimate(difference, lambda row: row.drop),
        same_tool=estimate(proportion, lambda row: row.same_tool),
        same_arguments=estimate(proportion, lambda row: row.same_arguments),
        call_rate=estimate(proportion, lambda row: row.called),
        tool_selection=stage("wrong_tool"),
        parameter_identification=stage("extra_argument"),
        twin_mass=estimate(mean, lambda row: row.twin_mass),
        kl=estimate(mean, lambda row: row.kl),
        failures=count_failures(row for part in parts for row in part),
    )


def count_failures(results: Iterable[Result]) -> dict[Failure, int]:
    counts = Counter(result.failure for result in results)
    return {failure: counts[failure] for failure in FAILURES if counts[failure]}
