"""Finding e-mail addresses, phone and card numbers and keys in text.

Each repeat in a pattern is bounded, or is entered only at the start of its run, so the time is linear.
A pattern that opens with a look at its first character does so only for speed.
"""

import bisect
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from .numerals import find_numerals

Kind = Literal["email", "phone", "card", "key"]
NOUNS: dict[Kind, str] = {
    "email": "e-mail address",
    "phone": "phone number",
    "card": "card number",
    "key": "key",
}

# What marks a value as made up. Such values are not reported, and stand-ins are made to match.
EXAMPLE_KEY = "EXAMPLE"
_EXAMPLE_DOMAIN = re.compile(r"[@.](?:example\.(?:com|org|net)|example|test|invalid|localhost)$")  # RFC 2606

_ESCAPE = re.compile(
    r"\\(?<!\\\\)\\*+(?:u(?P<code>[0-9a-fA-F]{4})|(?P<letter>[nrtbf/]))|%(?P<byte>0A|2[0-9A-E]|3[A-F]|40)"
)
_LATIN = r"A-Za-z0-9\xc0-\xd6\xd8-\xf6\xf8-\u024f"  # not \w: Chinese puts no space around an address
_LABELLED = r"""(?:[ \t]{1,3}(?:is|to)\b)?[\s"'`*\\:=\[(]{1,12}+"""
_VENDORS = r"""
    (?:sk|xai|glpat|pypi|xox[abeprs])-[\w-]{20,}+ | (?:[sr]k_(?:live|test)|whsec|github_pat)_\w{16,}+
  | (?:hf|api_org|gh[pousr]|gsk|npm|r8)_[A-Za-z0-9]{30,}+ | A[KS]IA[A-Z0-9]{16}\b | AIza[\w-]{35}
  | (?:eyJ|SG\.)[\w-]{8,}+\.[\w-]{8,}+(?:\.[\w-]++)?
"""
_TOKEN = r"[\w+/~-]{16,}+(?:\.[\w+/~-]++)*+={0,2}"


class Found(NamedTuple):
    start: int
    end: int
    kind: Kind
    value: str


def _is_address(value: str) -> bool:
    is_other = value.startswith("git@") or re.search(r"@\dx\.\w+$", value)  # a remote; logo@2x.png
    return not is_other and not _EXAMPLE_DOMAIN.search(value.lower())


def _is_key(value: str) -> bool:
    """Random text, as a name such as YOUR_API_KEY is not."""
    is_mixed = re.search(r"[0-9]", value) or len(re.findall(r"[a-z][A-Z]", value)) > len(value) / 8
    return bool(is_mixed) and sum(map(str.isalpha, value)) > 1 and EXAMPLE_KEY not in value.upper()


def _is_password(value: str) -> bool:
    return not re.search(rf"(?i)^(?:[$<{{*%]|x+$|(?:my|your)?_?pass(?:word)?$)|{EXAMPLE_KEY}", value)


class _Detector(NamedTuple):
    kind: Kind
    cues: tuple[str, ...]  # in lower case. Text with none of them is not searched, which is much quicker.
    pattern: str
    accepts: Callable[[str], bool]


_DETECTORS = (
    _Detector("key", ("",), rf"(?<![\w-])(?P<value>{_VENDORS})", _is_key),
    _Detector(
        "key",
        ("private key-",),
        r"PRIVATE[ ]KEY-----\s*+(?P<value>[\w+/=]{16,}+(?:\s++[\w+/=]++)*+)",
        _is_key,
    ),
    _Detector(
        "key",
        ("key", "token", "secret", "bearer", "basic"),
        rf"""(?=[ABPSTabpst])(?i:
            (?:api|access|secret|private|auth|subscription)[ _-]?key | secret | bearer
          | token(?<!pagetoken)(?<!page_token)(?<!nexttoken)(?<!next_token) | authorization\W{{1,8}}basic
        ){_LABELLED}(?P<value>{_TOKEN})""",
        _is_key,
    ),
    _Detector("key", ("@",), r"""://[^\s/:@"'\\]{0,128}+:(?P<value>[^\s/"'\\]{1,256})@""", _is_password),
    _Detector(
        "email",
        ("@",),
        rf"""://[^\s/?\#"']{{1,400}}@  # a URL's user
        | (?<![{_LATIN}._+-])[._+-]*+(?P<value>(?:[OoDd]')?[{_LATIN}._+-]++
          @(?:[{_LATIN}-]{{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}+)(?![0-9])""",
        _is_address,
    ),
)
_COMPILED = [re.compile(detector.pattern, re.ASCII | re.VERBOSE) for detector in _DETECTORS]


class Unescaped:
    """Text with the escapes of JSON, at any depth, and of URLs read, so that none hides or joins a value."""

    def __init__(self, source: str) -> None:
        self._source = source
        # After each escape: the place in `text`, and how far the source is ahead of it.
        self._ends, self._shifts = [0], [0]
        self.text = _ESCAPE.sub(self._read, source)

    def _read(self, escape: re.Match[str]) -> str:
        self._shifts.append(self._shifts[-1] + len(escape[0]) - 1)
        self._ends.append(escape.end() - self._shifts[-1])
        if escape["letter"]:
            return "/" if escape["letter"] == "/" else "\n"
        return chr(int(escape["code"] or escape["byte"], 16))

    def replaced(self, changes: Iterable[Found]) -> str:
        """The source, with each `value` put in its span of `text`. Of overlapping spans, the first counts."""
        parts, done = [], 0
        for change in _apart(changes):
            parts += [self._source[done : self._in_source(change.start)], change.value]
            done = self._in_source(change.end)
        return "".join(parts) + self._source[done:]

    def _in_source(self, place: int) -> int:
        return place + self._shifts[bisect.bisect_right(self._ends, place) - 1]

    def find(self, kinds: Collection[str] = NOUNS) -> Iterator[Found]:
        text, lower = self.text, self.text.lower()
        found = [
            Found(*match.span("value"), detector.kind, match["value"])
            for detector, pattern in zip(_DETECTORS, _COMPILED, strict=True)
            if detector.kind in kinds and any(cue in lower for cue in detector.cues)
            for match in pattern.finditer(text)
            if match["value"] and detector.accepts(match["value"])
        ]
        numerals = find_numerals(text) if "phone" in kinds or "card" in kinds else ()
        found += [Found(*each, text[each.start : each.end]) for each in numerals if each.kind in kinds]
        return _apart(found)


def _apart(spans: Iterable[Found]) -> Iterator[Found]:
    end = 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.start >= end:
            end = span.end
            yield span
