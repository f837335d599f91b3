"""The proxy: starting it, its routes, the connection to each client, and that to the upstream."""

import contextlib
import functools
import ipaddress
import os
import secrets
import socket
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import TypeVar

import anyio
import httpx2
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, dumps
from ..support.console import logger
from .adapter import Catalog, CatalogCache
from .clients import CHAT, TOO_LARGE, read_limited, redacted, route, sendable, without_secrets
from .request import RequestTranslator, offers_tools, read_fields
from .response import ResponseTranslator
from .settings import Prompting, Serving

_MODELS, _HEALTH = "/models", "/health"
_METHODS = {CHAT: "POST", _MODELS: "GET", _HEALTH: "GET"}
_JSON = {"content-type": "application/json"}
# More is translated on a thread, or all other streams would stall meanwhile.
_QUICK_BYTES, _QUICK_TOOL_BYTES = 2**18, 2**15

# Headers, by how their names begin.
_SENT_ON = ("openai-", "x-request-id", "traceparent", "tracestate")
_SENT_BACK = ("content-type", "retry-after", "x-request-id", "x-ratelimit-", "x-should-retry", "openai-")

_BACKLOG = 2048
_CONNECT_SECONDS, _SHUTDOWN_SECONDS = 10, 30
# Clients must give up an idle connection before their server does, or it might close as they reuse it.
_CLIENT_IDLE_SECONDS, _UPSTREAM_IDLE_SECONDS = 75, 2

T = TypeVar("T")


def serve(settings: Serving) -> None:
    """Runs until it is interrupted."""
    server, listener = prepare(settings)
    with listener:
        server.run([listener])


def prepare(settings: Serving) -> tuple[uvicorn.Server, socket.socket]:
    """Says what is in force. From here on, connections wait to be served."""
    prompting, key = Prompting.of(settings), _key(settings.client_key_env, "--client-key-env")
    upstream_key = _key(settings.upstream_key_env, "--upstream-key-env")
    upstream = _Upstream(settings.upstream, upstream_key, settings.timeout, passes_keys=not key)
    config = uvicorn.Config(
        Proxy(upstream, prompting, key, settings.repair),
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,  # it would show queries, where some clients put their key
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_CLIENT_IDLE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    listener = _listener(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    if not (key or ipaddress.ip_address(host).is_loopback):
        logger.warning("anyone who can reach this port can use the upstream: set --client-key-env")
    logger.info(f"{prompting}\nRepair: {'on' if settings.repair else 'off'}.")
    logger.info(f"Serving {upstream.shown} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
    return uvicorn.Server(config), listener


def _key(variable: str | None, flag: str) -> str:
    key = sendable(os.environ.get(variable or "", ""))
    if variable is not None and not key:
        raise CiprError(f"{flag} should name an environment variable that is set")
    return key


def _listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        raise CiprError(f"cannot listen on --host {host} --port {port}: {error}") from None
    # Connections inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _ProxyError(CiprError):
    """An error of the proxy's own. Its message is for the client, and never for the log."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class Proxy:
    """The ASGI application."""

    def __init__(self, upstream: "_Upstream", prompting: Prompting, key: str, repair: bool) -> None:
        self._upstream, self._prompting, self._key, self._repair = upstream, prompting, key, repair
        self._catalogs = CatalogCache()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client, start = _Client(Request(scope, receive), send), time.perf_counter()
        path = scope["path"].removeprefix("/v1").rstrip("/")
        await client.guarded(functools.partial(self._route, client, path))
        if path != _HEALTH:
            outcome = client.status if client.is_answered else "left"
            milliseconds = 1000 * (time.perf_counter() - start)
            logger.info(f"{path if path in _METHODS else '(no route)'} {outcome} {milliseconds:.0f} ms")

    async def _route(self, client: "_Client", path: str) -> None:
        request = client.request
        if path != _HEALTH:
            self._check_key(request.headers.get("authorization", ""))
        if path not in _METHODS:
            raise _ProxyError(404, "unknown_route", f"the routes are /v1{CHAT}, /v1{_MODELS} and {_HEALTH}")
        if request.method != _METHODS[path]:
            raise _ProxyError(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path == _HEALTH:
            return await client.answer(200, '{"status":"ok"}')
        announced = int(request.headers.get("content-length", 0))
        body = await read_limited(request.stream()) if announced <= MAX_RECORD_BYTES else None
        if body is None:
            raise _ProxyError(413, "request_too_large", f"the request {TOO_LARGE}")
        work = self._chat if path == CHAT else self._models
        return await client.while_connected(functools.partial(work, client, body))

    def _check_key(self, authorization: str) -> None:
        scheme, _, given = authorization.partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), self._key.encode())
        if self._key and not (scheme.lower() == "bearer" and is_right):
            raise _ProxyError(401, "invalid_api_key", "send the proxy's key as `Authorization: Bearer KEY`")

    async def _models(self, client: "_Client", _: bytes) -> None:
        async with self._upstream.open(_MODELS, None, client.request.headers) as response:
            await self._relay(response, client)

    async def _chat(self, client: "_Client", body: bytes) -> None:
        try:
            request = await self._translated(body)
        except CiprError as error:
            raise _ProxyError(400, "invalid_request", str(error)) from None
        headers = client.request.headers
        async with self._upstream.open(CHAT, request.body if request else body, headers) as response:
            if not (request and response.is_success):
                return await self._relay(response, client)
            ask = functools.partial(self._ask, headers) if self._repair else None
            translator = ResponseTranslator(request, ask)
            try:
                if _is_stream(response):
                    async with contextlib.aclosing(self._events(translator, response)) as events:
                        return await client.stream(events, _headers_for_client(response))
                text = await translator.whole(await self._upstream.read(response))
            except _ProxyError:
                raise
            except CiprError as error:
                cause = self._upstream.redacted(f"the upstream's reply is no chat completion: {error}")
                raise _ProxyError(502, "upstream_malformed", cause) from None
            return await client.answer(response.status_code, text, _headers_for_client(response) | _JSON)

    async def _translated(self, body: bytes) -> RequestTranslator | None:
        """None for a request without tools."""
        fields = read_fields(body)
        if not offers_tools(fields):
            return None
        tools = bytes(fields["tools"])
        if not (catalog := self._catalogs.get(tools)):
            is_quick = len(tools) <= _QUICK_TOOL_BYTES and b"$ref" not in tools  # which may expand
            catalog = await _computed(lambda: Catalog(tools, self._prompting.canonicalize), is_quick)
            self._catalogs.put(tools, catalog)
        return await _computed(
            lambda: RequestTranslator(fields, catalog, self._prompting), len(body) <= _QUICK_BYTES
        )

    async def _relay(self, response: httpx2.Response, client: "_Client") -> None:
        headers = _headers_for_client(response)
        if _is_stream(response):
            await client.stream(response.aiter_bytes(), headers)
        else:
            await client.answer(response.status_code, await self._upstream.read(response), headers)

    async def _events(
        self, translator: ResponseTranslator, response: httpx2.Response
    ) -> AsyncGenerator[bytes, None]:
        source = httpx2.EventSource(response, MAX_RECORD_BYTES)
        async for data in translator.streamed(event.data async for event in source if event.data):
            yield _event(self._upstream.redacted(data) if '"error":' in data else data)

    async def _ask(self, headers: Mapping[str, str], body: bytes) -> bytes:
        async with self._upstream.open(CHAT, body, headers) as response:
            return await self._upstream.read(response)


async def _computed(compute: Callable[[], T], is_quick: bool) -> T:
    return compute() if is_quick else await anyio.to_thread.run_sync(compute)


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

    async def fail(self, error: _ProxyError) -> None:
        if self.status is None:
            await self.answer(error.status, dumps(error.body()))
        elif not self.is_answered:
            self.status = error.status
            await self._end(b"\n\n" + _event(dumps(error.body())))

    async def _end(self, piece: bytes) -> None:
        self.is_answered = True
        await self._send(_more(piece) | {"more_body": False})

    async def while_connected(self, work: Callable[[], Awaitable[None]]) -> None:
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
        except _ProxyError as error:
            await self.fail(error)
        except ClientDisconnect:
            pass
        except Exception as error:  # its message might quote the request, so only its place is logged
            logger.info("".join([f"{type(error).__name__} at:\n", *traceback.format_tb(error.__traceback__)]))
            await self.fail(_ProxyError(500, "proxy_failed", "the proxy failed: its log says where"))


def _more(piece: bytes) -> dict[str, object]:
    return {"type": "http.response.body", "body": piece, "more_body": True}


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()


class _Upstream:
    """A bare transport: it keeps no cookies, follows no redirect, and takes no proxy from the environment."""

    def __init__(self, url: str, key: str, timeout: float, passes_keys: bool) -> None:
        self.shown = without_secrets(url, "--upstream")
        if httpx2.URL(url).userinfo:
            raise CiprError("--upstream holds a user name: give a key with --upstream-key-env instead")
        self._urls = {path: route(url, path) for path in (CHAT, _MODELS)}
        self._key = key
        self._sent_on = (*_SENT_ON, "authorization") if passes_keys and not key else _SENT_ON
        self._timeouts = {"connect": min(timeout, _CONNECT_SECONDS), "read": timeout, "write": timeout}
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=_UPSTREAM_IDLE_SECONDS
        )
        self._transport = httpx2.AsyncHTTPTransport(limits=limits)

    @contextlib.asynccontextmanager
    async def open(
        self, path: str, body: bytes | None, client_headers: Mapping[str, str]
    ) -> AsyncIterator[httpx2.Response]:
        """Leaving early closes the connection, which is how servers learn to stop generating."""
        own = {k: v.encode("latin-1") for k, v in client_headers.items() if k.startswith(self._sent_on)}
        own |= {"content-type": b"application/json"} if body else {}
        own |= {"authorization": f"Bearer {self._key}".encode()} if self._key else {}
        request = httpx2.Request(
            "POST" if body else "GET",
            self._urls[path],
            headers=[(name.encode(), value) for name, value in own.items()],
            content=body,
            extensions={"timeout": self._timeouts},
        )
        try:
            response = await self._transport.handle_async_request(request)
            response.request = request
            try:
                if 300 <= response.status_code < 400:
                    raise _ProxyError(
                        502, "upstream_redirect", "the upstream redirects, which is not followed"
                    )
                yield response
            finally:
                await response.aclose()
        except httpx2.TimeoutException:
            raise _ProxyError(504, "upstream_timeout", "the upstream did not answer in time") from None
        except httpx2.HTTPError as error:
            raise _ProxyError(
                502, "upstream_failed", f"the upstream failed ({type(error).__name__})"
            ) from None

    async def read(self, response: httpx2.Response) -> bytes:
        body = await read_limited(response.aiter_bytes())
        if body is None:
            raise _ProxyError(502, "upstream_too_large", f"the upstream's response {TOO_LARGE}")
        return body if response.is_success else self.redacted(body.decode("latin-1")).encode("latin-1")

    def redacted(self, text: str) -> str:
        return redacted(text, self._key)


def _headers_for_client(response: httpx2.Response) -> dict[str, str]:
    pairs = (
        (name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in response.headers.raw
    )
    return {name: value for name, value in pairs if name.startswith(_SENT_BACK)}


def _is_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")
