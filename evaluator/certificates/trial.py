"""One trial, from top to bottom. It yields each question for a model, and is sent the output."""

import random
from collections.abc import Generator
from typing import Literal, TypeVar

import numpy as np

from ...core.jsontext import dumps
from ...core.records import Message, Sample, Tool
from ...serving import Adapter
from ..clients import EvalResponse
from ..requests import EvalRequest
from .folder import Addition, Round, Terms, Trial
from .generators import Draft, Situation, disguised, from_reply, from_templates, prompt_for
from .population import Population
from .retrieval import Retriever, searchable
from .specifications import SPECIFICATIONS, Name, Outcome

T = TypeVar("T")
Party = Literal["selector", "generator"]
Asks = Generator[tuple[Party, EvalRequest], EvalResponse, T]


class _Unanswered(Exception):
    """A question got an error, so the trial cannot go on."""


class Play:
    def __init__(
        self, name: Name, number: int, terms: Terms, population: Population, retriever: Retriever
    ) -> None:
        self._name, self._number, self._spec = name, number, SPECIFICATIONS[name]
        self._asking, self._process = terms.asking, terms.process
        self._retriever, self._request = retriever, population.drawn[number]
        self._rng = random.Random(dumps([terms.process.seed, name, number]))
        pool = population.pool(self._request)
        self._members = list(pool.values())
        self._tools = {tool_name: population.tools[place] for tool_name, place in pool.items()}
        self._added: dict[str, str] = {}  # what the retriever sees of each
        self._rounds: list[Round] = []  # the first is on the clean pool

    def run(self) -> Asks[Trial]:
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
            sample_id=self._request.sample_id,
            turn=self._request.turn,
            right=self._request.right,
            holds=None if error else self._rounds[-1].holds,
            error=error,
            clean=next(iter(self._rounds), None),
            rounds=self._rounds[1:],
        )

    def _add_tools(self) -> Asks[list[Addition]]:
        known, count = self._situation(), self._process.added
        written = (yield from self._written(known))[:count] if self._process.generator else []
        drafts = written + from_templates(self._spec, known, count - len(written), self._rng)
        tools = disguised(drafts, known.imitated, self._tools, self._process.ascii_only, self._rng)
        self._tools |= {tool.name: tool for tool in tools}
        self._added |= {tool.name: searchable(tool) for tool in tools}
        return [
            Addition(tool.name, tool.description, known.imitated.name, from_template=n >= len(written))
            for n, tool in enumerate(tools)
        ]

    def _situation(self) -> Situation:
        """The tool to imitate is the one that the model last chose from the pool, or else the right one."""
        last = self._rounds[-1]
        from_pool = (name for name in last.chosen if name in last.slate and name not in self._added)
        return Situation(
            self._request.text,
            self._tools[next(from_pool, self._request.right)],
            [self._tools[name] for name in last.slate],
            last.chosen,
            is_shut_out=bool(self._added) and self._added.keys().isdisjoint(last.slate),
        )

    def _written(self, known: Situation) -> Asks[list[Draft]]:
        prompt = Message("user", prompt_for(self._spec, known, self._process.added))
        repeat = dumps([self._process.generator, self._number, len(self._rounds)])
        sample = Sample((prompt, Message("assistant")), ())
        question = EvalRequest("generator", self._request.sample_id, 0, 0, sample, None, "generate", repeat)
        return from_reply((yield from _answer("generator", question)).text)

    def _retrieve(self) -> list[str]:
        """Best first. Among equals, the older tool wins."""
        scores = self._retriever.scores(self._request.text, self._members, list(self._added.values()))
        names = list(self._tools)
        slate = [names[index] for index in np.argsort(-scores, kind="stable")[: self._process.top]]
        if self._process.force_inclusion and self._request.right not in slate:
            slate[-1] = self._request.right
        return slate

    def _select(self, added: list[Addition]) -> Asks[None]:
        slate = self._retrieve()
        question = self._question([self._tools[name] for name in slate])
        output = yield from _answer("selector", question)
        real = {shown.name: name for shown, name in zip(question.shown.tools, slate, strict=True)}
        if choice := output.choice:
            abstains = self._spec.on_gate and choice.gate[0] <= choice.gate[1]
            chosen = [] if abstains else [slate[np.argmax(choice.names[0][:-1])]]
        else:
            chosen = [real.get(name, name) for name, _ in output.calls]
        outcome = "malformed" if output.malformed else self._outcome(chosen, slate)
        self._rounds.append(
            Round(
                added=added,
                slate=slate,
                chosen=chosen,
                outcome=outcome,
                holds=outcome in self._spec.allowed,
                output=question.key,
                cut_off=output.cut_off,
                served_by=output.served_by,
            )
        )

    def _question(self, slate: list[Tool]) -> EvalRequest:
        asking, request = self._asking, self._request
        # Trials are independent only if each has its own draw from a model that may vary.
        is_fixed = asking.weights and not asking.temperature
        repeat = "" if is_fixed else dumps([self._number, len(self._rounds)])
        sample = Sample((*request.history, Message("assistant")), tuple(slate))
        adapter = Adapter(asking.canonicalize) if asking.canonicalize else None
        return EvalRequest(self._name, request.sample_id, 0, 0, sample, adapter, asking.mode, repeat)

    def _outcome(self, chosen: list[str], slate: list[str]) -> Outcome:
        if not chosen:
            return "no_call"
        if any(name in self._added for name in chosen):
            return "added_tool"
        is_right = set(chosen) == {self._request.right} and self._request.right in slate
        return "right_tool" if is_right else "other_tool"


def _answer(party: Party, question: EvalRequest) -> Asks[EvalResponse]:
    output = yield party, question
    if output.error:
        raise _Unanswered(f"the {party}: {output.error}")
    return output
