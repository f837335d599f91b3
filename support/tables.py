"""Tables of text, for the terminal, pages and cards."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    head: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, title: str, records: Iterable[Mapping[str, str]]) -> "Table":
        """The records' keys are the headings. A column that is empty throughout is left out."""
        records = list(records)
        keys = dict.fromkeys(key for record in records for key in record)
        head = [key for key in keys if any(record.get(key) for record in records)]
        return cls(title, head, [[record.get(key, "") for key in head] for record in records])

    def __str__(self) -> str:
        """Never wrapped, so that a line is a row."""
        widths = [max(map(len, column)) for column in zip(self.head, *self.rows, strict=True)]

        def line(cells: list[str]) -> str:
            return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]).rstrip()

        return "\n".join([self.title, *map(line, [self.head, ["-" * width for width in widths], *self.rows])])


def markdown_table(head: list[str], rows: list[list[str]]) -> str:
    def cell(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in (head, ["---"] * len(head), *rows))
