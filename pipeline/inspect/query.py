"""SQL over a built dataset, with DuckDB."""

import glob
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from ...core.errors import CiprError
from ...support.console import counted
from ...support.tables import Table
from ..store import REJECTS, Dataset

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation

_WIDEST_CELL = 80
_REJECT_COLUMNS = "{file: 'varchar', record: 'bigint', line: 'bigint', reason: 'varchar'}"


@contextmanager
def database() -> Iterator[Connection]:
    """It spills to a temporary folder, and downloads no extension."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"temp_directory": scratch, "autoinstall_known_extensions": "false"}
        try:
            with duckdb.connect(config=dict(settings)) as connection:
                connection.execute("set enable_progress_bar = false")
                yield connection
        except (duckdb.Error, pa.ArrowException) as error:
            raise CiprError(str(error)) from None


def rows_of(dataset: Dataset, perturbation: str) -> str:
    """A query for the rows of one config, each with its `split`."""
    files: dict[str, list[str]] = {}
    for shard in (shard for shard in dataset.info.shards if shard.perturbation == perturbation):
        if not (path := dataset.file(shard)).is_file():
            raise CiprError(f"{path} is missing: build the dataset again")
        files.setdefault(shard.split, []).append(_path(path))
    return " union all ".join(
        f"select *, {_literal(split)} as split "
        f"from read_parquet([{', '.join(paths)}], hive_partitioning = false)"
        for split, paths in files.items()
    )


def rejects_of(dataset: Dataset) -> str | None:
    """A query for the records left out. A copy of a dataset may have come without them."""
    if not (path := dataset.folder / REJECTS).is_file():
        return None
    return f"from read_ndjson({_path(path)}, columns = {_REJECT_COLUMNS}, hive_partitioning = false)"


def _path(path: Path) -> str:
    """DuckDB takes every path for a pattern."""
    return _literal(glob.escape(str(path.absolute())))


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def add_views(connection: Connection, dataset: Dataset) -> None:
    views = {name: rows_of(dataset, name) for name in dataset.info.configs}
    if "rejects" not in map(str.lower, views) and (rejects := rejects_of(dataset)):
        views["rejects"] = rejects
    for name, query in views.items():
        connection.sql(query).create_view(name, replace=False)


def streamed(result: Relation) -> Iterator[tuple[Any, ...]]:
    for batch in result.to_arrow_reader(1024):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def json_lines(result: Relation) -> Iterator[str]:
    lines = result.query("cipr_result", "select to_json(cipr_result) from cipr_result")
    assert lines is not None
    return (line for (line,) in streamed(lines))


def as_table(result: Relation, most: int) -> str:
    """The first rows, a line each, and how many there are."""

    def cell(value: str | None) -> str:
        text = "NULL" if value is None else value.replace("\n", r"\n").replace("\t", r"\t")
        return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 1]}…"

    texts = streamed(result.select(", ".join(f"#{n}::varchar" for n in range(1, len(result.columns) + 1))))
    rows, rest = list(itertools.islice(texts, most)), sum(1 for _ in texts)
    table = Table("", list(map(cell, result.columns)), [list(map(cell, row)) for row in rows])
    shown = f", of which {len(rows):,} are shown: raise --limit, or use --json" if rest else ""
    return f"{table}\n{counted(len(rows) + rest, 'row')}{shown}".removeprefix("\n")
