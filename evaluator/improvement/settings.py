"""The settings of `improve`. Each field is a flag."""

from typing import Annotated

from ...support.commands import Count, about
from ..settings import Asking, HelperApi, HelperBody, HelperEndpoint, HelperKey


class Improvement(Asking, frozen=True, kw_only=True):
    """The model is asked as it was in the run."""

    UNUSED = ("api",)

    run: Annotated[str, about("A folder that check or run wrote.")]
    out: Annotated[str, about("Where to write the new catalog, its diff and the gains.")]
    reuse: Annotated[bool, about("Keep the answers in --out: neither model has changed.")] = False

    findings: Annotated[Count, about("How many of the worst findings to try.")] = 3
    unseen: Annotated[Count, about("Requests to try a rewrite on, for each of its tools.")] = 15
    endpoint: Annotated[str | None, about("The model's URL. Default: the run's.")] = None
    extra_body: Annotated[str | None, about("JSON to add to each request. Default: the run's.")] = None

    writer: Annotated[str, about("The model that rewrites descriptions.")]
    writer_endpoint: HelperEndpoint = None
    writer_api: HelperApi = None
    writer_api_key_env: HelperKey = None
    writer_extra_body: HelperBody = None
