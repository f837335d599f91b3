"""Requests and tokens: what a command is about to send, and what it has spent."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from typing import Self

from msgspec import Struct

from ..core.errors import CiprError
from ..support.console import counted, logger
from ..support.scheduler import Budget
from .requests import EvalRequest, Requests
from .settings import Asking, Evaluation
from .store import ResponseCache

_BYTES_A_TOKEN = 3.5  # of compact JSON
_TOOL_PREAMBLE = 100  # tokens in which a chat template explains how to call


class Cost(Struct, frozen=True, kw_only=True):
    samples: int
    left_out: int  # further samples, for which --max-requests leaves no room
    requests: int  # distinct ones that have no answer yet. Retries and repairs come on top.
    prompt_tokens: int  # estimated from their length
    max_output_tokens: int
    answered: int  # further ones, which --out holds
    repair: bool = False
    writer_requests: int = 0  # at most
    writer_prompt_tokens: int = 0

    def __str__(self) -> str:
        lines = [
            f"To ask: {counted(self.requests, 'request')} for {counted(self.samples, 'sample')}, "
            f"with about {self.prompt_tokens:,} prompt tokens "
            f"and at most {self.max_output_tokens:,} output tokens."
        ]
        if self.repair:
            lines.append("Each invalid call takes further requests, for its repair and a retry.")
        if self.answered:
            lines.append(f"Answered before: {counted(self.answered, 'request')}.")
        if self.left_out:
            lines.append(f"--max-requests leaves out {counted(self.left_out, 'more sample')}.")
        if self.writer_requests:
            lines.append(
                f"First, the writer: at most {counted(self.writer_requests, 'request')}, "
                f"with about {self.writer_prompt_tokens:,} prompt tokens."
            )
        return "\n".join(lines)


class Spending(Budget):
    def __init__(self, limit: int | None = None) -> None:
        super().__init__(limit)
        self.tokens: Counter[str] = Counter()  # add those of each `ResponseCache`

    @contextlib.contextmanager
    def reported(self, cache: ResponseCache) -> Iterator[Self]:
        """Tells what has been spent, however the asking ends."""
        try:
            yield self
        finally:
            self.tokens += cache.tokens
            logger.info(str(self))

    def __str__(self) -> str:
        tokens = f"{self.tokens['prompt']:,} prompt tokens and {self.tokens['output']:,} output tokens"
        counts = f", with {tokens}" if self.tokens.total() else ""  # a model need not count them
        return f"Spent {counted(self.used, 'request')}{counts}."


def prompt_tokens(request: EvalRequest) -> int:
    return round(len(request.content()) / _BYTES_A_TOKEN) + _TOOL_PREAMBLE * bool(request.shown.tools)


def room(settings: Asking) -> int | None:
    """How many first attempts the cap allows."""
    return settings.max_requests and math.floor(settings.max_requests * _first_attempts(settings))


def too_few(settings: Asking, needed: int, unit: str = "sample") -> CiprError:
    cap = math.ceil(needed / _first_attempts(settings))
    return CiprError(f"--max-requests {settings.max_requests} is too few for one {unit}, which needs {cap:,}")


def _first_attempts(settings: Asking) -> Fraction:
    """Their share of a cap. The rest is kept for repairs and retries, whose number is not known ahead."""
    if isinstance(settings, Evaluation) and settings.repair:
        return Fraction(1, 2)
    return Fraction(9, 10) if settings.endpoint else Fraction(1)


def cost_of(requests: Requests, cache: ResponseCache, settings: Evaluation) -> Cost:
    """Of as many whole samples as there is room for, so that a capped run is complete, only smaller."""
    unanswered: dict[str, dict[str, int]] = {sample: {} for sample in requests.rows.samples}
    answered: dict[str, set[str]] = {sample: set() for sample in requests.rows.samples}
    for request in (request for row in requests.by_row() for request in row):
        try:
            key = request.key
        except CiprError:  # the adapter refuses it, so it is never sent
            continue
        if cache[request].error:
            unanswered[request.sample_id][key] = prompt_tokens(request)
        else:
            answered[request.sample_id].add(key)

    most, to_ask, kept = room(settings), dict[str, int](), list[str]()
    for sample, own in unanswered.items():
        if most is not None and len(to_ask) + sum(key not in to_ask for key in own) > most:
            if not kept:
                raise too_few(settings, len(own))
            break
        to_ask |= own
        kept.append(sample)
    return Cost(
        samples=len(kept),
        repair=settings.repair,
        left_out=len(unanswered) - len(kept),
        requests=len(to_ask),
        prompt_tokens=sum(to_ask.values()),
        max_output_tokens=len(to_ask) * settings.max_new_tokens * (settings.mode == "generate"),
        answered=len(set[str]().union(*(answered[sample] for sample in kept))),
    )
