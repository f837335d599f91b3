"""What trials are drawn from: a split's requests, and the pool of all its tools, under their real names."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...core.errors import CiprError
from ...core.grading import accepted_calls, expectation
from ...core.jsontext import dumps
from ...core.records import Message, Origin, Sample, Tool
from ...core.renaming import with_real_names
from ..requests import Rows, Selection


class Request(NamedTuple):
    sample_id: str
    turn: int
    history: tuple[Message, ...]  # ends with the user's words
    right: str
    own: dict[str, int]  # where its sample's tools stand in `Population.tools`, by name

    @property
    def text(self) -> str:
        return self.history[-1].content


class Population:
    """Keeps every distinct tool, but only the requests that are drawn."""

    def __init__(self, rows: Rows, selection: Selection, seed: int, trials: int) -> None:
        configs = rows.dataset.info.configs
        config = min(selection.perturbations, key=lambda each: bool(configs[each.name].canonicalize))
        self.hash = config.hash
        self.tools: list[Tool] = []
        self.left_out: Counter[str] = Counter()  # reference turns, by reason
        self._places: dict[str, int] = {}
        self._first: dict[str, int] = {}

        sides = rows.unperturbed(config.name)
        usable = [(r.sample_id, r.turn) for each in sides for r in self._requests(*each, self.left_out)]
        if not usable:
            raise CiprError(f"the split {selection.split!r} has no request that one tool answers")
        self.requests, self.names = len(usable), len(self._first)
        # With replacement, since the bounds need independent trials. More trials extend the same list.
        rng = random.Random(seed)
        draws = [rng.choice(usable) for _ in range(trials)]
        samples = {sample_id for sample_id, _ in draws}
        sides = (each for each in rows.unperturbed(config.name) if each[0] in samples)
        again = (request for each in sides for request in self._requests(*each, Counter()))
        found = {(request.sample_id, request.turn): request for request in again}
        self.drawn = [found[draw] for draw in draws]

    def pool(self, request: Request) -> dict[str, int]:
        """One tool for each name: the request's own, or else the first in the data."""
        return self._first | request.own

    def _requests(self, sample_id: str, side: Sample, left_out: Counter[str]) -> Iterator[Request]:
        sample = with_real_names(side)
        places = {target: self._place(tool) for target, tool in sample.targets().items()}
        own = {self.tools[place].name: place for place in reversed(places.values())}
        for turn, index in enumerate(sample.reference_indices()):
            history = tuple(message.replace(weight=0) for message in sample.messages[:index])
            called = {call.target for calls in accepted_calls(sample, turn) for call in calls}
            if expectation(sample, turn) != "calls":
                left_out["no particular tool is called"] += 1
            elif len(called) != 1 or None in called:
                left_out["several tools, or an undeclared one, are called"] += 1
            elif not history or history[-1].role != "user":
                left_out["the turn does not follow a user's message"] += 1
            else:
                name = self.tools[place := places[called.pop()]].name
                yield Request(sample_id, turn, history, name, own | {name: place})

    def _place(self, tool: Tool) -> int:
        key = dumps([tool.name, tool.description, tool.parameters])
        if key not in self._places:
            self._places[key] = len(self.tools)
            self._first.setdefault(tool.name, len(self.tools))
            self.tools.append(tool.replace(origin=Origin()))
        return self._places[key]
