"""Values written as Java or JavaScript source, read as loosely as BFCL reads them.

Text that is not a literal of the declared type stays text: it may name a variable.
"""

import contextlib
import re
from typing import Any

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
