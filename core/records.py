"""A sample: a conversation and its tools.

Records are frozen, and samples share the dicts inside them: make changed copies with `replace`.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct

from .errors import CiprError
from .jsontext import Json

# The keys that lead to an argument. Array levels are skipped.
ArgumentPath = tuple[str, ...]
Sources = dict[ArgumentPath, ArgumentPath]  # for each argument, its path now and its path in the source
Role = Literal["same", "twin", "decoy", "duplicate", "distractor"]
OMITTABLE = ""  # among an argument's accepted values, it means "may be left out"


class Record(Struct, frozen=True):
    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self: ...

    else:
        replace = Struct.__replace__  # in C, which matters: a build calls it dozens of times a row


class Origin(Record, frozen=True):
    """The source tool that a tool is, or imitates. The default is a tool added from nowhere."""

    role: Role = "distractor"
    position: int | None = None
    name: str | None = None
    arguments: Sources = {}


class Tool(Record, frozen=True, omit_defaults=True):
    name: str
    description: str
    parameters: Json
    origin: Origin = Origin()
    strict: bool = False  # whether an API is to hold calls to the schema. It is in no prompt.

    def imitation(self, role: Role) -> "Tool":
        """A copy to offer beside this tool. No call of the conversation goes to it."""
        return self.replace(origin=self.origin.replace(role=role))


class Call(Record, frozen=True):
    name: str
    arguments: Json
    id: str = ""
    target: int | None = None  # the called tool's `origin.position`; None for an undeclared tool


class Message(Record, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    name: str | None = None  # of a result's tool, or of the speaker
    call_id: str | None = None
    weight: int = 1

    @property
    def is_reference(self) -> bool:
        """Whether this turn is to be trained on and graded."""
        return self.role == "assistant" and self.weight > 0


class Answers(Record, frozen=True):
    """What a source accepts for the last turn, where that is more than the reference itself.

    Both `alternatives` and `types` are written as calls, so that they are renamed as calls are. In an
    alternative each argument holds the list of its accepted values.
    In `types` each holds the source's own names for its type and then for its items' type.
    """

    expect: Literal["calls", "none", "any"]
    alternatives: tuple[tuple[Call, ...], ...] = ()
    language: str = "python"
    types: tuple[Call, ...] = ()
    rules: Literal["bfcl", "exact"] = "bfcl"


class Sample(Record, frozen=True):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    answers: Answers | None = None
    meta: Json = {}
    notes: frozenset[str] = frozenset()  # what was irregular or was changed; builds count these

    def noting(self, *notes: str) -> "Sample":
        return self.replace(notes=self.notes.union(notes)) if notes else self

    def calls(self) -> Iterator[Call]:
        return iter([call for message in self.messages for call in message.calls])

    def reference_indices(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message.is_reference]

    def reference_index(self, turn: int) -> int:
        """Where a turn stands in `messages`. Turns count the references, from 0 or back from -1."""
        indices = self.reference_indices()
        if not -len(indices) <= turn < len(indices):
            raise CiprError(f"there is no turn {turn}: the sample has {len(indices)} reference turns")
        return indices[turn]

    def called_tools(self) -> list[Tool]:
        """The tools that a reference turn or an accepted answer calls, in the order on offer."""
        turns = [message.calls for message in self.messages if message.is_reference]
        turns += self.answers.alternatives if self.answers else ()
        called = {call.target for calls in turns for call in calls}
        return [tool for target, tool in self.targets().items() if target in called]

    def undeclared_names(self) -> set[str]:
        """What the conversation calls without offering it."""
        return {call.name for message in self.messages for call in message.calls if call.target is None}

    def targets(self) -> dict[int | None, Tool]:
        """The tools that calls may go to, by `Call.target`."""
        return {tool.origin.position: tool for tool in self.tools if tool.origin.role == "same"}
