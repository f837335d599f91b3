"""Cutting JSON text into records without parsing it, so that a bad record costs only itself."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from ....core.errors import CiprError
from ....core.jsontext import MAX_RECORD_BYTES
from .raw import TOO_LARGE, RawRecord

_CHUNK_BYTES = 2**20
_OBJECT_ON_MANY_LINES = re.compile(rb'\s*\{[ \t]*\r?\n\s*"')
_LISTS_ON_LINES = re.compile(rb"\s*\[[^\n]*\]\r?\n\s*\[")
_RECORD_ON_A_LINE = re.compile(rb'^\s*"*\{', re.MULTILINE)

_NEXT_OBJECT = re.compile(rb"[\r\n]\{")

_IS_MARK = np.zeros(256, bool)
_IS_MARK[list(b'"[]{},')] = True
_NESTS = np.zeros(256, np.int8)
_NESTS[list(b"[{")], _NESTS[list(b"]}")] = 1, -1


def records(stream: BinaryIO, head: bytes) -> Iterator[RawRecord]:
    """JSON Lines, one array, or objects that follow each other. `head` is how the stream begins."""
    if head.lstrip().startswith(b"[") and not _LISTS_ON_LINES.match(head):
        return _values(stream, in_array=True)
    if head.strip() and not _RECORD_ON_A_LINE.search(head) and not _LISTS_ON_LINES.match(head):
        raise CiprError("not JSON, JSON Lines, CSV, Parquet or Arrow")
    if _OBJECT_ON_MANY_LINES.match(head) or (b"\r" in head and b"\n" not in head):
        return _values(stream, in_array=False)
    return lines(stream)


def lines(stream: BinaryIO) -> Iterator[RawRecord]:
    """JSON Lines, less the blank ones."""
    number = line = 0
    while data := stream.readline(MAX_RECORD_BYTES + 2):
        line += 1
        if len(data) > MAX_RECORD_BYTES + 1:
            while data and not data.endswith(b"\n"):
                data = stream.readline(_CHUNK_BYTES)
            number += 1
            yield RawRecord(number, line, b"", TOO_LARGE)
        elif data := data.strip().removeprefix(b"\xef\xbb\xbf"):  # files joined by `cat` keep their marks
            number += 1
            yield RawRecord(number, line, data)


def _values(stream: BinaryIO, in_array: bool) -> Iterator[RawRecord]:
    number, line, size = 0, 1, 0
    first_line: int | None = None  # of the value that is being gathered
    parts: list[bytes] = []
    for part, is_last in _pieces(stream, in_array):
        text = part if first_line else part.lstrip(b" \t\r\n,")
        if text and not first_line:
            first_line = line + part.count(b"\n", 0, len(part) - len(text))
        line, size = line + part.count(b"\n"), size + len(text)
        if text and size <= MAX_RECORD_BYTES:
            parts.append(text)
        if is_last and first_line:
            number += 1
            fits = size <= MAX_RECORD_BYTES
            yield RawRecord(number, first_line, b"".join(parts) if fits else b"", "" if fits else TOO_LARGE)
            first_line, size, parts = None, 0, []
    if first_line and (size > MAX_RECORD_BYTES or _NEXT_OBJECT.search(b"".join(parts))):
        raise CiprError(f"line {first_line}: this record never closes, and hides those after it")
    if first_line:
        yield RawRecord(number + 1, first_line, b"", "the file ends inside this record: is it cut short?")


def _pieces(stream: BinaryIO, in_array: bool) -> Iterator[tuple[bytes, bool]]:
    """The text in pieces, and whether each ends a value. The array's own brackets and commas are left out."""
    scanner, is_open, is_closed = _Scanner(), False, False
    while chunk := stream.read(_CHUNK_BYTES):
        places, marks, depths = scanner.scan(chunk)
        if len(depths) and depths.min() < 0:
            raise CiprError("its JSON brackets do not match")
        closes = (depths == 0) & (_NESTS[marks] < 0)
        ends = closes | ((depths == 1) & (marks == ord(","))) if in_array else closes
        done = 0
        if in_array and not is_open and len(places):
            is_open, done = True, places[0] + 1
            yield chunk[: places[0]], False
        for place, is_close in zip(places[ends].tolist(), closes[ends].tolist(), strict=True):
            if is_closed:
                break
            yield chunk[done : place if in_array else place + 1], True
            done, is_closed = place + 1, in_array and is_close
        if is_closed and chunk[done:].strip():
            raise CiprError("more text follows the end of its JSON array")
        yield chunk[done:], False
    if in_array and not is_closed:
        raise CiprError("its JSON array never closes: is the file cut short?")


class _Scanner:
    """Finds the brackets and commas outside strings, a chunk at a time, and the depth after each."""

    def __init__(self) -> None:
        self._depth = self._quotes = 0
        self._is_escaped = False

    def scan(self, chunk: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        plain = (
            (b"_" + chunk[1:] if self._is_escaped else chunk).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        )
        self._is_escaped = plain.endswith(b"\\")
        codes = np.frombuffer(plain, np.uint8)
        places = np.flatnonzero(_IS_MARK.take(codes))
        is_quote = codes[places] == ord('"')
        places = places[((np.cumsum(is_quote) + self._quotes) % 2 == 0) & ~is_quote]
        marks = codes[places]
        depths = np.cumsum(_NESTS[marks], dtype=np.int64) + self._depth
        self._quotes += int(is_quote.sum())
        self._depth = int(depths[-1]) if len(depths) else self._depth
        return places, marks, depths
