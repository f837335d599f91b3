"""ShareGPT's turns as LLaMA-Factory writes them for tools, with plain or typed content."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ....core.errors import CiprError
from ....core.jsontext import Json, as_text, expect, loads
from ....core.protocols.chat_completions import read_sample, role_of, split_thought
from ....core.records import Sample
from .base import Format, SourceFile
from .turns import is_assistant, objects, part_types, peek, with_system, without

TURN_KEYS = ("conversations", "conversation", "messages")
_CALL_ROLES = ("function_call", "tool_call")
BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"


class ShareGPT(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        if "messages" not in record:
            return "conversations" in record or bool(peek(record.get("conversation")))
        turns = record["messages"]
        is_typed = not part_types(turns).isdisjoint(("tool_call", "reasoning"))
        return is_typed or any("from" in turn or turn.get("role") in _CALL_ROLES for turn in peek(turns))

    def convert(self, record: Json, file: SourceFile) -> Sample:
        fields, notes = _chat_record(record), set[str]()
        fields["messages"] = list(_one_result_a_call(fields["messages"], notes))
        return read_sample(fields).noting(*notes)


def _chat_record(record: Json) -> Json:
    key = next((key for key in TURN_KEYS if record.get(key) is not None), TURN_KEYS[0])
    messages = [_message(turn, f"{key}[{n}]") for n, turn in enumerate(objects(record.get(key), key))]
    return without(record, key, "system") | {"messages": with_system(record.get("system"), messages)}


def _message(turn: Json, place: str) -> Json:
    role, content = turn.get("from") or turn.get("role"), turn.get("value", turn.get("content"))
    message = without(turn, "from", "value") | {"role": role, "content": content}
    if str(role).strip().lower() in _CALL_ROLES:
        reasoning, written = split_thought(content) if isinstance(content, str) else ("", content)
        calls = _calls(written, place)
        return message | {
            "role": "assistant",
            "content": "",
            "reasoning_content": reasoning,
            "tool_calls": calls,
        }
    if is_assistant(message) and isinstance(content, list):
        typed = {
            kind: [p for p in peek(content) if p.get("type") == kind] for kind in ("tool_call", "reasoning")
        }
        message["content"] = [p for p in content if p not in (*typed["tool_call"], *typed["reasoning"])]
        if typed["tool_call"]:
            message["tool_calls"] = [
                call for p in typed["tool_call"] for call in _calls(p.get("value"), place)
            ]
        if thoughts := [expect(p.get("value"), str, f"the reasoning in {place}") for p in typed["reasoning"]]:
            message["reasoning_content"] = "\n".join(thoughts)
    return message


def _calls(written: Any, place: str) -> list[Any]:
    try:
        while isinstance(written, str):
            written = loads(written.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    except CiprError as error:
        raise CiprError(f"the call in {place}: {error}") from None
    return written if isinstance(written, list) else [written]


def _one_result_a_call(messages: list[Json], notes: set[str]) -> Iterator[Json]:
    """Parallel calls are answered by one turn, which lists their results."""
    calls: list[Json] = []
    for message, after in zip(messages, [*messages[1:], {}], strict=False):
        is_alone, results = role_of(message["role"]) == "tool" != role_of(after.get("role")), None
        if len(calls) > 1 and is_alone and not message.get("tool_call_id"):
            content = message["content"]
            text = parts[0].get("value") if len(parts := peek(content)) == 1 else content
            if isinstance(text, str) and BETWEEN_RESULTS in text:
                text = text.split(BETWEEN_RESULTS)
            with contextlib.suppress(CiprError):
                results = expect(text, list, "results")
        if results and len(results) == len(calls):
            notes.add("a list of results shared out among parallel calls")
            yield from (message | {"content": as_text(result)} for result in results)
        else:
            yield message
        calls = calls + peek(message.get("tool_calls")) if is_assistant(message) else []
