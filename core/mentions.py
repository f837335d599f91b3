"""Finding the names of tools and arguments in running text.

A plain word such as `sort` is usually just English, so it counts only in quotes or backticks.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

# Scripts that are written without spaces, and so may touch a name without extending it.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W{_UNSPACED}]"
_ESCAPE = r"\\[nrt]"  # results are often JSON text, in which a line begins after a backslash and a letter
_TOKEN = re.compile(rf"{_ESCAPE}|{_LETTER}+|\S")
# A dot joins two words into one name, apart from the namespace in which OpenAI's models see their tools.
_STARTS = re.compile(rf"(?<!{_LETTER})(?<!{_LETTER}\.)(?!(?<=\\)[nrt])|(?<={_ESCAPE})|(?<=\bfunctions\.)")
_ENDS = re.compile(rf"(?!\.?{_LETTER})")
_IDENTIFIER = re.compile(r"[_.]\w|\w[_.]|\w[-/]\w|[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z]")
_QUOTES = {'"': '"', "'": "'", "`": "`(", "\u201c": "\u201d", "\u2018": "\u2019", "\u300c": "\u300d"}
_FEW = 48  # up to so many names, searching for each is quicker than cutting the text into words


class Names:
    """Old and new names. Many are indexed, so that a search does not slow down with their number."""

    def __init__(self, renamed: Mapping[str, str]) -> None:
        self.renamed = renamed
        self._identifiers = [old for old in renamed if _is_identifier(old)]
        self._index = _index(renamed) if len(renamed) > _FEW else None

    def spelled_in(self, text: str) -> list[str]:
        """All that the text mentions, and perhaps more."""
        if self._index is not None:
            return _looked_up(self._index, text)
        may_quote = "'" in text or '"' in text or "`" in text or not text.isascii()
        return [old for old in (self.renamed if may_quote else self._identifiers) if old in text]


def may_mention(text: str, names: Collection[str]) -> bool:
    """A quick test, which never says no wrongly."""
    if len(names) > 1 and (stem := min(names)[:9]) == max(names)[:9] and stem not in text:
        return False  # labels begin alike
    if len(names) > _FEW:
        return bool(_looked_up(_index(names), text))
    for name in names:
        if name in text and (_is_identifier(name) or any(quote + name in text for quote in _QUOTES)):
            return True
    return False


def unambiguous(renamings: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The old names that always get the same new one."""
    found: dict[str, set[str]] = {}
    for old, new in renamings:
        found.setdefault(old, set()).add(new)
    return {old: new.pop() for old, new in found.items() if len(new) == 1}


def replace_mentions(text: str, *tables: Names) -> str:
    """Replace in one pass, so that names may swap. The longest name wins, then the earliest table."""
    found = []
    for rank, table in enumerate(tables):
        for old in table.spelled_in(text):
            start = text.find(old) if old else -1
            while start >= 0:
                if _is_mention(text, start, old):
                    found.append((start, -len(old), rank, table.renamed[old]))
                start = text.find(old, start + 1)
    if not found:
        return text
    pieces, done = [], 0
    for start, minus_length, _, new in sorted(found):
        if start >= done:
            pieces += [text[done:start], new]
            done = start - minus_length
    return "".join(pieces) + text[done:]


def _index(names: Iterable[str]) -> dict[str, list[str]]:
    """Each name stands under the rarest of its words."""
    words = {name: _TOKEN.findall(name) for name in names}
    bearers = Counter(word for own in words.values() for word in own)
    index: dict[str, list[str]] = {}
    for name, own in words.items():
        index.setdefault(min(own, key=bearers.__getitem__, default=""), []).append(name)
    return index


def _looked_up(index: dict[str, list[str]], text: str) -> list[str]:
    return [name for word in index.keys() & _TOKEN.findall(text) for name in index[word]]


@functools.lru_cache(maxsize=2**14)
def _is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.search(name))


def _is_mention(text: str, start: int, name: str) -> bool:
    end = start + len(name)
    if "-" in name and "-" in (text[start - 1 : start], text[end : end + 1]):
        return False  # part of a longer hyphenated name
    if start and end < len(text) and text[end] in _QUOTES.get(text[start - 1], ""):
        return True
    return bool(_is_identifier(name) and _STARTS.match(text, start) and _ENDS.match(text, end))
