"""What must hold in each row, worked out from the stored columns alone."""

import re
from collections import Counter
from typing import Any, NamedTuple

import msgspec

from ...core.jsontext import Json
from ...core.renaming import ARGUMENT, is_label
from ...transforms import Canonicalize
from .schemas import below
from .stored import Argument, Call, Entry, Side, Tool, column, require


class Promises(NamedTuple):
    """What a config's manifest lets us expect of its rows."""

    labels: Canonicalize | None
    keeps_names: bool  # a step in `prepare` may rename ahead of canonicalization
    keeps_values: bool  # a user's own step may change values and types, if it keeps the tools called


def check_row(row: Json, promises: Promises) -> None:
    """Raises `Fault` at the first broken rule, since the later ones build on it."""
    canonical, perturbed = Side(row, ""), Side(row, "perturbed_")
    entries = column(row, "alignment", list[Entry])
    column(row, "meta", dict)
    is_named = re.fullmatch(rf"{re.escape(str(row['source']))}:\d+", str(row["sample_id"]))
    is_named = is_named and row["id"] == f"{row['sample_id']}:{row['variant']}"
    require(is_named, "`id` is not <source>:<record>:<variant>")

    same = _check_tools(entries, canonical.tools, perturbed.tools)
    for entry, tool in zip(entries, perturbed.tools, strict=True):
        index = entry.canonical_index
        _check_arguments(entry, tool, None if index is None else canonical.tools[index], promises)
    for entry, tool in zip(entries, perturbed.tools, strict=True):
        if entry.canonical_index is not None and entry.role != "same":
            _check_imitation(entry, tool, *same[entry.canonical_index])
    equivalents = [entry for entry, _ in same]
    if promises.labels:
        _check_labels(equivalents, promises.labels)
    if promises.keeps_names:
        _check_originals(equivalents, promises.labels)
    actions = _Actions(equivalents, promises.keeps_values)
    _check_turns(canonical, perturbed, actions)
    _check_answers(canonical, perturbed, actions)


def _check_tools(
    entries: list[Entry], canonical: list[Tool], offered: list[Tool]
) -> list[tuple[Entry, Tool]]:
    """Returns the equivalent of each canonical tool."""
    is_listed = [entry.perturbed for entry in entries] == [tool.name for tool in offered]
    require(is_listed, "the alignment does not list the perturbed tools in order")
    names: dict[int | None, str | None] = {None: None}
    names |= {index: tool.name for index, tool in enumerate(canonical)}
    for entry in entries:
        agrees = (entry.canonical_index, entry.canonical) in names.items()
        require(agrees, "`canonical` is not the tool at `canonical_index`", entry.perturbed)
        agrees = (entry.original is None) == (entry.canonical is None)
        require(agrees, "only one of `original` and `canonical` is null", entry.perturbed)

    same = [(entry, tool) for entry, tool in zip(entries, offered, strict=True) if entry.role == "same"]
    is_matched = Counter(entry.canonical_index for entry, _ in same) == Counter(range(len(canonical)))
    require(is_matched, "canonical tools and `same` tools are not one to one")
    right = {tool.name for _, tool in same}
    for entry in (entry for entry in entries if entry.role in ("twin", "decoy")):
        require(entry.perturbed not in right, "a twin or decoy has the name of a right tool", entry.perturbed)
    is_distinct = len(right) >= len({tool.name for tool in canonical})
    require(is_distinct, "tools of different names share one on the perturbed side")
    return sorted(same, key=lambda pair: pair[0].canonical_index or 0)


def _check_arguments(entry: Entry, tool: Tool, model: Tool | None, promises: Promises) -> None:
    declared = model.arguments if model else {}
    for side, paths in (("perturbed", tool.arguments), ("canonical", declared)):
        listed = sorted(filter(None, (getattr(argument, side) for argument in entry.arguments)))
        require(listed == sorted(paths), f"the alignment does not list each {side} argument once", tool.name)
    originals = [argument.original for argument in entry.arguments if argument.canonical]
    is_traced = all(originals) and len(set(originals)) == len(originals)
    require(is_traced, "a canonical argument has no `original` of its own", tool.name)

    links = {a.canonical: a.perturbed for a in entry.arguments if a.canonical and a.perturbed} | {"": ""}
    for old, new in links.items():
        place = f"{tool.name}, {new}"
        is_nested = links.get(old.rpartition("/")[0]) == new.rpartition("/")[0]
        require(is_nested, "aligned arguments lie in objects that are not aligned", place)
        if old and entry.role == "same" and promises.keeps_values:
            require(declared[old] == tool.arguments[new], "aligned arguments differ in type", place)
    if entry.role == "same" and promises.keeps_values:
        require(declared.keys() <= links.keys(), "a `same` tool lacks a canonical argument", tool.name)


def _check_imitation(entry: Entry, tool: Tool, right_entry: Entry, right: Tool) -> None:
    def origins(each: Entry) -> object:
        return each.original, {a.canonical: a.original for a in each.arguments if a.canonical}

    require(origins(entry) == origins(right_entry), "a look-alike and its model differ in origin", tool.name)
    is_copy = (tool.description, tool.parameters) == (right.description, right.parameters)
    require(not (is_copy and entry.role == "twin"), "a twin differs from its model in name alone", tool.name)


def _check_labels(equivalents: list[Entry], options: Canonicalize) -> None:
    labels = [entry.canonical or "" for entry in equivalents]
    if options.same_name == "share":
        labels = list(dict.fromkeys(labels))
    width = max(2, len(str(len(labels))))
    is_numbered = labels == [f"function_{number:0{width}}" for number in range(1, len(labels) + 1)]
    require(is_numbered, "the canonical tools are not function_01, function_02, … in order")


def _check_originals(equivalents: list[Entry], labels: Canonicalize | None) -> None:
    """Recursive types keep their arguments' names even among labels."""
    for entry in equivalents:
        rule = "a canonical name is neither the original nor a label that was asked for"
        require(labels or entry.canonical == entry.original, rule, entry.canonical)
        for argument in (argument for argument in entry.arguments if argument.canonical):
            old, new = (str(path).rpartition("/")[2] for path in (argument.original, argument.canonical))
            labelled = labels and labels.arguments and is_label(ARGUMENT, new)
            require(labelled or new == old, rule, f"{entry.canonical}, {argument.canonical}")


class _Actions:
    """Whether calls on the two sides are one action, according to the alignment."""

    def __init__(self, equivalents: list[Entry], keeps_values: bool) -> None:
        self.equivalents, self.keeps_values = equivalents, keeps_values

    def check(self, canonical: list[Call], perturbed: list[Call], what: str) -> None:
        require(len(canonical) == len(perturbed), f"the sides' {what} differ in number")
        for old, new in zip(canonical, perturbed, strict=True):
            # Several, where tools share a name. None, where the call is to an undeclared tool.
            entries = [e for e in self.equivalents if e.canonical == old.name or e.perturbed == new.name]
            fitting = [e for e in entries if (e.canonical, e.perturbed) == (old.name, new.name)]
            is_aligned = fitting if entries else old.name == new.name
            require(is_aligned, f"the sides' {what} go to tools that are not aligned", new.name)
            if self.keeps_values:
                options = [entry.arguments for entry in fitting] or [[]]
                agrees = any(_same_arguments(old, new, arguments) for arguments in options)
                require(agrees, f"the sides' {what} differ in their arguments", new.name)


def _same_arguments(canonical: Call, perturbed: Call, arguments: list[Argument]) -> bool:
    """Arguments that only the perturbed tool declares are left aside."""
    own = {argument.canonical: argument.canonical for argument in arguments}
    back = {argument.perturbed: argument.canonical for argument in arguments}
    sides = _by_path(canonical.arguments, "", own), _by_path(perturbed.arguments, "", back)
    # As text, since Python takes 1, 1.0 and true for equal.
    return len({msgspec.json.encode(side, order="sorted") for side in sides}) == 1


def _by_path(value: Any, pointer: str, paths: dict[str | None, str | None]) -> Any:
    """A declared key gives way to its canonical path. Any other is data, which no side may change."""
    if isinstance(value, list):
        return [_by_path(item, pointer, paths) for item in value]
    if not isinstance(value, dict):
        return value
    names = {key: paths.get(below(pointer, key), f"data {key}") for key in value}
    return {name: _by_path(value[key], below(pointer, key), paths) for key, name in names.items() if name}


def _check_turns(canonical: Side, perturbed: Side, actions: _Actions) -> None:
    sides = canonical, perturbed
    before, after = ([m for m in side.messages if m.is_reference or m.tool_calls] for side in sides)
    require([m.weight for m in before] == [m.weight for m in after], "the sides' reference turns differ")
    for old, new in zip(before, after, strict=True):
        actions.check([c.function for c in old.tool_calls], [c.function for c in new.tool_calls], "calls")
    if actions.keeps_values:
        require(_results(canonical) == _results(perturbed), "the sides' results answer different calls")


def _results(side: Side) -> list[tuple[str | None, bool]]:
    """Which call each result answers, and whether it bears that call's name."""
    called: dict[str | None, str] = {}
    results = []
    for message in side.messages:
        called |= {call.id: call.function.name for call in message.tool_calls}
        if message.role == "tool":
            results.append((message.tool_call_id, message.name == called.get(message.tool_call_id)))
    return results


def _check_answers(canonical: Side, perturbed: Side, actions: _Actions) -> None:
    old, new = canonical.answers, perturbed.answers
    kinds = [each and (each.expect, each.language, each.rules, len(each.alternatives)) for each in (old, new)]
    require(kinds[0] == kinds[1], "the sides' answers are of different kinds")
    if old and new:
        for calls in zip([*old.alternatives, old.types], [*new.alternatives, new.types], strict=True):
            actions.check(*calls, "answers")
