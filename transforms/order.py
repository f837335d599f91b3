"""Changing the order in which tools and arguments are declared."""

from ..core.jsontext import Json
from ..core.records import ArgumentPath, Sample
from ..core.schema import rewrite
from .step import Context, Step


class ShuffleTools(Step, frozen=True):
    """Offer the tools in a random order."""

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        if not sample.tools:
            return None
        return sample.replace(tools=tuple(context.rng.sample(sample.tools, len(sample.tools))))


class ShuffleArguments(Step, frozen=True):
    """Declare each object's arguments in a random order. Calls keep theirs."""

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        def shuffle(node: Json, _: ArgumentPath | None) -> Json:
            if properties := node.get("properties"):
                node["properties"] = dict(context.rng.sample(list(properties.items()), len(properties)))
            if required := node.get("required"):
                node["required"] = context.rng.sample(required, len(required))
            return node

        if not sample.tools:
            return None
        tools = (tool.replace(parameters=rewrite(tool.parameters, shuffle)) for tool in sample.tools)
        return sample.replace(tools=tuple(tools))
