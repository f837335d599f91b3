"""Asking a model behind an endpoint."""

import itertools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from anyio.from_thread import start_blocking_portal

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.notations import NOTATIONS
from ..core.notations.base import thinking_switches
from ..serving.chat_api import ChatRequest
from ..serving.endpoint import Endpoint, EndpointError, MalformedCall, is_cut_off, token_count
from .folder import Asking
from .outputs import Output
from .settings import Evaluation
from .trials import Question

# A run stops after 8 outages with no answer between them, or 64 refusals, which may be about one request.
_PATIENCE, _OUTAGE, _REFUSAL = 64, 8, 1


class RemoteModel:
    def __init__(self, url: str, key: str, extra_body: Json, asking: Asking, settings: Evaluation) -> None:
        self._endpoint = Endpoint(url, key, settings.timeout, settings.retries, extra_body)
        self._asking, self._concurrency = asking, settings.concurrency
        self._patience, self._last_error = _PATIENCE, ""

    def answer(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Output]]:
        """Requests run on a thread of their own, so that preparing the next cannot make them time out."""
        waiting = iter(questions)
        running: dict[Future[Output], Question] = {}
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

    async def _ask(self, question: Question) -> Output:
        asking = self._asking
        request = ChatRequest(
            question.request, NOTATIONS.get(asking.notation), bool(asking.thinking), asking.one_system_message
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
            return Output(malformed=f"the endpoint could not parse it: {error}")
        except EndpointError as error:
            self._patience -= _OUTAGE if error.outage else _REFUSAL
            self._last_error = str(error)
            return Output(error=str(error))
        self._patience = _PATIENCE
        message, ending = response["choices"][0]["message"], response["choices"][0].get("finish_reason")
        said = {key: value for key, value in message.items() if value and key != "role"}
        is_plain = said.keys() <= {"content"} and isinstance(said.get("content", ""), str)
        identity = (response.get(key) for key in ("model", "system_fingerprint"))
        return Output.parsed(
            said.get("content", "") if is_plain else dumps(message),
            lambda: request.parse(message, ending),
            question,
            request.names,
            cut_off=is_cut_off(response),
            served_by=" ".join(map(str, filter(None, identity))) or None,
            prompt_tokens=token_count(response, "prompt_tokens"),
            output_tokens=token_count(response, "completion_tokens"),
        )
