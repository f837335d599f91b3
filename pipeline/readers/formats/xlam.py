"""xLAM and APIGen (Liu et al., arXiv 2406.18518): a query, its tools, and the calls that answer it."""

import contextlib

from ....core.errors import CiprError
from ....core.jsontext import Json, expect, loads
from ....core.protocols.chat_completions import read_sample
from ....core.records import Sample
from .base import Format, SourceFile
from .turns import as_history, as_labelled, is_assistant, objects, peek, with_system, without


class Xlam(Format, frozen=True):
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
