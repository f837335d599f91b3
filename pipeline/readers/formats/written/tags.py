"""Values that stand between tags."""

import re
from typing import Any

from .....core.errors import CiprError
from .....core.literals import value_at

CALL_TAGS = "tool_?calls?|function_calls?"
RESULT_TAGS = "(?:tool|function)_(?:response|result|output)s?"
TOOL_TAGS = "(?:available_)?(?:tools|functions)"

_SEPARATORS = re.compile(r"(?:\s|,|\\n)+")


def values_until(closer: str, text: str, position: int) -> tuple[list[Any], int]:
    """The values up to and past `closer`, which may also stand in their strings. A list gives its items."""
    values: list[Any] = []
    while not text.startswith(closer, position := after_separators(text, position)):
        if position == len(text):
            raise CiprError(f"{closer} is missing")
        value, position = value_at(text, position)
        values += value if isinstance(value, list) else [value]
    return values, position + len(closer)


def after_separators(text: str, position: int) -> int:
    separators = _SEPARATORS.match(text, position)
    return separators.end() if separators else position
