"""The proxy as an ASGI application: its routes, its key, and requests whose client has left."""

import contextlib
import functools
import secrets
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

import anyio
import httpx2
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, dumps
from ..support.console import logger
from .catalog import Catalog, Catalogs
from .completion import Completion
from .endpoint import CHAT, TOO_LARGE, read_limited
from .outbound import Outbound, offers_tools, read_fields
from .settings import Prompting
from .upstream import MODELS, Refusal, Upstream, headers_for_client, is_stream

_HEALTH = "/health"
_METHODS = {CHAT: "POST", MODELS: "GET", _HEALTH: "GET"}
_JSON = {"content-type": "application/json"}
# More is translated on a thread, or all other streams would stall meanwhile.
_QUICK_BYTES, _QUICK_TOOL_BYTES = 2**18, 2**15

T = TypeVar("T")


class _Client:
    """The way back. Once a stream has begun, an error can only be one of its events."""

    def __init__(self, request: Request, send: Send) -> None:
        self.request, self._send = request, send
        self.status: int | None = None
        self.is_answered = False

    async def answer(self, status: int, body: bytes | str, headers: Mapping[str, str] = _JSON) -> None:
        self.status, self.is_answered = status, True
        await Response(body, status, headers)(self.request.scope, self.request.receive, self._send)

    async def stream(self, pieces: AsyncIterator[bytes], headers: Mapping[str, str]) -> None:
        self.status = 200
        own = {**headers, "cache-control": "no-cache", "x-accel-buffering": "no"}
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in own.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        async for piece in pieces:
            await self._send(_more(piece))
        await self._end(b"")

    async def refuse(self, refusal: Refusal) -> None:
        if self.status is None:
            await self.answer(refusal.status, dumps(refusal.body()))
        elif not self.is_answered:
            self.status = refusal.status
            await self._end(b"\n\n" + _event(dumps(refusal.body())))

    async def _end(self, piece: bytes) -> None:
        self.is_answered = True
        await self._send(_more(piece) | {"more_body": False})

    async def while_there(self, work: Callable[[], Awaitable[None]]) -> None:
        """The request's body must have been read."""

        async def watch() -> None:
            await self.request.receive()
            if not self.is_answered:
                group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await self.guarded(work)

    async def guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Refusal as refusal:
            await self.refuse(refusal)
        except ClientDisconnect:
            pass
        except Exception as error:  # its message might quote the request, so only its place is logged
            logger.info("".join([f"{type(error).__name__} at:\n", *traceback.format_tb(error.__traceback__)]))
            await self.refuse(Refusal(500, "proxy_failed", "the proxy failed: its log says where"))


class Proxy:
    def __init__(self, upstream: Upstream, prompting: Prompting, key: str, repair: bool) -> None:
        self._upstream, self._prompting, self._key, self._repair = upstream, prompting, key, repair
        self._catalogs = Catalogs()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, start = _Client(Request(scope, receive), send), time.perf_counter()
        path = scope["path"].removeprefix("/v1").rstrip("/")
        await client.guarded(functools.partial(self._route, client, path))
        if path != _HEALTH:
            outcome = client.status if client.is_answered else "left"
            milliseconds = 1000 * (time.perf_counter() - start)
            logger.info(f"{path if path in _METHODS else '(no route)'} {outcome} {milliseconds:.0f} ms")

    async def _route(self, client: _Client, path: str) -> None:
        request = client.request
        if path != _HEALTH:
            self._check_key(request.headers.get("authorization", ""))
        if path not in _METHODS:
            raise Refusal(404, "unknown_route", f"the routes are /v1{CHAT}, /v1{MODELS} and {_HEALTH}")
        if request.method != _METHODS[path]:
            raise Refusal(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path == _HEALTH:
            return await client.answer(200, '{"status":"ok"}')
        announced = int(request.headers.get("content-length", 0))
        body = await read_limited(request.stream()) if announced <= MAX_RECORD_BYTES else None
        if body is None:
            raise Refusal(413, "request_too_large", f"the request {TOO_LARGE}")
        work = self._chat if path == CHAT else self._models
        return await client.while_there(functools.partial(work, client, body))

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), self._key.encode())
        if self._key and not (scheme.lower() == "bearer" and is_right):
            raise Refusal(401, "invalid_api_key", "send the proxy's key as `Authorization: Bearer KEY`")

    async def _models(self, client: _Client, _: bytes) -> None:
        async with self._upstream.open(MODELS, None, client.request.headers) as response:
            await self._relay(response, client)

    async def _chat(self, client: _Client, body: bytes) -> None:
        try:
            request = await self._translated(body)
        except CiprError as error:
            raise Refusal(400, "invalid_request", str(error)) from None
        headers = client.request.headers
        async with self._upstream.open(CHAT, request.body if request else body, headers) as response:
            if not (request and response.is_success):
                return await self._relay(response, client)
            completion = Completion(request, functools.partial(self._ask, headers) if self._repair else None)
            try:
                if is_stream(response):
                    async with contextlib.aclosing(self._events(completion, response)) as events:
                        return await client.stream(events, headers_for_client(response))
                text = await completion.whole(await self._upstream.read(response))
            except Refusal:
                raise
            except CiprError as error:
                cause = self._upstream.redacted(f"the upstream's reply is no chat completion: {error}")
                raise Refusal(502, "upstream_malformed", cause) from None
            return await client.answer(response.status_code, text, headers_for_client(response) | _JSON)

    async def _translated(self, body: bytes) -> Outbound | None:
        """None for a request without tools."""
        fields = read_fields(body)
        if not offers_tools(fields):
            return None
        tools = bytes(fields["tools"])
        if not (catalog := self._catalogs.get(tools)):
            is_quick = len(tools) <= _QUICK_TOOL_BYTES and b"$ref" not in tools  # which may expand
            catalog = await _computed(lambda: Catalog(tools, self._prompting.canonicalize), is_quick)
            self._catalogs.keep(tools, catalog)
        return await _computed(lambda: Outbound(fields, catalog, self._prompting), len(body) <= _QUICK_BYTES)

    async def _relay(self, response: httpx2.Response, client: _Client) -> None:
        headers = headers_for_client(response)
        if is_stream(response):
            await client.stream(response.aiter_bytes(), headers)
        else:
            await client.answer(response.status_code, await self._upstream.read(response), headers)

    async def _events(self, completion: Completion, response: httpx2.Response) -> AsyncGenerator[bytes, None]:
        source = httpx2.EventSource(response, MAX_RECORD_BYTES)
        async for data in completion.streamed(event.data async for event in source if event.data):
            yield _event(self._upstream.redacted(data) if '"error":' in data else data)

    async def _ask(self, headers: Mapping[str, str], body: bytes) -> bytes:
        async with self._upstream.open(CHAT, body, headers) as response:
            return await self._upstream.read(response)


async def _computed(compute: Callable[[], T], is_quick: bool) -> T:
    return compute() if is_quick else await anyio.to_thread.run_sync(compute)


def _more(piece: bytes) -> dict[str, object]:
    return {"type": "http.response.body", "body": piece, "more_body": True}


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()
