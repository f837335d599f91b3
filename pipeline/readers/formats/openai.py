"""OpenAI's chat format, with `tools` or the older `functions`."""

from ....core.errors import CiprError
from ....core.jsontext import Json, as_text, expect, objects, peek, without
from ....core.protocols.chat_completions import read_sample, with_system
from ....core.records import Sample
from .base import Format, SourceFile, as_history

# OLMo's data keeps these beside a message's content, and its template puts them in tags.
_BESIDE = {"functions": "system", "tools": "system", "function_calls": "assistant"}


class OpenAI(Format, frozen=True):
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
