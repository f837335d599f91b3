"""Putting questions to a model, each at most once."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

from ..core.errors import CiprError
from ..support.console import counted, logger, progress
from .clients import Client
from .requests import EvalRequest
from .store import ResponseCache

_ERRORS_SHOWN = 5
HOPELESS = 64  # errors before any answer, after which no more is asked


class _HeldSteps:
    """A model takes questions well before it answers them, so progress waits for the answers."""

    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance = advance
        self._held: deque[int] = deque()  # for each open question, the steps taken between it and the next

    def step(self) -> None:
        if self._held:
            self._held[-1] += 1
        else:
            self._advance(1)

    def hold(self, question: EvalRequest) -> EvalRequest:
        self._held.append(0)
        return question

    def release(self) -> None:
        self._advance(self._held.popleft())


def ask(
    respondent: Client,
    journal: ResponseCache,
    questions: Callable[[Callable[[], None]], Iterable[EvalRequest]],
    steps: int,
    noun: str = "question",
) -> CiprError | None:
    """Ask what has no output yet. `questions` calls its argument `steps` times as it goes.

    An error that ends the asking is returned, so that what did arrive can be graded before it is raised.
    """
    seen: set[str] = set()
    errors: Counter[str] = Counter()
    asked = 0

    def unanswered(advance: Callable[[], None]) -> Iterator[EvalRequest]:
        failed = []
        for question in questions(advance):
            try:
                key = question.key
            except CiprError:
                continue  # the journal reports it as an error
            if key not in seen and question not in journal:
                yield question
            elif key not in seen and journal[question].error:
                failed.append(question)
            seen.add(key)
        yield from failed  # last, so that those which always fail cannot hold up the rest

    with progress("Asking", steps) as advance:
        try:
            steps_done = _HeldSteps(
                lambda amount: advance(amount, f"({counted(errors.total(), 'error')})" if errors else "")
            )
            for question, output in respondent.answer(map(steps_done.hold, unanswered(steps_done.step))):
                journal.add(question, output)
                steps_done.release()
                asked += 1
                if output.error:
                    errors[output.error] += 1
                    if errors[output.error] == 1 and len(errors) <= _ERRORS_SHOWN:
                        logger.warning(f"{question.perturbation}, {question.sample_id}: {output.error}")
                    if errors.total() == HOPELESS and not journal.has_answers:
                        raise CiprError(f"the first {HOPELESS} questions all failed: {output.error}")
        except CiprError as error:
            return error
    logger.info(f"Asked {counted(asked, noun)}; {len(seen) - asked:,} had been answered before.")
    return None
