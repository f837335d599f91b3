"""Repair, beside a plain retry of the same replies: their requests, and what each gained and cost.

The follow-ups are requests like any other, so they are cached and resumed.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct, structs

from ..core.replies import ParsedReply, ReplyParser, stray_call
from ..serving.repair import Procedure, plain_retry, repair
from .clients import EvalResponse, Job
from .requests import EvalRequest
from .scoring import Verdict, result_of, score
from .statistics import Estimate, estimate, mcnemar, observe, proportion
from .store import ResponseCache, Result


class _Outcome(NamedTuple):
    response: EvalResponse  # the first one, with any mended calls
    followups: list[EvalResponse]

    @property
    def tokens(self) -> int | None:
        counts = [n for each in self.followups for n in (each.prompt_tokens, each.output_tokens)]
        return None if self.response.prompt_tokens is None else sum(filter(None, counts))


def follow_up(request: EvalRequest, first: EvalResponse) -> Job[tuple[_Outcome, _Outcome]]:
    """Ask what repair needs after the `first` response, and then what a plain retry does."""
    parsed, tools = _parsed(first, request), request.shown.tools
    repaired = yield from _follow(repair(parsed, tools), request, first)
    retried = yield from _follow(plain_retry(parsed, tools), request, first)
    return repaired, retried


def _follow(procedure: Procedure, request: EvalRequest, first: EvalResponse) -> Job[_Outcome]:
    responses = []
    try:
        followup = next(procedure)
        while True:
            responses += yield [dataclasses.replace(request, followup=followup)]
            followup = procedure.send(_parsed(responses[-1], request))
    except StopIteration as end:
        if not end.value:
            return _Outcome(first, responses)
        calls = [(call.name, call.arguments) for call in end.value]
        return _Outcome(structs.replace(first, calls=calls, malformed=None), responses)


def _parsed(response: EvalResponse, request: EvalRequest) -> ParsedReply:
    """A cached response, as the repair procedures take it."""
    if response.reply:
        return ParsedReply(response.reply.calls, response.content or "", cut_off=response.cut_off)
    answer = ReplyParser(None, thinking=True).parse(response.text).content
    unparsed = stray_call(answer, [tool.name for tool in request.shown.tools])
    attempts = (unparsed.replace(cause=response.malformed),) if unparsed else ()
    return ParsedReply(attempts, cut_off=response.cut_off)


def after_repair(first: Verdict, cache: ResponseCache) -> tuple[Verdict, Result]:
    """What an application would get, and what that took. A follow-up that was not asked counts as failed."""
    repaired, retried = cache.replay(follow_up(first.request, first.response))
    verdict, control = (
        score(first.request, each.response) if each.followups else first for each in (repaired, retried)
    )
    errors = (response.error for response in repaired.followups + retried.followups)
    return verdict, structs.replace(
        result_of(verdict),
        first_correct=first.correct,
        repair_requests=len(repaired.followups),
        repair_tokens=repaired.tokens,
        retry_correct=control.correct,
        retry_requests=len(retried.followups),
        retry_tokens=retried.tokens,
        followup_error=next(filter(None, errors), None),
    )


class RepairArm(Struct, frozen=True, kw_only=True):
    accuracy: Estimate
    recovered: int  # turns that were wrong at first, and are now right
    harmed: int  # the reverse
    recovery: Estimate | None  # the share now right, of the turns that the perturbation had broken
    requests: int
    tokens: int | None  # prompts and outputs. None if the model does not count them.
    token_share: float | None  # of the first requests' tokens


class RepairRow(Struct, frozen=True, kw_only=True):
    name: str
    turns: int
    invalid: int  # turns whose first reply held an invalid call
    before: Estimate
    repair: RepairArm
    retry: RepairArm
    p_value: float  # of the difference between the two


def repair_row(name: str, parts: list[list[Result]], broken: list[Result]) -> RepairRow:
    """`broken` are the turns among them whose first reply was right unperturbed, and is wrong here."""
    rows = [row for part in parts for row in part]
    first_tokens = sum((row.prompt_tokens or 0) + (row.output_tokens or 0) for row in rows)

    def arm(prefix: str, is_right: Callable[[Result], bool | None]) -> RepairArm:
        tokens = sum(getattr(row, f"{prefix}_tokens") or 0 for row in rows)
        return RepairArm(
            accuracy=proportion(*observe(parts, is_right)),
            recovered=sum(bool(is_right(row) and not row.first_correct) for row in rows),
            harmed=sum(bool(row.first_correct and not is_right(row)) for row in rows),
            recovery=estimate(proportion, observe([broken], is_right)),
            requests=sum(getattr(row, f"{prefix}_requests") or 0 for row in rows),
            tokens=tokens if first_tokens else None,
            token_share=tokens / first_tokens if first_tokens else None,
        )

    return RepairRow(
        name=name,
        turns=len(rows),
        invalid=sum(bool(row.repair_requests) for row in rows),
        before=proportion(*observe(parts, lambda row: row.first_correct)),
        repair=arm("repair", lambda row: row.correct),
        retry=arm("retry", lambda row: row.retry_correct),
        p_value=mcnemar(*observe(parts, lambda row: bool(row.correct) - bool(row.retry_correct)))[2],
    )
