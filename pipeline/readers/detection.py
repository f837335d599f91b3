"""Telling a file's format from its first records, or else what is wrong with it."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import CiprError, explain, suggest
from ...core.jsontext import Json
from ...support.console import logger
from ..manifest import Source
from .catalogs import is_catalog
from .containers import WRAPPERS, RawRecord, header_below, read_records
from .fields import HEADINGS, KNOWN_FIELDS, TURN_FIELDS, fields_of, look_up
from .formats import FORMATS, Format
from .formats.unsupported import why_unsupported
from .reader import detect

_RECORDS_TO_DETECT, _BYTES_TO_DETECT = 100, 2**23
_DATA_NAME = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|parquet|pq|arrow|feather)(\.(bz2|xz|zip))?"
    r"|(?!.*\.(tar|txt|md|html|svg)\.).*\.(gz|zstd?)",
    re.IGNORECASE,
)
_DATA_START = re.compile(rb'PAR1|ARROW1|\s*\[\s*\{\s*"')
_OBJECT_START = re.compile(rb'\s*\{\s*"')
_DATA_FIELD = re.compile(f'"({"|".join(sorted({*KNOWN_FIELDS, *WRAPPERS}))})"\\s*:'.encode())


def records_of(path: Path, reader: Format | None) -> Iterator[RawRecord]:
    try:
        own = reader.records(path) if reader else None
        yield from (RawRecord.of(number, None, record) for number, record in enumerate(own or (), 1))
    except Exception as error:
        raise CiprError(explain(error)) from error
    if own is None:
        yield from read_records(path)


def format_of(path: Path, shown: str, source: Source) -> str:
    """The format that most of the first records are in."""
    records, as_written, problems, size = [], [], [], 0
    try:
        for raw in itertools.islice(records_of(path, source.format), _RECORDS_TO_DETECT):
            try:
                records.append(fields_of(raw.finite(), source.columns))
                if source.columns:
                    as_written.append(fields_of(raw.finite(), {}))
            except CiprError as error:
                problems.append(f"record {raw.number}: {error}")
            if records and (size := size + len(raw.data)) > _BYTES_TO_DETECT:
                break
    except CiprError as error:  # if it holds data that we know, planning meets this again and fails
        problems.insert(0, str(error))

    _check_columns(source.columns, as_written, shown)
    if source.format:
        wanted = _name_of(source.format)
        if any(map(source.format.recognises, records)):
            return wanted
        expected = f"the format {wanted}"
    else:
        if votes := Counter(filter(None, map(detect, records))):
            return votes.most_common(1)[0][0]
        expected = "a known format"
    if is_catalog(path):
        raise CiprError(
            "a catalog of tools, with no conversations: give it as `tools`, beside `path` or `synthetic`"
        )
    if line := header_below(path, {*HEADINGS, *source.columns.values()}):
        raise CiprError(f"its header seems to be on line {line}: remove the title or notes above it")
    if not records:
        raise CiprError(problems[0] if problems else "it has no records")
    keys = ", ".join(list(records[0])[:8])
    raise CiprError(
        why_unsupported(records[0])
        or f"not in {expected}: its first record has the keys {keys}. To rename fields, use `columns`"
    )


def damage_of(path: Path, name: str) -> str | None:
    """What is wrong with a file in which no format found records, if it was meant to hold some."""
    is_named_as_data = _DATA_NAME.fullmatch(name)
    if not path.is_file():
        return "not a regular file" if is_named_as_data else None
    with path.open("rb") as file:
        head = file.read(2**12)
    if not head.strip():
        is_text = name.endswith((".jsonl", ".ndjson", ".csv", ".tsv"))
        return "it is empty" if is_named_as_data and not is_text else None
    if _OBJECT_START.match(head) and not name.endswith((".jsonl", ".ndjson")):
        is_data = bool(_DATA_FIELD.search(head))  # or else settings, such as a tokenizer's
    else:
        is_data = bool(is_named_as_data or _DATA_START.match(head))
    return _first_problem(path) if is_data and not is_catalog(path) else None


def _first_problem(path: Path) -> str | None:
    """If problems are what the file mostly holds."""
    problems, parsed = [], 0
    try:
        for raw in itertools.islice(read_records(path), _RECORDS_TO_DETECT):
            try:
                raw.finite().parse()
                parsed += 1
            except CiprError as error:
                problems.append(f"record {raw.number}: {error}")
    except CiprError as error:
        problems.insert(0, str(error))
    return problems[0] if len(problems) >= max(parsed, 1) else None


def _name_of(reader: Format) -> str:
    ours = (name for name, each in FORMATS.items() if type(each) is type(reader))
    return next(ours, type(reader).__name__)


def _check_columns(columns: dict[str, str], records: list[Json], place: str) -> None:
    """`records` are the first ones, under their own names. A later one may have what they lack."""
    for ours, theirs in columns.items():
        if ours not in KNOWN_FIELDS and (
            near := difflib.get_close_matches(ours, sorted(KNOWN_FIELDS), 1, 0.8)
        ):
            logger.warning(f"{place}: `columns` makes a field {ours!r}. Did you mean {near[0]!r}?")
        if ours not in TURN_FIELDS and records and all(look_up(each, theirs) is None for each in records):
            logger.warning(
                f"{place}: its first records have no field {theirs!r}. {suggest(theirs, records[0])}"
            )
