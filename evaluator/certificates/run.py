"""A certification, from top to bottom: prepare, play the trials that are not decided yet, then bound."""

from pathlib import Path

from ...core.errors import CiprError
from ...core.jsontext import Json, expect
from ...serving.credentials import api_key
from ...serving.endpoint import without_secrets
from ...support.console import counted, logger, progress
from ...support.storage import json_bytes, read_versioned
from ..clients import Client, EndpointClient, GenerationSettings
from ..run import Agent, prepare
from ..store import RunInfo, shortfall, store
from .certificate import Certificate, summarize
from .folder import CERTIFICATE, FORMAT_VERSION, TERMS, Process, Terms, open_folder
from .population import Population
from .retrieval import Retriever, make_retriever
from .scheduling import Asker, play_all
from .settings import Certification, checked
from .specifications import SPECIFICATIONS
from .trial import Party, Play

_BATCHES_UNDER_WAY = 8
_GENERATOR_TOKENS = 4096


def certify(settings: Certification, agent: Agent | None = None) -> Certificate:
    """Certify a retriever and a model, or resume doing so. An `agent` stands in for the model."""
    settings = checked(settings)
    info, data, selector = prepare(settings, "audit", agent, TERMS)  # like an audit, it repairs no reply
    population = Population(data.rows, info.selection, settings.seed, settings.trials)
    retriever = make_retriever(settings.retriever, population.tools)
    extra_body = expect(settings.generator_extra_body or {}, dict, "--generator-extra-body")
    terms, folder = _terms(settings, info, population, retriever, extra_body), Path(settings.out)
    parties: dict[Party, Client] = {"selector": selector}
    if terms.process.generator and (url := settings.generator_endpoint):
        key = api_key(url, settings.generator_api_key_env, "--generator-api-key-env")
        parties["generator"] = EndpointClient(url, key, extra_body, terms.process.generator, settings)
    names = list(dict.fromkeys(settings.specification or SPECIFICATIONS))

    with open_folder(folder, terms, settings.reuse) as (terms, journal, log):
        decided = log.keep_decided()
        wanted = [(name, n) for n in range(settings.trials) for name in names if (name, n) not in decided]
        plays = (Play(name, n, terms, population, retriever).run() for name, n in wanted)
        width = _BATCHES_UNDER_WAY * (settings.concurrency if settings.endpoint else settings.batch_size)
        with progress("Trials", len(wanted)) as advance:
            asker = Asker(parties, journal, advance, is_proven=bool(decided))
            for trial in play_all(plays, width, asker):
                log.add(trial)
                advance()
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
        store(folder, {CERTIFICATE: json_bytes(certificate)}, failure, has_fewer)
    return certificate


def _decided_before(path: Path) -> int:
    return read_versioned(path, Certificate, FORMAT_VERSION).decided if path.exists() else 0


def _terms(
    settings: Certification, info: RunInfo, population: Population, retriever: Retriever, extra_body: Json
) -> Terms:
    generator = None
    if settings.generator_model:
        generator = GenerationSettings(
            model=settings.generator_model,
            mode="generate",
            canonicalize=None,
            notation="auto",
            thinking=None,
            max_new_tokens=_GENERATOR_TOKENS,
            temperature=1.0,
            extra_body=extra_body,
        )
    process = Process(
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
    shown = settings.generator_endpoint and without_secrets(settings.generator_endpoint)
    return Terms(
        asking=info.asking,
        endpoint=info.endpoint,
        served_weights=info.served_weights,
        generator_endpoint=shown,
        process=process,
    )
