"""The proxy: starting it, its routes, and the connection to each client."""

import asyncio
import contextlib
import functools
import gc
import ipaddress
import os
import secrets
import socket
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import msgspec
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, Json, dumps, loads
from ..core.protocols import CODECS, anthropic, responses
from ..core.protocols.chat_completions import token_count
from ..core.protocols.items import Codec, only_functions
from ..core.records import Message
from ..support.apis import CHAT, TOO_LARGE, read_limited, sendable
from ..support.console import logger
from .adapter import Catalog, CatalogCache, Convert, with_texts
from .labels import PREVIOUS, split_id
from .native import NativeRequest, NativeResponse
from .request import Fields, RequestTranslator, field_of, offers_tools, read_fields
from .response import DONE, Ask, ResponseTranslator, StreamFailure
from .settings import Prompting, Serving
from .translated import TranslatedRequest, TranslatedResponse
from .upstream import ProxyError, Reply, Upstream

_COUNT, _MODELS, _HEALTH = "/messages/count_tokens", "/models", "/health"
_CODECS: dict[str, Codec] = {codec.ROUTE: codec for codec in CODECS.values()} | {_COUNT: anthropic}
_METHODS = dict.fromkeys((CHAT, *_CODECS), "POST") | {_MODELS: "GET", _HEALTH: "GET"}
_PAGING = ("after", "after_id", "before_id", "limit")  # of a query, whose rest may hold a key
_JSON = {"content-type": "application/json"}
# More is translated on a thread, or all other streams would stall meanwhile.
_QUICK_BYTES, _QUICK_TOOL_BYTES = 2**18, 2**15

_BACKLOG = 2048
_SHUTDOWN_SECONDS = 30
_CLIENT_IDLE_SECONDS = 75  # longer than clients keep an idle connection, or it might close as they reuse it
_QUIET_SECONDS = 5  # after which a stream that is held back gets a comment, to keep it alive

T = TypeVar("T")


def serve(settings: Serving) -> None:
    """Runs until it is interrupted."""
    server, listener = prepare(settings)
    gc.freeze()  # or each full collection would stall all streams to go through every module
    with listener:
        server.run([listener])


def prepare(settings: Serving) -> tuple[uvicorn.Server, socket.socket]:
    """Says what is in force. From here on, connections wait to be served."""
    prompting, key = Prompting.of(settings), _key(settings.client_key_env, "--client-key-env")
    upstream_key = _key(settings.upstream_key_env, "--upstream-key-env")
    upstream = Upstream(settings.upstream, upstream_key, settings.timeout, passes_keys=not key)
    config = uvicorn.Config(
        Proxy(upstream, prompting, key, settings),
        lifespan="on",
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


class Proxy:
    """The ASGI application."""

    def __init__(self, upstream: Upstream, prompting: Prompting, key: str, settings: Serving) -> None:
        self._upstream, self._prompting, self._key = upstream, prompting, key
        self._repair, self._translates = settings.repair, settings.upstream_api == "chat"
        self._catalogs = CatalogCache()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        # Anthropic's client adds a /v1 of its own to the base URL.
        path = scope["path"].removeprefix("/v1").removeprefix("/v1").rstrip("/")
        client, start = _Client(Request(scope, receive), send, path), time.perf_counter()
        try:
            await self._route(client, path)
        except ProxyError as error:
            await client.fail(error.status, error.body())
        except ClientDisconnect:
            pass
        except Exception as error:  # its message might quote the request, so only its place is logged
            logger.info("".join([f"{type(error).__name__} at:\n", *traceback.format_tb(error.__traceback__)]))
            await client.fail(
                500, ProxyError(500, "proxy_failed", "the proxy failed: its log says where").body()
            )
        if path != _HEALTH:
            outcome = client.status if client.is_answered else "left"
            milliseconds = 1000 * (time.perf_counter() - start)
            logger.info(f"{path if path in _METHODS else '(no route)'} {outcome} {milliseconds:.0f} ms")
        return None

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with self._upstream:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})

    async def _route(self, client: "_Client", path: str) -> None:
        request = client.request
        if self._key and path != _HEALTH:
            self._check_key(client.headers)
        if path not in _METHODS:
            routes = ", ".join(f"/v1{route}" for route in _METHODS if route != _HEALTH)
            raise ProxyError(404, "unknown_route", f"the routes are {routes} and {_HEALTH}")
        if request.method != _METHODS[path]:
            raise ProxyError(405, "wrong_method", f"this route takes {_METHODS[path]}")
        if path == _HEALTH:
            return await client.answer(200, b'{"status":"ok"}')
        announced = int(client.headers.get("content-length", 0))
        body = await read_limited(request.stream()) if announced <= MAX_RECORD_BYTES else None
        if body is None:
            raise ProxyError(413, "request_too_large", f"the request {TOO_LARGE}")
        return await client.while_connected(self._forward(client, path, body))

    def _check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(secrets.compare_digest(key.strip().encode(), self._key.encode()) for key in keys):
            how = "as `Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ProxyError(401, "invalid_api_key", f"send the proxy's key {how}")

    async def _forward(self, client: "_Client", path: str, body: bytes) -> None:
        try:
            request = None if path == _MODELS else await self._adapted(path, body)
        except CiprError as error:
            raise ProxyError(400, "invalid_request", str(error)) from None
        route = CHAT if isinstance(request, TranslatedRequest) else path
        is_anthropic = client.codec is anthropic and not self._translates
        given = client.request.query_params.items() if path == _MODELS else ()
        paging = {key: value for key, value in given if key in _PAGING}
        send = functools.partial(self._upstream.open, route, paging, client.headers, is_anthropic)

        async def ask(body: bytes) -> bytes:
            async with send(body) as reply:
                return await reply.read()

        async with send(request.body if request else body) as reply:
            if not reply.is_success:
                return await self._pass_error(reply, client, request, route)
            if not request or route == _COUNT:
                return await self._relay(reply, client)
            try:
                if path == _COUNT:
                    return await client.answer(200, _counted(await reply.read()))
                return await self._restore(reply, client, _translator(request, ask if self._repair else None))
            except StreamFailure as failure:
                return await client.fail(502, loads(self._cleaned(dumps(failure.event), request)))
            except ProxyError:
                raise
            except CiprError as error:
                kind = "chat completion" if route == CHAT else f"reply of /v1{route}"
                cause = self._cleaned(f"the upstream's reply is no {kind}: {error}", request)
                raise ProxyError(502, "upstream_malformed", cause) from None

    async def _adapted(self, path: str, body: bytes) -> RequestTranslator | None:
        """None for a request that goes on as it is."""
        fields, codec, prompting = read_fields(body), _CODECS.get(path), self._prompting
        has_tools, earlier = offers_tools(fields), ""
        if codec is responses and not self._translates:
            _, earlier = split_id(field_of(fields, PREVIOUS))
        adapt: Callable[[Fields, Catalog, Prompting], RequestTranslator]
        read: Convert
        write: Convert
        if codec and self._translates:
            adapt = functools.partial(TranslatedRequest, codec=codec, only_counts=path == _COUNT)
            read, write = lambda tools: only_functions(codec.to_chat_tools(tools)), list
            prompting = prompting if has_tools else Prompting(None, None, None)
        elif not (has_tools or earlier):
            return None
        elif codec:
            adapt = functools.partial(NativeRequest, codec=codec)
            read, write = codec.to_chat_tools, codec.from_chat_tools
        else:
            adapt, read, write = RequestTranslator, list, list

        tools = bytes(fields["tools"]) if has_tools else b"[]"
        if not (catalog := self._catalogs.get(key := f"{path} {earlier} ".encode() + tools)):
            is_quick = len(tools) <= _QUICK_TOOL_BYTES and not (b"$ref" in tools or earlier)  # which expand
            make = functools.partial(Catalog, tools, prompting.canonicalize, read, write, earlier)
            catalog = await _computed(make, is_quick)
            self._catalogs.put(key, catalog)
        return await _computed(lambda: adapt(fields, catalog, prompting), len(body) <= _QUICK_BYTES)

    async def _relay(self, reply: Reply, client: "_Client") -> None:
        if not reply.is_stream:
            return await client.answer(reply.status, await reply.read(), reply.headers)
        await client.begin(reply.headers)
        async for piece in reply.pieces():
            await client.write(piece)
        return await client.write(b"", is_last=True)

    async def _restore(self, reply: Reply, client: "_Client", translator: ResponseTranslator) -> None:
        if not reply.is_stream:
            text = msgspec.json.encode(await translator.whole(await reply.read()))
            return await client.answer(reply.status, text, reply.headers | _JSON)
        await client.begin(reply.headers)
        async for arrived in reply.events():  # reading on to the end lets the connection be used again
            for event in arrived:
                if not translator.is_over:
                    client.queue(await translator.feed(event))
            client.queue([] if translator.is_over else translator.settled())
            await client.flush(translator.is_over)
        if not translator.is_over:
            client.queue(await translator.end())
            await client.flush(is_last=True)
        return None

    async def _pass_error(
        self, reply: Reply, client: "_Client", request: RequestTranslator | None, route: str
    ) -> None:
        text = self._cleaned((await reply.read()).decode(errors="replace"), request)
        if not client.codec:
            return await client.answer(reply.status, text.encode(), reply.headers)
        body = _as_object(text)
        error = client.codec.error(reply.status, body)
        if reply.status in (404, 405) and route in _CODECS and "model" not in text.lower():
            error["error"]["message"] = (
                f"{text[:300]} (If the upstream lacks /v1{route}, use --upstream-api chat.)"
            )
        return await client.answer(reply.status, msgspec.json.encode(error), reply.headers | _JSON)

    def _cleaned(self, error: str, request: RequestTranslator | None) -> str:
        """An error's text or JSON, in real names and without the upstream's key."""
        if request:
            interface = request.exchange.interface
            meant = interface.arguments_meant(Message("assistant", error))
            restore = functools.partial(interface.restore_text, arguments=meant)
            if restore(error) != error:
                is_json = _as_object(error) != {"message": error}
                error = dumps(with_texts(loads(error), restore)) if is_json else restore(error)
        return self._upstream.redacted(error)


def _translator(request: RequestTranslator, ask: Ask | None) -> ResponseTranslator:
    if isinstance(request, NativeRequest):
        return NativeResponse(request, ask)
    if isinstance(request, TranslatedRequest):
        return TranslatedResponse(request, ask)
    return ResponseTranslator(request, ask)


def _counted(completion: bytes) -> bytes:
    if (tokens := token_count(_as_object(completion.decode(errors="replace")), "prompt_tokens")) is None:
        raise CiprError("it has no count of the prompt's tokens")
    return msgspec.json.encode({"input_tokens": tokens})


def _as_object(text: str) -> Json:
    with contextlib.suppress(CiprError):
        if isinstance(body := loads(text), dict):
            return body
    return {"message": text}


async def _computed(compute: Callable[[], T], is_quick: bool) -> T:
    return compute() if is_quick else await asyncio.to_thread(compute)


class _Client:
    """The way back, in the client's protocol. Once a stream has begun, an error can only be an event."""

    def __init__(self, request: Request, send: Send, path: str) -> None:
        self.request, self._send = request, send
        self.headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in request.scope["headers"]}
        is_anthropic = path != CHAT and (
            path.startswith(anthropic.ROUTE) or "anthropic-version" in self.headers
        )
        self.codec: Codec | None = _CODECS.get(path, anthropic if is_anthropic else None)
        self.status: int | None = None
        self.is_answered = False
        self._queued: list[bytes] = []
        self._events, self._written_at = 0, time.monotonic()

    async def answer(self, status: int, body: bytes, headers: Mapping[str, str] = _JSON) -> None:
        await self._start(status, {**headers, "content-length": str(len(body))})
        await self.write(body, is_last=True)

    async def begin(self, headers: Mapping[str, str]) -> None:
        await self._start(200, {**headers, "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, piece: bytes, is_last: bool = False) -> None:
        if not self.is_answered:
            self.is_answered, self._written_at = is_last, time.monotonic()
            await self._send({"type": "http.response.body", "body": piece, "more_body": not is_last})

    def queue(self, events: list[Json]) -> None:
        for event in events:
            if self.codec:
                event, self._events = self.codec.numbered(event, self._events), self._events + 1
                self._queued.append(b"event: %b\n" % msgspec.json.encode(str(event.get("type")))[1:-1])
            self._queued.append(b"data: %b\n\n" % msgspec.json.encode(event))

    async def flush(self, is_last: bool) -> None:
        """Events that arrived together go out together."""
        text, self._queued = b"".join(self._queued), []
        if is_last and not self.codec:
            text += f"data: {DONE}\n\n".encode()
        if text or is_last or time.monotonic() - self._written_at > _QUIET_SECONDS:
            await self.write(text or b":\n\n", is_last)

    async def fail(self, status: int, error: Json) -> None:
        error = self.codec.error(status, error) if self.codec else error
        if self.status is None:
            await self.answer(status, msgspec.json.encode(error))
        elif not self.is_answered:
            self.status = status
            self._queued.append(b"\n\n")  # a relayed event may have been cut
            self.queue([self.codec.error_event(error) if self.codec else error])
            await self.write(b"".join(self._queued), is_last=True)

    async def while_connected(self, work: Awaitable[None]) -> None:
        """The request's body must have been read. Raises `ClientDisconnect` if the client leaves."""

        async def watch() -> None:
            await self.request.receive()
            if not self.is_answered:
                connected.reschedule(0)

        try:
            async with asyncio.timeout(None) as connected:
                watcher = asyncio.create_task(watch())
                try:
                    await work
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise ClientDisconnect from None
