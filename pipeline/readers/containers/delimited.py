"""CSV and TSV with a header. Cells stay text here: formats decode those that hold JSON."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ....core.errors import CiprError
from ....core.jsontext import MAX_RECORD_BYTES
from .raw import TOO_LARGE, RawRecord

_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*$')
_TITLE_LINES = 30
_ONE_NAME = re.compile(r'"?[A-Za-z_][\w.]*"?')


def delimiter_of(head: bytes) -> str | None:
    """None unless the text begins with a row of column names."""
    header = next(iter(head.lstrip(b"\r\n")[:4096].decode(errors="replace").splitlines()), "")
    if hint := _EXCEL_HINT.match(header):
        return hint[1]
    if header.lstrip('" \t').startswith(("{", "[", "#", "/")) or '":' in header:
        return None
    delimiter = max(",\t;", key=header.count)
    return delimiter if delimiter in header or _ONE_NAME.fullmatch(header) else None


def header_below(path: Path, headings: Collection[str]) -> int | None:
    """The line on which a row names some of these columns, if other text stands above it."""
    with path.open("rb") as file:
        lines = file.read(2**14).decode(errors="replace").splitlines()
    wanted = {heading.lower() for heading in headings}
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        cells = {cell.strip('\ufeff" ').lower() for cell in re.split("[,\t;]", line)}
        if len(cells & wanted) > 1:
            return (
                number
                if any(above.strip() and "sep=" not in above for above in lines[: number - 1])
                else None
            )
    return None


def records(stream: BinaryIO, delimiter: str) -> Iterator[RawRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    # Bytes that are not UTF-8 are carried as far as their record, which alone is refused.
    text, size = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline=""), 0

    def lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(MAX_RECORD_BYTES + 1):
            size += len(line)
            if size > MAX_RECORD_BYTES:
                raise CiprError(f"line {rows.line_num}: a row is {TOO_LARGE}, or a quote never closes")
            yield line

    rows: Any = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    number = 0
    while True:
        line, size = rows.line_num + 1, 0
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if not names or rows.line_num > line:  # there is no telling how many rows it ran into
                raise CiprError(f"line {line}: a quote does not close, or not at its cell's end") from None
            number += 1
            yield RawRecord(number, line, b"", f"a cell is not quoted properly: {error}")
            continue
        if not any(map(str.strip, cells)) or (not names and cells[0].startswith("sep=")):
            continue
        if names:
            number += 1
            yield _record(number, line, names, cells)
        else:
            names = _names(cells)


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(cells, 1)]
    if len(set(names)) < len(names):
        raise CiprError("two columns of its header have the same name")
    return names


def _record(number: int, line: int, names: list[str], cells: list[str]) -> RawRecord:
    if len(cells) < len(names) or any(cells[len(names) :]):
        problem = f"its cells do not match the header's {len(names)}: is it cut short, or a cell not quoted?"
        return RawRecord(number, line, b"", problem)
    return RawRecord.of(number, line, {name: cell for name, cell in zip(names, cells, strict=False) if cell})
