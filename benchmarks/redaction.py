"""How many generated phone and card numbers `redact` finds, and what it finds in files of your choice.

python benchmarks/redaction.py [--count 100] [--seed 1] [FILE ...]
"""

import argparse
import random
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import phonenumbers
from faker import Faker
from faker.config import AVAILABLE_LOCALES

from cipr.support.tables import markdown_table
from cipr.transforms.sensitive import Unescaped

# Model-written. The last of each gives no sign of what the value is.
PHONE_TEXTS = ('{{"phone": "{}"}}', "You can call me on {} after five.", "Please note {} for later.")
CARD_TEXTS = ('{{"card_number": "{}"}}', "Please charge {} for it.", "Please note {} for later.")
OTHER_TEXTS = ('{{"id": "{}"}}', "Please note {} for later.")
OTHERS = ("iso8601", "date", "unix_time", "ipv4", "uuid4", "latitude", "pricetag", "zipcode_plus4", "ssn")
OTHERS += ("isbn10", "isbn13", "ean13", "aba", "iban")


def faker_phones(seed: int, count: int) -> dict[str, list[str]]:
    """Of each locale that has formats of its own. Many such numbers do not exist."""
    phones = {}
    for locale in AVAILABLE_LOCALES:
        with warnings.catch_warnings(action="ignore"):
            fake = Faker(locale)
        fake.seed_instance(seed)
        if hasattr(fake, "phone_number") and fake.phone_number.__self__.__module__.endswith(locale):
            phones[locale] = [fake.phone_number() for _ in range(count)]
    return phones


def real_phones(seed: int, style: int) -> Iterator[str]:
    """Each region's example of a fixed and of a mobile number, with other last digits."""
    rng = random.Random(seed)
    for region in sorted(phonenumbers.SUPPORTED_REGIONS):
        for kind in (phonenumbers.PhoneNumberType.FIXED_LINE, phonenumbers.PhoneNumberType.MOBILE):
            if number := phonenumbers.example_number_for_type(region, kind):
                number.national_number = (number.national_number or 0) // 10**4 * 10**4 + rng.randrange(10**4)
                if phonenumbers.is_valid_number(number):
                    yield phonenumbers.format_number(number, style)


def share_found(values: list[str], text: str) -> str:
    """A value counts if one find covers all of its digits, less any extension."""

    def is_found(value: str) -> bool:
        digits = re.sub(r"\D", "", re.split("[xe]", value)[0])
        return any(digits in re.sub(r"\D", "", each.value) for each in Unescaped(text.format(value)).find())

    return f"{sum(map(is_found, values)) / len(values):.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument(
        "--count", type=int, default=100, help="values of each locale; ten times as many cards"
    )
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    by_locale, styles = faker_phones(options.seed, options.count), phonenumbers.PhoneNumberFormat
    phones = {f"Faker, {len(by_locale)} locales": [value for own in by_locale.values() for value in own]}
    phones |= {f"Faker, {name}": by_locale[name] for name in ("en_US", "en_GB", "de_DE", "fr_FR")}
    phones["every region, international"] = list(real_phones(options.seed, styles.INTERNATIONAL))
    phones["every region, national"] = list(real_phones(options.seed, styles.NATIONAL))
    fake = Faker()
    fake.seed_instance(options.seed)
    plain = [fake.credit_card_number() for _ in range(10 * options.count)]
    cards = {"Faker, plain": plain, "Faker, in fours": [" ".join(re.findall(".{1,4}", n)) for n in plain]}
    rows = [
        [f"{kind}: {name}", f"{len(values):,}", *(share_found(values, text) for text in texts)]
        for kind, sets, texts in (("Phones", phones, PHONE_TEXTS), ("Cards", cards, CARD_TEXTS))
        for name, values in sets.items()
    ]
    print(markdown_table(["Found", "Values", "In a named field", "In a request", "With no sign"], rows))

    rows = []
    for name in OTHERS:
        values = [str(getattr(fake, name)()) for _ in range(10 * options.count)]
        alarms = (sum(any(Unescaped(text.format(v)).find()) for v in values) for text in OTHER_TEXTS)
        rows.append([name, *(f"{n / len(values):.1%}" for n in alarms)])
    print(markdown_table(["False alarms", "In a field named id", "With no sign"], rows))

    seen = set()
    for path in options.files:
        view = Unescaped(path.read_text("utf-8", "replace"))
        for each in view.find():
            if (each.kind, each.value) not in seen:
                seen.add((each.kind, each.value))
                print(each.kind, path.name, repr(view.text[max(0, each.start - 50) : each.end + 10]))


if __name__ == "__main__":
    main()
