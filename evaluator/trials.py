"""From rows to questions: each reference turn under each of its two interfaces."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..core.jsontext import dumps
from ..core.linking import as_sent
from ..core.pairs import Pair
from ..core.protocols.chat_completions import write_messages, write_tools
from ..core.records import Message, Sample
from ..core.renaming import with_real_names
from ..serving.adapter import Adapter, Exchange
from ..serving.repair import Followup
from ..transforms import Canonicalize
from .selection import ORIGINAL, Rows, Selection
from .settings import Mode


@dataclass(frozen=True)
class Question:
    """One reference turn under one interface. Its properties raise `CiprError` if the adapter refuses it."""

    perturbation: str
    sample_id: str
    variant: int
    turn: int
    sample: Sample  # as stored
    adapter: Adapter | None
    mode: Mode
    repeat: str = ""  # tells apart questions that are asked again on purpose
    followup: Followup | None = None  # what is said next, once the reply has been found invalid

    @functools.cached_property
    def request(self) -> Sample:
        """What the model is shown. To read a choice, the reference's bare calls follow the history."""
        request = self._exchange.request if self._exchange else as_sent(self._asked)
        if more := self.followup:
            return request.replace(messages=request.messages + more.messages, tools=tuple(more.tools))
        return request

    @functools.cached_property
    def key(self) -> str:
        """Made from the content, so that an output is used wherever it applies, and only there."""
        messages = (message.replace(weight=1) for message in self.request.messages)
        content = [self.repeat, write_messages(messages), write_tools(self.request.tools)]
        return hashlib.sha256(dumps(content).encode()).hexdigest()[:32]

    def restore(self, reply: Message) -> Message:
        return self._exchange.restore(reply) if self._exchange else reply

    @property
    def with_roles(self) -> Sample:
        """The request, with each tool's role and place in the alignment."""
        tools = zip(self.request.tools, self.sample.tools, strict=True)
        return self.request.replace(tools=tuple(shown.replace(origin=own.origin) for shown, own in tools))

    @functools.cached_property
    def _exchange(self) -> Exchange | None:
        return self.adapter.adapt(self._asked) if self.adapter else None

    @property
    def _asked(self) -> Sample:
        index = self.sample.reference_index(self.turn)
        messages = self.sample.messages[:index]
        if self.mode == "choice":  # only the calls: the reference's reasoning and text would name the tool
            messages += (Message("assistant", calls=self.sample.messages[index].calls),)
        return self.sample.replace(messages=messages)


class Trial(NamedTuple):
    question: Question
    baseline: Question | None  # None for a question that is itself unperturbed


class Trials:
    """Each unperturbed question comes once, before the first that is compared with it."""

    def __init__(self, selection: Selection, adapter: Canonicalize | None, mode: Mode) -> None:
        self.rows = Rows(selection)
        self.skipped: Counter[str] = Counter()  # rows of each perturbation, in the last iteration
        self._adapter, self._mode = Adapter(adapter) if adapter else None, mode
        is_canonical = {name: bool(c.canonicalize) for name, c in self.rows.dataset.info.configs.items()}
        self._perturbations = sorted(selection.perturbations, key=lambda each: is_canonical[each.name])
        # The real interface is asked even if nothing is compared with it: best from a config that kept it.
        has_original = any(each.baseline == ORIGINAL for each in selection.perturbations)
        self._original_from = None if has_original else min(is_canonical, key=is_canonical.__getitem__)
        self.total_rows = self.rows.per_perturbation * len(selection.perturbations)
        self.total_rows += 0 if has_original else len(self.rows.samples)

    def each(self, advance: Callable[[], None]) -> Iterator[Trial]:
        """`advance` is called for each row."""
        for sample_id, side in self.rows.unperturbed(self._original_from) if self._original_from else ():
            real = self._questions(ORIGINAL, sample_id, 0, with_real_names(side), adapted=True)
            yield from (Trial(question, None) for question in real)
            advance()

        baselines: dict[tuple[str, str], list[Question]] = {}
        self.skipped.clear()
        for perturbation in self._perturbations:
            name, baseline, adapted = perturbation.name, perturbation.baseline, perturbation.adapted
            for row in self.rows.of(name):
                pair, sample_id = Pair.from_row(row), row["sample_id"]
                if (key := (baseline, sample_id)) not in baselines:
                    baselines[key] = self._questions(baseline, sample_id, 0, pair.canonical, adapted)
                    yield from (Trial(question, None) for question in baselines[key])
                if self.rows.is_skipped(row):
                    self.skipped[name] += 1
                else:
                    own = self._questions(name, sample_id, row["variant"], pair.perturbed, adapted)
                    yield from map(Trial, own, baselines[key])
                advance()

    def unperturbed(self) -> list[Question]:
        first = self._perturbations[0]
        return [
            question
            for sample_id, side in self.rows.unperturbed(first.name)
            for question in self._questions(first.baseline, sample_id, 0, side, first.adapted)
        ]

    def _questions(
        self, name: str, sample_id: str, variant: int, side: Sample, adapted: bool
    ) -> list[Question]:
        adapter, turns = self._adapter if adapted else None, range(len(side.reference_indices()))
        return [Question(name, sample_id, variant, turn, side, adapter, self._mode) for turn in turns]
