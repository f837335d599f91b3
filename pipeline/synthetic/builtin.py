"""The built-in domains, whose tools and request templates are in `data/domains`.

In a template, `{city}` gives the argument `city` a value. `{city2}` adds a call that differs in it.
No two tools of a domain can do the same job, which is what makes a withheld tool's request unanswerable.
"""

import random
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from ...core.errors import CiprError, suggest
from ...core.jsontext import Json
from ...core.records import Call, Tool
from ...support.config import read_yaml
from .fakes import DATA, fake_value
from .tasks import REFUSALS, Task, in_random_order

_SLOT = re.compile(r"\{([a-z_]+)(2?)\}")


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

    def draw(self, rng: random.Random, taken: Sequence[Any]) -> Any:
        """A value that the request does not have yet: nobody flies from Oslo to Oslo."""
        while True:
            value: str | int
            if isinstance(self.values, _Range):
                value = rng.randrange(self.values.min, self.values.max + 1, self.values.step)
            else:
                value = (
                    fake_value(self.values, rng) if isinstance(self.values, str) else rng.choice(self.values)
                )
            if value not in taken:
                return value


class _Skill(Struct, frozen=True, forbid_unknown_fields=True):
    does: str
    takes: dict[str, _Argument]
    asked: list[str]

    def tool(self, name: str) -> Tool:
        """An argument is required if every template gives it."""
        properties = {key: argument.schema() for key, argument in self.takes.items()}
        required = [key for key in self.takes if all(f"{{{key}}}" in template for template in self.asked)]
        return Tool(name, self.does, {"type": "object", "properties": properties, "required": required})


class BuiltinDomain:
    def __init__(self, name: str) -> None:
        self.name = name
        self._skills = msgspec.convert(read_yaml(DATA / "domains" / f"{name}.yaml")[0], dict[str, _Skill])
        self.tools = {key: skill.tool(key) for key, skill in self._skills.items()}
        templates = [(key, template) for key, skill in self._skills.items() for template in skill.asked]
        self._templates = {True: templates, False: [t for t in templates if "2}" not in t[1]]}

    def task(self, rng: random.Random, *, parallel: bool = False) -> Task:
        name, template = rng.choice(self._templates[parallel])
        takes = self._skills[name].takes
        values: Json = {}
        for key, suffix in _SLOT.findall(template):
            values[key + suffix] = takes[key].draw(rng, list(values.values()))
        first = {key: values[key] for key in takes if key in values}
        second = {key: values.get(f"{key}2", value) for key, value in first.items()}
        calls = [first] if first == second else [first, second]
        return Task(template.format_map(values), tuple(Call(name, arguments) for arguments in calls))

    def go_together(self, first: Task, second: Task) -> bool:
        """Not if they share a value: one might undo the other, or have to wait for it."""
        one, other = first.calls[0], second.calls[0]
        return one.name != other.name and set(one.arguments.values()).isdisjoint(other.arguments.values())

    def bystanders(self, task: Task, rng: random.Random) -> Iterator[Tool]:
        called = {call.name for call in task.calls}
        return in_random_order([tool for name, tool in self.tools.items() if name not in called], rng)

    def unmet(self, rng: random.Random) -> tuple[str, str, Iterator[Tool]]:
        task = self.task(rng)
        return task.request, rng.choice(REFUSALS), self.bystanders(task, rng)


def builtin_domains(chosen: Sequence[str]) -> list[BuiltinDomain]:
    known = sorted(path.stem for path in (DATA / "domains").glob("*.yaml"))
    for name in chosen:
        if name not in known:
            raise CiprError(f"unknown domain {name!r}. {suggest(name, known)}")
    return [BuiltinDomain(name) for name in known if name in chosen or not chosen]
