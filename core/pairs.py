"""One sample under two interfaces, and the map between their actions."""

from collections.abc import Iterable
from typing import Any, TypedDict

import msgspec

from .jsontext import MAX_DEPTH, Json, dumps, loads
from .linking import link_calls
from .protocols.chat_completions import read_messages, write_messages, write_tools
from .records import Answers, ArgumentPath, Call, Origin, Record, Role, Sample, Sources, Tool
from .schema import declared, from_pointer, outline, to_pointer
from .sharing import memoized


class AlignedArgument(TypedDict):
    original: str | None
    canonical: str | None
    perturbed: str | None


class AlignedTool(TypedDict):
    original: str | None
    canonical: str | None
    perturbed: str
    canonical_index: int | None
    role: Role
    arguments: list[AlignedArgument]


class Pair(Record, frozen=True):
    canonical: Sample
    perturbed: Sample

    def alignment(self) -> list[AlignedTool]:
        """An entry for each perturbed tool. The two sides are joined on where they came from."""
        models = {tool.origin.position: (index, tool) for index, tool in enumerate(self.canonical.tools)}
        entries: list[AlignedTool] = []
        for tool in self.perturbed.tools:
            origin = tool.origin
            index, model = models.get(origin.position, (None, None))
            entries.append(
                {
                    "original": origin.name,
                    "canonical": model.name if model else None,
                    "perturbed": tool.name,
                    "canonical_index": index,
                    "role": origin.role,
                    "arguments": _align_arguments(model, tool),
                }
            )
        return entries

    def to_row(self) -> Json:
        """The columns of a built dataset that describe the pair itself."""
        canonical, perturbed = self.canonical, self.perturbed
        return {
            "messages": dumps(write_messages(canonical.messages)),
            "tools": dumps(write_tools(canonical.tools, _encoded)),
            "answers": canonical.answers and dumps(_write_answers(canonical.answers)),
            "perturbed_messages": dumps(write_messages(perturbed.messages)),
            "perturbed_tools": dumps(write_tools(perturbed.tools)),
            "perturbed_answers": perturbed.answers and dumps(_write_answers(perturbed.answers)),
            "alignment": self.alignment(),
            "meta": dumps(canonical.meta),
        }

    @classmethod
    def from_row(cls, row: Json) -> "Pair":
        """The pair in a row of a built dataset."""
        entries: list[AlignedTool] = row["alignment"]
        same = sorted((e for e in entries if e["role"] == "same"), key=lambda e: e["canonical_index"] or 0)
        canonical = _read_side(row, "", [_origin(entry, canonical=True) for entry in same])
        return cls(canonical, _read_side(row, "perturbed_", [_origin(e, canonical=False) for e in entries]))


def _align_arguments(model: Tool | None, tool: Tool) -> list[AlignedArgument]:
    """In the canonical order, then those that only one side has. Rows may share the entries."""
    paths, sources = outline(tool.parameters).paths, tool.origin.arguments
    if model is None:
        return [_entry(sources.get(path), None, path) for path in sorted(paths)]
    origins = model.origin.arguments
    unchanged = _aligned_with_itself(model.parameters, origins)
    if sources == origins and paths == unchanged.keys():
        return [*unchanged.values()]

    now = {source: path for path, source in sources.items() if path in paths}
    kept, lost, added = [], [], set(paths)
    for path, entry in unchanged.items():
        if new := now.get(origins[path]):
            kept.append(entry if new == path else _entry(origins[path], path, new))
            added.discard(new)
        else:
            lost.append(_entry(origins[path], path, None))
    return kept + [_entry(sources.get(path), None, path) for path in sorted(added)] + lost


@memoized
def _aligned_with_itself(schema: Json, origins: Sources) -> dict[ArgumentPath, AlignedArgument]:
    return {path: _entry(origins[path], path, path) for path in declared(schema) if path in origins}


def _entry(
    original: ArgumentPath | None, canonical: ArgumentPath | None, perturbed: ArgumentPath | None
) -> AlignedArgument:
    return {
        "original": to_pointer(original) if original else None,
        "canonical": to_pointer(canonical) if canonical else None,
        "perturbed": to_pointer(perturbed) if perturbed else None,
    }


def _origin(entry: AlignedTool, *, canonical: bool) -> Origin:
    paths = ((a["canonical"] if canonical else a["perturbed"], a["original"]) for a in entry["arguments"])
    arguments = {from_pointer(path): from_pointer(source) for path, source in paths if path and source}
    return Origin(entry["role"], entry["canonical_index"], entry["original"], arguments)


@memoized
def _encoded(schema: Json) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(schema))


def _column(text: str) -> Any:
    """Values that were within the limit on their own lie a few levels deeper in a row."""
    return loads(text, depth=MAX_DEPTH + 8)


def _read_side(row: Json, prefix: str, origins: list[Origin]) -> Sample:
    tools = zip(_column(row[f"{prefix}tools"]), origins, strict=True)
    answers = row[f"{prefix}answers"]
    return link_calls(
        Sample(
            read_messages(_column(row[f"{prefix}messages"])),
            tuple(Tool(**tool["function"], origin=origin) for tool, origin in tools),
            _read_answers(_column(answers)) if answers else None,
            _column(row["meta"]),
        )
    )


def _write_answers(answers: Answers) -> Json:
    def written(calls: Iterable[Call]) -> list[Json]:
        return [{"name": call.name, "arguments": call.arguments} for call in calls]

    return {
        "expect": answers.expect,
        "alternatives": [written(calls) for calls in answers.alternatives],
        "language": answers.language,
        "types": written(answers.types),
    } | ({} if answers.rules == "bfcl" else {"rules": answers.rules})


def _read_answers(written: Json) -> Answers:
    alternatives = tuple(tuple(Call(**call) for call in calls) for calls in written["alternatives"])
    types = tuple(Call(**call) for call in written["types"])
    return Answers(written["expect"], alternatives, written["language"], types, written.get("rules", "bfcl"))
