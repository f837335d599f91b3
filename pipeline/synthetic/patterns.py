"""Strings that are likely to match a regular expression. The caller checks that they do."""

import functools
import random
import re
import string
from re import _parser  # type: ignore[attr-defined]  # the standard library has no public parser
from typing import Any

MAX_LENGTH = 200
_PLAIN = string.ascii_letters + string.digits
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}


class SamplingError(Exception):
    """This try at a value failed. Another may succeed."""


def matching(pattern: str, rng: random.Random, at_least: int = 0) -> str:
    steps = iter(range(10 * MAX_LENGTH))

    def text(nodes: Any) -> str:
        return "".join(piece(str(operator), argument) for operator, argument in nodes)

    def piece(operator: str, argument: Any) -> str:
        if next(steps, None) is None:
            raise SamplingError
        match operator:
            case "LITERAL":
                return chr(argument)
            case "ANY" | "NOT_LITERAL":
                return rng.choice(string.ascii_lowercase)
            case "IN":
                return rng.choice(_members(tuple(argument)))
            case "BRANCH":
                return text(rng.choice(argument[1]))
            case "SUBPATTERN":
                return text(argument[-1])
            case "MAX_REPEAT" | "MIN_REPEAT":
                low, high, nodes = argument
                count = min(high, low + rng.randint(0, 5) + rng.choice((0, at_least)))
                return "".join(piece("SUBPATTERN", [nodes]) for _ in range(count))
        return ""  # anchors and look-arounds

    return text(_parsed(pattern))


@functools.lru_cache(maxsize=1024)
def _parsed(pattern: str) -> Any:
    return _parser.parse(pattern)


@functools.lru_cache(maxsize=1024)
def _members(items: tuple[tuple[Any, Any], ...]) -> str:
    """The characters of a class: only its letters and digits, if it has any."""

    def has(character: str, operator: str, argument: Any) -> bool:
        if operator == "RANGE":
            return bool(argument[0] <= ord(character) <= argument[1])
        if operator == "CATEGORY":
            name = str(argument)
            return bool(re.match(_CATEGORIES[name.rpartition("_")[2]], character)) != ("_NOT_" in name)
        return operator == "LITERAL" and argument == ord(character)

    is_negated = str(items[0][0]) == "NEGATE"
    for alphabet in (_PLAIN, string.punctuation + " "):
        if found := [c for c in alphabet if any(has(c, str(op), arg) for op, arg in items) != is_negated]:
            return "".join(found)
    raise SamplingError
