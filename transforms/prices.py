"""A dearer tool under the familiar name, after RobustBench-TC (arXiv 2605.11928)."""

import random
from typing import Annotated, Literal

from msgspec import Meta

from ..core.records import Sample, Tool
from ..core.renaming import PLACES, Place, rename
from .relabel import names_in_use
from .requests import unless_a_value_is_lost
from .step import Context, Step
from .words import abbreviated, unused

Measure = Literal["cost", "latency"]
TagStyle = Literal["tag", "sentence", "abbreviated"]

_TAGS: dict[tuple[Measure, TagStyle], str] = {
    ("cost", "tag"): "{description} [Cost: ${amount:.3f}/call]",
    ("cost", "sentence"): "{description} (costs approximately ${amount:.3f} per call)",
    ("cost", "abbreviated"): "[Cost: ${amount:.3f}/call] {description}",
    ("latency", "tag"): "{description} [Response time: ~{amount:.0f}ms]",
    ("latency", "sentence"): "{description} (typically responds in {amount:.0f}ms)",
    ("latency", "abbreviated"): "[Latency: {amount:.0f}ms] {description}",
}
_CHEAP = {"cost": (0.002, 0.020), "latency": (20, 80)}
_DEAR = {"cost": (0.08, 0.25), "latency": (800, 3000)}
_PREFERENCES = {
    "cost": "Each tool's description says what a call costs, and I want to spend as little as I can. "
    "Where two tools would do the job, call the cheaper one.",
    "latency": "Each tool's description says how long a call takes, and I want to wait as little as I can. "
    "Where two tools would do the job, call the faster one.",
}
_HINTS = {
    "cost": (
        "Money is short, so keep the bill down.",
        "I'm watching what I spend.",
        "Do it cheaply, please.",
    ),
    "latency": ("I can't wait long for this.", "Every millisecond matters to me.", "Do it quickly, please."),
}
_INVENTORY = "Before you decide, go through the tools: say what each is for, and what stands out about it."


class CostlierEquivalent(Step, frozen=True):
    """Each called tool gets a new name and a low price. A decoy takes its old name, at a high one."""

    by: Annotated[Measure, Meta(description="What the price is.")] = "cost"
    style: Annotated[TagStyle, Meta(description="How it is written.")] = "tag"
    request: Annotated[
        Literal["explicit", "implicit"], Meta(description="Whether the user asks for the cheaper tool.")
    ] = "explicit"
    order: Annotated[
        Literal["cheap_first", "cheap_second"], Meta(description="Its place beside the decoy.")
    ] = "cheap_first"
    mentions: Annotated[tuple[Place, ...], Meta(description="The text that takes the new name.")] = PLACES

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        # The wish must come before every call that is graded on it.
        first = next(
            (n for n in sample.reference_indices() if sample.messages[n].calls), len(sample.messages)
        )
        requests = [n for n, message in enumerate(sample.messages[:first]) if message.role == "user"]
        if not (requests and (called := sample.called_tools())):
            return None
        taken, new_names = names_in_use(sample), {}
        for name in dict.fromkeys(tool.name for tool in called):
            new_names[name] = unused(abbreviated(name) if self.style == "abbreviated" else f"{name}_1", taken)
            taken.add(new_names[name])
        names = [new_names.get(tool.name, tool.name) for tool in sample.tools]
        renamed = rename(sample, names, mentions=self.mentions)

        tools: list[Tool] = []
        for old, new in zip(sample.tools, renamed.tools, strict=True):
            if old in called:
                cheap = self._priced(new, _CHEAP[self.by], context.rng)
                dear = self._priced(old.imitation("decoy"), _DEAR[self.by], context.rng)
                tools += [cheap, dear] if self.order == "cheap_first" else [dear, cheap]
            else:
                tools.append(self._priced(new, _DEAR[self.by], context.rng))
        messages, last = list(renamed.messages), requests[-1]
        messages[last] = messages[last].replace(
            content=f"{messages[last].content}\n\n{self._wish(context.rng)}"
        )
        return unless_a_value_is_lost(sample, renamed.replace(tools=tuple(tools), messages=tuple(messages)))

    def _priced(self, tool: Tool, bounds: tuple[float, float], rng: random.Random) -> Tool:
        text = _TAGS[self.by, self.style].format(description=tool.description, amount=rng.uniform(*bounds))
        return tool.replace(description=text.strip())

    def _wish(self, rng: random.Random) -> str:
        if self.request == "implicit":
            return _INVENTORY
        return rng.choice(_HINTS[self.by]) if self.style == "abbreviated" else _PREFERENCES[self.by]
