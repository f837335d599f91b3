"""Made-up values by kind. Addresses and numbers are from the ranges reserved for examples."""

import datetime
import functools
import random
import uuid
from collections.abc import Callable
from pathlib import Path

from faker import Faker

from ...support.config import read_yaml

DATA = Path(__file__).parent / "data"
_FIRST_DAY = datetime.date(2026, 1, 1)  # faker's own dates depend on the clock


@functools.cache
def _pools() -> dict[str, list[str]]:
    """The kinds that are plain lists. Faker's towns, titles and sentences are not real ones."""
    listed: dict[str, str] = read_yaml(DATA / "values.yaml")[0]
    return {kind: [value.strip() for value in values.split("|")] for kind, values in listed.items()}


def _day(fake: Faker) -> datetime.date:
    return _FIRST_DAY + datetime.timedelta(days=fake.random.randrange(365))


def _a_year_on(maker: Callable[[Faker], str]) -> Callable[[Faker], str]:
    """For the end of a range, which must come after its start."""
    return lambda fake: maker(fake).replace(str(_FIRST_DAY.year), str(_FIRST_DAY.year + 1), 1)


def _clock(fake: Faker) -> str:
    return f"{fake.random.randint(8, 18):02d}:{fake.random.choice(('00', '15', '30', '45'))}"


def _slug(fake: Faker) -> str:
    return f"{fake.random.choice(_pools()['project'])}-{fake.random.choice(_pools()['part'])}"


_MAKERS: dict[str, Callable[[Faker], str]] = {
    "first_name": lambda fake: fake.first_name(),
    "last_name": lambda fake: fake.last_name(),
    "person": lambda fake: f"{fake.first_name()} {fake.last_name()}",
    "username": lambda fake: f"{fake.first_name()[0]}{fake.last_name()}".lower(),
    "company": lambda fake: f"{fake.last_name()} {fake.random.choice(('Ltd', 'Group', 'Labs', 'Foods'))}",
    "email": lambda fake: f"{fake.first_name().lower()}@{fake.safe_domain_name()}",
    "hostname": lambda fake: f"{fake.random.choice(_pools()['part'])}.{fake.safe_domain_name()}",
    "url": lambda fake: f"https://{fake.safe_domain_name()}/{_slug(fake)}",
    "ipv4": lambda fake: f"{fake.random.choice(('192.0.2', '203.0.113'))}.{fake.random.randint(1, 254)}",
    "ipv6": lambda fake: fake.hexify("2001:db8::a^^^"),
    "phone": lambda fake: fake.numerify(f"{fake.random.choice((202, 312, 415, 617))}-555-01##"),
    "street": lambda fake: f"{fake.random.randint(2, 240)} {fake.last_name()} Street",
    "color": lambda fake: fake.safe_color_name(),
    "code": lambda fake: fake.bothify("??%###", letters="ABCDEFGHJKLMNPRSTUVWXYZ"),
    "flight": lambda fake: fake.numerify(f"{fake.random.choice(('BA', 'LH', 'AF', 'UA', 'KL'))}%##"),
    "digits": lambda fake: fake.numerify("%####"),
    "hash": lambda fake: fake.hexify("^" * 12),
    "uuid": lambda fake: str(uuid.UUID(int=fake.random.getrandbits(128), version=4)),
    "slug": _slug,
    "folder": lambda fake: f"projects/{_slug(fake)}",
    "file": lambda fake: (
        f"{fake.random.choice(_pools()['part'])}/{fake.random.choice(_pools()['file_name'])}"
    ),
    "version": lambda fake: fake.numerify("%.#.#"),
    "date": lambda fake: _day(fake).isoformat(),
    "day": lambda fake: f"{fake.month_name()} {fake.random.randint(1, 28)}",
    "clock": _clock,
    "time": lambda fake: f"{_clock(fake)}:00Z",
    "timestamp": lambda fake: f"{_day(fake)}T{_clock(fake)}:00Z",
    "duration": lambda fake: fake.numerify("P%D"),
}
_MAKERS |= {f"last_{kind}": _a_year_on(_MAKERS[kind]) for kind in ("date", "timestamp")}


@functools.cache
def _faker() -> Faker:
    return Faker("en_US", use_weighting=False)


def fake_value(kind: str, rng: random.Random) -> str:
    if kind not in _MAKERS:
        return rng.choice(_pools()[kind])
    fake = _faker()
    fake.random = rng  # type: ignore[attr-defined]  # its stubs lack the property
    return _MAKERS[kind](fake)
