"""A SQL condition on records' fields, evaluated by DuckDB with no access to files or the network."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ..core.errors import CiprError, suggest
from ..core.jsontext import Json, dumps, loads
from .readers.fields import as_object

_SETTINGS: Any = {"enable_external_access": False, "threads": 1, "lock_configuration": True}


class Where:
    """Only the fields that it names become columns, so schemas and calls are never given an Arrow type."""

    def __init__(self, condition: str, place: str) -> None:
        import duckdb

        self._place, self._database = place, duckdb.connect(config=_SETTINGS)
        with self._explained():
            self._condition = duckdb.SQLExpression(condition)
            (parsed,) = self._database.execute(
                "select json_serialize_sql(?)", [f"select {condition}"]
            ).fetchall()
        tree = loads(parsed[0], depth=1000)
        unsteady = "select function_name from duckdb_functions() where stability != 'CONSISTENT'"
        for (name,) in self._database.execute(unsteady).fetchall():
            if f'"function_name":"{name}"' in parsed[0]:  # or a later pass would see other records
                raise CiprError(
                    f"{place}: {name}() can change between builds. For a share, try `hash(id) % 10 = 0`"
                )
        self._fields: Json = {}  # a tree of the dotted names
        for path in _columns(tree):
            level = self._fields
            for key in path:
                level = level.setdefault(key.lower(), {})
        self._found: set[str] = set()
        self._offered: set[str] = set()

    def holds_for(self, records: list[Json]) -> list[bool]:
        if not records:
            return []
        if not self._offered:
            self._offered = set(records[0])
        columns = self._children(records, self._fields, "") or {"_": pa.nulls(len(records))}
        with self._explained():
            result = self._database.from_arrow(pa.table(columns)).select(self._condition)
            if str(result.types[0]) not in ("BOOLEAN", '"NULL"', "INTEGER"):
                raise CiprError(
                    f"{self._place} should be true or false, but is of the type {result.types[0]}"
                )
            verdicts = [bool(verdict) for (verdict,) in result.fetchall()]
        if len(verdicts) != len(records):
            raise CiprError(f"{self._place} should give one answer for each record")
        return verdicts

    def check_fields(self) -> None:
        """A missing field is null, so a misspelt one would quietly decide every record."""
        for name in _leaves(self._fields, ""):
            if self._offered and name not in self._found:
                raise CiprError(
                    f"{self._place}: no record has the field {name!r}. {suggest(name, sorted(self._offered))}"
                )

    def _children(self, values: list[Any], fields: Json, prefix: str) -> dict[str, pa.Array]:
        objects = [{k.lower(): v for k, v in as_object(value).items()} for value in values]
        columns = {}
        for key, inner in fields.items():
            column = [each.get(key) for each in objects]
            if any(key in each for each in objects):
                self._found.add(prefix + key)
            children = self._children(column, inner, f"{prefix}{key}.") if inner else {}
            columns[key] = (
                pa.StructArray.from_arrays(children.values(), children) if inner else _array(column)
            )
        return columns

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except duckdb.Error as error:
            raise CiprError(f"{self._place}: {str(error).splitlines()[0]}") from None


def _array(values: list[Any]) -> pa.Array:
    """Objects, and values of mixed types, become JSON text."""

    def flat(value: Any) -> Any:
        if isinstance(value, list):
            return [dumps(item) if isinstance(item, dict | list) else item for item in value]
        return dumps(value) if isinstance(value, dict) else value

    try:
        return pa.array(list(map(flat, values)))
    except (pa.ArrowException, OverflowError):
        return pa.array(
            [value if value is None or isinstance(value, str) else dumps(value) for value in values]
        )


def _columns(node: Any, bound: frozenset[str] = frozenset()) -> Iterator[list[str]]:
    """The names in a parsed expression, less the variables of its lambdas."""
    if isinstance(node, dict) and node.get("class") == "COLUMN_REF":
        if node["column_names"][0] not in bound:
            yield node["column_names"]
    elif (
        isinstance(node, dict)
        and node.get("class") == "LAMBDA"
        and "ARROW" not in str(node.get("syntax_type"))
    ):
        yield from _columns(node["expr"], bound | {names[0] for names in _columns(node["lhs"])})
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _columns(child, bound)


def _leaves(fields: Json, prefix: str) -> Iterator[str]:
    for key, inner in fields.items():
        yield from _leaves(inner, f"{prefix}{key}.") if inner else [prefix + key]
