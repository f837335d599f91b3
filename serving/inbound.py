"""One choice of the upstream's reply, whole or in pieces, on its way back to the application."""

import functools
import secrets
from collections.abc import Sequence

from ..core.errors import CiprError
from ..core.jsontext import MAX_RECORD_BYTES, Json, dumps, expect, loads, spaced
from ..core.notations.base import END_THINK, split_reasoning
from ..core.records import Call, Message
from .asides import asides_in, extend, reworded
from .endpoint import TOO_LARGE
from .faults import Garbled, garbled_in
from .flow import Flow
from .outbound import REASONING, Outbound
from .parts import Parts
from .pieces import Calls
from .repair import Attempt, Draft
from .replies import opened, read_so_far, read_whole

TRANSLATED = ("content", "tool_calls", "function_call", *REASONING)


class Inbound:
    """`add` a message or its deltas, `end` it, and take the `rest`. In between, `settled` text may go out."""

    def __init__(self, request: Outbound) -> None:
        self._request, self._exchange = request, request.exchange
        self._content = self._reasoning = ""
        self._early = ""  # content that has gone out before any reasoning
        self._reasoning_keys: set[str] = set()
        self._asides: Json = {}  # held to the end, since a signature comes after its text
        self._calls, self._parts = Calls([tool.name for tool in self._exchange.request.tools]), Parts()
        self._size, self._is_whole, self._is_in_parts = 0, False, False
        self._content_flow, self._reasoning_flow, self._parts_flow = (Flow(self._exchange) for _ in range(3))

    def add(self, delta: Json, is_whole: bool = False) -> Json:
        """Returns the fields that need no translation."""
        asides = asides_in(delta)
        own = {key: value for key, value in delta.items() if key in TRANSLATED or key in asides}
        self._size += sum(len(v if isinstance(v, str) else dumps(v)) for v in own.values() if v)
        if self._size > MAX_RECORD_BYTES:
            raise CiprError(f"a choice {TOO_LARGE}")
        keys = [key for key in REASONING if delta.get(key) and isinstance(delta[key], str)]
        self._reasoning_keys.update(keys)
        self._reasoning += delta[keys[0]] if keys else ""
        content = delta.get("content") or ""
        self._is_whole, self._is_in_parts = is_whole, isinstance(content, list)
        self._content += self._parts.add(content if self._is_in_parts else expect(content, str, "content"))
        legacy = [{"function": delta["function_call"]}] if delta.get("function_call") else []  # often a copy
        for piece in expect(delta.get("tool_calls") or legacy, list, "tool_calls"):
            self._calls.add(expect(piece, dict, "a call"), is_whole)
        if is_whole:
            self._asides = asides
        else:
            extend(self._asides, asides)
        return {key: value for key, value in delta.items() if key not in own}

    def settled(self) -> Json:
        said = Message("assistant", self._content)
        if notation := self._request.notation:
            said = read_so_far(self._content, notation, self._request.expects_reasoning, self._may_reason)
            if not said.reasoning:
                self._early = said.content
        has_answered = bool(said.content.strip())
        return self._texts(
            self._content_flow.settled(self._continued(said)),
            self._reasoning_flow.settled(self._reasoning + said.reasoning, is_over=has_answered),
            self._parts_flow.settled(self._parts.reasoning, is_over=has_answered),
        )

    def end(self, ending: object) -> None:
        request, text, self._cut_off = self._request, self._content, ending == "length"
        if self._may_reason:
            text = opened(text, request.notation, request.expects_reasoning, self._cut_off)
        if request.notation:
            tools = self._exchange.request.tools if request.callable else ()
            self._said, self._garbled = read_whole(text, request.notation, tools)
            self._answer = self._said.content
        else:
            self._said, self._garbled = Message("assistant", self._content), None
            _, self._answer = split_reasoning(text)
        parsed = self._said.calls[: 1 if request.one_call else None]
        self._given = self._calls.listed if self._is_whole else self._calls.distinct()
        self._attempts: list[Attempt] = [*map(_attempt, self._given), *parsed]
        hidden = {tool.name for tool in self._exchange.request.tools} - {t.name for t in request.callable}
        self._barred = [call for call in parsed if call.name in hidden]

    def draft(self) -> Draft:
        failed = self._garbled or (None if self._attempts else self._failure_to_call())
        return Draft((*self._attempts, *filter(None, [failed])), self._answer, self._cut_off)

    def rest(self, repaired: Sequence[Call] | None = None) -> Json:
        """All that has not gone out, with any `repaired` calls in place of the model's first ones."""
        attempts, content = self._attempts if repaired is None else repaired, self._continued(self._said)
        if self._garbled and repaired is None:
            content = "\n".join(filter(None, (content, self._garbled.text)))
        if self._barred and repaired is None and (notation := self._request.notation):
            attempts = [each for each in attempts if not any(each is call for call in self._barred)]
            content = "\n".join(filter(None, (content, notation.write_calls(self._barred))))
        calls = tuple(attempt for attempt in attempts if isinstance(attempt, Call))
        reasoning, in_parts = self._reasoning + self._said.reasoning, self._parts.reasoning
        meant = self._exchange.arguments_meant(Message("assistant", content, reasoning + in_parts, calls))
        restored = functools.partial(self._exchange.restore_text, arguments=meant)
        reasoning = self._reasoning_flow.rest(reasoning, meant)
        if self._is_whole and self._is_in_parts and content == self._content:
            texts = {"content": self._parts.each(restored)} | self._reasoning_fields(reasoning)
        else:
            content, in_parts = (
                self._content_flow.rest(content, meant),
                self._parts_flow.rest(in_parts, meant),
            )
            texts = self._texts(content, reasoning, in_parts)
        written = [self._written(place, attempt) for place, attempt in enumerate(attempts)]
        return (
            texts | reworded(self._asides, restored, restored) | ({"tool_calls": written} if written else {})
        )

    @property
    def _may_reason(self) -> bool:
        """Whether the text may begin with reasoning: not if the upstream has set that apart."""
        return not (self._reasoning or self._parts.reasoning)

    def _continued(self, said: Message) -> str:
        """Text that proves to be reasoning cannot be taken back, so the closing tag shows where it ends."""
        return (
            f"{self._early}\n{END_THINK}\n\n{said.content}"
            if self._early and said.reasoning
            else said.content
        )

    def _failure_to_call(self) -> Garbled | None:
        names = [tool.name for tool in self._request.callable]
        garbled = garbled_in(self._answer, names)
        if self._request.must_call and not garbled:
            return Garbled(names[0] if len(names) == 1 else "", "a call is required")
        return garbled

    def _texts(self, content: str, reasoning: str, reasoning_in_parts: str) -> Json:
        filled = self._parts.filled(content, reasoning_in_parts)
        return ({"content": filled} if filled else {}) | self._reasoning_fields(reasoning)

    def _reasoning_fields(self, text: str) -> Json:
        return dict.fromkeys(sorted(self._reasoning_keys) or REASONING[:1], text) if text else {}

    def _written(self, place: int, attempt: Attempt) -> Json:
        """A repaired call has the id and the other fields of the one in whose place it stands."""
        given = self._given[place] if place < len(self._given) else {"function": {}}
        if isinstance(attempt, Call):
            call = self._exchange.restore_call(attempt)
            name, arguments = call.name, spaced(call.arguments)
        else:
            bare = Call(given["function"]["name"], {})
            meant = self._exchange.arguments_meant(Message("assistant", calls=(bare,)))
            name = self._exchange.restore_call(bare).name
            arguments = self._exchange.restore_text(given["function"]["arguments"], meant)
        # Nine letters and digits, as Mistral's templates demand when the call comes back.
        fresh = {"id": secrets.token_hex(5)[:9], "type": "function"}
        return fresh | given | {"function": given["function"] | {"name": name, "arguments": arguments}}


def _attempt(call: Json) -> Attempt:
    name, text = call["function"]["name"], call["function"]["arguments"]
    try:
        return Call(name, expect(loads(text.strip() or "{}"), dict, "`arguments`"))
    except CiprError as error:
        return Garbled(f'{{"name": {spaced(name)}, "arguments": {text}', str(error))
