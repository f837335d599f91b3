"""The Berkeley Function Calling Leaderboard's single-turn files, under its rules for Python."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from ...core.grading import bfcl as rules
from ...core.jsontext import Json
from ...core.records import OMITTABLE, Answers, ArgumentPath, Call, Sample, Tool
from ...core.schema import rewrite, type_names
from .formats import Example, Exporter, NotExportable, note_other_answers

_TYPES = {"object": "dict", "number": "float"}
_RETYPED = "a union, tuple or null type written as one type, or as `any`"


class Bfcl(Exporter):
    by_turn = True

    def __init__(self) -> None:
        self._written: Counter[tuple[str, str]] = Counter()

    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        sample = example.sample
        *history, reference = sample.messages
        if not history or any(message.calls or message.role == "tool" for message in history):
            raise NotExportable("the turn follows a call, or no message at all")
        if any(message.reasoning or message.name for message in history):
            notes.add("earlier reasoning or a speaker's name dropped")
        if sample.answers and sample.answers.language != "python":
            notes.add("Java or JavaScript types written as Python's")
        tools = [_tool(tool, notes) for tool in sample.tools]
        truth = _ground_truth(sample, tools, notes) if reference.calls else None

        category = _category(sample)
        name, file = f"{category}_{self._written[example.split, category]}", f"BFCL_v4_{category}.json"
        self._written[example.split, category] += 1
        question = [[{"role": message.role, "content": message.content} for message in history]]
        item = {"id": name, "question": question, "function": tools, "example": example.id}
        answer = {f"{example.split}/possible_answer/{file}": {"id": name, "ground_truth": truth}}
        return {f"{example.split}/{file}": item} | (answer if truth else {})


def _category(sample: Sample) -> str:
    """BFCL picks its checker by this name, and that of `simple` looks at the first tool alone."""
    calls, has_choice = sample.messages[-1].calls, len(sample.tools) > 1
    if not calls:
        return "live_relevance" if sample.answers and sample.answers.expect == "any" else "irrelevance"
    if len(calls) > 1:
        return "parallel_multiple" if has_choice else "parallel"
    return "multiple" if has_choice else "simple_python"


def _tool(tool: Tool, notes: set[str]) -> Json:
    """BFCL needs one type for each argument and for its items."""

    def typed(schema: Any) -> Any:
        return {"type": "any"} | (schema if isinstance(schema, dict) else {})

    def visit(node: Json, _: ArgumentPath | None) -> Json:
        kinds = [kind for kind in type_names(node) if kind != "null"]
        if "type" in node:
            if len(kinds) != 1 or kinds != type_names(node):
                notes.add(_RETYPED)
            node["type"] = _TYPES.get(kinds[0], kinds[0]) if len(kinds) == 1 else "any"
        if "properties" in node:
            node["properties"] = {key: typed(child) for key, child in node["properties"].items()}
        if node.get("type") == "array":
            if not isinstance(node.get("items", {}), dict):
                notes.add(_RETYPED)
            node["items"] = typed(node.get("items"))
        return node

    parameters = rewrite(tool.parameters, visit)
    parameters = {"type": "dict", "properties": {}, "required": []} | parameters
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def _ground_truth(sample: Sample, tools: list[Json], notes: set[str]) -> list[Json]:
    """The source's accepted values where BFCL's rules find the reference among them, or else its own."""
    calls, answers = sample.messages[-1].calls, sample.answers
    schemas = {tool["name"]: tool["parameters"] for tool in reversed(tools)}  # BFCL takes the first of a name
    if any(call.name not in schemas for call in calls):
        raise NotExportable("the reference calls an undeclared tool")

    def passes(accepted: list[Call]) -> bool:
        pairs = zip(calls, accepted, strict=False)
        return len(calls) == len(accepted) and all(_passes(c, other, schemas[c.name]) for c, other in pairs)

    given = answers.alternatives[0] if answers and answers.rules == "bfcl" and answers.alternatives else ()
    accepted = [_listed(call, schemas.get(call.name, {}), _as_list) for call in given]
    if not passes(accepted):
        only = (call.replace(arguments={k: [value] for k, value in call.arguments.items()}) for call in calls)
        accepted = [_listed(call, schemas[call.name], lambda value: [value]) for call in only]
        if not passes(accepted):
            raise NotExportable("BFCL's rules refuse the reference, which breaks its schema")
        note_other_answers(sample, notes)
        if any(OMITTABLE in call.arguments.values() for call in calls):
            notes.add("an empty string, which BFCL also lets a model leave out")
    return [{call.name: call.arguments} for call in accepted]


def _listed(call: Call, schema: Json, as_list: Callable[[Any], list[Any]]) -> Call:
    """BFCL expects lists of accepted values in the first level of a declared object too."""

    def listed(value: Any, node: Json) -> Any:
        if isinstance(value, dict) and node.get("type") == "dict":
            return {key: as_list(child) for key, child in value.items()}
        if isinstance(value, list) and _types(node) == ["array", "dict"]:
            return [listed(item, node["items"]) for item in value]
        return value

    nodes, accepted = schema.get("properties", {}), call.arguments
    return Call(call.name, {key: [listed(v, nodes.get(key, {})) for v in accepted[key]] for key in accepted})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _types(node: Json) -> list[str]:
    return ["array", node["items"]["type"]] if node.get("type") == "array" else [node.get("type", "any")]


def _passes(call: Call, expected: Call, schema: Json) -> bool:
    types = Call(expected.name, {key: _types(node) for key, node in schema["properties"].items()})
    faults = rules.faults(Answers("calls", types=(types,)), call.arguments, expected, schema)
    return call.name == expected.name and next(faults, None) is None
