"""What a model said to one question."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from anyio.from_thread import start_blocking_portal
from msgspec import Struct, structs

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.notations import NOTATIONS
from ..core.notations.base import thinking_switches
from ..core.records import Call, Message
from ..core.replies import check_abstains
from ..serving.chat_api import ChatRequest
from ..serving.credentials import without_keys
from ..serving.endpoint import Endpoint, EndpointError, MalformedCall, is_cut_off, token_count
from ..transforms import Canonicalize
from .requests import EvalRequest
from .settings import Evaluation, Mode


class GenerationSettings(Struct, frozen=True, kw_only=True):
    """All that shapes an output, apart from its question. A run is resumed only under the same."""

    model: str
    weights: str | None = None  # identifies a local model's files
    mode: Mode
    canonicalize: Canonicalize | None  # the adapter's options
    notation: str
    thinking: bool | None  # None leaves it to the endpoint
    one_system_message: bool = False  # whether they are joined for an endpoint, as in training
    max_new_tokens: int
    temperature: float
    precision: str | None = None
    seed: int | None = None
    extra_body: Json = {}

    def __post_init__(self) -> None:
        structs.force_setattr(self, "extra_body", without_keys(self.extra_body))

    def identity(self) -> dict[str, object]:
        """A local model is known by its weights, since its path depends on the working folder."""
        fields = structs.asdict(self)
        return {key: value for key, value in fields.items() if key != "model" or not self.weights}


class Choice(Struct, frozen=True):
    """Log-probabilities from the action readout."""

    gate: list[float]  # of calling, and of not calling
    names: list[list[float]]  # at each call: of each name on offer, and last of any other


class EvalResponse(Struct, frozen=True, omit_defaults=True):
    """In the names that the model was shown."""

    text: str = ""  # as it arrived
    calls: list[tuple[str, Json]] = []
    choice: Choice | None = None
    malformed: str | None = None  # why the text is no reply: the model's fault
    error: str | None = None  # why there is no text: not the model's fault
    cut_off: bool = False
    served_by: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    content: str | None = None  # less any reasoning. Kept only for a follow-up, which may answer in words.

    @classmethod
    def parsed(
        cls,
        text: str,
        parse: Callable[[], Message],
        question: EvalRequest,
        names: Sequence[str] = (),
        **facts: Any,
    ) -> "EvalResponse":
        """`names` are the tools', if the model saw others than the question has."""
        try:
            reply, names = parse(), names or [tool.name for tool in question.shown.tools]
            check_abstains(reply, names, facts.get("cut_off", False))
        except CiprError as error:
            return cls(text, malformed=str(error), **facts)
        calls = [(call.name, call.arguments) for call in reply.calls]
        return cls(text, calls, content=reply.content if question.followup else None, **facts)

    @property
    def reply(self) -> Message | None:
        return (
            None if self.malformed else Message("assistant", calls=tuple(Call(*call) for call in self.calls))
        )


class Client(Protocol):
    def answer(self, questions: Iterable[EvalRequest]) -> Iterator[tuple[EvalRequest, EvalResponse]]:
        """An output for each question, in any order, as soon as it is there."""


# A run stops after 8 outages with no answer between them, or 64 refusals, which may be about one request.
_PATIENCE, _OUTAGE, _REFUSAL = 64, 8, 1


class EndpointClient:
    def __init__(
        self, url: str, key: str, extra_body: Json, asking: GenerationSettings, settings: Evaluation
    ) -> None:
        self._endpoint = Endpoint(url, key, settings.timeout, settings.retries, extra_body)
        self._asking, self._concurrency = asking, settings.concurrency
        self._patience, self._last_error = _PATIENCE, ""

    def answer(self, questions: Iterable[EvalRequest]) -> Iterator[tuple[EvalRequest, EvalResponse]]:
        """Requests run on a thread of their own, so that preparing the next cannot make them time out."""
        waiting = iter(questions)
        running: dict[Future[EvalResponse], EvalRequest] = {}
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self._endpoint):
            while True:
                for question in itertools.islice(waiting, max(0, self._width - len(running))):
                    running[portal.start_task_soon(self._ask, question)] = question
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(future), future.result()
        if self._patience <= 0:
            raise CiprError(f"{self._endpoint.shown} keeps failing ({self._last_error}): resume with --reuse")

    @property
    def _width(self) -> int:
        """While the endpoint fails, no more are under way than it would take to stop the run."""
        if self._patience == _PATIENCE:
            return self._concurrency
        return min(self._concurrency, math.ceil(self._patience / _OUTAGE))

    async def _ask(self, question: EvalRequest) -> EvalResponse:
        asking = self._asking
        request = ChatRequest(
            question.shown, NOTATIONS.get(asking.notation), bool(asking.thinking), asking.one_system_message
        )
        must_call = question.followup and question.followup.must_call
        body: Json = {
            "model": asking.model,
            **request.body(),
            "tool_choice": "required" if must_call and asking.notation == "auto" else None,
            "temperature": asking.temperature,
            "max_tokens": asking.max_new_tokens,
            "chat_template_kwargs": None if asking.thinking is None else thinking_switches(asking.thinking),
        }
        try:
            response = await self._endpoint.complete(body)
        except MalformedCall as error:
            self._patience = _PATIENCE
            return EvalResponse(malformed=f"the endpoint could not parse it: {error}")
        except EndpointError as error:
            self._patience -= _OUTAGE if error.outage else _REFUSAL
            self._last_error = str(error)
            return EvalResponse(error=str(error))
        self._patience = _PATIENCE
        message, ending = response["choices"][0]["message"], response["choices"][0].get("finish_reason")
        said = {key: value for key, value in message.items() if value and key != "role"}
        is_plain = said.keys() <= {"content"} and isinstance(said.get("content", ""), str)
        identity = (response.get(key) for key in ("model", "system_fingerprint"))
        return EvalResponse.parsed(
            said.get("content", "") if is_plain else dumps(message),
            lambda: request.parse(message, ending),
            question,
            request.names,
            cut_off=is_cut_off(response),
            served_by=" ".join(map(str, filter(None, identity))) or None,
            prompt_tokens=token_count(response, "prompt_tokens"),
            output_tokens=token_count(response, "completion_tokens"),
        )
