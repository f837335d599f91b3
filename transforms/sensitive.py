"""Finding e-mail addresses, phone and card numbers and keys in text.

Each repeat in a pattern is bounded, or is entered only at the start of its run, so the time is linear.
A pattern that opens with a look at its first character does so only for speed.
"""

import bisect
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from phonenumbers import PhoneNumber

Kind = Literal["email", "phone", "card", "key"]
NOUNS: dict[Kind, str] = {
    "email": "e-mail address",
    "phone": "phone number",
    "card": "card number",
    "key": "key",
}

# What marks a value as made up. Such values are not reported, and stand-ins are made to match.
EXAMPLE_KEY = "EXAMPLE"
EXAMPLE_PHONE = "55501"  # before the last two digits: set aside for fiction in North America
EXAMPLE_CARD = "000000"  # after the first two digits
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
        if "phone" in kinds or "card" in kinds:
            found += [each for each in _find_numerals(text) if each.kind in kinds]
        return _apart(found)


def _apart(spans: Iterable[Found]) -> Iterator[Found]:
    end = 0
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.start >= end:
            end = span.end
            yield span


# Telling phone and card numbers from other runs of digits, by their form and by the words before them.
# `phonenumbers` knows which numbers each country has, and how it groups them. Its own matcher needs to be
# told the country, and passes over a number with a slip in it: it is asked only where the form leaves doubt.

_SPACES, _DASHES = " \xa0\u2009\u202f", "\\-\u2010-\u2013"
_GAP = rf"\)?+(?:[{_SPACES}]?[{_DASHES}/][{_SPACES}]?|[{_SPACES}.])?+\(?+"
DIGIT_AND_GAP = rf"[0-9]{_GAP}"
_RUN = re.compile(rf"(?=[+(0-9])(?<![\w+/-])(?<!\d\.)\(?\+?\(?\d(?:{_GAP}\d){{6,}}+", re.ASCII)
_CHUNK = re.compile(rf"[+(]*+[0-9](?:[^{_SPACES}]*[0-9])?")
_END = re.compile(r"(?:x\d{1,5})?(?!\w|[.:-]\d)", re.ASCII)
_WHOLE_FLOAT = re.compile(r"[0-9]+\.0")  # as a table's column with gaps holds a number
_NOT_DIGITS = re.compile(r"[^0-9]+")
_MOST_CHUNKS = 8

_ISSUED = re.compile(r"(?:4|5|6|2[2-7]|35|8[12]|9792|0604)\d+|3[47]\d{13}|3[0689]\d{12,}|(?:2131|1800)\d{11}")
_CARD_GROUPS = re.compile(r"\d+|\d{4}(\D)(?:\d{4}\1\d{4,5}(?:\1\d{1,4}){0,2}|\d{6}\1\d{4,5})")
_DATE = re.compile(
    r"(?<!\d)(?:(?:19|20)\d\d([-/.])[01]?\d\1[0-3]?\d|[0-3]?\d([-/.])[0-3]?\d\2(?:19|20)\d\d)(?!\d)"
)
_QUANTITY = re.compile(
    r"""(?:^|[ ])\+?(?:0|[1-9]\d*)\.\d+(?:$|[ /-])  # a decimal
    | ^[1-9]\d{0,2}(?:\.\d{1,3}){3}(?:/\d+)?$  # an IP address
    | ^[1-9]\d{0,2}(?:[ .]\d{3})*[ .]000$ | ^\d{5}-\d{4}$ | ^\d-.*-\d$  # a round sum; a ZIP code; an ISBN""",
    re.VERBOSE,
)
_PLAINLY_A_PHONE = re.compile(
    r"\(?\+.*|(?:\d{1,3}\D?)?\(\d{2,5}\).*|(?:(?:00)?1\D)?\d{3}([^\d ])\d{3}\1\d{4}"
)

_CLAUSE_START = re.compile(r"""(?s).*(?:\d\d|(?:[.!?;\n{]|"[,:])\W*+(?=\w))""")
_WORD = re.compile(r"[A-Z]?[a-z\xdf-\xff]+|[A-Z]+|[^\W\dA-Za-z_]+")
_FILLER = re.compile(r"numbers?|num|nr|no|nummer|n[uú]m[eé]ro|is|are|was|ist|est|es|to|n|s")
_PHONE_LABEL = re.compile(
    r"(?:(?:tele|cell)?phone|mobile?|cell|tel|ph|fax|whatsapp|contact|landline|hotline|msisdn)(?:s|number|no)?"
    r"|t[eé]l[eé](?:f[oó]+n|phon).*|tél|tlf|handy.*|rufnummer|m[oó]vil|celular|cellulare|portable"
    r"|.*(?:[тТ]елефон|电话|電話|手机|手機|携帯|전화).*"
)
_PHONE_CUE = re.compile(
    r"call(?:ed|ing|back)?|ring|dial|text|sms|reach(?:ed|able)?|anruf.*|ruf(?:en?)?|erreich.*|r?appel(?:e[rz]?)?"
    r"|joign.*|ll[aá]m[ae].*|lig(?:ue|ar)|chiam.*|bel|.*(?:звони|联系|拨打|連絡).*"
)
_CARD_LABEL = re.compile(r"(?:credit|debit|master)?card(?:number|no)?|cc|visa|amex|maestro")
_OTHER_LABEL = re.compile(
    r"ids?|isbn|issn|ean|upc|gtin|sku|imei|ssn|code|barcode|zip|pin|order|account|acct|routing|invoice|ticket"
    r"|tracking|serial|ref|reference|policy|passport|amount|total|time|timestamp|version"
)


_Hint = Literal["phone", "cue", "card", "other", None]


def digits_of(text: str) -> str:
    return _NOT_DIGITS.sub("", text)


def passes_luhn(digits: str) -> bool:
    return sum(sum(divmod(int(d) * (1 + n % 2), 10)) for n, d in enumerate(reversed(digits))) % 10 == 0


def _find_numerals(text: str) -> Iterator[Found]:
    """A run may hold several numbers, or a number and a count, so it is cut at its spaces."""
    last_end = 0
    hint: _Hint = None
    for run in _RUN.finditer(text):
        if not (
            last_end and re.fullmatch(r"""[\s"',/]*(?:(?:or|and) )?""", text[last_end : run.start()][:12])
        ):
            hint = _hint_before(text, run.start())  # or else a list goes on
        chunks = list(_CHUNK.finditer(text, *run.span()))[: None if _END.match(text, run.end()) else -1]
        first, follows_a_break = 0, True
        while first < len(chunks):
            found, taken = _read(text, chunks[first : first + _MOST_CHUNKS + 1], hint, follows_a_break)
            if found:
                yield found
            if taken:
                last_end = chunks[first + taken - 1].end()
            else:
                hint = None
            follows_a_break = bool(taken) or not chunks[first][0].isdigit()
            first += taken or 1


def _read(
    text: str, chunks: list[re.Match[str]], hint: _Hint, follows_a_break: bool
) -> tuple[Found | None, int]:
    """The number that begins with the first chunk, and how many chunks it takes. A made-up one is None."""
    start, head = chunks[0].start(), chunks[0][0]
    if not follows_a_break and head.isdigit() and len(head) != 4 and len(head) < 14:
        return None, 0
    phones, cards = [], []
    for taken, chunk in enumerate(chunks[:_MOST_CHUNKS], 1):
        end = chunk.end() - 2 * bool(_WHOLE_FLOAT.fullmatch(chunk[0]))
        value = text[start:end]
        value = value if ")" in value else value.removeprefix("(")
        digits, is_last = digits_of(value), taken == len(chunks)
        if len(digits) > 19:
            break
        if len(digits) < 7:
            continue
        span = end - len(value), end
        is_apart = follows_a_break and is_last
        if _is_card(value, digits, hint, is_apart):
            # What follows 16 digits is more often a security code than the rest of the number.
            rank = passes_luhn(digits), len(digits) == 16 and passes_luhn(digits)
            cards.append((rank, taken, None if digits[2:8] == EXAMPLE_CARD else span))
        elif digits[-7:-2] == EXAMPLE_PHONE:
            return None, taken
        elif _is_phone(value, digits, hint, is_apart or (follows_a_break and not chunk[0].isdigit())):
            phones.append((value, span, taken))
    if cards:
        _, taken, place = max(cards)
        return place and Found(*place, "card", text[slice(*place)]), taken
    if not phones:
        return None, 0
    _, span, taken = max(phones, key=lambda each: (len(phones) > 1 and _is_in_use(each[0]), each[2]))
    return Found(*span, "phone", text[slice(*span)]), taken


def _is_card(value: str, digits: str, hint: _Hint, is_apart: bool) -> bool:
    if len(digits) < 12 or not _CARD_GROUPS.fullmatch(value):
        return False
    if hint == "card":
        return is_apart or len(digits) > 13  # even with a slip in it
    if len(digits) < 14 and (hint or not is_apart):  # few cards are so short, and many other numbers are
        return False
    return bool(_ISSUED.fullmatch(digits)) and passes_luhn(digits)


def _is_phone(value: str, digits: str, hint: _Hint, is_apart: bool) -> bool:
    size = len(digits)
    if size > 15 or _DATE.search(value):
        return False
    if hint == "phone":
        return not re.fullmatch(r"0\.\d+", value)
    if ")" not in value and _QUANTITY.search(value):
        return False
    if _PLAINLY_A_PHONE.fullmatch(value) and size > 7:
        return size > 8 or _is_in_use(value)
    if hint == "cue":
        return size > 7 or not value.isdigit()
    if hint or not is_apart or size < 9:
        return False
    has_trunk_prefix = re.match(r"0\D?[1-9]", value) and (
        size in (10, 11) or (size < 13 and not value.isdigit())
    )
    return bool(has_trunk_prefix) or _is_in_use(value)


def _hint_before(text: str, place: int) -> _Hint:
    """What the clause or the name of the field says of the number that follows."""
    clause = text[max(0, place - 64) : place]
    clause = clause[cut.end() :] if (cut := _CLAUSE_START.match(clause)) else clause
    words = [word.lower() for word in _WORD.findall(clause)][-6:]
    head = next((word for word in reversed(words) if not _FILLER.fullmatch(word)), "")
    labels: dict[_Hint, re.Pattern[str]] = {"phone": _PHONE_LABEL, "card": _CARD_LABEL, "other": _OTHER_LABEL}
    if hint := next((hint for hint, label in labels.items() if label.fullmatch(head)), None):
        return hint
    is_cued = any(_PHONE_CUE.fullmatch(word) or _PHONE_LABEL.fullmatch(word) for word in words)
    is_theirs = head in ("my", "his", "her", "our", "their") and "number" in words
    return "cue" if (is_cued or is_theirs) and '"' not in clause.rstrip('"') else None


@functools.lru_cache(maxsize=2**12)
def _is_in_use(value: str) -> bool:
    """Whether some country has this number and, if its code is missing, would group it so."""
    import phonenumbers

    value = re.sub(r"^\(?(?:\+|00)", "+", value)
    for region in [None] if value.startswith("+") else _regions().get(_groups(value), ()):
        try:
            number = phonenumbers.parse(value, region)
        except phonenumbers.NumberParseException:
            continue
        if phonenumbers.is_valid_number(number) and (not region or _groups(value) == _national(number)):
            return True
    return False


@functools.cache
def _regions() -> dict[tuple[int, ...], dict[str, None]]:
    """By the ways in which they group their fixed and mobile numbers."""
    import phonenumbers

    regions: dict[tuple[int, ...], dict[str, None]] = {}
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for kind in (phonenumbers.PhoneNumberType.FIXED_LINE, phonenumbers.PhoneNumberType.MOBILE):
            example = phonenumbers.example_number_for_type(region, kind)
            if example and len(groups := _national(example)) > 1:
                regions.setdefault(groups, {})[region] = None
    return regions


def _national(number: "PhoneNumber") -> tuple[int, ...]:
    import phonenumbers

    return _groups(phonenumbers.format_number(number, phonenumbers.PhoneNumberFormat.NATIONAL))


def _groups(value: str) -> tuple[int, ...]:
    return tuple(map(len, re.findall(r"[0-9]+", value)))
