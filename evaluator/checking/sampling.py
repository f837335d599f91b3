"""What a check asks: under which interfaces, how many turns, and an even share of each tool's."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import TypeVar

from ...core.errors import CiprError, suggest
from ...core.jsontext import Json
from ...core.pairs import Pair
from ...core.records import Sample
from ...pipeline.suites import SUITES
from ...support.console import counted, logger
from ..cost import room, too_few
from ..requests import REVERSED, REVERSED_CANONICAL
from ..settings import Check
from .tasks import most_prompts

T = TypeVar("T")

ASKED, SPARE = "test", "spare"  # the splits. `improve` tries its rewrites on the second.
_UNPERTURBED = 2  # interfaces: with real names, and with canonical ones
_A_TOOL, _FEWEST, _MOST = 10, 100, 300  # turns, by default. With fewer, one tool cannot fail the gate.
_MOST_NAMED = 5


def perturbations(wanted: Iterable[str]) -> dict[str, Json]:
    """Names and order, each as it is and changed. Reversing swaps every pair, and gives all one prefix."""
    chosen: dict[str, Json] = {
        name: {"steps": ["reverse_tools"], "group": name, "canonicalize": name == REVERSED_CANONICAL}
        for name in (REVERSED, REVERSED_CANONICAL)
    }
    entries = [((suite, each.group, each.name), each) for suite, own in SUITES.items() for each in own]
    known = dict.fromkeys(label for labels, _ in entries for label in labels)
    for label in wanted:
        if label not in known:
            raise CiprError(f"there is no suite, group or perturbation {label!r}. {suggest(label, known)}")
        for name, group, step, options in (each for labels, each in entries if label in labels):
            chosen[name] = {"steps": [{step: options}], "group": group, "canonicalize": False}
    return chosen


def sample_size(settings: Check, tools: int, written: Iterable[str] = ()) -> int:
    """The turns that fit at worst. It ignores what is stored, so that the same flags give the same sample."""
    size, most = settings.limit or min(max(_A_TOOL * tools, _FEWEST), _MOST), room(settings)
    each = _UNPERTURBED + len(perturbations(settings.perturbation))

    def needed(turns: int) -> int:
        shares = even_shares(written if settings.writer or settings.requests else (), turns)
        return turns * each + sum(map(most_prompts, shares.values()))

    if not settings.limit and size < _A_TOOL * tools:
        logger.info(f"For the gate to catch any one tool that breaks, give --limit {_A_TOOL * tools}.")
    if most is None:
        return size
    for turns in range(min(size, most // each), 0, -1):
        if needed(turns) <= most:
            return turns
    raise too_few(settings, needed(1))


def spread(groups: Mapping[str, Iterable[T]]) -> Iterator[T]:
    """One of each group in turn, so that every beginning is as even as it can be."""
    left = [iter(groups[name]) for name in sorted(groups, key=drawn)]
    while left:
        going_on = []
        for group in left:
            for item in itertools.islice(group, 1):
                yield item
                going_on.append(group)
        left = going_on


def drawn(value: object) -> bytes:
    """To sort by, for an order that is random and the same in every run."""
    return hashlib.sha256(repr(value).encode()).digest()


def even_shares(tools: Iterable[str], size: int) -> Counter[str]:
    return Counter(itertools.islice(spread({name: itertools.repeat(name) for name in tools}), size))


def as_source(split: str, samples: Iterable[Sample]) -> Json:
    """Neighbours share their tools and system prompt where they can, which a server then reads only once."""
    rows = (Pair(sample, sample).to_row() | {"variant": 0} for sample in samples)
    return {"name": split, "split": split, "data": sorted(rows, key=itemgetter("tools", "messages"))}


def warn_untested(tools: set[str], why: str) -> None:
    if tools:
        names = ", ".join(sorted(tools)[:_MOST_NAMED]) + (", …" if len(tools) > _MOST_NAMED else "")
        logger.warning(f"no request tests {counted(len(tools), 'tool')} ({names}): {why}")
