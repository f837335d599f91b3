"""The proxy's connection to its upstream."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Mapping

import aiohttp
import httpx2
import yarl

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, Json
from ..core.protocols import anthropic, responses
from ..support.apis import TOO_LARGE, read_limited, redacted, route, without_secrets

# Headers, by how their names begin.
_SENT_ON = ("openai-", "anthropic-", "x-request-id", "traceparent", "tracestate")
_SENT_BACK = (
    *("content-type", "retry-after", "request-id", "x-request-id", "x-ratelimit-", "x-should-retry"),
    *("openai-", "anthropic-"),
)

_HEADER_BYTES = 2**16
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # shorter than servers keep an idle connection, or it might close as we reuse it


class ProxyError(CiprError):
    """An error of the proxy's own. Its message is for the client, and never for the log."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class Upstream:
    """Use it with `async with`. It keeps no cookies, follows no redirect, and ignores `HTTP_PROXY`."""

    def __init__(self, url: str, key: str, timeout: float, passes_keys: bool) -> None:
        self.shown = without_secrets(url, "--upstream")
        if httpx2.URL(url).userinfo:
            raise CiprError("--upstream holds a user name: give a key with --upstream-key-env instead")
        self._url = functools.cache(lambda path: yarl.URL(str(route(url, path)), encoded=True))
        # The roots that the official clients trust: the system's, which Python alone may not find.
        self._tls = httpx2.create_ssl_context() if httpx2.URL(url).scheme == "https" else True
        self._key, self._timeout, self._passes_keys = key, timeout, passes_keys and not key

    async def __aenter__(self) -> None:
        # Not httpx, which takes a millisecond more for each request.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=self._tls),
            headers={"accept-encoding": "identity"},  # a gateway that compresses a stream holds it back
            max_field_size=_HEADER_BYTES,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=self._timeout),
        )

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def open(
        self,
        path: str,
        query: Mapping[str, str],
        client_headers: Mapping[str, str],
        is_anthropic: bool,
        body: bytes,
    ) -> AsyncIterator["Reply"]:
        """Leaving early closes the connection, which is how servers learn to stop generating."""
        headers = self._headers(client_headers, is_anthropic)
        method, headers = (
            ("POST", headers | {"content-type": "application/json"}) if body else ("GET", headers)
        )
        url = self._url(path).update_query(query) if query else self._url(path)
        try:
            async with asyncio.timeout(self._timeout):  # an upstream may not even read the request
                response = await self._session.request(
                    method, url, data=body or None, headers=headers, allow_redirects=False
                )
            async with response:
                if 300 <= response.status < 400:
                    raise ProxyError(
                        502, "upstream_redirect", "the upstream redirects, which is not followed"
                    )
                yield Reply(response)
        except TimeoutError:
            raise ProxyError(504, "upstream_timeout", "the upstream did not answer in time") from None
        except aiohttp.ClientError as error:
            cause = type(error).__name__.replace("ClientConnector", "Connect")
            raise ProxyError(502, "upstream_failed", f"the upstream failed ({cause})") from None

    def _headers(self, given: Mapping[str, str], is_anthropic: bool) -> dict[str, str]:
        key = given.get("x-api-key", "") if self._passes_keys else self._key
        headers = anthropic.headers(key) if is_anthropic else responses.headers(key)
        sent_on = (*_SENT_ON, "authorization") if self._passes_keys else _SENT_ON
        return headers | {name: value for name, value in given.items() if name.startswith(sent_on)}

    def redacted(self, text: str) -> str:
        return redacted(text, self._key)


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status, self.pieces = response.status, response.content.iter_any
        pairs = ((name.decode("latin-1").lower(), value) for name, value in response.raw_headers)
        self.headers = {name: value.decode("latin-1") for name, value in pairs if name.startswith(_SENT_BACK)}
        self.is_success = 200 <= self.status < 300
        self.is_stream = self.headers.get("content-type", "").startswith("text/event-stream")

    async def read(self) -> bytes:
        if (body := await read_limited(self.pieces())) is None:
            raise _too_large()
        return body

    async def events(self) -> AsyncIterator[list[str]]:
        """The data of server-sent events, in a list for those that arrive together."""
        unfinished, data = bytearray(), bytearray()
        async for piece in self.pieces():
            unfinished += piece
            if len(unfinished) + len(data) > MAX_RECORD_BYTES:
                raise _too_large()
            arrived = []
            if b"\n" in piece:
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        data += line[5:] + b"\n"
                    elif not line.strip():
                        arrived.append(data.decode(errors="replace").strip())
                        data.clear()
            yield list(filter(None, arrived))


def _too_large() -> ProxyError:
    return ProxyError(502, "upstream_too_large", f"the upstream's response {TOO_LARGE}")
