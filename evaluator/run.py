"""A run, from top to bottom: resolve the settings, ask what has no response yet, then grade and report."""

import contextlib
import hashlib
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from msgspec import structs

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps, expect, loads
from ..core.notations import NOTATIONS
from ..pipeline.store import Dataset
from ..serving.settings import notation_line
from ..support.apis import api_key, without_secrets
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
from ..support.scheduler import OverBudget, Scheduler
from ..support.storage import json_bytes, sha256
from ..transforms import Canonicalize
from .clients import Agent, AgentClient, Client, EndpointClient, GenerationSettings, Job
from .cost import Cost, Spending, cost_of
from .findings.evidence import Evidence
from .repair import after_repair, follow_up
from .replay import CatalogChange
from .report import Flips, report_page
from .requests import EvalRequest, Requests, Rows, Selection, select
from .scoring import Verdict, compared, result_of, score
from .settings import Evaluation
from .store import (
    FINDINGS,
    MODEL_WRITTEN,
    REPORT,
    RUN,
    SUMMARY,
    Provenance,
    ResponseCache,
    Result,
    RunInfo,
    location_of,
    open_run,
    preview_run,
    save_run,
    stored_generation,
)
from .summary import Summary, summarize

_SERVED_FILES = (".safetensors", ".bin", ".gguf", ".json", ".jinja")


def evaluate(settings: Evaluation, agent: Agent | None = None) -> Summary:
    """Evaluate a model, or resume doing so.

    An `agent` stands in for the model: a plain or async function from a request to its reply.
    """
    settings = settings.checked()
    return execute(settings, resolve(settings, "run", agent), Spending(settings.max_requests))


def estimate(settings: Evaluation, agent: Agent | None = None) -> Cost:
    """What `evaluate` would send. Nothing is sent or written."""
    settings = settings.checked()
    info, requests, _ = resolve(settings, "run", agent)
    return cost_of(requests, preview_run(Path(settings.out), info, settings.reuse), settings)


def execute(settings: Evaluation, resolved: "ResolvedSettings", spending: Spending) -> Summary:
    folder = Path(settings.out)
    with open_run(folder, resolved.info, settings.reuse) as (info, cache):
        cost = cost_of(resolved.requests, cache, settings)
        logger.info(str(cost))
        resolved = resolved._replace(info=info)
        if cost.left_out:
            resolved = reselect(resolved, settings, resolved.requests.rows.dataset, cost.samples)
        info, requests, client = resolved
        rows = requests.by_row() if client.batched else requests.by_interface()
        jobs, stopped = (ask(row, info.repair) for row in rows), None
        try:
            with spending.reported(cache):
                scheduler = Scheduler({"model": client}, cache, cache.has_answers, spending)
                scheduler.run("Asking", jobs, cost.requests, "requests")
        except OverBudget as reached:  # by retries or repairs. Whether too much is missing is judged as ever.
            logger.warning(str(reached))
        except CiprError as error:
            stopped = error
        return _grade(folder, info, requests, cache, stopped)


def ask(requests: list[EvalRequest], repair: bool = False) -> Job[None]:
    responses = yield requests
    for request, response in zip(requests, responses, strict=True):
        if repair and not response.error:
            yield from follow_up(request, response)


def regrade(run: str | Path, data: str | Path | None = None) -> Summary:
    """Grade a run's outputs again, without the model. `data` is its dataset, if that has moved."""
    folder = Path(run)
    info = RunInfo.read(folder)
    if info.command != "run":
        raise CiprError(f"{folder} holds an audit: its own command grades it again, and asks nothing twice")
    old, adapter = info.selection, info.asking.canonicalize
    dataset = Dataset(data) if data else info.dataset(folder)
    selection = _selected_again(info, dataset, old.limit)
    if not info.has_real_original:  # it keeps its lines, since it has no outputs for others
        baselines = {each.name: each.baseline for each in old.perturbations}
        kept = [
            structs.replace(p, baseline=baselines.get(p.name, p.baseline)) for p in selection.perturbations
        ]
        selection = structs.replace(selection, perturbations=kept)
    requests = Requests(selection, adapter, info.asking.mode)
    place = location_of(dataset, folder) if data else old.folder
    info = structs.replace(
        info, selection=structs.replace(selection, folder=place), outdated=_outdated(requests)
    )
    with open_run(folder, info, reuse=True) as (info, cache):
        return _grade(folder, info, requests, cache)


def _grade(
    folder: Path, info: RunInfo, requests: Requests, cache: ResponseCache, stopped: CiprError | None = None
) -> Summary:
    """`stopped` is what ended the asking early. It is raised once the answers so far are stored."""
    results: list[Result] = []
    unperturbed: dict[tuple[str, str, int], Verdict] = {}
    flips, evidence = Flips(len(info.selection.perturbations)), Evidence()
    with progress("Grading", requests.total_rows) as advance:
        for row in requests.by_row():
            for request in row:
                verdict = score(request, cache[request])
                repairs = info.repair and verdict.grade
                verdict, result = after_repair(verdict, cache) if repairs else (verdict, result_of(verdict))
                if request.baseline:
                    before = unperturbed[request.baseline, request.sample_id, request.turn]
                    result = compared(result, verdict, before)
                    flips.consider(before, verdict)
                    evidence.consider(verdict, before)
                else:
                    unperturbed[request.perturbation, request.sample_id, request.turn] = verdict
                    evidence.consider(verdict)
                results.append(result)
            advance()
    summary = summarize(info, results, requests.skipped, evidence)
    summary.health.check_answered(stopped)
    reports = {
        SUMMARY: json_bytes(summary),
        FINDINGS: json_bytes(summary.findings),
        REPORT: report_page(summary, evidence, flips).encode(),
    }
    save_run(folder, info, results, reports, stopped or summary.health.shortfall(info, summary))
    return summary


class ResolvedSettings(NamedTuple):
    info: RunInfo
    requests: Requests
    client: Client


def resolve(
    settings: Evaluation, command: Literal["run", "audit"], agent: Agent | None, stored: str = RUN
) -> ResolvedSettings:
    """Settle the rows, the names and the model. `stored` is the file in which `out` keeps its settings."""
    dataset, trained = Dataset(settings.data), trained_with(settings, agent)
    adapter = _adapter_options(settings, dataset, trained)
    change = CatalogChange.read(settings.tools, settings.rename) if settings.tools else None
    selection = select(
        dataset, settings.perturbation, settings.split, settings.limit, adapter, change, settings.rotate
    )
    requests = Requests(selection, adapter, settings.mode)

    samples = counted(len(requests.rows.samples), "sample")
    names = "canonical names" if adapter else "names as stored"
    logger.info(f"Evaluating {samples} of the split {selection.split!r}, with {names}.")
    provenance, client = resolve_model(settings, agent, trained, adapter, stored)
    info = RunInfo(
        command=command,
        asking=provenance.asking,
        endpoint=provenance.endpoint,
        served_weights=provenance.served_weights,
        selection=selection,
        repair=settings.repair,
    )
    info = _with_rows(info, settings, dataset, requests, trained)
    if replay := requests.replay:
        for cause, turns in info.outdated.items():
            logger.warning(f"no reply can be right in {counted(turns, 'turn')}: {cause}")
        if replay.removed:
            logger.warning(f"{settings.tools} lacks {', '.join(sorted(replay.removed))}")
        if replay.unused:
            logger.warning(f"--rename: no sample has {', '.join(sorted(replay.unused))}")
    if info.trained_on:
        logger.warning(f"the model was trained on {info.trained_on:,} of these samples")
    return ResolvedSettings(info, requests, client)


def resolve_model(
    settings: Evaluation,
    agent: Agent | None,
    trained: ModelInfo | None,
    adapter: Canonicalize | None,
    stored: str,
) -> tuple[Provenance, Client]:
    """Who answers, and how."""
    endpoint = settings.endpoint and without_secrets(settings.endpoint)
    extra_body = expect(settings.extra_body or {}, dict, "--extra-body")
    generation = _generation(settings, adapter, trained, extra_body)
    client: Client
    if agent:
        client = AgentClient(agent, settings.concurrency)
    elif settings.endpoint:
        key = api_key(settings.endpoint, settings.api_key_env, "--api-key-env")
        client = EndpointClient(settings.endpoint, key, extra_body, generation, settings)
        logger.info(notation_line(NOTATIONS.get(generation.notation), generation.thinking))
    else:
        from ..policy.model import identify
        from .local import LocalClient, choose_precision

        # Under `auto`, a run goes on in its own precision, whatever this machine would take.
        earlier = stored_generation(Path(settings.out) / stored) if settings.precision == "auto" else None
        generation = structs.replace(
            generation,
            weights=identify(settings.model),
            thinking=bool(generation.thinking),
            precision=(earlier and earlier.precision) or choose_precision(settings.precision),
            seed=settings.seed if generation.temperature else None,
        )
        client = LocalClient(generation, settings.batch_size)

    served = _served_weights(Path(settings.model_dir or settings.model)) if agent or endpoint else None
    return Provenance(asking=generation, endpoint=endpoint, served_weights=served), client


def reselect(
    resolved: ResolvedSettings, settings: Evaluation, dataset: Dataset, limit: int | None
) -> ResolvedSettings:
    """The same model and perturbations, on other rows."""
    info = structs.replace(resolved.info, selection=_selected_again(resolved.info, dataset, limit))
    requests = Requests(info.selection, info.asking.canonicalize, settings.mode)
    trained = _model_info(settings, bool(info.asking.weights)) if info.trained_on else None
    return ResolvedSettings(_with_rows(info, settings, dataset, requests, trained), requests, resolved.client)


def _selected_again(info: RunInfo, dataset: Dataset, limit: int | None) -> Selection:
    old, adapter = info.selection, info.asking.canonicalize
    names = [each.name for each in old.perturbations]
    return select(dataset, names, old.split, limit, adapter, old.change, old.rotate)


def _with_rows(
    info: RunInfo, settings: Evaluation, dataset: Dataset, requests: Requests, trained: ModelInfo | None
) -> RunInfo:
    """With what a run records of its rows."""
    rows, first = requests.rows, info.selection.perturbations[0].name
    return structs.replace(
        info,
        selection=structs.replace(info.selection, folder=location_of(dataset, Path(settings.out))),
        trained_on=_trained_on(trained, Path(settings.model_dir or settings.model), rows, first),
        outdated=_outdated(requests),
        written_by=_writers(rows, first),
    )


def _outdated(requests: Requests) -> dict[str, int]:
    rows = requests.originals() if requests.replay else ()
    return dict(Counter(request.stale.detail for row in rows for request in row if request.stale))


def _writers(rows: Rows, perturbation: str) -> dict[str, int]:
    metas = (loads(row["meta"]) for row in rows.of(perturbation) if MODEL_WRITTEN in row["meta"])
    return dict(Counter(str(meta[MODEL_WRITTEN]) for meta in metas if MODEL_WRITTEN in meta))


def _generation(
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
        own_notation=trained.own_notation if settings.endpoint and trained else None,
        max_new_tokens=settings.max_new_tokens if generates else 1,
        temperature=settings.temperature if generates else 0,
        api=settings.api,
        extra_body=extra_body,
    )


def trained_with(settings: Evaluation, agent: Agent | None) -> ModelInfo | None:
    """The model's cipr.json, if it has one."""
    if agent and (settings.endpoint or settings.mode == "choice"):
        raise CiprError("an agent answers by itself: leave out `endpoint` and `mode`")
    if is_local := not (agent or settings.endpoint):
        require_extra("train", "a local model")
    return _model_info(settings, is_local)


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
