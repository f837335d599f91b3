"""Sets of tools that can make up requests for themselves: the built-in domains, and a user's catalog."""

import random
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from ...core.errors import CiprError, suggest
from ...core.jsontext import Json
from ...core.records import Call, Tool
from ...support.config import read_yaml
from .arguments import ArgumentSampler
from .fakes import DATA, Fakes
from .wording import goal_of, request

_TRIES = 50
_JOINS = ("{} Also, {}", "{} And {}", "{} One more thing: {}", "Two things. {} Also, {}", "{} Oh, and {}")
_REFUSALS = (
    "I can't do that with the tools I have.",
    "Sorry, none of my tools can do that.",
    "I don't have a tool for that.",
    "That isn't something my tools can do.",
    "I'm afraid I have no tool that does that.",
)
_SLOT = re.compile(r"\{([a-z_]+)(2?)\}")
_DEPRECATED = re.compile(r"(^|[.\[(]\s*)deprecated\b", re.IGNORECASE)


class Task(NamedTuple):
    """A request, and the calls that fulfil it."""

    request: str
    calls: tuple[Call, ...]


class Domain(ABC):
    name: str
    tools: dict[str, Tool]

    @abstractmethod
    def task(self, rng: random.Random, *, parallel: bool = False) -> Task:
        """A request for one call. With `parallel` it may be one for two."""

    @abstractmethod
    def go_together(self, first: Call, second: Call) -> bool:
        """Whether one message could ask for both, with no doubt about the calls."""

    @abstractmethod
    def bystanders(self, task: Task, rng: random.Random) -> Iterator[Tool]:
        """Tools that could not be taken for those that the task calls, in random order."""

    @abstractmethod
    def unmet(self, rng: random.Random) -> tuple[str, str, Iterator[Tool]]:
        """A request, the reply to it, and tools that are of no use for it."""

    def two_calls(self, rng: random.Random) -> Task:
        """One call only, if the pairs that come up never go together."""
        for _ in range(_TRIES):
            first = self.task(rng, parallel=True)
            if len(first.calls) == 2:
                return first
            second = self.task(rng)
            if self.go_together(first.calls[0], second.calls[0]):
                # Requests open with an ordinary word, never with a value.
                more = re.sub(r"^(?!I\b)[A-Z](?![A-Z])", lambda letter: letter[0].lower(), second.request)
                return Task(rng.choice(_JOINS).format(first.request, more), first.calls + second.calls)
        return first


class _Range(Struct, frozen=True):
    min: int
    max: int
    step: int = 1


class _Argument(Struct, frozen=True, array_like=True):
    description: str
    values: str | list[str] | _Range  # a kind of fake value, an enum, or whole numbers

    def schema(self) -> Json:
        kind = "integer" if isinstance(self.values, _Range) else "string"
        enum = {"enum": self.values} if isinstance(self.values, list) else {}
        return {"type": kind, "description": self.description} | enum

    def draw(self, fakes: Fakes, rng: random.Random) -> str | int:
        if isinstance(self.values, _Range):
            return rng.randrange(self.values.min, self.values.max + 1, self.values.step)
        return fakes.value(self.values, rng) if isinstance(self.values, str) else rng.choice(self.values)


class _Skill(Struct, frozen=True, forbid_unknown_fields=True):
    does: str
    takes: dict[str, _Argument]
    asked: list[str]

    def tool(self, name: str) -> Tool:
        """An argument is required if every template gives it."""
        properties = {key: argument.schema() for key, argument in self.takes.items()}
        required = [key for key in self.takes if all(f"{{{key}}}" in template for template in self.asked)]
        return Tool(name, self.does, {"type": "object", "properties": properties, "required": required})


class BuiltinDomain(Domain):
    """Its tools and request templates are in `data/domains`.

    In a template, `{city}` gives the argument `city` a value. `{city2}` adds a call that differs in it.
    No two of its tools can do the same job, which is what makes a withheld tool's request unanswerable.
    """

    def __init__(self, name: str, fakes: Fakes) -> None:
        self.name, self._fakes = name, fakes
        self._skills = msgspec.convert(read_yaml(DATA / "domains" / f"{name}.yaml")[0], dict[str, _Skill])
        self.tools = {key: skill.tool(key) for key, skill in self._skills.items()}
        templates = [(key, template) for key, skill in self._skills.items() for template in skill.asked]
        self._templates = {True: templates, False: [t for t in templates if "2}" not in t[1]]}

    def task(self, rng: random.Random, *, parallel: bool = False) -> Task:
        name, template = rng.choice(self._templates[parallel])
        takes = self._skills[name].takes
        values: Json = {}
        for key, suffix in _SLOT.findall(template):
            value = takes[key].draw(self._fakes, rng)
            while value in values.values():  # nobody flies from Oslo to Oslo
                value = takes[key].draw(self._fakes, rng)
            values[key + suffix] = value
        first = {key: values[key] for key in takes if key in values}
        second = {key: values.get(f"{key}2", value) for key, value in first.items()}
        calls = [first] if first == second else [first, second]
        return Task(template.format_map(values), tuple(Call(name, arguments) for arguments in calls))

    def go_together(self, first: Call, second: Call) -> bool:
        """Not if they share a value: one might undo the other, or have to wait for it."""
        return first.name != second.name and {*first.arguments.values()}.isdisjoint(second.arguments.values())

    def bystanders(self, task: Task, rng: random.Random) -> Iterator[Tool]:
        called = {call.name for call in task.calls}
        return _in_random_order([tool for name, tool in self.tools.items() if name not in called], rng)

    def unmet(self, rng: random.Random) -> tuple[str, str, Iterator[Tool]]:
        task = self.task(rng)
        return task.request, rng.choice(_REFUSALS), self.bystanders(task, rng)


def builtin_domains(chosen: Sequence[str]) -> list[BuiltinDomain]:
    known = sorted(path.stem for path in (DATA / "domains").glob("*.yaml"))
    for name in chosen:
        if name not in known:
            raise CiprError(f"unknown domain {name!r}. {suggest(name, known)}")
    fakes = Fakes()
    return [BuiltinDomain(name, fakes) for name in known if name in chosen or not chosen]


class CatalogDomain(Domain):
    """Its tasks are made from nothing but its tools' descriptions and schemas."""

    name = "catalog"

    def __init__(self, catalog: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in catalog}
        if len(self.tools) < len(catalog):
            raise CiprError("two of the catalog's tools share a name")
        self._fakes = Fakes()
        self._goals = {tool.name: goal_of(tool) for tool in catalog}
        self._samplers = {
            name: ArgumentSampler(self.tools[name].parameters, " ".join(goal.objects).lower(), self._fakes)
            for name, goal in self._goals.items()
        }
        self._proven: dict[str, Task] = {}  # for each tool that can be called, a task to fall back on
        notes: Counter[str] = Counter()
        for tool in catalog:
            if _DEPRECATED.search(tool.description):
                notes["offered but never called: it is deprecated"] += 1
            elif task := self._attempt(tool.name, random.Random(0)):
                self._proven[tool.name] = task
            else:
                notes["offered but never called: no valid arguments were found"] += 1
        self.notes = dict(notes)
        if not self._proven:
            raise CiprError(f"no call can be made to any of the catalog's {len(catalog)} tools")
        self._callable = list(self._proven)
        # By `only_reads`: tools that only read are no use for changing something, nor the other way round.
        self._useless: dict[bool | None, list[Tool]] = {
            reads: [tool for tool in catalog if self._goals[tool.name].only_reads is (not reads)]
            for reads in (True, False)
        }
        self._withholdable = [n for n in self._callable if self._useless.get(self._goals[n].only_reads)]

    def task(self, rng: random.Random, *, parallel: bool = False) -> Task:
        name = rng.choice(self._callable)
        return self._attempt(name, rng) or self._proven[name]

    def go_together(self, first: Call, second: Call) -> bool:
        if first.name == second.name:
            return bool(first.arguments and second.arguments) and first != second
        return not (self._could_mean(first.name, second.name) or self._could_mean(second.name, first.name))

    def bystanders(self, task: Task, rng: random.Random) -> Iterator[Tool]:
        for tool in _in_random_order(self.tools.values(), rng):
            if not any(self._could_mean(call.name, tool.name) for call in task.calls):
                yield tool

    def unmet(self, rng: random.Random) -> tuple[str, str, Iterator[Tool]]:
        """Withholding a tool is not enough, since real catalogs often have two ways to do a thing."""
        if not self._withholdable:
            thanks, farewell, welcome = (self._fakes.value(k, rng) for k in ("thanks", "farewell", "welcome"))
            return f"{thanks} {farewell}", welcome, _in_random_order(self.tools.values(), rng)
        name = rng.choice(self._withholdable)
        task, useless = (
            self._attempt(name, rng) or self._proven[name],
            self._useless[self._goals[name].only_reads],
        )
        return task.request, rng.choice(_REFUSALS), _in_random_order(useless, rng)

    def _could_mean(self, wanted: str, other: str) -> bool:
        return wanted == other or self._goals[wanted].could_mean(self._goals[other])

    def _attempt(self, name: str, rng: random.Random) -> Task | None:
        if (details := self._samplers[name].draw(rng)) is None:
            return None
        call = Call(name, {detail.key: detail.value for detail in details})
        return Task(request(self._goals[name], details, rng), (call,))


def _in_random_order(tools: Iterable[Tool], rng: random.Random) -> Iterator[Tool]:
    """A shuffle that costs only as much as is taken from it."""
    left = list(tools)
    while left:
        index = rng.randrange(len(left))
        left[index], left[-1] = left[-1], left[index]
        yield left.pop()
