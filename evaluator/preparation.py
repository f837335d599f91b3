"""Settling what is in force before anything is asked: the names, the notation and the model."""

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
from ..support.console import counted, logger
from ..support.imports import require_extra
from ..support.model_info import (
    FILE,
    SAMPLES,
    ModelInfo,
    TrainedSamples,
    resolve_notation,
    resolve_thinking,
)
from ..support.storage import sha256
from ..transforms import Canonicalize
from .folder import RUN, Asking, RunInfo, place_of, stored_asking
from .outputs import Output, Respondent
from .remote import RemoteModel
from .selection import Rows, select
from .settings import Evaluation
from .trials import Question, Trials

Agent = Callable[[Sample], Message]

_SERVED_FILES = (".safetensors", ".bin", ".gguf", ".json", ".jinja")


class Preparation(NamedTuple):
    info: RunInfo
    trials: Trials
    respondent: Respondent


def prepare(
    settings: Evaluation, command: Literal["run", "audit"], agent: Agent | None, stored: str = RUN
) -> Preparation:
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
    respondent: Respondent
    if agent:
        respondent = _AgentModel(agent)
    elif settings.endpoint:
        key = api_key(settings.endpoint, settings.api_key_env, "--api-key-env")
        respondent = RemoteModel(settings.endpoint, key, extra_body, asking, settings)
        logger.info(notation_line(NOTATIONS.get(asking.notation), asking.thinking))
    else:
        from ..trainer.pretrained import identify
        from .local import LocalModel, choose_precision

        # Under `auto`, a run goes on in its own precision, whatever this machine would take.
        earlier = stored_asking(Path(settings.out) / stored) if settings.precision == "auto" else None
        asking = structs.replace(
            asking,
            weights=identify(settings.model),
            thinking=bool(asking.thinking),
            precision=(earlier and earlier.precision) or choose_precision(settings.precision),
            seed=settings.seed if asking.temperature else None,
        )
        respondent = LocalModel(asking, settings.batch_size)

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
    return Preparation(info, trials, respondent)


def _asking(
    settings: Evaluation, adapter: Canonicalize | None, trained: ModelInfo | None, extra_body: Json
) -> Asking:
    generates = settings.mode == "generate"
    return Asking(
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


class _AgentModel:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def answer(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Output]]:
        for question in questions:
            reply = self._agent(question.request)
            if not isinstance(reply, Message):
                raise CiprError(f"the agent returned {type(reply).__name__}, not a cipr.core.Message")
            yield question, Output.parsed(dumps(write_messages([reply])[0]), reply.replace, question)


def _model_info(settings: Evaluation, is_local: bool) -> ModelInfo | None:
    if settings.model_dir:
        return ModelInfo.require(settings.model_dir)
    if is_local:
        from ..trainer.pretrained import model_info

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
