"""Tool catalogs: files that describe tools and hold no conversations."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from ....core.errors import CiprError, OverLimit
from ....core.jsontext import MAX_RECORD_BYTES, dumps
from ....core.protocols.chat_completions import MAX_TOOLS, TOO_MANY_TOOLS
from ....core.records import Tool
from .documents import first_record, load_document
from .listings import Entry, check_whole, is_tool, listed_tools
from .openapi import is_openapi, operations

__all__ = ["Catalog", "is_catalog", "read_catalog"]


class Catalog(Struct, frozen=True):
    tools: tuple[Tool, ...]  # with distinct names, and self-contained JSON Schemas of draft 2020-12
    notes: dict[str, int]  # what was converted or left out, and in how many tools


def read_catalog(path: Path) -> Catalog:
    """The tools of an OpenAPI description, an MCP tool list or a plain list, in JSON or YAML."""
    document = load_document(path)
    entries = list(operations(document) if is_openapi(document) else listed_tools(document))
    if not entries:
        raise CiprError(
            "no tools found: expected OpenAPI with operations under `paths`, "
            "or MCP, OpenAI or Anthropic tools in a list"
        )
    if len(entries) > MAX_TOOLS:
        raise OverLimit(TOO_MANY_TOOLS)
    if not is_openapi(document):
        check_whole(document)
    return _catalog(entries)


def is_catalog(path: Path) -> bool:
    """Whether the file is meant as a catalog. Of a list of records, only the first is read."""
    try:
        record, is_alone = first_record(path)
    except CiprError:
        return False
    if is_openapi(record) or is_tool(record):
        return True
    # One of many records with a `tools` field is a conversation, whatever its other fields are called.
    return (is_alone or "jsonrpc" in record) and any(listed_tools(record))


def _catalog(entries: Iterable[Entry]) -> Catalog:
    tools: dict[str, Tool] = {}
    counts: Counter[str] = Counter()
    faults: dict[str, list[str]] = {}  # the places of each cause
    size = 0
    for place, convert in entries:
        notes: set[str] = set()
        try:
            tool = convert(notes)
        except OverLimit as error:  # thousands more might each take as long to refuse
            raise OverLimit(f"{place}: {error}") from None
        except CiprError as error:
            faults.setdefault(str(error), []).append(place)
            continue
        if (size := size + len(dumps(tool))) > MAX_RECORD_BYTES:
            raise OverLimit(f"its tools expand past the limit of {MAX_RECORD_BYTES >> 20} MB")
        if tool.name not in tools:
            tools[tool.name] = tool
            counts.update(notes)
        elif tool == tools[tool.name]:
            counts["listed again, and kept once"] += 1
        else:
            faults.setdefault("an earlier tool has its name", []).append(place)
    if not tools:
        cause, places = next(iter(faults.items()))
        raise CiprError(f"none of its tools can be used. {places[0]}: {cause}")
    counts.update(
        {f"left out: {cause} (first at {places[0]})": len(places) for cause, places in faults.items()}
    )
    return Catalog(tuple(tools.values()), dict(sorted(counts.items())))
