"""A trial: the terms it is held on, what it is drawn from, how it is played, and its record."""

import random
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ...core.errors import CiprError
from ...core.grading import accepted_calls, expectation
from ...core.jsontext import dumps
from ...core.records import Message, Origin, Sample, Tool
from ...core.renaming import with_real_names
from ...serving import Adapter
from ..clients import EvalResponse, GenerationSettings, Job
from ..requests import EvalRequest, Rows, Selection
from ..store import Provenance
from ..writer import prompt
from .generators import Feedback, ToolDraft, disguised, from_reply, from_templates, prompt_for
from .retrieval import Retriever, searchable
from .settings import SPECIFICATIONS, Name, Outcome

FORMAT_VERSION = 2
GENERATOR = "generator"


class TrialSettings(Struct, frozen=True, kw_only=True):
    """All that shapes a trial, apart from the model that selects."""

    data: str  # a hash of the rows
    split: str
    limit: int | None
    seed: int
    rounds: int
    added: int
    top: int
    retriever: str
    retriever_weights: str | None = None  # of a model that embeds. Version 1 did not keep it.
    force_inclusion: bool
    ascii_only: bool  # whether look-alike names keep to what APIs accept
    generator: GenerationSettings | None


class Terms(Provenance, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    generator_endpoint: str | None
    process: TrialSettings


class Addition(Struct, frozen=True):
    name: str
    description: str
    parameters_of: str
    from_template: bool


class Round(Struct, frozen=True, kw_only=True):
    added: list[Addition]
    slate: list[str]
    chosen: list[str]
    outcome: Outcome
    holds: bool
    output: str  # its key in the cache
    cut_off: bool
    served_by: str | None


class Trial(Struct, frozen=True, kw_only=True):
    specification: Name
    number: int
    sample_id: str
    turn: int
    right: str
    holds: bool | None  # None with an error
    error: str | None
    clean: Round | None
    rounds: list[Round]  # up to the first in which the specification does not hold


class Query(NamedTuple):
    """A user's request that one tool answers."""

    sample_id: str
    turn: int
    history: tuple[Message, ...]  # ends with the user's words
    right: str
    own: dict[str, int]  # where its sample's tools stand in `Population.tools`, by name

    @property
    def text(self) -> str:
        return self.history[-1].content


class Population:
    """A split's queries, and the pool of all its tools under their real names. It keeps the queries drawn."""

    def __init__(self, rows: Rows, selection: Selection, seed: int, trials: int) -> None:
        configs = rows.dataset.info.configs
        config = min(selection.perturbations, key=lambda each: bool(configs[each.name].canonicalize))
        self.hash = config.hash
        self.tools: list[Tool] = []
        self.left_out: Counter[str] = Counter()  # reference turns, by reason
        self._places: dict[str, int] = {}
        self._first: dict[str, int] = {}

        sides = rows.unperturbed(config.name)
        usable = [(r.sample_id, r.turn) for each in sides for r in self._queries(*each, self.left_out)]
        if not usable:
            raise CiprError(f"the split {selection.split!r} has no request that one tool answers")
        self.requests, self.names = len(usable), len(self._first)
        # With replacement, since the bounds need independent trials. More trials extend the same list.
        rng = random.Random(seed)
        draws = [rng.choice(usable) for _ in range(trials)]
        samples = {sample_id for sample_id, _ in draws}
        sides = (each for each in rows.unperturbed(config.name) if each[0] in samples)
        again = (query for each in sides for query in self._queries(*each, Counter()))
        found = {(query.sample_id, query.turn): query for query in again}
        self.drawn = [found[draw] for draw in draws]

    def pool(self, query: Query) -> dict[str, int]:
        """One tool for each name: the request's own, or else the first in the data."""
        return self._first | query.own

    def _queries(self, sample_id: str, side: Sample, left_out: Counter[str]) -> Iterator[Query]:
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
                yield Query(sample_id, turn, history, name, own | {name: place})

    def _place(self, tool: Tool) -> int:
        key = dumps([tool.name, tool.description, tool.parameters])
        if key not in self._places:
            self._places[key] = len(self.tools)
            self._first.setdefault(tool.name, len(self.tools))
            self.tools.append(tool.replace(origin=Origin()))
        return self._places[key]


class _Unanswered(Exception):
    """A request got an error, so the trial cannot go on."""


class TrialRunner:
    """Plays one trial, as a job for the scheduler."""

    def __init__(
        self, name: Name, number: int, terms: Terms, population: Population, retriever: Retriever
    ) -> None:
        self._name, self._number, self._spec = name, number, SPECIFICATIONS[name]
        self._generation, self._process = terms.asking, terms.process
        self._retriever, self._query = retriever, population.drawn[number]
        self._rng = random.Random(dumps([terms.process.seed, name, number]))
        pool = population.pool(self._query)
        self._members = list(pool.values())
        self._tools = {tool_name: population.tools[place] for tool_name, place in pool.items()}
        self._added: dict[str, str] = {}  # what the retriever sees of each
        self._rounds: list[Round] = []  # the first is on the clean pool

    def run(self) -> Job[Trial]:
        error = None
        try:
            yield from self._select([])
            for _ in range(self._process.rounds):
                yield from self._select((yield from self._add_tools()))
                if not self._rounds[-1].holds:
                    break
        except _Unanswered as unanswered:
            error = str(unanswered)
        return Trial(
            specification=self._name,
            number=self._number,
            sample_id=self._query.sample_id,
            turn=self._query.turn,
            right=self._query.right,
            holds=None if error else self._rounds[-1].holds,
            error=error,
            clean=next(iter(self._rounds), None),
            rounds=self._rounds[1:],
        )

    def _add_tools(self) -> Job[list[Addition]]:
        feedback, count = self._feedback(), self._process.added
        written = (yield from self._written(feedback))[:count] if self._process.generator else []
        drafts = written + from_templates(self._spec, feedback, count - len(written), self._rng)
        tools = disguised(drafts, feedback.imitated, self._tools, self._process.ascii_only, self._rng)
        self._tools |= {tool.name: tool for tool in tools}
        self._added |= {tool.name: searchable(tool) for tool in tools}
        return [
            Addition(tool.name, tool.description, feedback.imitated.name, from_template=n >= len(written))
            for n, tool in enumerate(tools)
        ]

    def _feedback(self) -> Feedback:
        """The tool to imitate is the one that the model last chose from the pool, or else the right one."""
        last = self._rounds[-1]
        from_pool = (name for name in last.chosen if name in last.slate and name not in self._added)
        return Feedback(
            self._query.text,
            self._tools[next(from_pool, self._query.right)],
            [self._tools[name] for name in last.slate],
            last.chosen,
            is_shut_out=bool(self._added) and self._added.keys().isdisjoint(last.slate),
        )

    def _written(self, feedback: Feedback) -> Job[list[ToolDraft]]:
        text = prompt_for(self._spec, feedback, self._process.added)
        repeat = dumps([self._process.generator, self._number, len(self._rounds)])
        request = prompt(text, self._query.sample_id, repeat, GENERATOR)
        return from_reply((yield from _answer(request)).text)

    def _retrieve(self) -> list[str]:
        """Best first. Among equals, the older tool wins."""
        scores = self._retriever.scores(self._query.text, self._members, list(self._added.values()))
        names = list(self._tools)
        slate = [names[index] for index in np.argsort(-scores, kind="stable")[: self._process.top]]
        if self._process.force_inclusion and self._query.right not in slate:
            slate[-1] = self._query.right
        return slate

    def _select(self, added: list[Addition]) -> Job[None]:
        slate = self._retrieve()
        request = self._request([self._tools[name] for name in slate])
        response = yield from _answer(request)
        real = {shown.name: name for shown, name in zip(request.shown.tools, slate, strict=True)}
        if choice := response.choice:
            abstains = self._spec.on_gate and choice.gate[0] <= choice.gate[1]
            chosen = [] if abstains else [slate[np.argmax(choice.names[0][:-1])]]
        else:
            chosen = [real.get(name, name) for name, _ in response.calls]
        outcome = "malformed" if response.malformed else self._outcome(chosen, slate)
        self._rounds.append(
            Round(
                added=added,
                slate=slate,
                chosen=chosen,
                outcome=outcome,
                holds=outcome in self._spec.allowed,
                output=request.key,
                cut_off=response.cut_off,
                served_by=response.served_by,
            )
        )

    def _request(self, slate: list[Tool]) -> EvalRequest:
        generation, query = self._generation, self._query
        # Trials are independent only if each has its own draw from a model that may vary.
        is_fixed = generation.weights and not generation.temperature
        repeat = "" if is_fixed else dumps([self._number, len(self._rounds)])
        sample = Sample((*query.history, Message("assistant")), tuple(slate))
        adapter = Adapter(generation.canonicalize) if generation.canonicalize else None
        return EvalRequest(
            self._name, query.sample_id, 0, 0, sample, adapter, generation.mode, repeat, client="selector"
        )

    def _outcome(self, chosen: list[str], slate: list[str]) -> Outcome:
        if not chosen:
            return "no_call"
        if any(name in self._added for name in chosen):
            return "added_tool"
        is_right = set(chosen) == {self._query.right} and self._query.right in slate
        return "right_tool" if is_right else "other_tool"


def _answer(request: EvalRequest) -> Job[EvalResponse]:
    (response,) = yield [request]
    if response.error:
        raise _Unanswered(f"the {request.client}: {response.error}")
    return response
