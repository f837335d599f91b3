"""One pair, side by side in the terminal."""

import itertools
import re
from collections import defaultdict

from rich import box
from rich.table import Table
from rich.text import Text

from ...core.jsontext import Json
from ...core.pairs import AlignedTool, Pair
from ...core.records import Tool
from ...core.schema import to_pointer, walk
from ...support.console import printable
from ...support.pages import turn_text

_CHANGED, _ADDED, _FAINT = "bold yellow", "bold red", "dim"
_ANCHOR = 3  # so many equal pieces in a row end a change


def pair_table(row: Json) -> Table:
    """Each canonical tool faces its equivalent, with its look-alikes below. Marks need no colour."""
    pair = Pair.from_row(row)
    table = Table(
        "canonical",
        "perturbed",
        title=_text(row["id"]),
        caption=_text(f"skipped: {', '.join(row['skipped'])}") if row["skipped"] else None,
        box=box.SQUARE,
        expand=True,
    )
    for column in table.columns:
        column.ratio, column.overflow = 1, "fold"

    offered = defaultdict(list)  # by the canonical tool that each is or imitates
    listed = zip(itertools.count(1), pair.perturbed.tools, row["alignment"])
    for item in sorted(listed, key=lambda item: item[2]["role"] != "same"):
        offered[item[2]["canonical_index"]].append(item)
    for index, model in enumerate(pair.canonical.tools):
        for place, tool, entry in offered[index]:
            left = _canonical(index + 1, model, entry) if entry["role"] == "same" else ""
            table.add_row(left, _perturbed(place, tool, entry, model))
        table.add_section()
    for place, tool, entry in offered[None]:
        table.add_row("", _perturbed(place, tool, entry, None), end_section=True)
    for before, after in itertools.zip_longest(pair.canonical.messages, pair.perturbed.messages):
        old, new = (f"{m.role}: {turn_text(m)}" if m else "" for m in (before, after))
        table.add_row(_text(old), _text("(the same)", _FAINT) if old == new else _marked(old, new))
    return table


def _canonical(place: int, tool: Tool, entry: AlignedTool) -> Text:
    originals = {argument["canonical"]: argument["original"] for argument in entry["arguments"]}
    lines = [_heading(f"{place}. {tool.name}", entry["original"], tool.name), _text(tool.description)]
    for pointer, summary in _arguments(tool).items():
        lines.append(_heading(f"  {pointer[1:]}", originals.get(pointer), pointer) + _text(f" {summary}"))
    return Text("\n").join(lines)


def _perturbed(place: int, tool: Tool, entry: AlignedTool, model: Tool | None) -> Text:
    is_same = entry["role"] == "same"
    role = f" = {entry['canonical']}" if is_same else f" {entry['role'].upper()}"
    heading = _text(f"{place}. {tool.name}", "bold") + _text(role, "green" if is_same else _ADDED)
    if model and not is_same:
        heading += _text(f" of {model.name}")
    lines = [heading, _marked(model.description if model else tool.description, tool.description)]
    canonical = {argument["perturbed"]: argument["canonical"] for argument in entry["arguments"]}
    for pointer, summary in _arguments(tool).items():
        if model and canonical[pointer] is None:
            lines.append(_text(f"+ {pointer[1:]} {summary}", _ADDED))
        else:
            lines.append(_heading(f"  {pointer[1:]}", canonical[pointer], pointer) + _text(f" {summary}"))
    lost = (argument["canonical"] for argument in entry["arguments"] if argument["perturbed"] is None)
    lines += [_text(f"- lacks the canonical {pointer[1:]}", _ADDED) for pointer in lost if pointer]
    return Text("\n").join(lines)


def _heading(text: str, was: str | None, now: str) -> Text:
    former = f" (was {was.removeprefix('/')})" if was and was != now else ""
    return _text(text, "bold") + _text(former, _FAINT)


def _arguments(tool: Tool) -> dict[str, str]:
    summaries: dict[str, str] = {}
    for node, path in walk(tool.parameters):
        if path:
            summaries.setdefault(
                to_pointer(path), f"{node.get('type', 'any')}: {node.get('description', '')}"
            )
    return summaries


def _marked(old: str, new: str) -> Text:
    """`new`, with the words that `old` lacks marked. Unlike difflib's, the time is linear."""
    before, after = (re.findall(r"\w+|\W", text) for text in (old, new))
    marked, at, place, shown = Text(), 0, 0, 0
    while place < len(after):
        if at < len(before) and before[at] == after[place]:
            at, place = at + 1, place + 1
            continue
        at, end = _rejoined(before, after, at, place)
        if end > place:
            marked.append(printable("".join(after[shown:place])))
            marked.append(printable(f"«{''.join(after[place:end])}»"), _CHANGED)
            shown = place = end
    return marked.append(printable("".join(after[shown:])))


def _rejoined(before: list[str], after: list[str], at: int, place: int) -> tuple[int, int]:
    """The nearest places from which the two agree again, if only by ending."""
    in_before: dict[tuple[str, ...], int] = {}
    in_after: dict[tuple[str, ...], int] = {}
    while True:
        old, new = tuple(before[at : at + _ANCHOR]), tuple(after[place : place + _ANCHOR])
        in_before.setdefault(old, at)
        in_after.setdefault(new, place)
        for anchor in (old, new):
            if anchor in in_before and anchor in in_after:
                return in_before[anchor], in_after[anchor]
        at, place = at + 1, place + 1


def _text(text: str, style: str = "") -> Text:
    """Spans of `Text` are never read as markup."""
    return Text.assemble((printable(text), style))
