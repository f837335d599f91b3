"""The writer: a model at an endpoint that is given a prompt, and answers with JSON."""

import re
from collections.abc import Iterator

from ..core.errors import CiprError
from ..core.jsontext import Json, expect, loads_at
from ..core.records import Message, Sample
from ..core.replies import ReplyParser
from ..support.apis import api_key, without_secrets
from .clients import Client, EndpointClient, EvalResponse, GenerationSettings
from .requests import EvalRequest
from .settings import Evaluation, Writing

WRITER = "writer"
_MAX_TOKENS = 4096
_JSON_OBJECT = re.compile(r'\{\s*"')


def writer_client(settings: Writing) -> Client:
    assert settings.writer  # as `checked` has seen to
    return helper_client(settings, WRITER, settings.writer, temperature=1.0)


def helper_client(settings: Evaluation, role: str, model: str, temperature: float) -> Client:
    """A further model, by the settings that begin with its `role`. A key goes only to its own endpoint."""
    own_url, api, variable, written = (
        getattr(settings, f"{role}_{key}") for key in ("endpoint", "api", "api_key_env", "extra_body")
    )
    if not own_url:
        api, variable = api or settings.api, variable or settings.api_key_env
    url: str = own_url or settings.endpoint or ""  # `checked` has seen to one
    without_secrets(url, f"--{role}-endpoint")
    extra_body = expect(written or {}, dict, f"--{role}-extra-body")
    generation = GenerationSettings(
        model=model,
        mode="generate",
        canonicalize=None,
        notation="auto",
        thinking=None,
        max_new_tokens=_MAX_TOKENS,
        temperature=temperature,
        api=api or "chat",
        extra_body=extra_body,
    )
    return EndpointClient(
        url, api_key(url, variable, f"--{role}-api-key-env"), extra_body, generation, settings
    )


def prompt(text: str, subject: str, repeat: str = "") -> EvalRequest:
    """`subject` names it in errors. Another `repeat` has the same text asked again."""
    sample = Sample((Message("user", text), Message("assistant")), ())
    return EvalRequest(WRITER, subject, 0, 0, sample, None, "generate", repeat, client=WRITER)


def json_objects(response: EvalResponse) -> Iterator[Json]:
    """Each in a reply, whatever prose, fences or wrappers stand around it. Those inside one follow it."""
    text = ReplyParser(None, thinking=True).parse(response.content or response.text).content
    for opening in _JSON_OBJECT.finditer(text):
        try:
            yield loads_at(text, opening.start())[0]
        except CiprError:
            continue
