"""Hermes: turns with tools, calls and results in tags. Those are read as in any format, by `written`."""

import re

from ....core.jsontext import Json
from ....core.protocols.chat_completions import role_of, split_thought
from .sharegpt import TURN_KEYS, ShareGPT
from .turns import peek

# The instructions name the tags too, with nothing between them.
_TAGS = {"system": re.compile(r"<tools>\s*[\[{]"), "assistant": re.compile(r"<tool_call>(\s|\\n)*[{\[]")}


class Hermes(ShareGPT, frozen=True):
    def recognises(self, record: Json) -> bool:
        turns = [turn for key in TURN_KEYS if key in record for turn in peek(record[key])]
        for turn in [{"role": "system", "content": record.get("system")}, *turns]:
            text = turn.get("value", turn.get("content"))
            if isinstance(text, str) and "<tool" in text and not turn.get("tool_calls"):
                tag = _TAGS.get(role_of(turn.get("from", turn.get("role"))) or "")
                if tag and tag.search(split_thought(text)[1]):
                    return True
        return False
