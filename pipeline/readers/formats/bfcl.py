"""The Berkeley Function Calling Leaderboard's single-turn categories."""

from pathlib import PurePath
from typing import Any

from ....core.errors import CiprError
from ....core.jsontext import Json, expect
from ....core.linking import link_calls
from ....core.protocols.chat_completions import read_sample
from ....core.records import OMITTABLE, Answers, Call, Sample
from .base import Format, SourceFile


class Bfcl(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        return "function" in record and isinstance(record.get("question"), list)

    def companions(self, path: PurePath) -> list[str]:
        return [f"possible_answer/{path.name}"]

    def convert(self, record: Json, file: SourceFile) -> Sample:
        fields = dict(record)
        turns = expect(fields.pop("question", None), list, "question")
        history = [
            expect(message, dict, "each message of `question`") | {"weight": 0}
            if isinstance(message, dict) and message.get("role") == "assistant"
            else message
            for turn in turns
            for message in expect(turn, list, "each turn of `question`")
        ]
        tools = expect(fields.pop("function", None), list, "function")
        answers = self._answers(expect(record.get("id"), str, "id"), tools, file)
        calls = [
            {"name": call.name, "arguments": _reference(call, tools)}
            for alternative in answers.alternatives
            for call in alternative
        ]
        messages = [*history, {"role": "assistant", "tool_calls": calls}]
        sample = read_sample(fields | {"messages": messages, "tools": tools})
        return link_calls(sample.replace(answers=answers))

    def _answers(self, item: str, tools: list[Any], file: SourceFile) -> Answers:
        category = f"{item} {file.path.stem}"  # nothing else tells the categories apart
        language = next((name for name in ("javascript", "java") if name in category), "python")
        (where,) = self.companions(file.path)
        found = file.companions.get(where, {}).get(item)
        if not found:
            if "relevance" in category:
                return Answers("none" if "irrelevance" in category else "any", language=language)
            raise CiprError(f"no readable answer in {where}" if file.companions else f"{where} is missing")
        calls = tuple(
            Call(name, expect(arguments, dict, "each call of `ground_truth`"))
            for entry in expect(found[-1].get("ground_truth"), list, "ground_truth")
            for name, arguments in expect(entry, dict, "each call of `ground_truth`").items()
        )
        if not all(isinstance(accepted, list) for call in calls for accepted in call.arguments.values()):
            raise CiprError("each argument of `ground_truth` should hold a list of accepted values")
        types = tuple(Call(name, _types(name, tools)) for name in dict.fromkeys(call.name for call in calls))
        return Answers("calls" if calls else "none", (calls,), language, types)


def _declaration(name: str, tools: list[Any], keyword: str, kind: type) -> Any:
    """One keyword of a tool's parameters. A malformed tool is reported when the sample is read."""
    tool = next((tool for tool in tools if isinstance(tool, dict) and tool.get("name") == name), {})
    parameters = tool.get("parameters")
    value = parameters.get(keyword) if isinstance(parameters, dict) else None
    return value if isinstance(value, kind) else kind()


def _types(name: str, tools: list[Any]) -> Json:
    """BFCL grades by its own type names, which JSON Schema blurs: `tuple`, `long`, `HashMap`."""

    def spelled(schema: Any) -> list[Any]:
        is_typed = isinstance(schema, dict) and "type" in schema
        return [schema["type"], *spelled(schema.get("items"))] if is_typed else []

    return {key: spelled(schema) for key, schema in _declaration(name, tools, "properties", dict).items()}


def _reference(call: Call, tools: list[Any]) -> Json:
    """Each argument's first real value. One that has none is left out, unless the tool requires it.

    So is an optional one that the tool does not declare, which BFCL's checker would refuse.
    """
    required = _declaration(call.name, tools, "required", list)
    declared = _declaration(call.name, tools, "properties", dict) or call.arguments
    chosen = _choose(
        {k: values for k, values in call.arguments.items() if k in declared or OMITTABLE not in values}
    )
    return {
        key: chosen.get(key, OMITTABLE)
        for key, accepted in call.arguments.items()
        if key in chosen or (accepted and key in required)
    }


def _choose(arguments: Json) -> Json:
    chosen = {}
    for key, accepted in arguments.items():
        real = [value for value in accepted if value not in (OMITTABLE, None)]
        if real or (accepted and OMITTABLE not in accepted):
            chosen[key] = _plain(real[0]) if real else None
    return chosen


def _plain(value: Any) -> Any:
    """Objects repeat the lists of accepted values, apart from a few that hold plain values."""
    if isinstance(value, dict):
        return _choose({key: inner if isinstance(inner, list) else [inner] for key, inner in value.items()})
    return [_plain(item) for item in value] if isinstance(value, list) else value
