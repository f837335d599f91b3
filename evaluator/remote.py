"""Asking a model behind an endpoint."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from anyio.from_thread import start_blocking_portal

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.notations import NOTATIONS
from ..core.notations.base import thinking_switches
from ..serving.chat_api import ChatRequest
from ..serving.endpoint import Endpoint, EndpointError, MalformedCall, token_count
from .folder import Asking
from .outputs import Output
from .settings import Evaluation
from .trials import Question

_OUTAGES_IN_A_ROW = 8


def api_key(variable: str | None, flag: str) -> str:
    """A variable that is set but empty sends no key."""
    if variable and variable not in os.environ:
        raise CiprError(f"{flag} should name an environment variable that is set")
    return os.environ.get(variable or "OPENAI_API_KEY", "")


class RemoteModel:
    def __init__(self, url: str, key: str, asking: Asking, settings: Evaluation) -> None:
        self._endpoint = Endpoint(url, key, settings.timeout, settings.retries)
        self._asking, self._concurrency = asking, settings.concurrency
        self._outages = 0

    def answer(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Output]]:
        """Requests run on a thread of their own, so that preparing the next cannot make them time out."""
        waiting = iter(questions)
        running: dict[Future[Output], Question] = {}
        with start_blocking_portal() as portal, portal.wrap_async_context_manager(self._endpoint):
            while True:
                room = self._concurrency - len(running) if self._outages < _OUTAGES_IN_A_ROW else 0
                for question in itertools.islice(waiting, room):
                    running[portal.start_task_soon(self._ask, question)] = question
                if not running:
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    last = future.result()
                    yield running.pop(future), last
        if self._outages >= _OUTAGES_IN_A_ROW:
            raise CiprError(f"{self._endpoint.shown} keeps failing ({last.error}): the same command resumes")

    async def _ask(self, question: Question) -> Output:
        asking = self._asking
        request = ChatRequest(question.request, NOTATIONS.get(asking.notation), bool(asking.thinking))
        must_call = question.followup and question.followup.must_call
        body: Json = {
            "model": asking.model,
            **request.body(),
            "tool_choice": "required" if must_call and asking.notation == "auto" else None,
            "temperature": asking.temperature,
            "max_tokens": asking.max_new_tokens,
            "chat_template_kwargs": None if asking.thinking is None else thinking_switches(asking.thinking),
            **asking.extra_body,
        }
        try:
            response = await self._endpoint.complete({k: v for k, v in body.items() if v is not None})
        except MalformedCall as error:
            return Output(malformed=f"the endpoint could not parse it: {error}")
        except EndpointError as error:
            self._outages += error.outage
            return Output(error=str(error))
        self._outages = 0
        message, ending = response["choices"][0]["message"], response["choices"][0].get("finish_reason")
        if ending in ("error", "abort", "content_filter"):
            return Output(error=f"the endpoint stopped the reply: {ending}")
        said = {key: value for key, value in message.items() if value and key != "role"}
        is_plain = said.keys() <= {"content"} and isinstance(said.get("content", ""), str)
        identity = (response.get(key) for key in ("model", "system_fingerprint"))
        return Output.parsed(
            said.get("content", "") if is_plain else dumps(message),
            lambda: request.parse(message, ending),
            question,
            request.names,
            cut_off=ending == "length",
            served_by=" ".join(map(str, filter(None, identity))) or None,
            prompt_tokens=token_count(response, "prompt_tokens"),
            output_tokens=token_count(response, "completion_tokens"),
        )
