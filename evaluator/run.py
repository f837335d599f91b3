"""A run, from top to bottom: prepare, ask what has no output yet, then grade and report."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import structs

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps, expect
from ..core.notations import NOTATIONS
from ..core.protocols.chat_completions import write_messages
from ..core.records import Message, Sample
from ..pipeline.store import Dataset
from ..serving.credentials import api_key
from ..serving.endpoint import without_secrets
from ..serving.settings import notation_line
from ..support.console import counted, logger, progress
from ..support.imports import require_extra
from ..support.model_info import (
    FILE,
    SAMPLES,
    ModelInfo,
    TrainedSamples,
    resolve_notation,
    resolve_thinking,
)
from ..support.storage import json_bytes, sha256
from ..transforms import Canonicalize
from .asking import ask
from .clients import Client, EndpointClient, EvalResponse, GenerationSettings
from .repair import after_repair, ask_followups
from .report import Flips, report_page
from .requests import EvalRequest, Rows, Trials, select
from .scoring import Result, Verdict, compared, has_fewer_answers, judge, parquet_bytes, result_of
from .settings import Evaluation, checked
from .store import (
    REPORT,
    RESULTS,
    RUN,
    SUMMARY,
    ResponseCache,
    RunInfo,
    open_run,
    place_of,
    store,
    stored_asking,
)
from .summary import Summary, summarize

Agent = Callable[[Sample], Message]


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
    folder: Path, info: RunInfo, trials: Trials, journal: ResponseCache, stopped: CiprError | None = None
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


_SERVED_FILES = (".safetensors", ".bin", ".gguf", ".json", ".jinja")


class ResolvedSettings(NamedTuple):
    info: RunInfo
    trials: Trials
    respondent: Client


def prepare(
    settings: Evaluation, command: Literal["run", "audit"], agent: Agent | None, stored: str = RUN
) -> ResolvedSettings:
    """`stored` is the file in which the folder keeps its settings."""
    if agent and (settings.endpoint or settings.mode == "choice"):
        raise CiprError("an agent answers by itself: leave out `endpoint` and `mode`")
    if settings.repair and command != "run":
        raise CiprError("only `cipr-eval run` takes --repair")
    dataset, is_local = Dataset(settings.data), not (agent or settings.endpoint)
    if is_local:
        require_extra("train", "a local model")
    trained = _model_info(settings, is_local)
    adapter = _adapter_options(settings, dataset, trained)
    selection = select(dataset, settings.perturbation, settings.split, settings.limit, adapter)
    trials = Trials(selection, adapter, settings.mode)

    endpoint = settings.endpoint and without_secrets(settings.endpoint)
    extra_body = expect(settings.extra_body or {}, dict, "--extra-body")
    asking = _asking(settings, adapter, trained, extra_body)
    samples = counted(len(trials.rows.samples), "sample")
    names = f"canonical names {dumps(adapter)}" if adapter else "names as stored"
    logger.info(f"Evaluating {samples} of the split {selection.split!r}, with {names}.")
    respondent: Client
    if agent:
        respondent = _AgentClient(agent)
    elif settings.endpoint:
        key = api_key(settings.endpoint, settings.api_key_env, "--api-key-env")
        respondent = EndpointClient(settings.endpoint, key, extra_body, asking, settings)
        logger.info(notation_line(NOTATIONS.get(asking.notation), asking.thinking))
    else:
        from ..policy.model import identify
        from .local import LocalClient, choose_precision

        # Under `auto`, a run goes on in its own precision, whatever this machine would take.
        earlier = stored_asking(Path(settings.out) / stored) if settings.precision == "auto" else None
        asking = structs.replace(
            asking,
            weights=identify(settings.model),
            thinking=bool(asking.thinking),
            precision=(earlier and earlier.precision) or choose_precision(settings.precision),
            seed=settings.seed if asking.temperature else None,
        )
        respondent = LocalClient(asking, settings.batch_size)

    folder = Path(settings.model_dir or settings.model)
    info = RunInfo(
        command=command,
        asking=asking,
        endpoint=endpoint,
        served_weights=None if is_local else _served_weights(folder),
        selection=structs.replace(selection, folder=place_of(dataset, Path(settings.out))),
        trained_on=_trained_on(trained, folder, trials.rows, selection.perturbations[0].name),
        repair=settings.repair,
    )
    if info.trained_on:
        logger.warning(f"the model was trained on {info.trained_on:,} of these samples")
    return ResolvedSettings(info, trials, respondent)


def _asking(
    settings: Evaluation, adapter: Canonicalize | None, trained: ModelInfo | None, extra_body: Json
) -> GenerationSettings:
    generates = settings.mode == "generate"
    return GenerationSettings(
        model=settings.model,
        mode=settings.mode,
        canonicalize=adapter,
        notation=resolve_notation(settings.notation, trained),
        thinking=resolve_thinking(settings.thinking, trained),
        one_system_message=bool(settings.endpoint and trained and trained.one_system_message),
        max_new_tokens=settings.max_new_tokens if generates else 1,
        temperature=settings.temperature if generates else 0,
        extra_body=extra_body,
    )


class _AgentClient:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def answer(self, questions: Iterable[EvalRequest]) -> Iterator[tuple[EvalRequest, EvalResponse]]:
        for question in questions:
            reply = self._agent(question.shown)
            if not isinstance(reply, Message):
                raise CiprError(f"the agent returned {type(reply).__name__}, not a cipr.core.Message")
            yield question, EvalResponse.parsed(dumps(write_messages([reply])[0]), reply.replace, question)


def _model_info(settings: Evaluation, is_local: bool) -> ModelInfo | None:
    if settings.model_dir:
        return ModelInfo.require(settings.model_dir)
    if is_local:
        from ..policy.model import model_info

        return model_info(settings.model)
    return ModelInfo.read(Path(settings.model))  # servers often know a model by its folder


def _served_weights(folder: Path) -> str | None:
    """A change in these files shows that the model is another. Their staying the same shows nothing."""
    files = {
        path.name: sha256(path)
        for path in sorted(folder.glob("*"))
        if path.suffix in _SERVED_FILES and path.is_file()
    }
    return hashlib.sha256(dumps(files).encode()).hexdigest()[:16] if files else None


def _adapter_options(
    settings: Evaluation, dataset: Dataset, trained: ModelInfo | None
) -> Canonicalize | None:
    """The model's own, so that it sees what it was trained on; else the manifest's; else the defaults."""
    own = trained.canonicalize if trained else None
    if settings.names == "stored" or (settings.names == "auto" and not own):
        return None
    written = dataset.info.manifest["canonicalize"]
    of_data = msgspec.convert(written, Canonicalize) if written else None
    if own and of_data and own != of_data:
        logger.warning(f"the manifest canonicalizes with {dumps(of_data)}, but the model's {FILE} holds")
    return own or of_data or Canonicalize()


def _trained_on(trained: ModelInfo | None, folder: Path, rows: Rows, perturbation: str) -> int:
    if not trained:
        return 0
    listed = TrainedSamples.read(folder)
    seen = set(listed.fingerprints) if listed else _of_its_dataset(trained, rows.dataset)
    if seen is None:
        logger.warning(f"cannot tell whether the model was trained on these samples: it has no {SAMPLES}")
        return 0
    own = (row for row in rows.of(perturbation) if row["variant"] == 0)
    return sum(not seen.isdisjoint(rows.dataset.fingerprints(row)) for row in own)


def _of_its_dataset(trained: ModelInfo, given: Dataset) -> set[str] | None:
    """The fingerprints of the split that it was trained on, if that dataset is still to be had."""
    with contextlib.suppress(CiprError, KeyError, OSError):
        dataset = given if given.hash == trained.dataset_hash else Dataset(trained.recipe["data"])
        if dataset.hash == trained.dataset_hash:
            rows = dataset.rows(next(iter(dataset.info.configs)), trained.recipe["split"])
            return {mark for row in rows if row["variant"] == 0 for mark in dataset.fingerprints(row)}
    return None
