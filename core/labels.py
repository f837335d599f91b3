"""Neutral labels, which stand in for the names of tools and arguments."""

import functools
import re

TOOL, ARGUMENT = "function", "arg"


@functools.lru_cache(maxsize=2**14)
def label(stem: str, number: int, highest: int = 0) -> str:
    """Labels in one list are equally wide, so that none is a prefix of another."""
    return f"{stem}_{number:0{max(2, len(str(highest)))}d}"


@functools.lru_cache(maxsize=256)
def in_order(stem: str, count: int, first: int = 1) -> tuple[str, ...]:
    return tuple(label(stem, first + number, first + count - 1) for number in range(count))


@functools.lru_cache(maxsize=2**14)
def is_label(stem: str, name: str) -> bool:
    return bool(re.fullmatch(rf"{stem}_\d\d+", name))
