"""Training sets of conversations: OpenAI's, ShareGPT, Hermes, xLAM, and our own rows."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from ....core.errors import CiprError
from ....core.jsontext import Json, as_text, dumps, expect, loads, objects, peek, without
from ....core.linking import link_calls
from ....core.pairs import Pair
from ....core.protocols.chat_completions import (
    is_assistant,
    read_sample,
    role_of,
    split_thought,
    with_system,
    write_messages,
    write_tools,
)
from ....core.records import Sample
from ....core.renaming import with_real_names
from .base import Format, SourceFile, as_history, as_labelled, part_types

# OLMo's data keeps these beside a message's content, and its template puts them in tags.
_BESIDE = {"functions": "system", "tools": "system", "function_calls": "assistant"}
_TURN_KEYS = ("conversations", "conversation", "messages")
_CALL_ROLES = ("function_call", "tool_call")
_TYPED = ("tool_call", "reasoning")
BETWEEN_RESULTS = "\n</tool_response>\n<tool_response>\n"
# The instructions name the tags too, with nothing between them.
_HERMES_TAGS = {
    "system": re.compile(r"<tools>\s*[\[{]"),
    "assistant": re.compile(r"<tool_call>(\s|\\n)*[{\[]"),
}


class OpenAI(Format, frozen=True):
    """Its chat format, with `tools` or the older `functions`."""

    def recognises(self, record: Json) -> bool:
        return "messages" in record or _is_prompt_and_completion(record)

    def convert(self, record: Json, file: SourceFile) -> Sample:
        if _is_prompt_and_completion(record):
            if record.get("label") is False:
                raise CiprError("its `label` marks the completion as a bad one")
            messages = as_history(objects(record["prompt"], "prompt")) + record["completion"]
            record = without(record, "prompt", "completion") | {"messages": messages}
        if record.get("system"):
            messages = with_system(record["system"], expect(record.get("messages"), list, "messages"))
            record = without(record, "system") | {"messages": messages}
        if any(not _BESIDE.keys().isdisjoint(message) for message in peek(record.get("messages"))):
            record = record | {"messages": list(map(_in_tags, objects(record["messages"], "messages")))}
        return read_sample(record)


def _in_tags(message: Json) -> Json:
    for tag, role in _BESIDE.items():
        text, written = message.get("content") or "", as_text(message.get(tag) or "")
        is_listing = written.lstrip("[ \n").startswith("{")
        if (
            isinstance(text, str)
            and message.get("role") == role
            and (is_listing if role == "system" else written)
        ):
            message = without(message, tag) | {"content": f"{text}\n<{tag}>{written}</{tag}>"}
    return message


def _is_prompt_and_completion(record: Json) -> bool:
    """As TRL writes it."""
    return "messages" not in record and all(isinstance(record.get(k), list) for k in ("prompt", "completion"))


class ShareGPT(Format, frozen=True):
    """As LLaMA-Factory writes it for tools, with plain or typed content."""

    def recognises(self, record: Json) -> bool:
        if "messages" not in record:
            return "conversations" in record or bool(peek(record.get("conversation")))
        turns = record["messages"]
        is_typed = not part_types(turns).isdisjoint(_TYPED)
        return is_typed or any("from" in turn or turn.get("role") in _CALL_ROLES for turn in peek(turns))

    def convert(self, record: Json, file: SourceFile) -> Sample:
        key = next((key for key in _TURN_KEYS if record.get(key) is not None), _TURN_KEYS[0])
        turns = [_message(turn, f"{key}[{n}]") for n, turn in enumerate(objects(record.get(key), key))]
        notes: set[str] = set()
        messages = with_system(record.get("system"), list(_one_result_a_call(turns, notes)))
        return read_sample(without(record, key, "system") | {"messages": messages}).noting(*notes)


def _message(turn: Json, place: str) -> Json:
    role, content = turn.get("from") or turn.get("role"), turn.get("value", turn.get("content"))
    message = without(turn, "from", "value") | {"role": role, "content": content}
    if str(role).strip().lower() in _CALL_ROLES:
        reasoning, written = split_thought(content) if isinstance(content, str) else ("", content)
        made = {"reasoning_content": reasoning, "tool_calls": _calls(written, place)}
        return message | {"role": "assistant", "content": ""} | made
    if is_assistant(message) and isinstance(content, list):
        calls, thoughts = ([p for p in peek(content) if p.get("type") == kind] for kind in _TYPED)
        message["content"] = [part for part in content if part not in calls + thoughts]
        if calls:
            message["tool_calls"] = [call for part in calls for call in _calls(part.get("value"), place)]
        if texts := [expect(part.get("value"), str, f"the reasoning in {place}") for part in thoughts]:
            message["reasoning_content"] = "\n".join(texts)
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


class Hermes(ShareGPT, frozen=True):
    """Turns with tools, calls and results in tags. Those are read as in any format, by `read_written`."""

    def recognises(self, record: Json) -> bool:
        turns = [turn for key in _TURN_KEYS if key in record for turn in peek(record[key])]
        for turn in [{"role": "system", "content": record.get("system")}, *turns]:
            text = turn.get("value", turn.get("content"))
            if isinstance(text, str) and "<tool" in text and not turn.get("tool_calls"):
                tag = _HERMES_TAGS.get(role_of(turn.get("from", turn.get("role"))) or "")
                if tag and tag.search(split_thought(text)[1]):
                    return True
        return False


class Xlam(Format, frozen=True):
    """xLAM and APIGen (Liu et al., arXiv 2406.18518): a query, its tools, and the calls that answer it."""

    def recognises(self, record: Json) -> bool:
        return "answers" in record and "query" in record

    def convert(self, record: Json, file: SourceFile) -> Sample:
        query = record.get("query")
        if isinstance(query, list):
            history = as_history(map(_with_calls, objects(query, "query")))
        else:
            history = [{"role": "user", "content": expect(query, str, "query")}]
        answers = record.get("answers")
        calls = [answers] if isinstance(answers, dict) else expect(answers, list, "answers")
        messages = with_system(record.get("system"), [*history, {"role": "assistant", "tool_calls": calls}])
        fields = without(record, "query", "answers", "system")
        return as_labelled(read_sample(fields | {"messages": messages}))


def _with_calls(message: Json) -> Json:
    """Earlier calls are written as a fenced list."""
    text = message.get("content")
    if is_assistant(message) and isinstance(text, str) and text.startswith("```"):
        with contextlib.suppress(CiprError):
            calls = loads(text.strip().strip("`").removeprefix("json"))
            if calls and calls == [call for call in peek(calls) if call.keys() == {"name", "arguments"}]:
                return message | {"content": "", "tool_calls": calls}
    return message


class Built(Format, frozen=True):
    """Our own rows. The canonical side gets its original names back."""

    def recognises(self, record: Json) -> bool:
        return "alignment" in record and "perturbed_messages" in record

    def convert(self, record: Json, file: SourceFile) -> Sample:
        texts = {
            key: dumps(value)
            for key, value in record.items()
            if isinstance(value, dict | list) and key != "alignment"
        }
        try:
            sample = with_real_names(Pair.from_row(record | texts).canonical)
            chat = {"messages": write_messages(sample.messages), "tools": write_tools(sample.tools)}
            sample = read_sample(chat).replace(meta=dict(sample.meta), answers=sample.answers)
            return as_labelled(link_calls(sample))
        except (LookupError, TypeError, ValueError, AttributeError, msgspec.MsgspecError) as error:
            raise CiprError(f"not a whole row of a built dataset: {error!r}") from None
