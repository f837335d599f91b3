"""A run, from top to bottom: prepare, ask what has no output yet, then grade and report."""

from pathlib import Path

from msgspec import structs

from ..core.errors import CiprError
from ..pipeline.store import Dataset
from ..support.console import progress
from ..support.storage import json_bytes
from .asking import ask
from .completion import store
from .flips import Flips
from .folder import REPORT, RESULTS, RUN, SUMMARY, Journal, RunInfo, open_run, place_of
from .followups import after_repair, ask_followups
from .preparation import Agent, prepare
from .report import report_page
from .results import Result, compared, has_fewer_answers, parquet_bytes, result_of
from .selection import select
from .settings import Evaluation, checked
from .summary import Summary, summarize
from .trials import Trials
from .verdicts import Verdict, judge


def evaluate(settings: Evaluation, agent: Agent | None = None) -> Summary:
    """Evaluate a model, or resume doing so. An `agent`, from a request to its reply, stands in for it."""
    settings = checked(settings)
    folder = Path(settings.out)
    info, trials, respondent = prepare(settings, "run", agent)
    with open_run(folder, info, settings.reuse) as (info, journal):
        stopped = ask(
            respondent,
            journal,
            lambda advance: (trial.question for trial in trials.each(advance)),
            trials.total_rows,
        )
        if info.repair and not stopped:
            stopped = ask_followups(respondent, journal, trials)
        return _grade(folder, info, trials, journal, stopped)


def regrade(run: str | Path, data: str | Path | None = None) -> Summary:
    """Grade a run's outputs again, without the model. `data` is its dataset, if that has moved."""
    folder = Path(run)
    info = RunInfo.read(folder)
    if info.command != "run":
        raise CiprError(f"{folder} holds an audit: its own command grades it again, and asks nothing twice")
    old, adapter = info.selection, info.asking.canonicalize
    names = [each.name for each in old.perturbations]
    dataset = Dataset(data) if data else info.dataset(folder)
    selection = select(dataset, names, old.split, old.limit, adapter)
    if not info.has_real_original:  # it keeps its lines, since it has no outputs for others
        baselines = {each.name: each.baseline for each in old.perturbations}
        kept = [
            structs.replace(p, baseline=baselines.get(p.name, p.baseline)) for p in selection.perturbations
        ]
        selection = structs.replace(selection, perturbations=kept)
    trials = Trials(selection, adapter, info.asking.mode)
    place = place_of(dataset, folder) if data else old.folder
    info = structs.replace(info, selection=structs.replace(selection, folder=place))
    with open_run(folder, info, reuse=True) as (info, journal):
        return _grade(folder, info, trials, journal)


def _grade(
    folder: Path, info: RunInfo, trials: Trials, journal: Journal, stopped: CiprError | None = None
) -> Summary:
    """`stopped` is what ended the asking early. It is raised once the answers so far are stored."""
    results: list[Result] = []
    unperturbed: dict[tuple[str, str, int], Verdict] = {}
    flips = Flips(len(info.selection.perturbations))
    with progress("Grading", trials.total_rows) as advance:
        for question, baseline in trials.each(advance):
            verdict = judge(question, journal[question])
            result = result_of(question, verdict)
            if info.repair and verdict.grade:
                verdict, result = after_repair(question, verdict, journal)
            if baseline:
                before = unperturbed[baseline.perturbation, baseline.sample_id, baseline.turn]
                result = compared(result, verdict, baseline.perturbation, before)
                flips.consider((baseline, before), (question, verdict))
            else:
                unperturbed[question.perturbation, question.sample_id, question.turn] = verdict
            results.append(result)
    summary = summarize(info, results, trials.skipped)
    summary.health.check_answered(stopped)
    files = {
        RUN: json_bytes(info),
        RESULTS: parquet_bytes(results),
        SUMMARY: json_bytes(summary),
        REPORT: report_page(summary, flips).encode(),
    }
    failure = stopped or summary.health.shortfall(info, summary)
    store(folder, files, failure, has_fewer_answers(results, folder))
    return summary
