"""Reaching a model's API: its routes, its key, and what may be shown or stored of either."""

import base64
import json
import os
import re
from collections.abc import AsyncIterable, Iterator
from typing import Any
from urllib.parse import quote

import httpx2

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, Json
from ..core.protocols import CODECS, anthropic
from .console import without_credentials

CHAT = "/chat/completions"
ROUTES = {"chat": CHAT} | {api: codec.ROUTE for api, codec in CODECS.items()}
TOO_LARGE = f"passes the limit of {MAX_RECORD_BYTES >> 20} MB"


def route(url: str, path: str) -> httpx2.URL:
    """A route of the API at `url`, which may lack its `/v1` or name a route itself."""
    base, named = httpx2.URL(url), api_named(url)
    root = base.path.rstrip("/").removesuffix(ROUTES[named] if named else "")
    # Anthropic's clients add the version themselves, so its imitators give their URLs without one.
    lacks_version = path.startswith(anthropic.ROUTE) and not (named or re.search(r"/v\d\w*$", root))
    return base.copy_with(path=root + ("/v1" if lacks_version or not root else "") + path)


def api_named(url: str) -> str | None:
    path = httpx2.URL(url).path.rstrip("/")
    return next((api for api, ending in ROUTES.items() if path.endswith(ending)), None)


async def read_limited(chunks: AsyncIterable[bytes]) -> bytes | None:
    """A whole body, or None if it passes the limit."""
    body = bytearray()
    async for chunk in chunks:
        body += chunk
        if len(body) > MAX_RECORD_BYTES:
            return None
    return bytes(body)


# Which key a server gets, and what may be shown or stored

_HIDDEN = "[key]"
_USUAL_KEYS = {"api.openai.com": "OPENAI_API_KEY", "api.anthropic.com": "ANTHROPIC_API_KEY"}
# Random text, wherever it stands. Names of models and routes break into shorter words.
_LIKE_A_KEY = re.compile(r"\bsk-[\w-]{8,}|(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])[A-Za-z0-9]{20,}")

_NAMES_A_KEY = re.compile(
    r"(?:key|token|secret|password|auth|authorization|credentials?|cookie|headers|signature)$", re.IGNORECASE
)
_SHORTEST_IN_A_QUERY = 8  # a shorter value, as in `v=1`, is a key only if its name says so


def api_key(url: str, variable: str | None, flag: str) -> str:
    """The key in `variable`, which `flag` names. With none, a provider's own host gets its usual key."""
    if variable:
        if variable not in os.environ:
            raise CiprError(f"{flag} should name an environment variable that is set")
        return os.environ[variable]
    parsed = httpx2.URL(url)
    for host, usual in _USUAL_KEYS.items():
        if parsed.scheme == "https" and f".{parsed.host}".endswith(f".{host}"):
            return os.environ.get(usual, "")
    return ""


def sendable(key: str) -> str:
    if not ((key := key.strip()).isascii() and key.isprintable()):
        raise CiprError("the API key holds characters that cannot be sent in a header")
    return key


def without_secrets(url: str, what: str = "the endpoint") -> str:
    """A URL that is fit to show and store. Raises `CiprError` if it is not one of HTTP."""
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) < 2**16:
        raise CiprError(f"{what} should be a URL such as http://localhost:8000/v1")
    bare = parsed.copy_with(userinfo=b"", query=None, fragment=None)
    return redacted(str(bare), *_LIKE_A_KEY.findall(bare.path))


def without_keys(body: Json, found: list[str] | None = None) -> Json:
    """Fields of a request as they may be stored. `found` gathers what was taken out."""

    def cleaned(value: Any, is_named: bool) -> Any:
        if isinstance(value, dict):
            return {k: cleaned(v, is_named or bool(_NAMES_A_KEY.search(k))) for k, v in value.items()}
        if isinstance(value, list):
            return [cleaned(item, is_named) for item in value]
        if not isinstance(value, str):
            return value
        if not (is_named or _LIKE_A_KEY.search(value) or without_credentials(value) != value):
            return value
        if found is not None:
            found.append(value)
        return _HIDDEN

    return {**cleaned(body, is_named=False)}


def secrets_in(url: str, body: Json) -> Iterator[str]:
    """What a request carries apart from its API key, and its server may quote."""
    parsed, found = httpx2.URL(url), list[str]()
    without_keys(body, found)
    for name, value in parsed.params.multi_items():
        if len(value) >= _SHORTEST_IN_A_QUERY or _NAMES_A_KEY.search(name):
            found.append(value)
    yield from found
    yield from (value.removeprefix("Bearer ") for value in found)
    yield from _LIKE_A_KEY.findall(parsed.path)
    yield parsed.query.decode()
    if parsed.userinfo:
        yield parsed.password or parsed.username
        yield base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()


def redacted(text: str, *secrets: str) -> str:
    """Servers quote keys in their errors: as they are, or escaped for JSON or a URL."""
    forms = {
        form
        for secret in filter(None, secrets)
        for form in (secret, secret.replace("/", "\\/"), json.dumps(secret)[1:-1], quote(secret, safe=""))
    }
    longest_first = sorted(forms, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), _HIDDEN, text) if forms else text
