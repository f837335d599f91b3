"""The one server that the proxy talks to."""

import contextlib
from collections.abc import AsyncIterator, Mapping

import httpx2

from ..core.errors import CiprError
from .credentials import redacted
from .endpoint import CHAT, TOO_LARGE, read_limited, route, without_secrets

MODELS = "/models"

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # below what servers allow, or one might close a connection as we reuse it
_SENT_ON = ("openai-", "x-request-id", "traceparent", "tracestate")
_SENT_BACK = ("content-type", "retry-after", "x-request-id", "x-ratelimit-", "x-should-retry", "openai-")


class Refusal(CiprError):
    """An error of the proxy's own. Its message is for the client, and never for the log."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def body(self) -> dict[str, object]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class Upstream:
    """A bare transport: it keeps no cookies, follows no redirect, and takes no proxy from the environment."""

    def __init__(self, url: str, key: str, timeout: float, passes_keys: bool) -> None:
        self.shown = without_secrets(url, "--upstream")
        if httpx2.URL(url).userinfo:
            raise CiprError("--upstream holds a user name: give a key with --upstream-key-env instead")
        self._urls = {path: route(url, path) for path in (CHAT, MODELS)}
        self._key = key
        self._sent_on = (*_SENT_ON, "authorization") if passes_keys and not key else _SENT_ON
        self._timeouts = {"connect": min(timeout, _CONNECT_SECONDS), "read": timeout, "write": timeout}
        limits = httpx2.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS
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
                    raise Refusal(502, "upstream_redirect", "the upstream redirects, which is not followed")
                yield response
            finally:
                await response.aclose()
        except httpx2.TimeoutException:
            raise Refusal(504, "upstream_timeout", "the upstream did not answer in time") from None
        except httpx2.HTTPError as error:
            raise Refusal(502, "upstream_failed", f"the upstream failed ({type(error).__name__})") from None

    async def read(self, response: httpx2.Response) -> bytes:
        body = await read_limited(response.aiter_bytes())
        if body is None:
            raise Refusal(502, "upstream_too_large", f"the upstream's response {TOO_LARGE}")
        return body if response.is_success else self.redacted(body.decode("latin-1")).encode("latin-1")

    def redacted(self, text: str) -> str:
        return redacted(text, self._key)


def headers_for_client(response: httpx2.Response) -> dict[str, str]:
    pairs = (
        (name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in response.headers.raw
    )
    return {name: value for name, value in pairs if name.startswith(_SENT_BACK)}


def is_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")
