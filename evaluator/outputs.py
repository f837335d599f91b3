"""What a model said to one question."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from msgspec import Struct

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.records import Call, Message
from ..core.replies import check_abstains
from .trials import Question


class Choice(Struct, frozen=True):
    """Log-probabilities from the action readout."""

    gate: list[float]  # of calling, and of not calling
    names: list[list[float]]  # at each call: of each name on offer, and last of any other


class Output(Struct, frozen=True, omit_defaults=True):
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
        question: Question,
        names: Sequence[str] = (),
        **facts: Any,
    ) -> "Output":
        """`names` are the tools', if the model saw others than the question has."""
        try:
            reply, names = parse(), names or [tool.name for tool in question.request.tools]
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


class Respondent(Protocol):
    def answer(self, questions: Iterable[Question]) -> Iterator[tuple[Question, Output]]:
        """An output for each question, in any order, as soon as it is there."""
