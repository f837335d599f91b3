"""Finding the names of tools and arguments in running text.

A plain word such as `sort` is usually just English, so it counts only in quotes or backticks.
"""

import re
from collections.abc import Iterable, Mapping

# Scripts that are written without spaces, and so may touch a name without extending it.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W{_UNSPACED}]"
_ESCAPE = r"\\[nrt]"  # results are often JSON text, in which a line begins after a backslash and a letter
_TOKEN = re.compile(rf"{_ESCAPE}|{_LETTER}+|\S")
# A dot joins two words into one name, apart from the namespace in which OpenAI's models see their tools.
_STARTS = re.compile(rf"(?<!{_LETTER})(?<!{_LETTER}\.)|(?<={_ESCAPE})|(?<=\bfunctions\.)")
_ENDS = re.compile(rf"(?!\.?{_LETTER})")
_IDENTIFIER = re.compile(r"[_.]\w|\w[_.]|\w[-/]\w|[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")
_QUOTES = {'"': '"', "'": "'", "`": "`(", "\u201c": "\u201d", "\u2018": "\u2019", "\u300c": "\u300d"}


class Names:
    """Old and new names, indexed so that a search does not slow down with their number."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        self.renamed = renamed
        self.lengths: dict[str, set[int]] = {}  # of the names that begin with each token
        for old in renamed:
            if token := _TOKEN.match(old):
                self.lengths.setdefault(token[0], set()).add(len(old))


def unambiguous(renamings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The old names that always get the same new one."""
    found: dict[str, set[str]] = {}
    for old, new in renamings:
        found.setdefault(old, set()).add(new)
    return {old: new.pop() for old, new in found.items() if len(new) == 1}


def replace_mentions(text: str, *tables: Names) -> str:
    """Replace in one pass, so that names may swap. The longest name wins, then the earliest table."""
    words = set(_TOKEN.findall(text))
    tables = tuple(table for table in tables if not table.lengths.keys().isdisjoint(words))
    if not tables:
        return text
    pieces, done = [], 0
    for token in _TOKEN.finditer(text):
        start = token.start()
        found = [
            (old, table.renamed[old])
            for table in tables
            for old in (text[start : start + length] for length in table.lengths.get(token[0], ()))
            if start >= done and old in table.renamed and _is_mention(text, start, old)
        ]
        if found:
            old, new = max(found, key=lambda pair: len(pair[0]))
            pieces += [text[done:start], new]
            done = start + len(old)
    return "".join(pieces) + text[done:]


def _is_mention(text: str, start: int, name: str) -> bool:
    end = start + len(name)
    if "-" in name and "-" in (text[start - 1 : start], text[end : end + 1]):
        return False  # part of a longer hyphenated name
    if start and end < len(text) and text[end] in _QUOTES.get(text[start - 1], ""):
        return True
    return bool(_IDENTIFIER.search(name) and _STARTS.match(text, start) and _ENDS.match(text, end))
