"""Helpers: further models at an endpoint. Most are given a prompt, and answer with JSON."""

import re
from collections.abc import Iterator

from ..core.errors import CiprError
from ..core.jsontext import Json, expect, loads_at
from ..core.records import Message, Sample
from ..core.replies import ReplyParser
from ..support.apis import api_key, without_secrets
from ..support.console import as_flag
from .clients import EndpointClient, EvalResponse, GenerationSettings
from .requests import EvalRequest
from .settings import Asking

WRITER = "writer"
_MAX_TOKENS = 4096
_JSON_OBJECT = re.compile(r'\{\s*"')


def helper_client(settings: Asking, role: str, model: str, temperature: float = 1.0) -> EndpointClient:
    """By the settings that begin with its `role`, if it has one. A key goes only to its own endpoint."""
    prefix = role and f"{role}_"
    url, api, variable, written = (
        getattr(settings, prefix + key) for key in ("endpoint", "api", "api_key_env", "extra_body")
    )
    if not url:
        url, api, variable = settings.endpoint, api or settings.api, variable or settings.api_key_env
    without_secrets(url, as_flag(f"{prefix}endpoint"))
    extra_body = expect(written or {}, dict, as_flag(f"{prefix}extra_body"))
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
    key = api_key(url, variable, as_flag(f"{prefix}api_key_env"))
    return EndpointClient(url, key, extra_body, generation, settings)


def prompt(text: str, subject: str, repeat: str = "", role: str = WRITER) -> EvalRequest:
    """`subject` names it in errors. Another `repeat` has the same text asked again."""
    sample = Sample((Message("user", text), Message("assistant")), ())
    return EvalRequest(role, subject, 0, 0, sample, None, "generate", repeat, client=role)


def json_objects(response: EvalResponse) -> Iterator[Json]:
    """Each in a reply, whatever prose, fences or wrappers stand around it. Those inside one follow it."""
    text = ReplyParser(None, thinking=True).parse(response.content or response.text).content
    for opening in _JSON_OBJECT.finditer(text):
        try:
            yield loads_at(text, opening.start())[0]
        except CiprError:
            continue
