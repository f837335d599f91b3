"""Replacing personal data and keys with made-up values."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from ..core.jsontext import dumps
from ..core.records import Origin, Record, Sample
from .sensitive import (
    DIGIT_AND_GAP,
    EXAMPLE_CARD,
    EXAMPLE_KEY,
    EXAMPLE_PHONE,
    NOUNS,
    Found,
    Kind,
    Unescaped,
    digits_of,
    passes_luhn,
)
from .step import Context, Step

if TYPE_CHECKING:
    from faker import Faker

_PHONE_DIGITS = 9  # the last ones, which stay the same with or without a country code
_LOCAL_DIGITS = 7  # the fewest that a phone number has
# The ways to cut a text into words, any of which may be a key that was labelled as one elsewhere.
_WORDS = [re.compile(word, re.ASCII) for word in (r"[\w+/~-]+(?:\.[\w+/~-]+)*={0,2}", r"[\w-]+", r"[^\W_]+")]


class Redact(Step, frozen=True):
    """Replace e-mail addresses, phone and card numbers and keys, each with one stand-in throughout."""

    kinds: Annotated[tuple[Kind, ...], Meta(min_length=1, description="What to replace.")] = tuple(NOUNS)

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        tools = [(tool.name, tool.description, tool.parameters) for tool in sample.tools]
        # As one text, so that the name of a field labels its value.
        whole = Unescaped(dumps([sample.messages, tools, sample.answers, sample.meta]))
        found = [each for each in whole.find() if each.kind in self.kinds]
        if not found:
            return sample
        stand_ins = _StandIns(found, whole.text, context)
        notes = {f"a stand-in for each {NOUNS[each.kind]}" for each in found}
        changed: Sample = _rewritten(sample, functools.cache(stand_ins.put_into), notes)
        return changed.noting(*notes)


class _StandIns:
    """One for each value of a sample, put wherever the value stands, even where nothing gives it away."""

    def __init__(self, found: list[Found], text: str, context: Context) -> None:
        fake = context.faker
        fake.seed_instance(context.rng.getrandbits(64))
        self._chosen: dict[tuple[Kind, str], str] = {}
        taken = set(re.findall(r"\w+@example\.\w+", text.lower()) if "@example." in text.lower() else ())
        phones = {digits_of(each.value) for each in found if each.kind == "phone"}
        self._short = {digits for digits in phones if len(digits) < _PHONE_DIGITS}
        for length in {min(len(digits), _PHONE_DIGITS) for digits in phones}:
            taken.update(digits_of(m[1]) for m in _last_digits(length).finditer(text))
        for kind, value in dict.fromkeys(map(self._identity, found)):
            candidates = (_made_up(kind, value, fake, attempt) for attempt in itertools.count())
            self._chosen[kind, value] = next(each for each in candidates if each not in taken)
            taken.add(self._chosen[kind, value])
        self._numbers = sorted({(k, len(value)) for k, value in self._chosen if k in ("phone", "card")})
        self._has_keys = any(kind == "key" for kind, _ in self._chosen)

    def put_into(self, text: str) -> str:
        view = Unescaped(text)
        return view.replaced(
            each._replace(value=_laid_out(stand_in, each))
            for each in self._candidates(view)
            if (stand_in := self._chosen.get(self._identity(each)))
        )

    def _identity(self, found: Found) -> tuple[Kind, str]:
        """What stays the same however a value is written."""
        if found.kind == "phone":
            endings = [digits_of(found.value)[-n:] for n in range(_LOCAL_DIGITS, _PHONE_DIGITS + 1)]
            return found.kind, next((each for each in endings if each in self._short), endings[-1])
        if found.kind == "card":
            return found.kind, digits_of(found.value)
        return found.kind, found.value.lower() if found.kind == "email" else "".join(found.value.split())

    def _candidates(self, view: Unescaped) -> Iterator[Found]:
        yield from view.find()
        for kind, length in self._numbers:
            yield from (Found(*m.span(1), kind, m[1]) for m in _last_digits(length).finditer(view.text))
        for words in _WORDS if self._has_keys else ():
            # Not a password such as "postgres", which is also a word.
            unusual = (m for m in words.finditer(view.text) if len(m[0]) >= (16 if m[0].isalpha() else 6))
            yield from (Found(*m.span(), "key", m[0]) for m in unusual)


def _last_digits(count: int) -> re.Pattern[str]:
    return re.compile(rf"(?=((?:{DIGIT_AND_GAP}){{{count - 1}}}+[0-9])(?![0-9]))")


def _made_up(kind: Kind, value: str, fake: "Faker", attempt: int) -> str:
    """Later attempts draw from more values, since a long list can use up the likely ones."""
    if kind == "email":
        return f"{fake.user_name()}{fake.numerify('#' * (attempt // 3))}@{fake.safe_domain_name()}"
    if kind == "phone":
        fixed = EXAMPLE_PHONE[: max(0, len(EXAMPLE_PHONE) - attempt // 20)]
        return fake.numerify((value[:-_LOCAL_DIGITS] + fixed).ljust(len(value), "#"))
    if kind == "card":
        fixed = EXAMPLE_CARD[: max(0, len(EXAMPLE_CARD) - attempt // 20)]
        body = fake.numerify((value[:2] + fixed).ljust(len(value) - 1, "#"))
        return next(body + check for check in "0123456789" if passes_luhn(body + check))
    prefix = vendor[0] if (vendor := re.match(r"[a-z]{2,6}[-_]", value)) else ""
    return fake.bothify(f"{prefix}{EXAMPLE_KEY}#?#?#?".ljust(min(len(value), 64), "?"))


def _laid_out(stand_in: str, found: Found) -> str:
    """A number keeps its spacing, and any digits before those that the stand-in replaces."""
    if found.kind not in ("phone", "card"):
        return stand_in
    digits = iter(digits_of(found.value)[: -len(stand_in)] + stand_in)
    return re.sub(r"[0-9]", lambda _: next(digits), found.value)


def _rewritten(value: Any, change: Callable[[str], str], notes: set[str]) -> Any:
    def each(child: Any) -> Any:
        return _rewritten(child, change, notes)

    if isinstance(value, str):
        return change(value)
    if type(value) in (int, float):
        text = change(repr(value))
        return text if EXAMPLE_KEY in text else type(value)(text)  # a password may be all digits
    if isinstance(value, list | tuple):
        return type(value)(map(each, value))
    if isinstance(value, dict):
        changed = {each(key): each(child) for key, child in value.items()}
        if len(changed) < len(value):
            notes.add("keys of an object merged, since they spelled one redacted value")
        return changed
    if isinstance(value, Record) and not isinstance(value, Origin):
        return value.replace(**{name: each(getattr(value, name)) for name in value.__struct_fields__})
    return value
