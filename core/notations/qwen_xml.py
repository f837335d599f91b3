"""`<function=…>` and `<parameter=…>` tags, as Qwen3.5 and Qwen3-Coder write them."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import CiprError
from ..jsontext import loads, spaced
from ..records import Call, Tool
from ..schema import type_names, walk
from .base import Notation, after

_FUNCTION = re.compile(r"\s*<function=([^\n]*?)>(?=\s*<(?:parameter=|/function>))")
_PARAMETER = re.compile(
    r"\s*<parameter=([^\n]*?)>(?:\n|(?![^\n<]*>\n))(.*?)\n?</parameter>(?=\s*<(?:parameter=|/function>))",
    re.DOTALL,
)
_CONSTANTS = {"True": True, "False": False, "None": None}


class QwenXml(Notation):
    name = "qwen-xml"
    opener = "<tool_call>"
    how_to_call = (
        "Write each call as <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n"
        "</function>\n</tool_call>"
    )

    def spell(self, name: str) -> str:
        return name

    def write_calls(self, calls: Sequence[Call]) -> str:
        lines = []
        for call in calls:
            lines += ["<tool_call>", f"<function={call.name}>"]
            for key, value in call.arguments.items():
                text = spaced(value) if isinstance(value, dict | list) else str(value)
                lines += [f"<parameter={key}>", text, "</parameter>"]
            lines += ["</function>", "</tool_call>"]
        return "\n".join(lines)

    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        function = _FUNCTION.match(text, start + len(self.opener))
        if not function:
            raise CiprError("malformed call: expected <function=NAME>")
        schema = next((tool.parameters for tool in tools if tool.name == function[1]), {})
        arguments, end = {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            key, end = parameter[1], parameter.end()
            types = {name for node, path in walk(schema) if path == (key,) for name in type_names(node)}
            arguments[key] = _value(parameter[2], types)
        return [Call(function[1], arguments)], after("</tool_call>", text, after("</function>", text, end))


def _value(text: str, types: set[str]) -> Any:
    """Strings are not quoted, so only the schema tells "7" from 7."""
    if text == "None" and "null" in types:
        return None
    if types - {"null"} == {"string"}:
        return text
    try:
        value = _CONSTANTS[text] if text in _CONSTANTS else loads(text)
    except CiprError:
        return text
    return text if isinstance(value, str) else value
