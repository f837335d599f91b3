"""The Berkeley Function Calling Leaderboard's rules for the arguments of one call.

Its quirks are kept, so that scores compare with published ones.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ..jsontext import Json
from ..records import OMITTABLE, Answers, Call
from .failures import Failure, Grade, argument_faults, value_fault

_TYPE_NAMES: dict[type, tuple[str, ...]] = {
    str: ("string", "String", "char", "any"),
    int: ("integer", "byte", "short", "long", "Bigint"),
    float: ("float", "double"),
    bool: ("boolean", "Boolean"),
    list: ("array", "tuple", "Array", "ArrayList", "Set", "Queue", "Stack"),
    dict: ("dict", "HashMap", "Hashtable"),
}
_TYPES = {name: kind for kind, names in _TYPE_NAMES.items() for name in names}
_IGNORED = str.maketrans("'", '"', " ,./-_*^")


def faults(answers: Answers, given: Json, expected: Call, schema: Json) -> Iterator[Grade]:
    accepted = expected.arguments
    needed = {*schema.get("required", ()), *(key for key in accepted if OMITTABLE not in accepted[key])}
    known = accepted.keys() & schema.get("properties", accepted).keys()
    yield from argument_faults(needed - given.keys(), given.keys() - known)

    types = next((call.arguments for call in answers.types if call.name == expected.name), {})
    for key in sorted(given.keys() & known):
        value, names = given[key], [str(name) for name in types.get(key, ())]
        if isinstance(value, str) and names:
            value = read_literal(value, answers.language, *names[:2])
        if answers.language != "python" and names[1:2] == ["any"]:
            names = names[:1]  # given as JSON, such items are not all text
        if failure := _failure(value, accepted[key], *map(_TYPES.get, names[:2])):
            yield value_fault(failure, key, given[key], accepted[key])


def normalised(value: Any) -> Any:
    """Text without case, spaces and some punctuation. Other values stay."""
    return value.translate(_IGNORED).lower() if isinstance(value, str) else value


def _failure(
    value: Any, accepted: list[Any], declared: type | None = None, items: type | None = None
) -> Failure | None:
    written = _type_of(accepted)
    declared = declared or written or type(value)
    if declared is float and type(value) is int and abs(value) < 2**1023:
        value = float(value)
    if type(value) not in (declared, written):
        return "wrong_type"
    if isinstance(value, list) and items and not any(_items_fit(value, one, items) for one in accepted):
        return "wrong_type"

    if written not in (None, declared):  # an answer of another type stands for a variable, and is exact
        is_right = value in accepted
    elif isinstance(value, dict):
        is_right = any(_object_fits(value, one) for one in accepted)
    elif isinstance(value, list):
        is_right = any(_list_fits(value, [] if one == OMITTABLE else one, items) for one in accepted)
    else:
        is_right = normalised(value) in map(normalised, accepted)
    return None if is_right else "wrong_value"


def _type_of(accepted: list[Any]) -> type | None:
    return next((type(value) for value in accepted if value != OMITTABLE), None)


def _items_fit(value: list[Any], accepted: Any, items: type) -> bool:
    return not isinstance(accepted, list) or all(type(item) in (items, _type_of(accepted)) for item in value)


def _list_fits(value: list[Any], accepted: Any, items: type | None) -> bool:
    if not isinstance(accepted, list) or len(value) != len(accepted):
        return False
    if items is dict:
        return all(map(_object_fits, value, accepted))
    return list(map(normalised, value)) == list(map(normalised, accepted))


def _object_fits(value: Any, accepted: Any) -> bool:
    """Only the first level of an object holds lists of accepted values."""
    if not (isinstance(value, dict) and isinstance(accepted, dict)):
        return False
    lists = {key: options if isinstance(options, list) else [options] for key, options in accepted.items()}
    return value.keys() <= lists.keys() and all(
        normalised(value[key]) in map(normalised, options) if key in value else OMITTABLE in options
        for key, options in lists.items()
    )


# Values written as Java or JavaScript source, read as loosely as BFCL reads them

_WHOLE = r"(-?\d{1,400})"
_REAL = r"(-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?)"
_NUMBERS: dict[tuple[str, str], tuple[str, type]] = {
    **{("java", name): (_WHOLE, int) for name in ("byte", "short", "integer")},
    ("java", "long"): (_WHOLE + "[lL]", int),
    ("java", "float"): (_REAL + "[fF]", float),
    ("java", "double"): (_REAL, float),
    ("javascript", "integer"): (_WHOLE, int),
    ("javascript", "Bigint"): (_WHOLE + "n", int),
    ("javascript", "float"): (r"(-?\d+(?:\.\d+)?)", float),
}
_BOOLEANS = {"true": True, "false": False}


def read_literal(text: str, language: str, declared: str, items: str | None = None) -> Any:
    """Text that is not a literal of the declared type stays text: it may name a variable."""
    if (language, declared) in _NUMBERS:
        pattern, kind = _NUMBERS[language, declared]
        return kind(number[1]) if (number := re.fullmatch(pattern, text)) else text
    match language, declared:
        case ("java", "boolean") | ("javascript", "Boolean"):
            return _BOOLEANS.get(text, text)
        case "java", "Array" if braces := re.search(r"new\s+\w+\[]\s*\{([^}\n]*)}", text):
            return [_element(part, language, items) for part in _parts(braces[1]) if part]
        case "java", "ArrayList":
            return _java_list(text, items)
        case "java", "HashMap" if re.search(r"new\s+HashMap<.*>\s*\(\)", text):
            entries = re.findall(r'put\("([^"]*)",([^)]*)\)', text)
            return {key: _guess(value.strip(), language) for key, value in entries}
        case "javascript", "String":
            return _unquoted(text)
        case "javascript", "array":
            return _javascript_array(text.strip(), items)
        case "javascript", "dict":
            return _javascript_object(text.strip())
    return text


def _java_list(text: str, items: str | None) -> Any:
    constructor = re.search(r"new\s+ArrayList<\w*>\((?:Arrays\.asList\((.+?)\))?\)", text)
    if not constructor:
        return text
    added = re.findall(r"add\(\s*(.+?)\s*\)", text[constructor.end() :])
    parts = _parts(constructor[1]) if constructor[1] else added
    return [part[1:-1] if items in ("String", "char") else _element(part, "java", items) for part in parts]


def _javascript_array(text: str, items: str | None) -> Any:
    if re.match(r"(\[|new\s+Array\()\s*\[", text):
        rows = re.findall(r"\[([^\[\]]*)]", text)
        return [[_guess(part, "javascript") for part in _parts(row)] for row in rows] or text
    array = re.match(r"\[([^\]\n]*)]|new\s+Array\(([^)\n]*)\)", text)
    return [_element(part, "javascript", items) for part in _parts(array[1] or array[2])] if array else text


def _javascript_object(text: str) -> Any:
    braces = re.match(r"\{([^}\n]*)}", text)
    if not braces:
        return text
    entries = {}
    for entry in re.split(r",(?=[^,]+:)", braces[1]):  # at the commas that a key follows
        key, colon, value = (part.strip().strip("'\"") for part in entry.partition(":"))
        if colon:
            is_array = value.startswith("[") and value.endswith("]")
            entries[key] = _javascript_array(value, None) if is_array else _guess(value, "javascript")
    return entries


def _parts(text: str | None) -> list[str]:
    return [part.strip() for part in text.split(",")] if text and text.strip() else []


def _element(text: str, language: str, declared: str | None) -> Any:
    return read_literal(text, language, declared) if declared else _guess(text, language)


def _guess(text: str, language: str) -> Any:
    """A value whose type is not declared."""
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if language == "java":
        for suffixed in ("long", "float"):
            if not isinstance(number := read_literal(text, language, suffixed), str):
                return number
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return _unquoted(text, '"' if language == "java" else "\"'")


def _unquoted(text: str, quotes: str = "\"'") -> str:
    return text[1:-1] if text and text[0] in quotes and text[0] == text[-1] else text
