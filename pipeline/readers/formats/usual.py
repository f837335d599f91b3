"""The usual shape of an OpenAI record, decoded straight into typed records.

It reads what the `openai` format would, at a third of the cost: a schema that was seen before is never even
parsed. Anything at all out of the ordinary is left to that format.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from ....core.errors import CiprError
from ....core.jsontext import MAX_DEPTH, check_depth, loads
from ....core.linking import source_origin
from ....core.normalize import INLINED, json_schema_of
from ....core.protocols.chat_completions import MAX_TOOLS
from ....core.records import Call, Message, Sample, Tool

_Text = Annotated[str, Meta(min_length=1)]
_Scalar = str | int | float | bool | None


class _Strict(Struct, forbid_unknown_fields=True, gc=False):
    pass


class _Declaration(_Strict):
    name: str
    parameters: Raw
    description: str = ""


class _Tool(_Strict):
    type: Literal["function"]
    function: _Declaration


class _Invocation(_Strict):
    name: str
    arguments: str | dict[str, Any]


class _Call(_Strict):
    function: _Invocation
    id: _Text
    type: Literal["function"] = "function"


class _Message(_Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Record(_Strict):
    messages: list[_Message]
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)]
    id: _Scalar | msgspec.UnsetType = msgspec.UNSET


_DECODE = msgspec.json.Decoder(_Record).decode


def read_usual(data: bytes) -> Sample | None:
    try:
        return _sample(_DECODE(data))
    except (msgspec.DecodeError, UnicodeError, RecursionError, CiprError):
        return None


def _sample(record: _Record) -> Sample | None:
    tools, positions = [], {}
    notes: set[str] = set()
    for position, listed in enumerate(record.tools):
        name = listed.function.name
        if name in positions or not name.strip() or INLINED in notes:
            return None
        parameters, positions[name] = json_schema_of(bytes(listed.function.parameters), 4, notes), position
        tools.append(
            Tool(name, listed.function.description, parameters, source_origin(position, name, parameters))
        )

    if INLINED in notes:  # the format checks how far they expand
        return None

    messages: list[Message] = []
    unanswered: list[str] = []
    for turn in record.messages:
        content, calls = turn.content or "", []
        if "<t" in content or (turn.tool_calls and turn.role != "assistant"):  # <think>, or Hermes's tags
            return None
        for call in turn.tool_calls or ():
            name, given = call.function.name, call.function.arguments
            arguments = loads(given) if isinstance(given, str) else _shallow(given)
            if type(arguments) is not dict or name not in positions:
                return None
            calls.append(Call(name, arguments, call.id, positions[name]))
        if turn.role == "assistant":
            unanswered = [call.id for call in calls]
        if turn.role == "tool" and turn.tool_call_id in unanswered:
            unanswered.remove(turn.tool_call_id)
        elif turn.role == "tool" or turn.tool_call_id is not None:
            return None
        messages.append(Message(turn.role, content, "", tuple(calls), None, turn.tool_call_id))
    meta = {} if record.id is msgspec.UNSET else {"id": record.id}
    return Sample(tuple(messages), tuple(tools), None, meta, frozenset(notes))


def _shallow(arguments: dict[str, Any]) -> dict[str, Any]:
    check_depth(arguments, MAX_DEPTH - 6)  # they lie so deep in the record
    return arguments
