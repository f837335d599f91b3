"""The canonical interface: `function_01`, `arg_01`, and no trace of the old names."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from ..core.jsontext import Json
from ..core.labels import ARGUMENT, TOOL, in_order
from ..core.records import ArgumentPath, Sample
from ..core.renaming import PLACES, Place, rename
from ..core.schema import renamable
from ..core.sharing import remembered
from .describing import ready_schema, with_a_description


class Canonicalize(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Replace meaningful names with neutral labels. It involves no chance, so a server can repeat it."""

    arguments: bool = False
    mentions: tuple[Place, ...] = PLACES
    describe: bool = True
    same_name: Literal["distinct", "share"] = "distinct"

    def apply(self, sample: Sample) -> Sample:
        tools, labels = [], []
        notes: set[str] = set()
        for tool in sample.tools:
            name = tool.name if "title" in tool.parameters else ""  # only then can it matter
            parameters, own, found = prepared(tool.parameters, name, self.arguments, self.describe)
            notes |= found
            labels.append(own)
            tool = with_a_description(tool, notes) if self.describe else tool
            tools.append(tool.replace(parameters=parameters))
        if self.same_name == "share":
            keys = dict.fromkeys(tool.name for tool in tools)
            numbered = dict(zip(keys, in_order(TOOL, len(keys)), strict=True))
            names: Sequence[str] = [numbered[tool.name] for tool in tools]
        else:
            names = in_order(TOOL, len(tools))
        return rename(
            sample.replace(tools=tuple(tools), notes=sample.notes | notes), names, labels, self.mentions
        )


@remembered
def prepared(
    schema: Json, tool: str, arguments: bool, describe: bool
) -> tuple[Json, dict[ArgumentPath, str], set[str]]:
    """The schema that is to be renamed, its labels, and what had to change first."""
    labels, notes = _argument_labels(schema) if arguments else {}, set[str]()
    return ready_schema(schema, tool, labels, notes, describe), labels, notes


def _argument_labels(schema: Json) -> dict[ArgumentPath, str]:
    siblings: dict[ArgumentPath, list[ArgumentPath]] = {}
    for path in renamable(schema):
        siblings.setdefault(path[:-1], []).append(path)
    labels: dict[ArgumentPath, str] = {}
    for paths in siblings.values():
        labels.update(zip(paths, in_order(ARGUMENT, len(paths)), strict=True))
    return labels
