"""Replaying the noise that RoTBench (Ye et al., arXiv 2401.08326) publishes for each of its items."""

from typing import Literal

import msgspec
from msgspec import Struct

from ..core.jsontext import Json
from ..core.records import Call, Sample, Tool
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
    position: int
    name: str
    renamed: dict[str, str] = {}  # arguments, by their clean names
    added: Json = {}  # the schemas of new required arguments
    values: Json = {}  # what their descriptions dictate


class RotbenchNoise(Step, frozen=True):
    """Apply one level of noise, which the `rotbench` source keeps in `meta`."""

    level: Noise

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        if self.level not in sample.meta.get(META_KEY, ()):
            return None
        listed = msgspec.convert(sample.meta[META_KEY][self.level], list[ToolNoise])
        noise: dict[int | None, ToolNoise] = {change.position: change for change in listed}

        def of(tool: Tool) -> ToolNoise:
            return (tool.origin.role == "same" and noise.get(tool.origin.position)) or ToolNoise(
                -1, tool.name
            )

        labels = [
            {
                path: new
                for path, source in t.origin.arguments.items()
                if (new := of(t).renamed.get(source[0]))
            }
            for t in sample.tools
        ]
        sample = rename(sample, [of(tool).name for tool in sample.tools], labels, mentions=())

        def with_added(tool: Tool) -> Tool:
            if not (added := of(tool).added):
                return tool
            schema = tool.parameters
            more = {
                "properties": schema["properties"] | added,
                "required": [*schema.get("required", ()), *added],
            }
            return tool.replace(parameters=schema | more)

        def with_values(calls: tuple[Call, ...], as_lists: bool = False) -> tuple[Call, ...]:
            def extended(call: Call) -> Call:
                values = noise[call.target].values if call.target in noise else {}
                return call.replace(
                    arguments=call.arguments | {k: [v] if as_lists else v for k, v in values.items()}
                )

            return tuple(map(extended, calls))

        answers = sample.answers and sample.answers.replace(
            alternatives=tuple(with_values(calls, as_lists=True) for calls in sample.answers.alternatives)
        )
        return sample.replace(
            tools=tuple(map(with_added, sample.tools)),
            messages=tuple(message.replace(calls=with_values(message.calls)) for message in sample.messages),
            answers=answers,
        )
