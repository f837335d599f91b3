"""The reply to one translated request: its choices restored, and repaired on the way if need be."""

from collections.abc import AsyncIterator, Awaitable, Callable

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps, expect, loads
from ..core.records import Call
from .asides import ASIDES
from .endpoint import token_count
from .inbound import TRANSLATED, Inbound
from .outbound import Outbound
from .repair import Draft, repair

DONE = "[DONE]"
_MOST_CHOICES = 1024

Ask = Callable[[bytes], Awaitable[bytes]]


class Completion:
    """Its methods raise `CiprError` if the upstream's reply is not a chat completion."""

    def __init__(self, request: Outbound, ask_again: Ask | None) -> None:
        self._request, self._ask_again = request, ask_again
        self._calls_sent: dict[int, int] = {}  # for each streamed choice that has finished

    async def whole(self, body: bytes) -> str:
        response = expect(loads(body), dict, "it")
        if response.get("error"):
            raise CiprError(f"it reports an error: {dumps(response['error'])[:300]}")
        for choice in _choices(response):
            inbound, message = Inbound(self._request), expect(choice.get("message"), dict, "message")
            empty = {"content": None} | {key: value for key, value in message.items() if not value}
            other = inbound.add(message, is_whole=True)
            choice["message"] = empty | other | await self._finish(inbound, choice, self._ask_again)
        return dumps(response)

    async def streamed(self, events: AsyncIterator[str]) -> AsyncIterator[str]:
        """One chunk for each of the upstream's, which keeps the connection alive while calls are held."""
        unfinished: dict[int, Inbound] = {}
        last: Json = {}
        async for event in events:
            if event.strip() == DONE:
                break
            chunk = expect(loads(event), dict, "a chunk")
            if chunk.get("error"):
                yield dumps(chunk)
                return
            for choice in _choices(chunk) if chunk.get("choices") else ():
                last, index = chunk, expect(choice.get("index") or 0, int, "a choice's index")
                if not 0 <= index < _MOST_CHOICES:
                    raise CiprError(f"a choice's index passes the limit of {_MOST_CHOICES:,}")
                if index in self._calls_sent and index not in unfinished and not _says_more(choice):
                    continue
                inbound = unfinished.get(index) or unfinished.setdefault(index, Inbound(self._request))
                choice["delta"] = inbound.add(expect(choice.get("delta") or {}, dict, "delta"))
                if choice.get("finish_reason"):
                    await self._finish_stream(unfinished.pop(index), choice, index)
                else:
                    choice["delta"] |= inbound.settled()
            yield dumps(chunk)
        else:
            if unfinished or not self._calls_sent:
                raise CiprError("it broke off")
        for index, inbound in unfinished.items():  # what was held is not lost when no reason is given
            choice = {"index": index, "delta": {}, "finish_reason": None}
            await self._finish_stream(inbound, choice, index)
            yield dumps({key: value for key, value in last.items() if key != "usage"} | {"choices": [choice]})
        yield DONE
        async for _ in events:  # reading on to the end lets the connection be used again
            pass

    async def _finish_stream(self, inbound: Inbound, choice: Json, index: int) -> None:
        """Some servers go on after a `finish_reason`. What follows is restored too, but not repaired."""
        rest = await self._finish(inbound, choice, None if index in self._calls_sent else self._ask_again)
        delta, sent = choice["delta"], self._calls_sent.get(index, 0)
        if calls := rest.pop("tool_calls", []):
            delta["tool_calls"] = [{"index": place} | call for place, call in enumerate(calls, sent)]
        delta |= rest
        self._calls_sent[index] = sent + len(calls)

    async def _finish(self, inbound: Inbound, choice: Json, ask: Ask | None) -> Json:
        inbound.end(ending := choice.get("finish_reason"))
        repaired = await self._repaired(inbound.draft(), choice, ask) if ask else None
        rest = inbound.rest(repaired)
        is_ours = (self._request.notation or repaired) and ending == "stop"
        if "tool_calls" in rest and (is_ours or ending == "function_call"):
            choice["finish_reason"] = "tool_calls"
        return rest

    async def _repaired(self, draft: Draft, choice: Json, ask: Ask) -> list[Call] | None:
        """What it took is noted in the `choice`, since `usage` is the upstream's own."""
        procedure, requests, tokens = repair(draft, self._request.callable), 0, 0
        try:
            followup = next(procedure)
            while True:
                reply, used = await self._followed_up(self._request.followup_body(followup), ask)
                requests, tokens = requests + 1, tokens + used
                followup = procedure.send(reply)
        except StopIteration as end:
            calls: list[Call] | None = end.value
        if requests:
            choice["cipr_repair"] = {"repaired": bool(calls), "requests": requests, "tokens": tokens}
        return calls and calls[: 1 if self._request.one_call else None]

    async def _followed_up(self, body: bytes, ask: Ask) -> tuple[Draft, int]:
        try:
            response, inbound = expect(loads(await ask(body)), dict, "it"), Inbound(self._request)
            choice, *_ = _choices(response) or [{}]
            inbound.add(expect(choice.get("message"), dict, "message"), is_whole=True)
        except CiprError:
            return Draft(), 0
        tokens = sum(token_count(response, key) or 0 for key in ("prompt_tokens", "completion_tokens"))
        inbound.end(choice.get("finish_reason"))
        return inbound.draft(), tokens


def _says_more(choice: Json) -> bool:
    return any(map(expect(choice.get("delta") or {}, dict, "delta").get, (*TRANSLATED, *ASIDES)))


def _choices(response: Json) -> list[Json]:
    """The response's own objects, to be changed in place."""
    choices = response.get("choices")
    if not (isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices)):
        raise CiprError("choices should be a list of objects")
    return choices
