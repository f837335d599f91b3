"""Values written as JSON or as Python literals. They are parsed, and never run."""

import ast
import math
import re
import warnings
from typing import Any

from .errors import CiprError, OverLimit
from .jsontext import MAX_DEPTH, TOO_DEEP, check_depth, dumps, loads, loads_at

# A syntax tree takes some hundred times the memory of its source.
_MAX_CHARACTERS = 2**20
STRING = r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+\""""
_TOKEN = re.compile(STRING + r"""|[\[\](){}'"]""", re.DOTALL)
_SCALAR = re.compile(rf"{STRING}|[\w.-]+", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None}


def value_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, in either language, and where it ends."""
    try:
        return loads_at(text, start)
    except CiprError as error:
        if scalar := _SCALAR.match(text, start):
            return python_value(scalar[0]), scalar.end()
        depth = 0
        for token in _TOKEN.finditer(text, start) if text.startswith(("[", "{", "("), start) else ():
            if token[0] in ("'", '"'):
                break
            if token[0] in "[{(":
                depth += 1
            elif token[0] in "]})":
                depth -= 1
            if depth > MAX_DEPTH:
                raise OverLimit(TOO_DEEP) from None
            if not depth:
                return python_value(text[start : token.end()]), token.end()
        raise error from None


def python_value(source: str) -> Any:
    if len(source) > _MAX_CHARACTERS:
        raise OverLimit("a Python literal is longer than the limit of 1 MB: write it as JSON")
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            value = _json_value(ast.parse(source.strip(), mode="eval").body)
        check_depth(value)
        return loads(dumps(value))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise CiprError(f"neither JSON nor a Python literal at {source[:40]!r}") from None


def _json_value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(str() | int() | None as value):
            return value
        case ast.Constant(float() as number) if math.isfinite(number):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float()) as operand):
            return -_json_value(operand)
        case ast.Name(name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.List(items) | ast.Tuple(items):
            return [_json_value(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_json_value(key)): _json_value(v) for key, v in zip(keys, values, strict=True)}
    raise ValueError(node)
