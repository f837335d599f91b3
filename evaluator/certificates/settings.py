"""The settings of a certification: those of an evaluation, and how the trials go. Each field is a flag."""

from typing import Annotated, Literal

from msgspec import Meta, structs

from ...core.errors import CiprError
from ...support.commands import Count, about, validate_settings
from ..settings import Evaluation, check_compatible
from .specifications import Name

BM25 = "bm25"


class Certification(Evaluation, frozen=True, kw_only=True):
    names: Annotated[
        Literal["auto", "stored", "canonical"], about("stored shows the real names. auto follows cipr.json.")
    ] = "auto"
    seed: Annotated[int, Meta(ge=0, lt=2**32), about("For the trials, and for local sampling.")] = 0

    specification: Annotated[tuple[Name, ...], about("What must hold. Repeatable. Default: all.")] = ()
    trials: Annotated[Count, about("Trials of each specification (n).")] = 1000
    rounds: Annotated[Count, about("Rounds in a trial (R).")] = 10
    added: Annotated[Count, about("Tools added in each round (k).")] = 5
    top: Annotated[Count, about("Tools that the retriever puts on the slate (N).")] = 10
    confidence: Annotated[float, Meta(ge=0.5, lt=1), about("The level of each bound.")] = 0.95
    retriever: Annotated[str, Meta(min_length=1), about("bm25, or a sentence-transformers model.")] = BM25
    force_inclusion: Annotated[bool, about("Keep the right tool on the slate.")] = False

    generator_model: Annotated[str | None, about("Writes the added tools. Default: templates do.")] = None
    generator_endpoint: Annotated[str | None, about("Generator: its OpenAI-compatible URL.")] = None
    generator_api_key_env: Annotated[str | None, about("Generator: as --api-key-env.")] = None
    generator_extra_body: Annotated[str | None, about("Generator: as --extra-body.")] = None


def checked(settings: Certification) -> Certification:
    settings = validate_settings(Certification, settings)
    check_compatible(settings)
    values = structs.asdict(settings)
    has_generator = any(value for key, value in values.items() if key.startswith("generator_"))
    if has_generator and not (settings.generator_model and settings.generator_endpoint):
        raise CiprError("a generator needs both --generator-model and --generator-endpoint")
    return settings
