"""A patient client of a model's API, which tells the endpoint's failures from the model's."""

import contextlib
import email.utils
import functools
import math
import random
import re
import time
from collections.abc import Callable
from datetime import UTC
from typing import Self

import anyio
import httpx2

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps, expect, loads, without
from ..core.protocols import CODECS, responses
from ..core.protocols.chat_completions import CONTEXT_FULL, is_cut_off, token_count
from ..core.protocols.items import message_in
from ..support.apis import (
    ROUTES,
    TOO_LARGE,
    api_named,
    read_limited,
    redacted,
    route,
    secrets_in,
    sendable,
    without_secrets,
)

_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_RETRY_AFTER = 0.5, 30.0, 600.0  # seconds
_WORTH_RETRYING = (408, 409, 425, 429)  # and all from 500
_OUTAGES = (401, 402, 403, 404, 405)  # and all that is worth retrying
# What llama.cpp, Ollama and Groq say when the model's own call is at fault.
_BAD_CALL = re.compile(
    "failed to parse (tool call|input at pos)|error parsing tool call|tool_use_failed", re.IGNORECASE
)
# How servers say that the model ended its reply. Any other ending, but for the limit, is their doing.
_ENDED = ("stop", "eos", "eos_token", "end_turn", "stop_sequence")
_FINISHED = (*_ENDED, "tool_calls", "function_call", "tool_use")
_SHORTEST_SECRET = 20  # a shorter key, such as EMPTY, may stand in a reply by chance

_tls = functools.cache(httpx2.create_ssl_context)  # reading the certificates takes longer than many requests


class EndpointError(CiprError):
    def __init__(self, cause: str, *, retry: bool = True, outage: bool = False, refusal: str = "") -> None:
        super().__init__(cause)
        self.retry = retry
        self.outage = outage or retry  # whether any other request might have failed as well
        self.refusal = refusal  # all that the server said against this request. It is not fit to show.


class MalformedCall(CiprError):
    """The endpoint answered with an error, because it could not parse what the model wrote."""


class Endpoint:
    """Use it with `async with`. It follows no redirect, which could carry the key elsewhere."""

    def __init__(
        self,
        url: str,
        api_key: str = "",
        timeout: float = 120,
        retries: int = 5,
        extra_body: Json | None = None,
        api: str = "chat",
        may_retry: Callable[[], bool] = lambda: True,
    ) -> None:
        """`extra_body` goes over each request, in the terms of the `api`. Null there removes a field."""
        self._extra_body, self._codec, self._may_retry = extra_body or {}, CODECS.get(api), may_retry
        self.shown = without_secrets(url)
        if (named := api_named(url)) not in (None, api):
            raise CiprError(f"{self.shown} is the route of the API {named!r}, but the API is set to {api!r}")
        self._url, self._key = route(url, ROUTES[api]), sendable(api_key)
        self._secrets = [self._key, *secrets_in(url, extra_body or {})]
        self._timeout, self._retries = timeout, retries
        self._paused_until = 0.0

    async def __aenter__(self) -> Self:
        headers = {"Content-Type": "application/json"} | (self._codec or responses).headers(self._key)
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        self._client = httpx2.AsyncClient(headers=headers, timeout=None, limits=limits, verify=_tls())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def complete(self, request: Json) -> Json:
        """A response whose first choice is the model's own. Raises `EndpointError` after the retries.

        Whatever the API, both the request and the response are in the terms of Chat Completions.
        """
        removed = [key for key, value in self._extra_body.items() if value is None]
        request = without(request, *removed)
        request = self._codec.from_chat_request(request) if self._codec else request
        request = without(request | self._extra_body, *removed)
        for attempt in range(self._retries):
            try:
                return await self._attempt(request)
            except EndpointError as error:
                if not (error.retry and self._may_retry()):
                    raise
            wait = min(_FIRST_WAIT * 2 ** min(attempt, 10), _LONGEST_WAIT)
            await anyio.sleep(wait * random.uniform(0.5, 1))
        return await self._attempt(request)

    async def _attempt(self, request: Json) -> Json:
        while (pause := self._paused_until - time.monotonic()) > 0:
            await anyio.sleep(pause)
        try:
            with anyio.fail_after(self._timeout):  # over the whole exchange, or a trickle would never end
                response, text = await self._post(request)
        except TimeoutError:
            raise EndpointError(f"no answer within {self._timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise EndpointError(self._summary(f"{type(error).__name__}: {error}")) from None
        if not response.is_success:
            # A refusal may quote the request, and an agent's logs may hold these very words.
            if (words := _BAD_CALL.search(text)) and words[0] not in dumps(request):
                raise MalformedCall(self._summary(text))
            raise self._http_error(response, text)
        try:
            body = loads(redacted(text, *(each for each in self._secrets if len(each) >= _SHORTEST_SECRET)))
        except CiprError as error:
            raise EndpointError(f"the response is {error}") from None
        if self._codec:
            with contextlib.suppress(CiprError):  # it then has no message
                body = self._codec.to_chat_reply(expect(body, dict, "the response"))
        match body:
            case {"choices": [{"message": dict()} as choice, *_]} if not (
                body.get("error") or choice.get("error")
            ):
                if (ending := choice.get("finish_reason")) in CONTEXT_FULL:
                    raise EndpointError(
                        "the reply ran into the end of the model's context", retry=False, refusal=ending
                    )
                if fault := _unfinished(choice, token_count(body, "completion_tokens")):
                    raise EndpointError(self._summary(fault), retry=ending != "content_filter")
                return dict(body)
        raise EndpointError(f"the response has no message: {self._summary(text)}")

    async def _post(self, request: Json) -> tuple[httpx2.Response, str]:
        async with self._client.stream("POST", self._url, content=dumps(request)) as response:
            body = await read_limited(response.aiter_bytes())
        if body is None:
            raise EndpointError(f"the response {TOO_LARGE}", retry=False)
        return response, body.decode(errors="replace")

    def _http_error(self, response: httpx2.Response, text: str) -> EndpointError:
        status, wait = response.status_code, _seconds(response.headers.get("Retry-After", ""))
        cause, retry = f"HTTP {status}: {self._summary(text)}", status >= 500 or status in _WORTH_RETRYING
        if status in (401, 403) and not self._key:
            cause += " (no key was sent: --api-key-env names its variable)"
        if wait > _LONGEST_RETRY_AFTER:
            return EndpointError(f"{cause} (retry after {wait:,.0f} s)", retry=False, outage=True)
        # A rate limit is the account's, so every request waits.
        self._paused_until = max(self._paused_until, time.monotonic() + wait)
        outage = status in _OUTAGES or response.is_redirect
        return EndpointError(cause, retry=retry, outage=outage, refusal="" if retry else text)

    def _summary(self, text: str) -> str:
        """Fit to show and store. It is cut last, or half a key could be left."""
        return " ".join(redacted(message_in(text), *self._secrets).split())[:300] or "(empty)"


def _unfinished(choice: Json, tokens: int | None) -> str | None:
    """Why a message is not the model's whole reply, if it is not. Some servers never name an ending."""
    message, ending = choice["message"], choice.get("finish_reason", "stop")
    if ending is None:
        return None if message.get("tool_calls") else "the endpoint did not finish the reply"
    if (ending := str(ending).lower()) not in _FINISHED and not is_cut_off(ending):
        return f"the endpoint stopped the reply: {ending}"
    if is_cut_off(ending) or any(value for key, value in message.items() if key != "role"):
        return None
    # A model may say nothing, which takes a token. Where none are counted, the server must at least say so.
    says_so = ending not in _ENDED or (message.get("content") == "" and "finish_reason" in choice)
    return None if (says_so if tokens is None else tokens) else "the endpoint sent an empty reply"


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    try:
        return seconds if math.isfinite(seconds := float(retry_after)) else 0
    except ValueError:
        try:
            date = email.utils.parsedate_to_datetime(retry_after)
        except ValueError:
            return 0
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
