"""Original names that a model can still read after canonicalization."""

import re
from collections.abc import Iterator

from ...core.jsontext import dumps
from ...core.records import Sample
from ...core.schema import declared

TOOL, ARGUMENT, WORD = "a tool's name", "an argument's name", "plain words that name a tool"
_AROUND = 60


def leaks(sample: Sample) -> Iterator[tuple[str, str]]:
    """What is seen where, with an excerpt. Arguments named by a plain word would be seen everywhere."""
    names: dict[str, str] = {}
    for tool in sample.tools:
        olds = (path[-1] for path in tool.origin.arguments.values())
        names = {old: ARGUMENT for old in olds if not _is_plain(old)} | names
        if old := tool.origin.name:
            names[old] = WORD if _is_plain(old) else TOOL
    for tool in sample.tools:  # these were kept on purpose, or are labels by chance
        for name in (tool.name, *(path[-1] for path in declared(tool.parameters))):
            names.pop(name, None)
    for place, text in _texts(sample):
        for name in filter(text.__contains__, names):
            if found := re.search(rf"(?:(?<!\w)|(?<=\\[nrt])){re.escape(name)}(?!\w)", text, re.ASCII):
                before, after = text[: found.start()], text[found.end() :]
                yield f"{names[name]} in {place}", f"…{before[-_AROUND:]}«{name}»{after[:_AROUND]}…"


def _is_plain(name: str) -> bool:
    return len(name) < 2 or (name.isalpha() and (name.isupper() or name[1:] == name[1:].lower()))


def _texts(sample: Sample) -> Iterator[tuple[str, str]]:
    for tool in sample.tools:
        yield "descriptions", tool.description
        yield "schemas", "\n".join(_strings(tool.parameters))
    for message in sample.messages:
        yield "results" if message.role == "tool" else f"{message.role} messages", message.content
        yield "reasoning", message.reasoning
        yield from (("calls", dumps(call.arguments)) for call in message.calls)


def _strings(value: object) -> Iterator[str]:
    """Less the keys and the names of types, which are JSON Schema's own words."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if key != "type" or isinstance(child, dict):
                yield from _strings(child)
