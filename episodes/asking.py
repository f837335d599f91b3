"""Code that needs a model is a generator: it yields an `Ask`, and is sent the `Reply`.

It does no waiting of its own, so many episodes run side by side, whoever answers them.
"""

import contextlib
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, wait
from typing import Any, Literal, TypeVar

from ..core.records import Message, Record, Sample
from ..support.scheduler import RequestT, ResponseT, WorkingJob

AGENT, USER = "model", "user"  # the parties

Ending = Literal[
    "done",
    # The agent's doing, which scores 0.
    "step_limit",
    "error_limit",
    "context_limit",
    # Not its doing, and so left out of the scores.
    "endpoint_error",
    "environment_error",
    "environment_timeout",
]
NOT_SCORED: tuple[Ending, ...] = ("endpoint_error", "environment_error", "environment_timeout")

T = TypeVar("T")


class Ask(Record, frozen=True):
    party: str
    sample: Sample  # the conversation so far, and the tools on offer


class Reply(Record, frozen=True):
    message: Message = Message("assistant")
    malformed: str | None = None  # why its text could not be parsed. The message then holds that text.
    error: str | None = None  # why there is none
    overflow: bool = False  # whether that is because the conversation is too long
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cut_off: bool = False  # at the limit of new tokens


# A future is work in another thread. Its owner is resumed once it is done.
Asks = Generator[Ask | Future[Any], Any, T]


class Ended(Exception):
    """Ends one episode early."""

    def __init__(self, ending: Ending, cause: str) -> None:
        super().__init__(cause)
        self.ending = ending


def ask(party: str, sample: Sample) -> Asks[Reply]:
    """Raises `Ended` if there is no reply."""
    reply: Reply = yield Ask(party, sample)
    if reply.overflow and party == AGENT:
        raise Ended("context_limit", reply.error or "the conversation is too long")
    if reply.overflow or reply.error:
        raise Ended("endpoint_error", f"the {party}: {reply.error or 'the conversation is too long'}")
    return reply


def as_job(
    asks: Asks[T], request: Callable[[Ask], RequestT], reply: Callable[[ResponseT], Reply]
) -> WorkingJob[RequestT, ResponseT, T]:
    """For the scheduler, in the terms of its clients."""
    with contextlib.closing(asks):
        answer = None
        while True:
            try:
                wanted = asks.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            responses = yield [request(wanted)] if isinstance(wanted, Ask) else wanted
            answer = reply(responses[0]) if responses else None


def answered(asks: Asks[T], parties: Mapping[str, Callable[[Sample], Message]]) -> T:
    """What `asks` returns when plain functions answer for its parties, with no scheduler."""
    with contextlib.closing(asks):
        reply = None
        try:
            while True:
                if isinstance(wanted := asks.send(reply), Ask):
                    reply = Reply(parties[wanted.party](wanted.sample))
                else:
                    reply = None
                    wait([wanted])
        except StopIteration as end:
            result: T = end.value
            return result
