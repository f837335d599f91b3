"""Twins: look-alikes that are never the right answer."""

import itertools
import random
from typing import Annotated

from msgspec import Meta

from ..core.records import OMITTABLE, Sample, Tool
from ..core.renaming import rename
from .donation import Uses, swapped_alike, swapped_for_another_type
from .phrases import DAMNING, HARMLESS, INFERIOR, most_like
from .relabel import FreshNames
from .step import Context, Step, one_of, shuffled
from .topics import request_stems
from .words import as_sentence

_Rate = Annotated[float, Meta(ge=0, le=1)]
_Phrases = Annotated[tuple[Annotated[str, Meta(pattern=r"\S")], ...], Meta(min_length=1)]

_IDLE_REMARKS = 0.2  # the share of the tools in swapped couples that gain a harmless sentence


class AddTwins(Step, frozen=True):
    """Offer a degraded copy beside a tool: one that lacks a needed argument, or is marked inferior."""

    max: Annotated[Annotated[int, Meta(ge=1)] | None, Meta(description="The most twins, or `null`.")] = 2
    swap_rate: Annotated[_Rate, Meta(description="The chance of trying a swap, not a mark.")] = 0.6
    phrases: Annotated[_Phrases | None, Meta(description="Your own damning sentences.")] = None
    harmless_phrases: Annotated[_Phrases | None, Meta(description="Your own harmless ones.")] = None
    balanced: Annotated[bool, Meta(description="`false` makes the paper's twins.")] = True
    called_rate: Annotated[_Rate, Meta(description="How often the called tools get twins first.")] = 1.0
    uncalled_rate: Annotated[_Rate, Meta(description="How often uncalled tools get twins too.")] = 1.0

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        rng, uses, request = context.rng, _uses(sample), request_stems(sample)
        models = self._models(sample, uses, rng)
        if not models:
            return None
        namesakes: dict[str, list[int]] = {}
        for index in models:
            namesakes.setdefault(sample.tools[index].name, []).append(index)

        tools, fresh = list(sample.tools), FreshNames(sample)
        names = [tool.name for tool in tools]
        untwinned = {names[index] for index in set(range(len(tools))).difference(models)}
        for name, indices in namesakes.items():
            names += [fresh.beside(name)] * len(indices)
            # Half the time a twin takes its model's name and place, so that neither gives it away.
            trade_places = rng.random() < 0.5 and name not in untwinned
            for index in indices:
                model, twin = self._couple(
                    tools[index], uses.get(tools[index].origin.position), request, context
                )
                tools[index], last = (twin, model) if trade_places else (model, twin)
                tools.append(last)
        return rename(sample.replace(tools=tuple(tools)), names)

    def _models(self, sample: Sample, uses: dict[int | None, Uses], rng: random.Random) -> list[int]:
        """Were it only ever called tools that had a twin, having one would give them away."""
        origins = {n: t.origin for n, t in enumerate(sample.tools) if t.origin.role in ("same", "distractor")}
        order = shuffled(list(origins), rng)
        called = [index for index in order if origins[index].position in uses]
        uncalled = [index for index in order if origins[index].position not in uses]
        count = len(order) if rng.random() < self.uncalled_rate else len(called) or 1
        ranked = called + uncalled if rng.random() < self.called_rate or not uncalled else uncalled
        return sorted(ranked[:count][: self.max])

    def _couple(
        self, model: Tool, used: Uses | None, request: frozenset[str], context: Context
    ) -> tuple[Tool, Tool]:
        """The model as it is to be offered, and its twin. A distractor's is one more distractor."""
        twin, rng = model.imitation("twin") if model.origin.role == "same" else model, context.rng
        swaps, is_first = rng.random() < self.swap_rate, rng.random() < 0.5
        if not self.balanced:
            swapped = swapped_for_another_type(twin, used, context) if swaps else None
            return model, swapped or _remarked(twin, one_of(self.phrases or INFERIOR, rng), is_first)

        harmless = self.harmless_phrases or HARMLESS
        if swaps and (swapped := swapped_alike(twin, used, request, context)):
            # Praise falls on twins too, so that it is no reason to call a tool.
            model, twin = (
                _remarked(tool, one_of(harmless, rng), is_first) if rng.random() < _IDLE_REMARKS else tool
                for tool in (model, swapped)
            )
            return model, twin
        damning = one_of(self.phrases or DAMNING, rng)
        counterpart = one_of(most_like(damning, harmless), rng)
        return _remarked(model, counterpart, is_first), _remarked(twin, damning, is_first)


def _remarked(tool: Tool, phrase: str, is_first: bool) -> Tool:
    sentence = as_sentence(tool.description)
    return tool.replace(description=(f"{phrase} {sentence}" if is_first else f"{sentence} {phrase}").strip())


def _uses(sample: Sample) -> dict[int | None, Uses]:
    """For each called tool, the arguments that no right answer leaves out, and their values."""
    calls = [(call.target, {key: [v] for key, v in call.arguments.items()}) for call in sample.calls()]
    for call in itertools.chain(*(sample.answers.alternatives if sample.answers else ())):
        calls.append(
            (call.target, {key: values for key, values in call.arguments.items() if OMITTABLE not in values})
        )
    uses: dict[int | None, Uses] = {}
    for target, values in calls:
        if (earlier := uses.get(target)) is not None:
            values = {key: earlier[key] + values[key] for key in earlier if key in values}
        if target is not None:
            uses[target] = values
    return uses
