"""Renaming tools and arguments, with everything that refers to them."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from .jsontext import Json
from .mentions import Names, may_mention, replace_mentions, unambiguous
from .records import Answers, ArgumentPath, Call, Message, Sample, Sources, Tool
from .schema import ArgumentRenaming, NameClash, outline, rewrite
from .sharing import memoized, shared_like

Place = Literal["system", "user", "assistant", "reasoning", "results", "descriptions"]
PLACES: tuple[Place, ...] = get_args(Place)
Labels = Mapping[ArgumentPath, str]  # new names for a tool's arguments, by their present paths

TOOL, ARGUMENT = "function", "arg"  # the stems of the neutral labels


@functools.lru_cache(maxsize=2**14)
def label(stem: str, number: int, highest: int = 0) -> str:
    """Labels in one list are equally wide, so that none is a prefix of another."""
    return f"{stem}_{number:0{max(2, len(str(highest)))}d}"


@functools.lru_cache(maxsize=256)
def in_order(stem: str, count: int, first: int = 1) -> tuple[str, ...]:
    return tuple(label(stem, first + number, first + count - 1) for number in range(count))


@functools.lru_cache(maxsize=2**14)
def is_label(stem: str, name: str) -> bool:
    return bool(re.fullmatch(rf"{stem}_\d\d+", name))


def rename(
    sample: Sample,
    names: Sequence[str],
    arguments: Sequence[Labels] | None = None,
    mentions: Collection[Place] = PLACES,
) -> Sample:
    """Give the tools these `names`, in order, and each tool's arguments new names by their paths.

    Schemas, calls, answers, results and the alignment follow, and so does text in the `mentions` places.
    """
    renamer = _Renamer(sample, names, mentions)
    tools = zip(sample.tools, names, arguments or [{}] * len(names), strict=True)
    renamed = tuple(itertools.starmap(renamer.tool, tools))  # first, since calls follow their tools
    return Sample(
        tuple(map(renamer.message, sample.messages)),
        renamed,
        sample.answers and renamer.answers(sample.answers),
        sample.meta,
        sample.notes,
    )


def with_real_names(sample: Sample) -> Sample:
    """An unperturbed side as the application has it. A canonical one is led back through its alignment."""
    names = [tool.origin.name or tool.name for tool in sample.tools]
    arguments = [
        {path: source[-1] for path, source in tool.origin.arguments.items() if path != source}
        for tool in sample.tools
    ]
    is_real = names == [tool.name for tool in sample.tools] and not any(arguments)
    return sample if is_real else rename(sample, names, arguments)


class _Arguments(NamedTuple):
    """A tool's arguments under their new names."""

    renaming: ArgumentRenaming
    words: list[tuple[str, str]]  # old and new, as text would have them
    table: Names
    parameters: Json
    sources: Sources


@memoized
def _renamed_arguments(schema: Json, labels: Labels, sources: Sources, in_descriptions: bool) -> _Arguments:
    # Values never change, so text that spells one must not change either.
    values, renaming = outline(schema).values, ArgumentRenaming(labels)
    words = [(path[-1], label) for path, label in labels.items() if path[-1] not in values]
    table = Names(unambiguous(words))
    parameters = renaming.schema(_redescribed(schema, table) if in_descriptions else schema)
    return _Arguments(renaming, words, table, parameters, {renaming.path(p): s for p, s in sources.items()})


def _redescribed(schema: Json, *tables: Names) -> Json:
    def visit(node: Json, _: ArgumentPath | None) -> Json:
        if "description" in node:
            node["description"] = replace_mentions(node["description"], *tables)
        return node

    text = outline(schema).text
    return shared_like(schema, rewrite(schema, visit)) if any(t.spelled_in(text) for t in tables) else schema


class _Renamer:
    """Most text mentions no name, and most renamings leave arguments alone: neither then costs anything."""

    def __init__(self, sample: Sample, names: Sequence[str], places: Collection[Place]) -> None:
        self.sample, self.names, self.places = sample, names, places
        self.targets: dict[int | None, str] = {}
        self.arguments: dict[int | None, _Arguments] = {}
        self._by_old_name: dict[str, str] = {}
        self._called: dict[str, Call] = {}
        self._all_arguments: Names | None = None
        self.tool_names = None  # unless some text may mention one
        changed, texts = [], list[str]()
        for tool, name in zip(sample.tools, names, strict=True):
            if name != tool.name:
                changed.append(tool.name)
            texts += tool.description, outline(tool.parameters).text
        for message in sample.messages:
            texts += message.content, message.reasoning
        if may_mention("\n".join(texts), changed):
            self.values = frozenset().union(*[outline(tool.parameters).values for tool in sample.tools])
            self.tool_names = self._table(self._new_names())

    def _new_names(self) -> dict[str, str]:
        """A shared name means the first of the source's tools that bears it."""
        if not self._by_old_name:
            ranked = sorted(
                zip(self.sample.tools, self.names, strict=True),
                key=lambda each: (each[0].origin.role != "same", each[0].origin.position or 0),
            )
            self._by_old_name = {tool.name: name for tool, name in reversed(ranked)}
        return self._by_old_name

    def _table(self, names: Mapping[str, str]) -> Names:
        return Names({old: new for old, new in names.items() if old not in self.values})

    def tool(self, tool: Tool, name: str, labels: Labels) -> Tool:
        origin, description, in_descriptions = tool.origin, tool.description, "descriptions" in self.places
        if origin.role == "same":
            self.targets[origin.position] = name
        mentioned = self.tool_names if in_descriptions else None
        if not (
            labels or (mentioned and mentioned.spelled_in(f"{description}\n{outline(tool.parameters).text}"))
        ):
            return Tool(name, description, tool.parameters, origin, tool.strict)

        new = _renamed_arguments(tool.parameters, labels, origin.arguments, in_descriptions)
        parameters = new.parameters
        if origin.role == "same":
            self.arguments[origin.position] = new
        if mentioned:
            tables = self._table({tool.name: name}), new.table, mentioned
            description = replace_mentions(description, *tables)
            if mentioned.spelled_in(outline(tool.parameters).text):
                parameters = new.renaming.schema(_redescribed(tool.parameters, *tables))
        elif in_descriptions:
            description = replace_mentions(description, new.table)
        return Tool(name, description, parameters, origin.replace(arguments=new.sources), tool.strict)

    def call(self, call: Call) -> Call:
        if call.target is None:
            return call
        new = self.arguments.get(call.target)
        arguments = new.renaming.value(call.arguments) if new else call.arguments
        return Call(self.targets[call.target], arguments, call.id, call.target)

    def message(self, message: Message) -> Message:
        if self.tool_names and ("results" if message.role == "tool" else message.role) in self.places:
            message = message.replace(content=replace_mentions(message.content, self.tool_names))
        if message.reasoning and "reasoning" in self.places:
            message = message.replace(reasoning=self._reasoning(message))
        if message.calls:
            for call in message.calls:
                if call.target is None and call.name in self.names:
                    raise NameClash(f"the undeclared tool {call.name!r} would be mistaken for a renamed one")
            message = message.replace(calls=tuple(map(self.call, message.calls)))
        if message.name and message.role == "tool":
            message = message.replace(name=self._result_name(message.name, message.call_id))
        return message

    def _reasoning(self, message: Message) -> str:
        tables = [self.tool_names] if self.tool_names else []
        if self.arguments:
            self._all_arguments = self._all_arguments or _words_of(self.arguments.values())
            called = [self.arguments[call.target] for call in message.calls if call.target in self.arguments]
            tables += _words_of(called), self._all_arguments
        return replace_mentions(message.reasoning, *tables)

    def _result_name(self, name: str, call_id: str | None) -> str:
        self._called = self._called or {call.id: call for call in self.sample.calls()}
        call = self._called.get(call_id or "")
        if call and call.target is not None and call.name == name:
            return self.targets[call.target]
        return self._new_names().get(name, name)

    def answers(self, answers: Answers) -> Answers:
        return answers.replace(
            alternatives=tuple([tuple(map(self.call, calls)) for calls in answers.alternatives]),
            types=tuple(map(self.call, answers.types)),
        )


def _words_of(tools: Collection[_Arguments]) -> Names:
    return Names(unambiguous(word for tool in tools for word in tool.words))
