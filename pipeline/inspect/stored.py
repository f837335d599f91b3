"""A stored row as validation reads it: strictly, and with none of the code that wrote it."""

import functools
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from ...core.jsontext import Json
from .schemas import argument_types, schema_faults

T = TypeVar("T")
_Name = Annotated[str, Meta(min_length=1)]


class Fault(Exception):
    """A broken rule, in words that are the same for every row, and what broke it in this one."""

    def __init__(self, rule: str, detail: str = "") -> None:
        self.rule, self.detail = rule, detail


def require(holds: object, rule: str, detail: object = "") -> None:
    if not holds:
        raise Fault(rule, str(detail))


class Call(Struct):
    name: _Name
    arguments: Json


class _ToolCall(Struct):
    id: _Name
    type: Literal["function"]
    function: Call


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: list[_ToolCall] = []
    name: str | None = None
    tool_call_id: str | None = None
    weight: Literal[0, 1] = 1

    @property
    def is_reference(self) -> bool:
        return self.role == "assistant" and self.weight == 1


class Tool(Struct, dict=True):
    name: _Name
    description: str
    parameters: Json

    @functools.cached_property
    def arguments(self) -> dict[str, set[str]]:
        return argument_types(self.parameters)


class _Offer(Struct):
    type: Literal["function"]
    function: Tool


class Answers(Struct):
    expect: Literal["calls", "none", "any"]
    alternatives: list[list[Call]]
    language: str
    types: list[Call]
    rules: Literal["bfcl", "exact"] = "bfcl"


class Argument(Struct):
    original: str | None
    canonical: str | None
    perturbed: str | None


class Entry(Struct):
    original: str | None
    canonical: str | None
    perturbed: str
    canonical_index: int | None
    role: Literal["same", "twin", "decoy", "duplicate", "distractor"]
    arguments: list[Argument]


class Side:
    def __init__(self, row: Json, prefix: str) -> None:
        self.messages = column(row, f"{prefix}messages", list[Message])
        self.tools = [offer.function for offer in column(row, f"{prefix}tools", list[_Offer])]
        self.answers = None if row[f"{prefix}answers"] is None else column(row, f"{prefix}answers", Answers)
        for tool in self.tools:
            for fault in schema_faults(tool.parameters):
                raise Fault("parameters are not valid JSON Schema", f"{prefix}tools, {tool.name}, {fault}")
        is_graded = self.messages and self.messages[-1].is_reference
        require(is_graded, "the last message is not a reference turn", f"{prefix}messages")


def column(row: Json, name: str, kind: type[T]) -> T:
    value = row[name]
    try:
        if isinstance(value, str):
            return msgspec.json.decode(value, type=kind)
        return msgspec.convert(value, kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Fault("a column does not have its documented shape", f"{name}: {error}") from None
