"""Streaming the records of a file, whose kind is told from its first bytes and never from its extension.

JSON is cut into records here and parsed by us. Arrow's and datasets' JSON readers infer one struct for all
records, which pads, reorders and retypes schemas and arguments.
"""

import contextlib
import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from ....core.errors import CiprError
from ....core.jsontext import Json, dumps, loads
from . import columnar, delimited, jsonfile
from .raw import RawRecord

__all__ = ["WRAPPERS", "RawRecord", "read_records"]

_HEAD_BYTES = 2**20
_SMALL_BYTES, _SMALL_FIELDS = 256, 32
_NAN = rb'"\u0000NaN"'  # carries one through the parser, to the record that must answer for it
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a workbook: unpack it, or save it as CSV",
    b"BZh": "compressed with bzip2: unpack it first",
    b"\xfd7zXZ": "compressed with xz: unpack it first",
    b"version https://git-lfs": "a Git LFS pointer: run `git lfs pull`",
}
WRAPPERS = ("data", "rows", "records", "examples", "samples", "simulations")


def read_records(path: Path) -> Iterator[RawRecord]:
    """A fault of the whole file is a `CiprError`. One that costs a single record is that record's."""
    with path.open("rb") as file:
        magic = file.read(32)
    try:
        if columnar.is_columnar(magic):
            yield from columnar.records(path, magic)
        else:
            compression = next(
                (name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), None
            )
            yield from _text_records(path, compression)
    except UnicodeError as error:
        raise CiprError(f"its text is damaged ({error}): save it as UTF-8") from None
    except (pa.ArrowException, OSError, MemoryError) as error:  # a damaged length can ask for any memory
        raise CiprError(
            f"damaged or cut short: {str(error) or type(error).__name__}".splitlines()[0]
        ) from None


def _text_records(path: Path, compression: str | None) -> Iterator[RawRecord]:
    @contextlib.contextmanager
    def opened(encoding: str) -> Iterator[io.BufferedReader]:
        with path.open("rb", buffering=0) as file:
            stream = pa.input_stream(file, compression=compression) if compression else file
            if encoding != "utf-8":
                stream = pa.transcoding_input_stream(
                    pa.input_stream(stream, compression=None), encoding, "utf-8"
                )
            yield io.BufferedReader(stream, _HEAD_BYTES)

    with opened("utf-8") as stream:
        start = stream.read(32)
    if cause := next((cause for magic, cause in _UNREADABLE.items() if start.startswith(magic)), None):
        raise CiprError(cause)
    if columnar.is_columnar(start):
        raise CiprError(f"a table compressed with {compression}: unpack it first")
    encoding = json.detect_encoding(start)
    mark = b"\xef\xbb\xbf" if encoding == "utf-8-sig" else b""
    with opened(encoding.removesuffix("-sig")) as stream:
        head = stream.read(_HEAD_BYTES).removeprefix(mark)
    with opened(encoding.removesuffix("-sig")) as stream:
        stream.read(len(mark))
        if delimiter := delimited.delimiter_of(head):
            yield from delimited.records(stream, delimiter)
        else:
            yield from _unwrapped(jsonfile.records(stream, head))


def _unwrapped(records: Iterator[RawRecord]) -> Iterator[RawRecord]:
    """A file that is one object, such as `{"data": [...]}`, stands for the records in that list."""
    first = list(itertools.islice(records, 2))
    with contextlib.suppress(CiprError):
        whole = loads(first[0].finite(_NAN).data) if len(first) == 1 else None
        if isinstance(whole, dict) and whole.keys().isdisjoint(("messages", "conversations")):
            for key in (key for key in WRAPPERS if isinstance(whole.get(key), list)):
                shared = _shared_fields(whole, key)
                items = enumerate((_inheriting(item, shared) for item in whole[key]), 1)
                raws = (RawRecord.of(number, None, item) for number, item in items)
                return (replace(raw, data=raw.data.replace(_NAN, b"NaN")) for raw in raws)
    return itertools.chain(first, records)


def _shared_fields(whole: Json, key: str) -> Json:
    """What every record gets of the object around them: the tools, a policy, and whatever is small."""
    small = {k: v for k, v in whole.items() if k != key and len(dumps(v)) <= _SMALL_BYTES}
    shared = dict(itertools.islice(small.items(), _SMALL_FIELDS))
    shared |= {
        k: whole[k]
        for k in ("tools", "system", "info")
        if k in whole and (k != "info" or key == "simulations")
    }
    others = [k for k in whole if k != key and k not in shared]
    return shared | ({"fields_not_read": others[:_SMALL_FIELDS]} if others else {})


def _inheriting(item: object, shared: Json) -> object:
    if not isinstance(item, dict):
        return item
    return item | {key: value for key, value in shared.items() if item.get(key) is None}
