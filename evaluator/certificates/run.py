"""A certification, from top to bottom: resolve the settings, play the undecided trials, then bound."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import structs

from ...core.errors import CiprError
from ...support.apis import without_secrets
from ...support.console import counted, logger
from ...support.scheduler import Scheduler
from ...support.storage import atomic_path, json_bytes, read_versioned, write_json
from ..clients import Agent, GenerationSettings, Job
from ..run import resolve
from ..store import ResponseCache, RunInfo, check_same, lock_folder, read_lines, save, shortfall, unverified
from ..writer import helper_client
from .certificate import Certificate, summarize
from .retrieval import Retriever, make_retriever
from .settings import SPECIFICATIONS, Certification, Name
from .trial import FORMAT_VERSION, GENERATOR, Population, Terms, Trial, TrialRunner, TrialSettings

TERMS, TRIALS, CERTIFICATE = "terms.json", "trials.jsonl", "certificate.json"


def certify(settings: Certification, agent: Agent | None = None) -> Certificate:
    """Certify a model with its retriever, or resume. An `agent`, plain or async, stands in for it."""
    settings = settings.checked()
    info, requests, selector = resolve(settings, "audit", agent, TERMS)  # like an audit, it repairs no reply
    population = Population(requests.rows, info.selection, settings.seed, settings.trials)
    retriever = make_retriever(settings.retriever, population.tools)
    clients, generation = {"selector": selector}, None
    if settings.generator_model:
        clients[GENERATOR] = generator = helper_client(settings, GENERATOR, settings.generator_model)
        generation = generator.generation
    terms, folder = _terms(settings, info, population, retriever, generation), Path(settings.out)
    names = list(dict.fromkeys(settings.specification or SPECIFICATIONS))

    with _open_folder(folder, terms, settings.reuse) as (terms, cache, log):
        decided = log.keep_decided()
        wanted = [(name, n) for n in range(settings.trials) for name in names if (name, n) not in decided]
        jobs = (log.record(TrialRunner(name, n, terms, population, retriever).run()) for name, n in wanted)
        Scheduler(clients, cache, proven=bool(decided)).run("Trials", jobs, len(wanted))
        earlier = len(names) * settings.trials - len(wanted)
        logger.info(f"Played {counted(len(wanted), 'trial')}; {earlier:,} had been decided before.")
        certificate = summarize(terms, log, names, population, settings.confidence, info.trained_on)
        if not certificate.decided:
            raise CiprError(f"no trial was decided: {next(iter(certificate.errors))}")
        is_served = settings.endpoint or settings.generator_endpoint
        failure = shortfall(
            certificate.errors if is_served else {}, len(names) * settings.trials, "trial", certificate
        )
        has_fewer = bool(failure) and certificate.decided < _decided_before(folder / CERTIFICATE)
        save(folder, {CERTIFICATE: json_bytes(certificate)}, failure, has_fewer)
    return certificate


def _decided_before(path: Path) -> int:
    return read_versioned(path, Certificate, FORMAT_VERSION).decided if path.exists() else 0


def _terms(
    settings: Certification,
    info: RunInfo,
    population: Population,
    retriever: Retriever,
    generator: GenerationSettings | None,
) -> Terms:
    process = TrialSettings(
        data=population.hash,
        split=info.selection.split,
        limit=settings.limit,
        seed=settings.seed,
        rounds=settings.rounds,
        added=settings.added,
        top=settings.top,
        retriever=settings.retriever,
        retriever_weights=retriever.weights,
        force_inclusion=settings.force_inclusion,
        # Any other character would be mapped to an underscore on its way to the API.
        ascii_only=bool(settings.endpoint) and info.asking.notation == "auto",
        generator=generator,
    )
    url = settings.generator_endpoint or settings.endpoint
    return Terms(
        asking=info.asking,
        endpoint=info.endpoint,
        served_weights=info.served_weights,
        generator_endpoint=without_secrets(url) if generator and url else None,
        process=process,
    )


class TrialLog:
    """`trials.jsonl`: every trial, as it ends."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def __iter__(self) -> Iterator[Trial]:
        with self._path.open("rb") as file:
            yield from read_lines(file, Trial)

    def record(self, job: Job[Trial]) -> Job[None]:
        trial = yield from job
        with self._path.open("ab") as file:
            file.write(msgspec.json.encode(trial) + b"\n")

    def keep_decided(self) -> set[tuple[Name, int]]:
        """Leave one line for each trial that came to an end, and return which they are."""
        decided: set[tuple[Name, int]] = set()
        with atomic_path(self._path) as partial, partial.open("wb") as file:
            for trial in self:
                if trial.holds is not None and (trial.specification, trial.number) not in decided:
                    decided.add((trial.specification, trial.number))
                    file.write(msgspec.json.encode(trial) + b"\n")
        return decided


@contextlib.contextmanager
def _open_folder(folder: Path, terms: Terms, reuse: bool) -> Iterator[tuple[Terms, ResponseCache, TrialLog]]:
    """Start a certification in `folder`, or go on with the one that is there."""
    with lock_folder(folder / TERMS, terms, FORMAT_VERSION, CERTIFICATE) as (earlier, cache):
        log, old, new = TrialLog(folder / TRIALS), earlier.process, terms.process
        # A setting that has produced nothing yet may be mended.
        if has_trials := any(trial.holds is not None for trial in log):
            known = {
                key: value
                for key, value in structs.asdict(old).items()
                if value or key != "retriever_weights"
            }
            check_same(folder, "trials", known, structs.asdict(new))
        if has_trials or cache.has_answers:
            terms = terms.after(earlier, folder, "trials", reuse)
            if old.generator and not reuse:
                raise unverified(folder, "a generator's endpoint")
        if has_trials and new.retriever_weights != old.retriever_weights and not reuse:
            raise unverified(folder, "a retriever")
        write_json(folder / TERMS, terms)
        yield terms, cache, log
