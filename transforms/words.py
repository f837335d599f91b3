"""Small operations on names and sentences."""

import random
import re
from collections.abc import Collection

_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_KEYBOARD_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {
    key: row[max(n - 1, 0) : n + 2].replace(key, "") for row in _KEYBOARD_ROWS for n, key in enumerate(row)
}


def split_words(text: str) -> list[str]:
    """In lower case, split at punctuation and in camel case."""
    return [word.lower() for word in _WORD_BREAK.split(text) if word]


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def as_words(name: str) -> str:
    return " ".join(split_words(name)) or name


def as_sentence(text: str) -> str:
    text = text.strip()
    return f"{text}." if text[-1:].isalnum() else text


def name_parts(name: str) -> list[str]:
    return [part for part in re.split(r"[._]", name) if part] or [name]


def abbreviated(name: str) -> str:
    return "_".join(part[:3] for part in name_parts(name))


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_x"
    return name


def mistyped(word: str, rng: random.Random) -> str:
    """An inner character is swapped with the next, missed for a neighbouring key, dropped or doubled."""
    if len(word) < 3:
        return word + word[-1:]
    at = rng.randrange(1, len(word) - 1)
    head, key, tail = word[:at], word[at], word[at + 1 :]
    neighbour = rng.choice(_NEIGHBOURS.get(key.lower(), key))
    slips = (
        head + tail[0] + key + tail[1:],
        head + (neighbour.upper() if key.isupper() else neighbour) + tail,
        head + tail,
        head + key * 2 + tail,
    )
    return rng.choice([slip for slip in slips if slip != word])
