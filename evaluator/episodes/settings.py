"""The settings of a run of episodes. Each field is a flag."""

from typing import Annotated, ClassVar

from msgspec import Meta

from ...support.commands import Count, about
from ..settings import Evaluation, HelperApi, HelperBody, HelperEndpoint, HelperKey

USUAL = ("twins", "typos", "error-timeout", "result-corrupted")


class Episodes(Evaluation, frozen=True, kw_only=True):
    UNUSED: ClassVar[tuple[str, ...]] = ("split", "rotate", "mode", "repair", "tools", "rename")

    data: Annotated[
        str, about("bfcl:base or the like, tau2:airline, an MCP server's YAML, or file.py:Class.")
    ]
    reuse: Annotated[bool, about("Keep the episodes in --out: models and environment are the same.")] = False
    perturbation: Annotated[
        tuple[str, ...],
        about(f"A name, group or suite. Repeatable. Default: the manifest's, or {', '.join(USUAL)}."),
    ] = ()
    limit: Annotated[Count | None, about("Only N tasks, the same ones in every run. Default: all.")] = None
    seed: Annotated[int, Meta(ge=0, lt=2**32), about("For the perturbations, and for local sampling.")] = 0

    manifest: Annotated[str | None, about("A YAML file with perturbations of your own.")] = None
    task: Annotated[tuple[str, ...], about("Only the task with this id. Repeatable.")] = ()
    trials: Annotated[Count, about("Times to play each episode, for pass^k.")] = 1
    max_steps: Annotated[Count | None, about("Replies in an episode. Default: the environment's.")] = None
    environment_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=10**6)] | None,
        about("For each of its calls. Default: the environment's."),
    ] = None

    user_model: Annotated[str | None, about("Plays the user, where a task has a brief.")] = None
    user_endpoint: HelperEndpoint = None
    user_api: HelperApi = None
    user_api_key_env: HelperKey = None
    user_extra_body: HelperBody = None


class PersonaSearch(Episodes, frozen=True, kw_only=True):
    UNUSED = (*Episodes.UNUSED, "perturbation", "manifest", "trials")

    user_model: Annotated[str, about("Plays the user.")]
    iterations: Annotated[Count, about("Personas to try.")] = 20
    minibatch: Annotated[Count, about("Tasks on which a persona must beat its parent.")] = 10

    writer: Annotated[str | None, about("Proposes personas, and judges users. Default: --user-model.")] = None
    writer_endpoint: HelperEndpoint = None
    writer_api: HelperApi = None
    writer_api_key_env: HelperKey = None
    writer_extra_body: HelperBody = None
