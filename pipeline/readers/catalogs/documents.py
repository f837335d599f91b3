"""A catalog's file as a JSON value, be it JSON, JSON Lines or YAML."""

import io
import json
import re
from pathlib import Path
from typing import Any

from ....core.errors import CiprError, OverLimit
from ....core.jsontext import MAX_RECORD_BYTES, Json, dumps, expect, loads, loads_at
from ....support.config import parse_yaml
from ..containers import TOO_LARGE, RawRecord, json_lines

_HEAD_BYTES = 2**20
_JSON_START = re.compile(r'\s*(\[|\{\s*["}])')
_JSON_LINES = re.compile(r"\{[^\n]*\}[ \t\r]*\n\s*\{")
_YAML_OPENAPI = re.compile(r"""^["']?(openapi|swagger)["']?:""", re.MULTILINE)


def load_document(path: Path) -> Any:
    data = _read(path, MAX_RECORD_BYTES + 1)
    if len(data) > MAX_RECORD_BYTES:
        raise OverLimit(TOO_LARGE)
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise CiprError("not UTF-8 text: unpack the file, or save it as UTF-8") from None
    if not _JSON_START.match(text) and path.suffix.lower() not in (".json", ".jsonl"):
        value = parse_yaml(text, MAX_RECORD_BYTES)
        try:
            return loads(dumps(value))  # an explicit tag can make a set or a date
        except (TypeError, ValueError) as error:
            raise CiprError(f"holds a value that JSON cannot: {error}") from None
    if _JSON_LINES.match(text.lstrip()):
        return [_parsed(record) for record in json_lines(io.BytesIO(text.encode()))]
    return loads(text)


def first_record(path: Path) -> tuple[Json, bool]:
    """The object that the file is or begins with, and whether it is the whole file."""
    data = _read(path, _HEAD_BYTES)
    head = data.decode(json.detect_encoding(data), "replace").lstrip()
    if not _JSON_START.match(head):
        if path.suffix.lower() not in (".yaml", ".yml"):  # nearly any text would parse as YAML, slowly
            raise CiprError("neither JSON nor YAML")
        if found := _YAML_OPENAPI.search(head):
            return {found[1]: ""}, True  # which spares parsing it
    elif head[0] == "[" or _JSON_LINES.match(head):
        first, _ = loads_at(head, 1 if head[0] == "[" else 0)
        return expect(first, dict, "the first record"), False
    document = load_document(path)
    if isinstance(document, list) and document:
        return expect(document[0], dict, "the first record"), False
    return expect(document, dict, "the file"), True


def _read(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise CiprError(f"cannot be read: {error.strerror}") from None


def _parsed(record: RawRecord) -> Any:
    try:
        return record.parse()
    except CiprError as error:
        raise CiprError(f"line {record.line}: {error}") from None
