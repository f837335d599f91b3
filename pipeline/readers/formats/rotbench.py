"""RoTBench (Ye et al., arXiv 2401.08326): clean items, and the noise in the files beside them."""

import re
from pathlib import PurePath
from typing import Any

import msgspec

from ....core.errors import CiprError
from ....core.jsontext import Json, expect, loads_at
from ....core.protocols.chat_completions import read_sample
from ....core.records import Answers, Call, Sample, Tool
from ....transforms.rotbench import META_KEY, ToolNoise
from .base import Format, SourceFile

# An item stands in a file once for each of these, in this order.
_LEVELS = {level: (f"{level}-tools", f"{level}-arguments") for level in ("slight", "medium", "heavy")} | {
    "union": ("union",)
}
_ACTION = re.compile(r"\s*(?:Thought:)?(.*?)Action:(.*?)Action Input:", re.DOTALL)
_DICTATED = re.compile(r'please set it as "(.*)"')
_ANY_VALUE = "None"


class RotBench(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        return "scenario" in record and "Action Input:" in str(record.get("conversations"))

    def companions(self, path: PurePath) -> list[str]:
        stem, dot, suffixes = path.name.partition(".")
        return [level + dot + suffixes for level in _LEVELS if stem == "clean"]

    def convert(self, record: Json, file: SourceFile) -> Sample:
        sample = _read_item(record)
        noise, notes = {}, set[str]()
        for name, items in file.companions.items():
            levels = _LEVELS[name.partition(".")[0]]
            found = items.get(str(record.get("id")), [])
            if len(found) != len(levels):
                notes.add(f"no counterpart in {name}")
                continue
            for level, item in zip(levels, found, strict=True):
                try:
                    noise[level] = _differences(sample.tools, _read_item(item).tools, notes)
                except CiprError:
                    notes.add(f"an unusable counterpart in {name}")
        meta = sample.meta | ({META_KEY: msgspec.to_builtins(noise)} if noise else {})
        return sample.replace(meta=meta).noting(*notes)


def _read_item(record: Json) -> Sample:
    fields = dict(record)
    turns = [
        expect(t, dict, "each turn") for t in expect(fields.pop("conversations", None), list, "conversations")
    ]
    if len(turns) < 3 or (turns[0].get("from"), turns[-1].get("from")) != ("system", "assistant"):
        raise CiprError("conversations should run from a system turn to the assistant's answers")
    system = expect(turns[0].get("value"), str, "the system turn")
    if "[" not in system:
        raise CiprError("the system turn lists no tools")
    tools, _ = loads_at(system, system.index("["))

    given = turns[-1].get("value")
    accepted = [_assistant(answer) for answer in (given if isinstance(given, list) and given else [given])]
    # The rest of the system turn tells how to write calls, which is a notation's job.
    messages: list[Json] = [{"role": "system", "content": system.partition("\n")[0]}]
    for turn in turns[1:-1]:
        role, text = turn.get("from"), turn.get("value")
        messages.append(
            _assistant(text) | {"weight": 0} if role == "assistant" else {"role": role, "content": text}
        )
    sample = read_sample(fields | {"messages": [*messages, accepted[0]], "tools": tools})

    # The last two tools ask the user and finish, in words that nobody could match.
    free_text = {tool.name for tool in sample.tools[-2:]}

    def alternatives(name: str, arguments: Json) -> list[tuple[Call]]:
        """One for each tool of that name: the noisy files mean now one of them, and now another."""
        values = {k: [] if v == _ANY_VALUE or name in free_text else [v] for k, v in arguments.items()}
        targets = [tool.origin.position for tool in sample.tools if tool.name == name]
        return [(Call(name, values, target=target),) for target in targets or [None]]

    listed = tuple(each for answer in accepted for each in alternatives(**answer["tool_calls"][0]))
    return sample.replace(answers=Answers("calls", listed, rules="exact"))


def _assistant(value: Any) -> Json:
    action = _ACTION.match(text := expect(value, str, "an assistant turn"))
    if not action:
        raise CiprError("an assistant turn lacks `Action:` or `Action Input:`")
    arguments = expect(loads_at(text, action.end())[0], dict, "an Action Input")
    call = {"name": action[2].strip(), "arguments": arguments}
    return {"role": "assistant", "reasoning_content": action[1].strip(), "tool_calls": [call]}


def _differences(clean: tuple[Tool, ...], noisy: tuple[Tool, ...], notes: set[str]) -> list[ToolNoise]:
    """Noise keeps the order of tools and of arguments, and adds new arguments last."""
    if [tool.description for tool in clean] != [tool.description for tool in noisy]:
        raise CiprError("the tools differ")
    changes = []
    for position, (old, new) in enumerate(zip(clean, noisy, strict=True)):
        before, after = (tool.parameters.get("properties", {}) for tool in (old, new))
        if list(before.values()) != list(after.values())[: len(before)]:
            notes.add("noise that overwrites an argument left out")
            after = before
        renamed = {key: label for key, label in zip(before, after, strict=False) if key != label}
        added = dict(list(after.items())[len(before) :])
        values = {key: said[1] for key in added if (said := _DICTATED.search(_description(added[key])))}
        if old.name != new.name or renamed or added:
            changes.append(ToolNoise(position, new.name, renamed, added, values))
    return changes


def _description(schema: Json | bool) -> str:
    return str(schema.get("description", "")) if isinstance(schema, dict) else ""
