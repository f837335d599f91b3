"""Made-up strings, by their kind or by a regular expression."""

import datetime
import random
import re
import string
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from re import _parser  # type: ignore[attr-defined]  # the standard library has no public parser
from typing import Any

from faker import Faker

from ...support.config import read_yaml

DATA = Path(__file__).parent / "data"
MAX_LENGTH = 200
_FIRST_DAY = datetime.date(2026, 1, 1)  # faker's own dates depend on the clock
_ALPHABETS = (string.ascii_letters + string.digits, string.punctuation + " ")
_CATEGORIES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_CATEGORIES |= {f"NOT_{name}": escape.upper() for name, escape in _CATEGORIES.items()}


class SamplingError(Exception):
    """This try at a value failed. Another may succeed."""


class Fakes:
    """Addresses and numbers are from the ranges reserved for examples."""

    def __init__(self) -> None:
        self._faker = Faker("en_US", use_weighting=False)
        self._makers = _makers(self._faker)

    def value(self, kind: str, rng: random.Random) -> str:
        self._faker.random = rng  # type: ignore[attr-defined]  # its stubs lack the property
        return self._makers[kind]()


def _makers(fake: Faker) -> dict[str, Callable[[], str]]:
    def one_of(*options: str) -> str:
        return str(fake.random.choice(options))

    def date() -> str:
        return str(_FIRST_DAY + datetime.timedelta(days=fake.random.randrange(365)))

    def clock() -> str:
        return f"{fake.random.randint(8, 18):02d}:{one_of('00', '15', '30', '45')}"

    def a_year_on(kind: str) -> str:
        """For the end of a range, which must come after its start."""
        return make[kind]().replace(str(_FIRST_DAY.year), str(_FIRST_DAY.year + 1), 1)

    # Faker's towns, titles and sentences are not real ones, so those are listed.
    listed: dict[str, str] = read_yaml(DATA / "values.yaml")[0]
    make: dict[str, Callable[[], str]] = {
        **{kind: partial(one_of, *map(str.strip, values.split("|"))) for kind, values in listed.items()},
        "first_name": fake.first_name,
        "last_name": fake.last_name,
        "person": lambda: f"{fake.first_name()} {fake.last_name()}",
        "username": lambda: f"{fake.first_name()[0]}{fake.last_name()}".lower(),
        "company": lambda: f"{fake.last_name()} {one_of('Ltd', 'Group', 'Labs', 'Foods')}",
        "email": lambda: f"{fake.first_name().lower()}@{fake.safe_domain_name()}",
        "hostname": lambda: f"{make['part']()}.{fake.safe_domain_name()}",
        "url": lambda: f"https://{fake.safe_domain_name()}/{make['slug']()}",
        "ipv4": lambda: f"{one_of('192.0.2', '203.0.113')}.{fake.random.randint(1, 254)}",
        "ipv6": lambda: fake.hexify("2001:db8::a^^^"),
        "phone": lambda: fake.numerify(f"{one_of('202', '312', '415', '617')}-555-01##"),
        "street": lambda: f"{fake.random.randint(2, 240)} {fake.last_name()} Street",
        "color": fake.safe_color_name,
        "code": lambda: fake.bothify("??%###", letters="ABCDEFGHJKLMNPRSTUVWXYZ"),
        "flight": lambda: fake.numerify(f"{one_of('BA', 'LH', 'AF', 'UA', 'KL')}%##"),
        "digits": lambda: fake.numerify("%####"),
        "hash": lambda: fake.hexify("^" * 12),
        "uuid": lambda: str(uuid.UUID(int=fake.random.getrandbits(128), version=4)),
        "slug": lambda: f"{make['project']()}-{make['part']()}",
        "folder": lambda: f"projects/{make['slug']()}",
        "file": lambda: f"{make['part']()}/{make['file_name']()}",
        "version": lambda: fake.numerify("%.#.#"),
        "date": date,
        "day": lambda: f"{fake.month_name()} {fake.random.randint(1, 28)}",
        "clock": clock,
        "time": lambda: f"{clock()}:00Z",
        "timestamp": lambda: f"{date()}T{clock()}:00Z",
        "duration": lambda: fake.numerify("P%D"),
        "last_date": lambda: a_year_on("date"),
        "last_timestamp": lambda: a_year_on("timestamp"),
    }
    return make


def matching(pattern: str, rng: random.Random, at_least: int = 0) -> str:
    """A string that is likely to match. The caller checks that it does."""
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
                return rng.choice(_members(argument))
            case "BRANCH":
                return text(rng.choice(argument[1]))
            case "SUBPATTERN":
                return text(argument[-1])
            case "MAX_REPEAT" | "MIN_REPEAT":
                low, high, nodes = argument
                count = min(high, low + rng.randint(0, 5) + rng.choice((0, at_least)))
                return "".join(piece("SUBPATTERN", [nodes]) for _ in range(count))
        return ""  # anchors and look-arounds

    return text(_parser.parse(pattern))


def _members(items: list[tuple[Any, Any]]) -> list[str]:
    """The characters of a class: only its letters and digits, if it has any."""
    listed, is_negated = set[str](), False
    for operator, argument in items:
        match str(operator):
            case "NEGATE":
                is_negated = True
            case "LITERAL":
                listed.add(chr(argument))
            case "RANGE":
                listed.update(map(chr, range(argument[0], min(argument[1], 127) + 1)))
            case "CATEGORY":
                escape = _CATEGORIES[str(argument).removeprefix("CATEGORY_")]
                listed.update(re.findall(escape, string.printable))
    for alphabet in _ALPHABETS:
        if found := [character for character in alphabet if (character in listed) != is_negated]:
            return found
    raise SamplingError
