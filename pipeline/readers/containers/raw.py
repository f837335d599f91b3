"""A record as it comes out of its file."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ....core.errors import CiprError
from ....core.jsontext import MAX_RECORD_BYTES, loads

TOO_LARGE = f"larger than the limit of {MAX_RECORD_BYTES >> 20} MB"
_STRING_OR_NOT_FINITE = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity', re.DOTALL)


class RawRecord(msgspec.Struct, frozen=True, array_like=True, gc=False):
    number: int  # in its file, from 1
    line: int | None
    data: bytes  # JSON
    problem: str = ""  # why there is no data

    @classmethod
    def of(cls, number: int, line: int | None, value: object) -> "RawRecord":
        try:
            data = msgspec.json.encode(value)
        except UnicodeError:
            return cls(number, line, b"", "not UTF-8 text: save the file as UTF-8")
        except (TypeError, RecursionError) as error:
            return cls(number, line, b"", f"it holds a value that JSON cannot: {error}")
        return cls(number, line, data) if len(data) <= MAX_RECORD_BYTES else cls(number, line, b"", TOO_LARGE)

    def finite(self, stand_in: bytes = b"null") -> "RawRecord":
        """With `stand_in` for each NaN and Infinity, as Python writes them. Itself, if it has none."""
        if b"NaN" not in self.data and b"Infinity" not in self.data:
            return self
        data = _STRING_OR_NOT_FINITE.sub(lambda match: match[1] or stand_in, self.data)
        return self if data == self.data else RawRecord(self.number, self.line, data)

    def parse(self) -> Any:
        if self.problem:
            raise CiprError(self.problem)
        return loads(self.data)


Numbered = tuple[int, RawRecord]  # with the index of its input


def in_batches(records: Iterable[Numbered], most: int, most_bytes: int) -> Iterator[list[Numbered]]:
    batch, size = [], 0
    for numbered in records:
        batch.append(numbered)
        size += len(numbered[1].data)
        if len(batch) == most or size >= most_bytes:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
