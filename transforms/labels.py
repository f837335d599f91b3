"""Neutral labels, and drawing fresh ones."""

import itertools
import random
import re
from collections.abc import Collection, Iterable

from ..core.records import Sample
from ..core.renaming import rename
from ..core.schema import renamable
from .step import Context, Step

TOOL, ARGUMENT = "function", "arg"


def label(stem: str, number: int, highest: int = 0) -> str:
    """Labels in one list are equally wide, so that none is a prefix of another."""
    return f"{stem}_{number:0{max(2, len(str(highest)))}d}"


def is_label(stem: str, name: str) -> bool:
    return bool(re.fullmatch(rf"{stem}_\d\d+", name))


class FreshNames:
    """Unused names for added tools: labels beside labels, and numbered names beside real ones."""

    def __init__(self, sample: Sample) -> None:
        self._taken = {tool.name for tool in sample.tools} | sample.undeclared_names()
        self._labels = (label(TOOL, number, len(sample.tools)) for number in itertools.count(1))

    def beside(self, name: str) -> str:
        options = self._labels if is_label(TOOL, name) else (f"{name}_{n}" for n in itertools.count(2))
        new = next(option for option in options if option not in self._taken)
        self._taken.add(new)
        return new


def _draw(stem: str, names: Iterable[str], rng: random.Random, taken: Collection[str] = ()) -> dict[str, str]:
    names = list(dict.fromkeys(names))
    needed = len(names) + len(taken)
    size = 10 ** max(2, len(str(needed - 1)))
    drawn = (label(stem, number, size - 1) for number in rng.sample(range(size), needed))
    return dict(zip(names, (new for new in drawn if new not in taken), strict=False))


class Relabel(Step, frozen=True):
    """Give every tool a fresh random label."""

    arguments: bool = False

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        if not sample.tools:
            return None
        labels = _draw(TOOL, (tool.name for tool in sample.tools), context.rng, sample.undeclared_names())
        names = [labels[tool.name] for tool in sample.tools]
        if not self.arguments:
            return rename(sample, names)
        # One map serves all tools, so a twin keeps its model's labels and mentions stay unambiguous.
        paths = [renamable(tool.parameters) for tool in sample.tools]
        keys = _draw(ARGUMENT, (path[-1] for own in paths for path in own), context.rng)
        return rename(sample, names, [{path: keys[path[-1]] for path in own} for own in paths])
