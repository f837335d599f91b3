"""Keeping the HTTP headers and keys that a log holds, wherever it holds them, out of `meta`."""

import contextlib
import re
from typing import Any

from ....core.errors import CiprError
from ....core.jsontext import dumps, loads
from ....core.records import Sample
from ....transforms.rotbench import META_KEY

_HEADERS = re.compile(r".*headers?(_?(json|list|raw))?|.*\.headers?\..*", re.IGNORECASE)
_SECRET = (
    r"authorization(?:_token)?|cookies?|passw(?:or)?d|credentials?|secret"
    r"|(?:api|access|secret|private|subscription)[_-]?key|(?:access|api|auth|bearer|refresh|session)[_-]?token"
)
_SECRET_FIELD = re.compile(rf"auth|.*(?:{_SECRET})|(?-i:[A-Z\d_]+_(?:KEY|TOKEN))", re.IGNORECASE)
_SECRET_IN_TEXT = re.compile(
    rf"(?<=[?&])(?:key|token|sig|[\w-]{{0,20}}(?:{_SECRET}|signature))=[^&#\s\"']+&?"  # in a URL's query
    r"|(?<=://)[^/@\s:]+:[^/@\s]+@"
    r"|(?:^|(?<=[\"']))[\w-]{0,9}(?:authorization|api-key|cookie(?=\W+[\w.-]+=))[\"']?: *[\"']?[^\r\n'\"]+"
    r"|\bBearer +(?=[\w.~+/-]*[\d_-])[\w.~+/=-]{8,}|\b(?:sk-|AIza)[\w-]{16,}",
    re.IGNORECASE | re.MULTILINE,
)
_LONG_TOKEN = 20  # which a model's own tokens hardly are
_TELLTALE = re.compile(r"[:=]|sk-|AIza|earer ")
# Calls and results that were moved to `meta` keep their values.
# So does RoTBench's noise, whose keys are arguments' names.
_VALUES = ("arguments", META_KEY)


def without_credentials(sample: Sample) -> Sample:
    meta = _cleaned(sample.meta)
    return (
        sample if meta == sample.meta else sample.replace(meta=meta).noting("HTTP headers or keys left out")
    )


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        is_call = str(value.get("type")).endswith(("_call", "tool_use", "tool_result"))
        kept = (*_VALUES, "input", "output", "content") if is_call or value.get("role") == "tool" else _VALUES
        return {
            key: child if key in kept else _cleaned(child)
            for key, child in value.items()
            if not _is_credential(str(key), child)
        }
    if isinstance(value, list):
        return [_cleaned(item) for item in value if not _is_secret_pair(item)]
    if not isinstance(value, str) or not _TELLTALE.search(value):
        return value
    if value.lstrip().startswith(("{", "[", '"')):  # a table's cell, or a body that was logged as text
        with contextlib.suppress(CiprError):
            cleaned = _cleaned(decoded := loads(value))
            return value if cleaned == decoded else dumps(cleaned)
    return _SECRET_IN_TEXT.sub("", value)


def _is_secret_pair(item: object) -> bool:
    """As HAR files, traces and WSGI list a header."""
    match item:
        case [str(name), str()] | {"name": str(name), "value": _} | {"key": str(name), "value": _}:
            return bool(_SECRET_FIELD.fullmatch(name))
    return False


def _is_credential(key: str, value: object) -> bool:
    if not (value and isinstance(value, str | list | dict)):
        return False
    if not _HEADERS.fullmatch(key):
        is_token = key.lower().endswith("token") and isinstance(value, str) and len(value) >= _LONG_TOKEN
        return is_token or bool(_SECRET_FIELD.fullmatch(key))
    # A table or a page has headers too, but those are plain words.
    texts = value if isinstance(value, list) else [value]
    is_plain = all(isinstance(text, str) and ":" not in text for text in texts)
    return not is_plain or key.lower() not in ("header", "headers", "table_headers", "column_headers")
