"""Finding the names of tools and arguments in running text.

A plain word such as `sort` is usually just English, so it counts only in quotes or backticks.
"""

import re
from collections.abc import Iterable, Mapping

# Scripts that are written without spaces, and so may touch a name without extending it.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W{_UNSPACED}]"
_TOKEN = re.compile(rf"{_LETTER}+|\S")
_STARTS = re.compile(rf"(?<!{_LETTER})(?<!{_LETTER}\.)")
_ENDS = re.compile(rf"(?!\.?{_LETTER})")
_IDENTIFIER = re.compile(r"[_.]\w|\w[_.]|[a-z][A-Z]")
_QUOTES = {'"': '"', "'": "'", "`": "`(", "\u201c": "\u201d", "\u2018": "\u2019", "\u300c": "\u300d"}


class Names:
    """Old and new names, indexed by their first token: a search costs the same for any number of them."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        self.by_token: dict[str, list[tuple[str, str]]] = {}
        for old, new in renamed.items():
            if token := _TOKEN.match(old):
                self.by_token.setdefault(token[0], []).append((old, new))


def unambiguous(renamings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The old names that always get the same new one."""
    found: dict[str, set[str]] = {}
    for old, new in renamings:
        found.setdefault(old, set()).add(new)
    return {old: new.pop() for old, new in found.items() if len(new) == 1}


def replace_mentions(text: str, *tables: Names) -> str:
    """Replace in one pass, so that names may swap. The longest name wins, then the earliest table."""
    words = set(_TOKEN.findall(text))
    tables = tuple(table for table in tables if not table.by_token.keys().isdisjoint(words))
    if not tables:
        return text
    pieces, done = [], 0
    for token in _TOKEN.finditer(text):
        start = token.start()
        found = [
            (old, new)
            for table in tables
            for old, new in table.by_token.get(token[0], ())
            if start >= done and _is_mention(text, start, old)
        ]
        if found:
            old, new = max(found, key=lambda pair: len(pair[0]))
            pieces += [text[done:start], new]
            done = start + len(old)
    return "".join(pieces) + text[done:]


def _is_mention(text: str, start: int, name: str) -> bool:
    end = start + len(name)
    if not text.startswith(name, start):
        return False
    if start and end < len(text) and text[end] in _QUOTES.get(text[start - 1], ""):
        return True
    return bool(_IDENTIFIER.search(name) and _STARTS.match(text, start) and _ENDS.match(text, end))
