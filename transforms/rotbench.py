"""Replaying the noise that RoTBench (Ye et al., arXiv 2401.08326) publishes for each of its items."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ..core.jsontext import Json
from ..core.records import ArgumentPath, Call, Sample, Tool
from ..core.renaming import rename
from .step import Context, Step

META_KEY = "rotbench_noise"
Noise = Literal[
    "slight-tools",
    "slight-arguments",
    "medium-tools",
    "medium-arguments",
    "heavy-tools",
    "heavy-arguments",
    "union",
]


class ToolNoise(Struct, frozen=True, omit_defaults=True):
    position: int | None
    name: str
    renamed: dict[str, str] = {}  # arguments, by their clean names
    added: Json = {}  # the schemas of new required arguments
    values: Json = {}  # what their descriptions dictate

    def labels(self, tool: Tool) -> dict[ArgumentPath, str]:
        paths = tool.origin.arguments.items()
        return {path: self.renamed[key] for path, (key, *below) in paths if key in self.renamed and not below}

    def extend(self, tool: Tool) -> Tool:
        if not self.added:
            return tool
        properties = tool.parameters.get("properties", {}) | self.added
        required = [*tool.parameters.get("required", ()), *self.added]
        return tool.replace(parameters=tool.parameters | {"properties": properties, "required": required})


class RotbenchNoise(Step, frozen=True):
    """Apply one level of noise, which the `rotbench` source keeps in `meta`."""

    level: Annotated[Noise, Meta(description="Which noise to replay.")]

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        if self.level not in sample.meta.get(META_KEY, ()):
            return None
        listed = msgspec.convert(sample.meta[META_KEY][self.level], list[ToolNoise])
        noise = {change.position: change for change in listed}
        changes = [
            (tool.origin.role == "same" and noise.get(tool.origin.position)) or ToolNoise(None, tool.name)
            for tool in sample.tools
        ]
        labels = list(map(ToolNoise.labels, changes, sample.tools))
        sample = rename(sample, [change.name for change in changes], labels, mentions=())

        dictated = {change.position: change.values for change in listed}
        accepted = {target: {key: [v] for key, v in values.items()} for target, values in dictated.items()}
        answers = sample.answers and sample.answers.replace(
            alternatives=tuple(_given(accepted, calls) for calls in sample.answers.alternatives)
        )
        return sample.replace(
            tools=tuple(map(ToolNoise.extend, changes, sample.tools)),
            messages=tuple(
                message.replace(calls=_given(dictated, message.calls)) for message in sample.messages
            ),
            answers=answers,
        )


def _given(more: Mapping[int | None, Json], calls: tuple[Call, ...]) -> tuple[Call, ...]:
    return tuple(call.replace(arguments=call.arguments | more.get(call.target, {})) for call in calls)
