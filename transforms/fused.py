"""Canonicalizing and the training perturbation, done in one pass over JSON text.

The steps define the result. This makes the same draws in the same order and writes the same bytes, as tests
check, in half the time: no sample is rebuilt between steps, and no argument is encoded twice. It takes only
samples whose text mentions no tool, and leaves the rest to the steps.
"""

from collections.abc import Sequence
from json.encoder import encode_basestring as quoted
from typing import Any

from ..core.chat import write_messages
from ..core.jsontext import Json, dumps
from ..core.labels import TOOL, in_order
from ..core.mentions import may_mention, replace_mentions
from ..core.records import Sample
from .canonical import Canonicalize
from .chance import shuffled
from .describing import with_a_description
from .donation import Uses, choose_swap
from .labels import Relabel, draw_labels
from .order import ShuffleArguments, ShuffleTools
from .stencils import Stencil, stencil_of
from .step import Context, Step
from .twins import AddTwins, add_use

_STEM = f"{TOOL}_"
_OPEN = '{"type":"function","function":{"name":"'
_MOST_TOOLS = 48  # each schema is searched for every name
_AFTER_TWINS = (Relabel(), ShuffleTools(), ShuffleArguments())


def fusible(steps: Sequence[Step], options: Canonicalize | None) -> AddTwins | None:
    """The first of `steps`, if they can be fused."""
    twins = steps[0] if steps and type(steps[0]) is AddTwins and tuple(steps[1:]) == _AFTER_TWINS else None
    is_usual = twins and not twins.max and _STEM not in "".join(twins.phrases)
    return twins if is_usual and options and options.arguments else None


def fuse(sample: Sample, options: Canonicalize) -> "Fused | None":
    """None where the steps are needed."""
    names, notes = {tool.name for tool in sample.tools}, set(sample.notes)
    if not 0 < len(sample.tools) == len(names) <= _MOST_TOOLS or sample.answers:
        return None
    texts, stencils = [], []
    for position, tool in enumerate(sample.tools):
        schema, origin = tool.parameters, tool.origin
        stencil = stencil_of(schema, tool.name if "title" in schema else "", origin.arguments, options)
        if not stencil or origin.position != position or stencil.may_mention(names):
            return None
        stencils.append(stencil)
        texts.append((with_a_description(tool, notes) if options.describe else tool).description)
        if stencil.notes:
            notes |= stencil.notes
    for message in sample.messages:
        if message.reasoning or (message.name and message.role == "tool"):
            return None
        for call in message.calls:
            if call.target is None:
                return None
        texts.append(message.content)
    if _STEM in (text := "\n".join(texts)) or may_mention(text, names):
        return None
    return Fused(sample, texts, stencils, notes)


class Fused:
    """One sample's canonical side, from which rows are drawn."""

    def __init__(
        self, sample: Sample, descriptions: list[str], stencils: list[Stencil], notes: set[str]
    ) -> None:
        self.notes, labels, tools = notes, in_order(TOOL, len(stencils)), []
        self._tools: list[tuple[int, str, str | None, str, str, Stencil]] = []
        for index, stencil in enumerate(stencils):
            description, label = descriptions[index], labels[index]
            if stencil.argument_names and stencil.argument_names.spelled_in(description):
                description = replace_mentions(description, stencil.argument_names)
            said = quoted(description)
            self._tools.append((index, label, sample.tools[index].origin.name, description, said, stencil))
            tools.append(f'{_OPEN}{label}","description":{said},"parameters":{stencil.encoded}}}}}')

        self._messages = write_messages(sample.messages)
        self._calls: list[tuple[Json, Any]] = []  # each as it is written, with the index of its tool
        self._uses: dict[int, Uses] = {}
        for number, message in enumerate(sample.messages):
            for place, call in enumerate(message.calls):
                function, target = self._messages[number]["tool_calls"][place]["function"], call.target or 0
                function["name"] = labels[target]
                function["arguments"] = arguments = stencils[target].renaming.value(call.arguments)
                self._calls.append((function, target))
                add_use(self._uses, target, {key: [value] for key, value in arguments.items()})
        self._canonical = dumps(self._messages), f"[{','.join(tools)}]", dumps(sample.meta)

    def row(self, twins: AddTwins, context: Context) -> Json:
        """What `Pair.to_row` would give."""
        rng, draw, count = context.rng, context.rng.random, len(self._tools)
        offered: list[Any] = [None] * (2 * count)
        for index, label, original, description, said, stencil in self._tools:
            place, other = (count + index, index) if draw() < 0.5 else (index, count + index)
            offered[place] = place, index, label, original, "same", said, stencil, None
            swap = None
            if draw() < twins.swap_rate:
                swap = choose_swap(stencil.slots, description, self._uses.get(index), context)
            marked = said if swap else quoted(twins.marked(description, rng))
            offered[other] = other, index, label, original, "twin", marked, stencil, swap

        labels, names, tools, alignment = draw_labels(TOOL, 2 * count, rng), [""] * count, [], []
        for place, index, label, original, role, said, stencil, swap in shuffled(offered, rng):
            name, (parameters, arguments) = labels[place], stencil.drawn(swap, rng)
            tools.append(f'{_OPEN}{name}","description":{said},"parameters":{parameters}}}}}')
            alignment.append(
                {
                    "original": original,
                    "canonical": label,
                    "perturbed": name,
                    "canonical_index": index,
                    "role": role,
                    "arguments": arguments,
                }
            )
            if role == "same":
                names[index] = name
        for function, index in self._calls:
            function["name"] = names[index]
        messages, canonical_tools, meta = self._canonical
        return {
            "messages": messages,
            "tools": canonical_tools,
            "answers": None,
            "perturbed_messages": dumps(self._messages),
            "perturbed_tools": f"[{','.join(tools)}]",
            "perturbed_answers": None,
            "alignment": alignment,
            "meta": meta,
        }
