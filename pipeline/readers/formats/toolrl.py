"""ToolRL's data, in which tools, history and calls are all text inside a prompt."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ....core.errors import CiprError
from ....core.jsontext import Json, as_text, expect, loads, loads_at
from ....core.notations.toolrl import HISTORY_HEADING, TOOLS_HEADING
from ....core.protocols.chat_completions import read_sample
from ....core.records import Sample
from .base import Format, SourceFile
from .turns import as_history, with_system, without

_TEXTS = ("instruction", "input", "output")
_TOOL = re.compile(r"\s*\d+\. Name: ([^\n]*)\nDescription: ?(.*?)\nParameters: ", re.DOTALL)
_TOOLS_START = re.compile(r"^(\d+\. Name: |\*\*)", re.MULTILINE)
_TAG = "<(user|think|tool_call|obs|response)>"
# Reasoning may quote tags, so a block ends only where another begins or the text ends.
_BLOCK = re.compile(rf"\s*{_TAG}(.*?)</\1>(?=\s*(?:{_TAG}|\Z))", re.DOTALL)
_TURN_ORDER = ("reasoning_content", "tool_calls", "content")


class ToolRL(Format, frozen=True):
    def recognises(self, record: Json) -> bool:
        if "prompt" not in record and "instruction" not in record:
            return False
        with contextlib.suppress(CiprError):
            instruction, history, _ = _texts(record)
            return TOOLS_HEADING in instruction and HISTORY_HEADING in history
        return False

    def convert(self, record: Json, file: SourceFile) -> Sample:
        instruction, history, output = _texts(record)
        role, heading, listing = instruction.partition(TOOLS_HEADING)
        if not heading:
            raise CiprError(f"the instruction has no {TOOLS_HEADING}")
        earlier = as_history(_messages(history.strip().removeprefix(HISTORY_HEADING), "input"))
        messages = with_system(role.strip(), earlier + _messages(output, "output"))
        return read_sample(_other_fields(record) | {"messages": messages, "tools": list(_tools(listing))})


def _texts(record: Json) -> list[str]:
    if "prompt" not in record:
        return [expect(record.get(key), str, key) for key in _TEXTS]
    prompt = [expect(m, dict, "each message of `prompt`") for m in expect(record["prompt"], list, "prompt")]
    if len(prompt) != 2:
        raise CiprError("prompt should hold a system message and a user message")
    truth = expect(record.get("reward_model"), dict, "reward_model").get("ground_truth")
    texts = [expect(message.get("content"), str, "each `content` of `prompt`") for message in prompt]
    return [*texts, expect(truth, str, "reward_model.ground_truth")]


def _other_fields(record: Json) -> Json:
    """All but the texts, which the Parquet files hold twice."""
    fields = without(record, "prompt", *_TEXTS)
    for key, texts in (("reward_model", ("ground_truth",)), ("extra_info", _TEXTS)):
        if isinstance(fields.get(key), dict):
            fields[key] = without(fields[key], *texts)
    return fields


def _tools(listing: str) -> Iterator[Json]:
    """The numbered tools. The headings after them only explain the notation."""
    start = _TOOLS_START.search(listing)
    position = start.start() if start else len(listing)
    while tool := _TOOL.match(listing, position):
        try:
            parameters, position = loads_at(listing, tool.end())
        except CiprError as error:
            raise CiprError(f"the parameters of {tool[1]!r}: {error}") from None
        yield {"name": tool[1], "description": tool[2], "parameters": parameters}
    if (rest := listing[position:].strip()) and not rest.startswith("**"):
        raise CiprError(f"the list of tools is malformed at {rest[:40]!r}")


def _messages(text: str, place: str) -> list[Json]:
    messages: list[Json] = []
    position = 0
    while block := _BLOCK.match(text, position):
        tag, body, position = block[1], block[2].strip(), block.end()
        if tag == "user":
            messages.append({"role": "user", "content": body})
        elif tag == "obs":
            messages += _results(body)
        else:
            key = _TURN_ORDER[("think", "tool_call", "response").index(tag)]
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or last.keys() & _TURN_ORDER[_TURN_ORDER.index(key) :]:
                messages.append({"role": "assistant"})
            messages[-1][key] = list(_calls(body, place)) if tag == "tool_call" else body
    if rest := text[position:].strip():
        raise CiprError(f"{place} has an unclosed or unknown block at {rest[:40]!r}")
    return messages


def _calls(body: str, place: str) -> Iterator[Any]:
    position = 0
    while position < len(body):
        try:
            call, position = loads_at(body, position)
        except CiprError as error:
            raise CiprError(f"a call in {place}: {error}") from None
        yield call


def _results(body: str) -> list[Json]:
    """A message for each `{name, results}`. Anything else is one result, as written."""
    with contextlib.suppress(CiprError):
        results = loads(body)
        if isinstance(results, list) and results and all(map(_is_named_result, results)):
            return [{"role": "tool", "name": r["name"], "content": as_text(r["results"])} for r in results]
    return [{"role": "tool", "content": body}]


def _is_named_result(result: object) -> bool:
    return isinstance(result, dict) and result.keys() == {"name", "results"}
