"""Repair and its control. Their requests are questions like any other, so they are kept and resumed."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from ..core.errors import CiprError
from ..core.notations.base import END_THINK
from ..core.records import Tool
from ..serving.faults import garbled_in
from ..serving.repair import Draft, Procedure, plain_retry, repair
from .asking import ask
from .clients import Client, EvalResponse
from .layout import Line
from .requests import EvalRequest, Trials
from .scoring import Result, Verdict, judge, result_of
from .statistics import Estimate, mcnemar, proportion
from .store import ResponseCache

_ROUNDS = ("first follow-up", "second follow-up")


class _Course(NamedTuple):
    output: EvalResponse  # the first one, with any mended calls
    followups: list[tuple[EvalRequest, EvalResponse]]

    @property
    def tokens(self) -> int | None:
        counts = [n for _, output in self.followups for n in (output.prompt_tokens, output.output_tokens)]
        is_known = self.output.prompt_tokens is not None
        return sum(filter(None, counts)) if is_known else None


def ask_followups(respondent: Client, journal: ResponseCache, trials: Trials) -> CiprError | None:
    """In rounds, since a second request depends on the reply to the first."""

    def questions(step: int, advance: Callable[[], None]) -> Iterator[EvalRequest]:
        for question, _ in trials.each(advance):
            for procedure in (repair, plain_retry):
                yield from (q for q, _ in _follow(procedure, question, journal).followups[step : step + 1])

    for step, noun in enumerate(_ROUNDS):
        if stopped := ask(respondent, journal, functools.partial(questions, step), trials.total_rows, noun):
            return stopped
    return None


def after_repair(question: EvalRequest, first: Verdict, journal: ResponseCache) -> tuple[Verdict, Result]:
    """What an application would get, and what that took."""

    def judged(course: _Course) -> Verdict:
        return judge(question, course.output) if course.followups else first

    repaired, retried = _follow(repair, question, journal), _follow(plain_retry, question, journal)
    verdict, control = judged(repaired), judged(retried)
    errors = (output.error for _, output in (*repaired.followups, *retried.followups))
    return verdict, structs.replace(
        result_of(question, verdict),
        first_correct=first.grade.correct if first.grade else None,
        repair_requests=len(repaired.followups),
        repair_tokens=repaired.tokens,
        retry_correct=control.grade.correct if control.grade else None,
        retry_requests=len(retried.followups),
        retry_tokens=retried.tokens,
        followup_error=next(filter(None, errors), None),
    )


def _follow(
    procedure: Callable[[Draft, Sequence[Tool]], Procedure], question: EvalRequest, journal: ResponseCache
) -> _Course:
    """Replays the journal. A request that has no answer there counts as one that failed."""
    course = _Course(journal[question], [])
    if course.output.error:
        return course
    tools = question.shown.tools
    steps = procedure(_draft(course.output, tools), tools)
    try:
        followup = next(steps)
        while True:
            asked = dataclasses.replace(question, followup=followup)
            course.followups.append((asked, journal[asked]))
            followup = steps.send(_draft(journal[asked], tools))
    except StopIteration as end:
        if not end.value:
            return course
        calls = [(call.name, call.arguments) for call in end.value]
        return course._replace(output=structs.replace(course.output, calls=calls, malformed=None))


def _draft(output: EvalResponse, tools: Sequence[Tool]) -> Draft:
    if output.reply:
        return Draft(output.reply.calls, output.content or "", output.cut_off)
    garbled = garbled_in(output.text.rpartition(END_THINK)[2], [tool.name for tool in tools])
    attempts = (garbled.replace(cause=output.malformed),) if garbled else ()
    return Draft(attempts, cut_off=output.cut_off)


class Arm(Struct, frozen=True, kw_only=True):
    accuracy: Estimate
    recovered: int  # turns that were wrong at first, and are now right
    harmed: int  # the reverse
    recovery: Estimate | None  # the share now right, of the turns that the perturbation had broken
    requests: int
    tokens: int | None  # prompts and outputs. None if the model does not count them.
    token_share: float | None  # of the first requests' tokens


class Recovery(Struct, frozen=True, kw_only=True):
    name: str
    turns: int
    invalid: int  # turns whose first reply held an invalid call
    before: Estimate
    repair: Arm
    retry: Arm
    p_value: float  # of the difference between the two


class _Outcome(NamedTuple):
    correct: bool | None
    requests: int | None
    tokens: int | None


def recoveries(lines: Iterable[Line], rows: Mapping[str, list[Result]]) -> Iterator[Recovery]:
    """For each line of the overview. `rows` are by perturbation."""
    right_at_first = {
        (name, row.sample_id, row.turn) for name, own in rows.items() for row in own if row.first_correct
    }

    def was_broken(row: Result) -> bool:
        return not row.first_correct and (row.baseline, row.sample_id, row.turn) in right_at_first

    for line in (line for line in lines if line.level == "overview"):
        found = ([r for name in names for r in rows.get(name, ()) if r.is_scored] for names in line.parts)
        if not (parts := list(filter(None, found))):
            continue
        changes = ([(r.sample_id, bool(r.correct) - bool(r.retry_correct)) for r in part] for part in parts)
        yield Recovery(
            name=line.name,
            turns=sum(map(len, parts)),
            invalid=sum(bool(row.repair_requests) for part in parts for row in part),
            before=_share(parts, lambda row: row.first_correct),
            repair=_arm(parts, was_broken, lambda r: _Outcome(r.correct, r.repair_requests, r.repair_tokens)),
            retry=_arm(
                parts, was_broken, lambda r: _Outcome(r.retry_correct, r.retry_requests, r.retry_tokens)
            ),
            p_value=mcnemar(*changes)[2],
        )


def _arm(
    parts: list[list[Result]], was_broken: Callable[[Result], bool], outcome: Callable[[Result], _Outcome]
) -> Arm:
    rows = [row for part in parts for row in part]
    broken = list(filter(was_broken, rows))
    first_tokens = sum((row.prompt_tokens or 0) + (row.output_tokens or 0) for row in rows)
    tokens = sum(outcome(row).tokens or 0 for row in rows)
    return Arm(
        accuracy=_share(parts, lambda row: outcome(row).correct),
        recovered=sum(bool(outcome(row).correct and not row.first_correct) for row in rows),
        harmed=sum(bool(row.first_correct and not outcome(row).correct) for row in rows),
        recovery=_share([broken], lambda row: outcome(row).correct) if broken else None,
        requests=sum(outcome(row).requests or 0 for row in rows),
        tokens=tokens if first_tokens else None,
        token_share=tokens / first_tokens if first_tokens else None,
    )


def _share(parts: list[list[Result]], is_right: Callable[[Result], bool | None]) -> Estimate:
    return proportion(*([(row.sample_id, bool(is_right(row))) for row in part] for part in parts))
