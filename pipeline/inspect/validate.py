"""Checking a built dataset: its files, its counts, the rows against each other, and then each row's rules."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ...core.errors import CiprError
from ...core.jsontext import Json
from ...core.renaming import ARGUMENT, is_label
from ...support.console import Advance, counted, logger, progress
from ...support.storage import sha256
from ...transforms import STEPS, Canonicalize
from ..store import INDEX, REJECTS, SCHEMA, Dataset, Shard
from .overlap import REQUEST, split_overlaps
from .query import database, rows_of, streamed
from .stored import Argument, Call, Entry, Fault, SchemaChecker, Side, Tool, below, column, require

_EXAMPLES = 3
_VALUE_KEEPING_STEPS = STEPS.keys() - {"redact"}
# Each query finds what breaks its rule. `pairs` holds one config, and `first` the dataset's first.
_ACROSS_ROWS = {
    "an `id` is used twice": "select id from pairs group by id having count(*) > 1",
    "a sample does not have each of its variants": """
        select sample_id from pairs group by sample_id
        having count(distinct variant) filter (variant between 0 and getvariable('variants') - 1)
            <> getvariable('variants')""",
    "a sample's variants differ in split or in their canonical side": """
        select sample_id from pairs group by sample_id
        having min(hash(split, messages, tools, answers)) <> max(hash(split, messages, tools, answers))""",
    "a row is not in the same split of the first config": """
        select id from pairs anti join first using (id, split)""",
}


@dataclass
class Violations:
    """How often one rule is broken, and the first places."""

    count: int = 0
    examples: list[str] = field(default_factory=list)


class Faults(dict[str, Violations]):
    def add(self, rule: str, place: str, detail: str = "") -> None:
        broken = self.setdefault(rule, Violations())
        broken.count += 1
        if len(broken.examples) < _EXAMPLES:
            broken.examples.append(f"{place}: {detail[:300]}" if detail else place)

    def refuse(self, dataset: Dataset) -> None:
        """Raises a `CiprError` that lists the faults, if there are any."""
        if not self:
            return
        lines = [f"{dataset} has {counted(sum(b.count for b in self.values()), 'fault')}:"]
        for rule, broken in self.items():
            lines += [f"{broken.count:9,}  {rule}", *(f"{'':13}{place}" for place in broken.examples)]
        raise CiprError("\n".join(lines))


def check_dataset(dataset: Dataset) -> None:
    find_faults(dataset).refuse(dataset)


def find_faults(dataset: Dataset) -> Faults:
    faults, schemas, info = Faults(), SchemaChecker(), dataset.info
    for detail in _miscounts(dataset):
        faults.add("the counts do not add up", INDEX, detail)
    if not info.shards:
        faults.add("there are no shards", INDEX)
    can_compare = not faults
    with progress("Validating", sum(shard.rows for shard in info.shards)) as advance:
        for shard in (shard for shard in info.shards if shard.perturbation in info.configs):
            try:
                _check_shard(dataset, shard, schemas, faults, advance)
            except Fault as fault:
                faults.add(fault.rule, shard.path, fault.detail)
                can_compare = False
    if can_compare:
        _check_across_rows(dataset, faults)
    if not faults:
        _note_shared_requests(dataset)
    return faults


def _miscounts(dataset: Dataset) -> Iterator[str]:
    info, counts = dataset.info, dataset.info.counts
    if counts.records != (outcomes := counts.samples + counts.rejects + sum(counts.filtered.values())):
        yield f"{counts.records:,} records, but {outcomes:,} samples, rejects and filtered records"
    if (path := dataset.folder / REJECTS).is_file():
        with path.open("rb") as file:
            if counts.rejects != (lines := sum(1 for line in file if line.strip())):
                yield f"{counted(counts.rejects, 'reject')}, but {lines:,} in {REJECTS}"
    stored: Counter[tuple[str, str]] = Counter()
    for shard in info.shards:
        stored[shard.perturbation, shard.split] += shard.rows
    stated = Counter({(name, split): n for name, c in info.configs.items() for split, n in c.rows.items()})
    for key in sorted(key for key in stated | stored if stated[key] != stored[key]):
        yield f"{'/'.join(key)} has {counted(stated[key], 'row')}, but its shards have {stored[key]:,}"
    variants = info.recorded_manifest().variants
    for name, config in info.configs.items():
        if (rows := sum(config.rows.values())) != counts.samples * variants:
            yield f"{name} has {counted(rows, 'row')}, not {variants} for each of {counts.samples:,} samples"


def _check_shard(
    dataset: Dataset, shard: Shard, schemas: SchemaChecker, faults: Faults, advance: Advance
) -> None:
    path, manifest = dataset.file(shard), dataset.info.recorded_manifest()
    expected = _Expected(
        dataset.config(shard.perturbation).canonicalize,
        keeps_names=not manifest.prepare,
        keeps_values=_VALUE_KEEPING_STEPS.issuperset(manifest.step_names(shard.perturbation)),
    )
    require(path.is_file(), "a shard is missing")
    require(sha256(path) == shard.sha256, f"a shard does not have the hash in {INDEX}")
    is_placed = shard.path.startswith(f"data/{shard.perturbation}/{shard.split}-")
    require(is_placed, "a shard is listed under another config or split")
    try:
        with pq.ParquetFile(path) as file:
            require(file.schema_arrow.equals(SCHEMA), "a shard does not have the documented columns")
            require(file.metadata.num_rows == shard.rows, f"a shard does not have the rows in {INDEX}")
            for batch in file.iter_batches(256):
                for row in batch.to_pylist():
                    try:
                        _check_row(row, expected, schemas)
                    except Fault as fault:
                        faults.add(fault.rule, f"{shard.perturbation}, row {row['id']}", fault.detail)
                advance(len(batch))
    except pa.ArrowException as error:
        raise Fault("a shard is not readable Parquet", str(error)) from None


def _check_across_rows(dataset: Dataset, faults: Faults) -> None:
    first = rows_of(dataset, dataset.info.first_config)
    with database() as connection:
        connection.execute("set variable variants = ?", [dataset.info.recorded_manifest().variants])
        for name in dataset.info.configs:
            tables = f"with first as ({first}), pairs as not materialized ({rows_of(dataset, name)})"
            for rule, query in _ACROSS_ROWS.items():
                for (place,) in streamed(connection.sql(f"{tables} {query} order by 1")):
                    faults.add(rule, f"{name}, {place}")


def _note_shared_requests(dataset: Dataset) -> None:
    """No fault: only a split by request promises to keep repeats together."""
    for overlap in split_overlaps(dataset):
        if shared := overlap.shared[REQUEST]:
            own, other = overlap.examples[0]
            logger.info(
                f"Note: {overlap.other} also has the first request of {counted(shared, 'sample')} "
                f"in {overlap.part}, as {other} has that of {own}."
            )


# What must hold in each row, worked out from the stored columns alone.


class _Expected(NamedTuple):
    """What a config's manifest lets us expect of its rows."""

    labels: Canonicalize | None
    keeps_names: bool  # a step in `prepare` may rename ahead of canonicalization
    keeps_values: bool  # a user's own step may change values and types, if it keeps the tools called


def _check_row(row: Json, expected: _Expected, schemas: SchemaChecker) -> None:
    """Raises `Fault` at the first broken rule, since the later ones build on it."""
    canonical, perturbed = Side(row, "", schemas), Side(row, "perturbed_", schemas)
    entries = column(row, "alignment", list[Entry])
    column(row, "meta", dict)
    is_named = re.fullmatch(rf"{re.escape(str(row['source']))}:\d+", str(row["sample_id"]))
    is_named = is_named and row["id"] == f"{row['sample_id']}:{row['variant']}"
    require(is_named, "`id` is not <source>:<record>:<variant>")

    same = _check_tools(entries, canonical.tools, perturbed.tools)
    for entry, tool in zip(entries, perturbed.tools, strict=True):
        index = entry.canonical_index
        _check_arguments(entry, tool, None if index is None else canonical.tools[index], expected)
    for entry, tool in zip(entries, perturbed.tools, strict=True):
        if entry.canonical_index is not None and entry.role != "same":
            _check_imitation(entry, tool, *same[entry.canonical_index])
    equivalents = [entry for entry, _ in same]
    if expected.labels:
        _check_labels(equivalents, expected.labels)
    if expected.keeps_names:
        _check_originals(equivalents, expected.labels)
    matcher = _CallMatcher(equivalents, expected.keeps_values)
    _check_turns(canonical, perturbed, matcher)
    _check_answers(canonical, perturbed, matcher)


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


def _check_arguments(entry: Entry, tool: Tool, model: Tool | None, expected: _Expected) -> None:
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
        if old and entry.role == "same" and expected.keeps_values:
            require(declared[old] == tool.arguments[new], "aligned arguments differ in type", place)
    if entry.role == "same" and expected.keeps_values:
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


class _CallMatcher:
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


def _check_turns(canonical: Side, perturbed: Side, matcher: _CallMatcher) -> None:
    sides = canonical, perturbed
    before, after = ([m for m in side.messages if m.is_reference or m.tool_calls] for side in sides)
    require([m.weight for m in before] == [m.weight for m in after], "the sides' reference turns differ")
    for old, new in zip(before, after, strict=True):
        matcher.check([c.function for c in old.tool_calls], [c.function for c in new.tool_calls], "calls")
    if matcher.keeps_values:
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


def _check_answers(canonical: Side, perturbed: Side, matcher: _CallMatcher) -> None:
    old, new = canonical.answers, perturbed.answers
    kinds = [each and (each.expect, each.language, each.rules, len(each.alternatives)) for each in (old, new)]
    require(kinds[0] == kinds[1], "the sides' answers are of different kinds")
    if old and new:
        for calls in zip([*old.alternatives, old.types], [*new.alternatives, new.types], strict=True):
            matcher.check(*calls, "answers")
