"""Which key an endpoint gets, and keeping every credential out of what is shown or stored."""

import base64
import json
import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import httpx2

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..support.console import without_credentials

HIDDEN = "[key]"
# Random text, wherever it stands. Names of models and routes break into shorter words.
LIKE_A_KEY = re.compile(r"\bsk-[\w-]{8,}|(?<![A-Za-z0-9])(?=[A-Za-z]*+[0-9])[A-Za-z0-9]{20,}")

_NAMES_A_KEY = re.compile(
    r"(?:key|token|secret|password|auth|authorization|credentials?|cookie|headers|signature)$", re.IGNORECASE
)
_SHORTEST_IN_A_QUERY = 8  # a shorter value, as in `v=1`, is a key only if its name says so


def api_key(url: str, variable: str | None, flag: str) -> str:
    """The key in `variable`, which `flag` names. With none, OpenAI's own host gets OpenAI's usual key."""
    if variable:
        if variable not in os.environ:
            raise CiprError(f"{flag} should name an environment variable that is set")
        return os.environ[variable]
    parsed = httpx2.URL(url)
    is_openai = parsed.scheme == "https" and f".{parsed.host}".endswith(".api.openai.com")
    return os.environ.get("OPENAI_API_KEY", "") if is_openai else ""


def without_keys(body: Json, found: list[str] | None = None) -> Json:
    """Fields of a request as they may be stored. `found` gathers what was taken out."""

    def cleaned(value: Any, is_named: bool) -> Any:
        if isinstance(value, dict):
            return {k: cleaned(v, is_named or bool(_NAMES_A_KEY.search(k))) for k, v in value.items()}
        if isinstance(value, list):
            return [cleaned(item, is_named) for item in value]
        if not isinstance(value, str):
            return value
        if not (is_named or LIKE_A_KEY.search(value) or without_credentials(value) != value):
            return value
        if found is not None:
            found.append(value)
        return HIDDEN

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
    yield from LIKE_A_KEY.findall(parsed.path)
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
    return re.sub("|".join(map(re.escape, longest_first)), HIDDEN, text) if forms else text
