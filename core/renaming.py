"""Renaming tools and arguments, with everything that refers to them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, get_args

from .jsontext import Json
from .mentions import Names, replace_mentions, unambiguous
from .records import Answers, ArgumentPath, Call, Message, Sample, Tool
from .schema import ArgumentRenaming, NameClash, listed_values, rewrite

Place = Literal["system", "user", "assistant", "reasoning", "results", "descriptions"]
PLACES: tuple[Place, ...] = get_args(Place)


def rename(
    sample: Sample,
    names: Sequence[str],
    arguments: Sequence[Mapping[ArgumentPath, str]] | None = None,
    mentions: Collection[Place] = PLACES,
) -> Sample:
    """Give the tools these `names`, in order, and each tool's arguments new names by their paths.

    Schemas, calls, answers, results and the alignment follow, and so does text in the `mentions` places.
    """
    if clashes := sample.undeclared_names().intersection(names):
        raise NameClash(f"the undeclared tool {min(clashes)!r} would be mistaken for a renamed one")
    changes = [
        _ToolChange(tool, name, labels)
        for tool, name, labels in zip(sample.tools, names, arguments or [{}] * len(names), strict=True)
    ]
    renamer = _Renamer(sample, changes, mentions)
    return sample.replace(
        tools=tuple(renamer.tool(change) for change in changes),
        messages=tuple(renamer.message(message) for message in sample.messages),
        answers=sample.answers and renamer.answers(sample.answers),
    )


class _ToolChange:
    def __init__(self, tool: Tool, name: str, labels: Mapping[ArgumentPath, str]) -> None:
        self.tool = tool
        self.name = name
        self.arguments = ArgumentRenaming(labels)
        # Values never change, so text that spells one must not change either.
        self.values = listed_values(tool.parameters)
        self.words = [(path[-1], label) for path, label in labels.items() if path[-1] not in self.values]


class _Renamer:
    def __init__(self, sample: Sample, changes: list[_ToolChange], places: Collection[Place]) -> None:
        self.places = places
        self.targets = {c.tool.origin.position: c for c in changes if c.tool.origin.role == "same"}
        self.called = {call.id: call for call in sample.calls() if call.target is not None}
        # A shared name means the first of the source's tools that bears it.
        ranked = sorted(changes, key=lambda c: (c.tool.origin.role != "same", c.tool.origin.position or 0))
        self.names = {change.tool.name: change.name for change in reversed(ranked)}
        self.values = {value for change in changes for value in change.values}
        self.tool_names = self._table(self.names)
        self.argument_names = Names(unambiguous(word for c in self.targets.values() for word in c.words))

    def _table(self, names: Mapping[str, str]) -> Names:
        return Names({old: new for old, new in names.items() if old not in self.values})

    def _text(self, text: str, place: Place, *tables: Names) -> str:
        return replace_mentions(text, *tables) if text and place in self.places else text

    def tool(self, change: _ToolChange) -> Tool:
        tool = change.tool
        tables = self._table({tool.name: change.name}), Names(unambiguous(change.words)), self.tool_names

        def visit(node: Json, path: ArgumentPath | None) -> Json:
            if "description" in node:
                node["description"] = self._text(node["description"], "descriptions", *tables)
            return change.arguments.node(node, path)

        sources = {change.arguments.path(path): source for path, source in tool.origin.arguments.items()}
        return Tool(
            change.name,
            self._text(tool.description, "descriptions", *tables),
            rewrite(tool.parameters, visit),
            tool.origin.replace(arguments=sources),
        )

    def call(self, call: Call) -> Call:
        if call.target is None:
            return call
        change = self.targets[call.target]
        return call.replace(name=change.name, arguments=change.arguments.value(call.arguments))

    def message(self, message: Message) -> Message:
        place: Place = "results" if message.role == "tool" else message.role
        called = [self.targets[call.target] for call in message.calls if call.target is not None]
        own_arguments = Names(unambiguous(word for change in called for word in change.words))
        tables = self.tool_names, own_arguments, self.argument_names
        return message.replace(
            content=self._text(message.content, place, self.tool_names),
            reasoning=self._text(message.reasoning, "reasoning", *tables),
            calls=tuple(map(self.call, message.calls)),
            name=self._result_name(message) if message.role == "tool" else message.name,
        )

    def _result_name(self, result: Message) -> str | None:
        call = self.called.get(result.call_id or "")
        if call and call.name == result.name:
            return self.targets[call.target].name
        return result.name and self.names.get(result.name, result.name)

    def answers(self, answers: Answers) -> Answers:
        return answers.replace(
            alternatives=tuple(tuple(map(self.call, calls)) for calls in answers.alternatives),
            types=tuple(map(self.call, answers.types)),
        )
