"""Tasks for a user's catalog, made from nothing but its descriptions and schemas."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from ...core.errors import CiprError
from ...core.records import Call, Tool
from .fakes import fake_value
from .goals import goal_of
from .patterns import SamplingError
from .tasks import REFUSALS, Task, in_random_order
from .values import ArgumentSampler
from .wording import request

_TRIES = 40
_DEPRECATED = re.compile(r"(^|[.\[(]\s*)deprecated\b", re.IGNORECASE)


class CatalogDomain:
    name = "catalog"

    def __init__(self, catalog: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in catalog}
        if len(self.tools) < len(catalog):
            raise CiprError("two of the catalog's tools share a name")
        self._goals = {tool.name: goal_of(tool) for tool in catalog}
        # An empty registry, or jsonschema would fetch remote references.
        self._validators = {t.name: Draft202012Validator(t.parameters, registry=Registry()) for t in catalog}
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
        self._by_effect = {
            reads: [tool for tool in catalog if self._goals[tool.name].only_reads is reads]
            for reads in (True, False)
        }
        self._withholdable = [name for name in self._callable if self._useless_for(name)]

    def task(self, rng: random.Random, *, parallel: bool = False) -> Task:
        return self._task_for(rng.choice(self._callable), rng)

    def go_together(self, first: Task, second: Task) -> bool:
        one, other = first.calls[0], second.calls[0]
        if one.name == other.name:
            return bool(one.arguments and other.arguments) and one != other
        return not self._could_mean(one.name, other.name) and not self._could_mean(other.name, one.name)

    def bystanders(self, task: Task, rng: random.Random) -> Iterator[Tool]:
        for tool in in_random_order(list(self.tools.values()), rng):
            if not any(self._could_mean(call.name, tool.name) for call in task.calls):
                yield tool

    def unmet(self, rng: random.Random) -> tuple[str, str, Iterator[Tool]]:
        """Withholding a tool is not enough, since real catalogs often have two ways to do a thing."""
        if not self._withholdable:
            farewell = f"{fake_value('thanks', rng)} {fake_value('farewell', rng)}"
            return farewell, fake_value("welcome", rng), in_random_order(list(self.tools.values()), rng)
        name = rng.choice(self._withholdable)
        useless = in_random_order(self._useless_for(name), rng)
        return self._task_for(name, rng).request, rng.choice(REFUSALS), useless

    def _useless_for(self, name: str) -> list[Tool]:
        """Tools that only read are no use for changing something, nor the other way round."""
        reads = self._goals[name].only_reads
        return [] if reads is None else self._by_effect[not reads]

    def _could_mean(self, wanted: str, other: str) -> bool:
        return wanted == other or self._goals[wanted].could_mean(self._goals[other])

    def _task_for(self, name: str, rng: random.Random) -> Task:
        return self._attempt(name, rng) or self._proven[name]

    def _attempt(self, name: str, rng: random.Random) -> Task | None:
        goal = self._goals[name]
        for _ in range(_TRIES):
            try:
                details = ArgumentSampler(
                    self.tools[name].parameters, " ".join(goal.objects).lower(), rng
                ).arguments()
                arguments = {detail.key: detail.value for detail in details}
                is_valid = self._validators[name].is_valid(arguments)
            except (SamplingError, Unresolvable, RecursionError, ArithmeticError, ValueError):
                continue
            if is_valid:
                return Task(request(goal, details, rng), (Call(name, arguments),))
        return None
