"""`<function=…>` and `<parameter=…>` tags, as Qwen3.5 and Qwen3-Coder write them."""

import re
from collections.abc import Sequence
from typing import Any

from ..errors import CiprError
from ..jsontext import Json, loads, spaced
from ..records import Call, Tool
from ..schema import TYPE_OF, type_names, walk
from .base import Notation, after, write_arguments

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
            parameters = write_arguments(call, _parameters)
            lines += ["<tool_call>", f"<function={call.name}>", parameters, "</function>", "</tool_call>"]
        return "\n".join(filter(None, lines))

    def read_calls(self, text: str, start: int, tools: Sequence[Tool]) -> tuple[list[Call], int]:
        function = _FUNCTION.match(text, start + len(self.opener))
        if not function:
            raise CiprError("malformed call: expected <function=NAME>")
        schema = next((tool.parameters for tool in tools if tool.name == function[1]), {})
        members = [node["properties"] for node, path in walk(schema) if path == () and "properties" in node]
        arguments, end = {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            key, end = parameter[1], parameter.end()
            types = {name for properties in members for name in _types(properties.get(key))}
            arguments[key] = _value(parameter[2], types)
        return [Call(function[1], arguments)], after("</tool_call>", text, after("</function>", text, end))


def _parameters(arguments: Json) -> str:
    texts = {key: spaced(v) if isinstance(v, dict | list) else str(v) for key, v in arguments.items()}
    return "\n".join(f"<parameter={key}>\n{text}\n</parameter>" for key, text in texts.items())


def _types(schema: Any) -> set[str]:
    """Those that a schema names for the value itself, or that its listed values have."""
    if not isinstance(schema, dict):
        return set()
    listed = [schema["const"]] if "const" in schema else schema.get("enum", ())
    types = {*type_names(schema), *(TYPE_OF[type(value)] for value in listed)}
    if schema.get("nullable") is True:
        types.add("null")
    branches = (branch for keyword in ("anyOf", "oneOf", "allOf") for branch in schema.get(keyword, ()))
    return types.union(*map(_types, branches))


def _value(text: str, types: set[str]) -> Any:
    """Strings are not quoted, so only the schema tells "7" from 7, and "null" from null."""
    try:
        value = _CONSTANTS[text] if text in _CONSTANTS else loads(text)
    except CiprError:
        return text
    kind = TYPE_OF[type(value)]
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return value if kind != "string" and (is_allowed or "string" not in types) else text
