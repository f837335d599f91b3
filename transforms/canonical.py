"""The canonical interface: `function_01`, `arg_01`, and no trace of the old names."""

from collections import Counter
from typing import Literal

from msgspec import Struct

from ..core.jsontext import Json
from ..core.records import ArgumentPath, Sample
from ..core.renaming import PLACES, Place, rename
from ..core.schema import renamable
from .describing import ready_for_new_names
from .labels import ARGUMENT, TOOL, label


class Canonicalize(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Replace meaningful names with neutral labels. It involves no chance, so a server can repeat it."""

    arguments: bool = True
    mentions: tuple[Place, ...] = PLACES
    describe: bool = True
    same_name: Literal["distinct", "share"] = "distinct"

    def apply(self, sample: Sample) -> Sample:
        labels = [_argument_labels(tool.parameters) if self.arguments else {} for tool in sample.tools]
        notes: set[str] = set()
        tools = tuple(
            ready_for_new_names(tool, own, notes, self.describe)
            for tool, own in zip(sample.tools, labels, strict=True)
        )
        keys = [tool.name if self.same_name == "share" else index for index, tool in enumerate(tools)]
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys), 1)}
        names = [label(TOOL, numbers[key], len(numbers)) for key in keys]
        return rename(sample.replace(tools=tools), names, labels, self.mentions).noting(*notes)


def _argument_labels(schema: Json) -> dict[ArgumentPath, str]:
    paths = renamable(schema)
    totals = Counter(path[:-1] for path in paths)
    seen: Counter[ArgumentPath] = Counter()
    labels = {}
    for path in paths:
        seen[path[:-1]] += 1
        labels[path] = label(ARGUMENT, seen[path[:-1]], totals[path[:-1]])
    return labels
