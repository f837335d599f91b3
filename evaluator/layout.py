"""Which perturbations make up each line of a table."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .requests import IN_DISTRIBUTION, ORIGINAL, Perturbation

Level = Literal["overview", "type", "order"]
LEVELS: dict[Level, str] = {"overview": "", "type": ", by type", "order": ", by the order of the tools"}
MEAN = "held-out mean"
TURNS = {True: "call", False: "no_call"}  # by whether a call is expected


class Line(NamedTuple):
    level: Level
    name: str
    parts: list[list[str]]  # the rows of a part are pooled, and the parts weigh the same
    order: str | None = None


def lines(perturbations: Sequence[Perturbation]) -> list[Line]:
    groups: dict[str | None, list[str]] = {}
    types: dict[str, list[str]] = {}
    for each in perturbations:
        groups.setdefault(each.group, []).append(each.name)
        types.setdefault(each.type, []).append(each.name)
    seen = groups.pop(None, None)
    unperturbed = sorted({ORIGINAL, *(each.baseline for each in perturbations)})
    return [
        *(Line("overview", name, [[name]]) for name in unperturbed),
        *([Line("overview", IN_DISTRIBUTION, [seen])] if seen else []),
        *(Line("overview", str(group), [names]) for group, names in groups.items()),
        *([Line("overview", MEAN, list(groups.values()))] if groups else []),
        *(Line("type", kind, [names]) for kind, names in types.items()),
        *(Line("order", each.type, [[each.name]], each.order) for each in perturbations if each.order),
    ]
