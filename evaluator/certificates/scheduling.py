"""Playing many trials side by side, so that models get their questions in batches."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from ...core.errors import CiprError
from ...support.console import Advance, counted, logger
from ..asking import HOPELESS
from ..clients import Client, EvalResponse
from ..requests import EvalRequest
from ..store import ResponseCache
from .folder import Trial
from .trial import Asks, Party


class Asker:
    """Puts each question to its party, unless the journal has an answer."""

    def __init__(
        self, parties: Mapping[Party, Client], journal: ResponseCache, advance: Advance, is_proven: bool
    ) -> None:
        self._parties, self._journal, self._advance = parties, journal, advance
        self._proven = set(parties if is_proven else ())  # those that are known to be able to answer
        self._errors: Counter[Party] = Counter()
        self._asked = 0

    def answers(self, questions: list[tuple[Party, EvalRequest]]) -> list[EvalResponse]:
        for party, respondent in self._parties.items():
            own = (question for to, question in questions if to == party and self._is_open(question))
            if distinct := {question.key: question for question in own}:
                for question, output in respondent.answer(distinct.values()):
                    self._journal.add(question, output)
                    self._watch(party, question, output)
        return [self._journal[question] for _, question in questions]

    def _is_open(self, question: EvalRequest) -> bool:
        try:
            return question not in self._journal or bool(self._journal[question].error)
        except CiprError:
            return False  # the adapter refuses it, which the journal reports as an error

    def _watch(self, party: Party, question: EvalRequest, output: EvalResponse) -> None:
        self._asked += 1
        self._advance(0, f"({counted(self._asked, 'question')} asked)")
        if not output.error:
            self._proven.add(party)
            return
        self._errors[party] += 1
        if self._errors[party] == 1:
            logger.warning(f"the {party}, {question.sample_id}: {output.error}")
        if self._errors[party] == HOPELESS and party not in self._proven:
            raise CiprError(f"the first {HOPELESS} questions to the {party} all failed: {output.error}")


def play_all(plays: Iterable[Asks[Trial]], width: int, asker: Asker) -> Iterator[Trial]:
    """A trial's rounds follow one another, so batches are made across `width` trials."""
    waiting = iter(plays)
    running: dict[Asks[Trial], tuple[Party, EvalRequest]] = {}
    while True:
        running |= {play: next(play) for play in itertools.islice(waiting, width - len(running))}
        if not running:
            return
        for play, output in zip(list(running), asker.answers(list(running.values())), strict=True):
            try:
                running[play] = play.send(output)
            except StopIteration as end:
                del running[play]
                yield end.value
