"""Twins: look-alikes that are never the right answer."""

import itertools
import random
import re
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from ..core.jsontext import Json
from ..core.records import OMITTABLE, Sample, Sources, Tool
from ..core.renaming import ARGUMENT, is_label, rename
from ..core.schema import ArgumentRenaming, outline
from ..core.sharing import memoized, shared_like
from .donors import PROSE, Argument, DonorIndex, description_stems, of_the_same_kind, request_stems
from .phrases import DAMNING, HARMLESS, INFERIOR, inventions, most_like
from .relabel import FreshNames
from .step import Context, Step, one_of, shuffled
from .words import as_sentence, as_words, split_words, stems

_Rate = Annotated[float, Meta(ge=0, le=1)]
_Phrases = Annotated[tuple[Annotated[str, Meta(pattern=r"\S")], ...], Meta(min_length=1)]
Uses = dict[str, list[Any]]  # the values that a tool's calls give to each argument

_TRIES = 12
_FEWEST_OFFERS = 4  # fewer would recur so often that they could be learnt by heart
_CAMEL_CASE = re.compile("[a-z][A-Z]")
_BOUNDS = frozenset({"minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"})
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
        rng, uses = context.rng, _uses(sample)
        models = self._models(sample, uses, rng)
        if not models:
            return None
        namesakes: dict[str, list[int]] = {}
        for index in models:
            namesakes.setdefault(sample.tools[index].name, []).append(index)

        tools, fresh = list(sample.tools), FreshNames(sample)
        names = [tool.name for tool in tools]
        untwinned = {name for index, name in enumerate(names) if index not in models}
        for name, indices in namesakes.items():
            names += [fresh.beside(name)] * len(indices)
            # Half the time a twin takes its model's name and place, so that neither gives it away.
            trade_places = rng.random() < 0.5 and name not in untwinned
            for index in indices:
                used = uses.get(tools[index].origin.position)
                model, twin = self._couple(tools[index], used, sample, context)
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

    def _couple(self, model: Tool, used: Uses | None, sample: Sample, context: Context) -> tuple[Tool, Tool]:
        """The model as it is to be offered, and its twin. A distractor's is one more distractor."""
        twin, rng = model.imitation("twin") if model.origin.role == "same" else model, context.rng
        swaps, is_first = rng.random() < self.swap_rate, rng.random() < 0.5
        if not self.balanced:
            swapped = _swapped_for_another_type(twin, used, context) if swaps else None
            return model, swapped or _remarked(twin, one_of(self.phrases or INFERIOR, rng), is_first)

        harmless = self.harmless_phrases or HARMLESS
        if swaps and (swapped := _swapped_alike(twin, used, request_stems(sample), context)):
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


# Swaps: a twin is useless for the task once an argument that the task needs is replaced by another.


def _swapped_alike(tool: Tool, used: Uses | None, request: frozenset[str], context: Context) -> Tool | None:
    """The new argument has the old one's type, keywords and lengths, and is about something else."""
    if not (needed := _needed(tool, used)):
        return None
    swaps = _swaps(tool.parameters, tool.origin.name or "", tool.origin.arguments, context.index)
    said = request | stems(tool.description)
    for name in shuffled(needed, context.rng):
        old, avoided, offers = swaps.of(name)
        offers = [offer for offer in offers if said.isdisjoint(offer.stems)]
        if len(offers) >= _FEWEST_OFFERS:
            offer = one_of(offers, context.rng)
            new: tuple[str, Json] | None = offer.name, offer.schema
        else:
            new = _invented(old, [said, *avoided], swaps.separator, context.rng)
        if new and (twin := _swapped(tool, name, *_styled(*new, old, swaps.separator))):
            return twin
    return None


class _Swap(NamedTuple):
    old: Argument
    avoided: list[frozenset[str]]  # what the tool speaks of, and each kind of value that `old` names
    offers: list[Argument]  # which avoid all that


class _Swaps:
    """What may replace each argument of a tool, whatever the request."""

    def __init__(self, schema: Json, name: str, sources: Sources, index: DonorIndex) -> None:
        self._properties, self._sources, self._index = schema["properties"], sources, index
        self._said = _stems_in(schema, name, *[path[-1] for path in sources.values()])
        self._found: dict[str, _Swap] = {}
        names = " ".join(self._properties)
        self.separator = "" if _CAMEL_CASE.search(names) else "-" if "-" in names else "_"

    def of(self, name: str) -> _Swap:
        if name not in self._found:
            old = Argument(name, self._properties[name])
            # Other words alone prove little: "location" would do for "city", and anything for "the value".
            meaning = old.stems | stems(" ".join(self._sources.get((name,), ())))
            avoided = [self._said, *of_the_same_kind(meaning)]
            offers = [] if old.is_vague else self._index.arguments_like(old)
            for words in avoided:
                offers = [offer for offer in offers if words.isdisjoint(offer.stems)]
            self._found[name] = _Swap(old, avoided, offers)
        return self._found[name]


_swaps = memoized(_Swaps)


def _swapped_for_another_type(tool: Tool, used: Uses | None, context: Context) -> Tool | None:
    """The paper's swap: the new argument refuses the old one's values."""
    if not (needed := _needed(tool, used)):
        return None
    name, said = one_of(needed, context.rng), stems(tool.description) | _stems_in(tool.parameters)
    offers = context.index.arguments_refusing(Argument(name, tool.parameters["properties"][name]))
    for _ in range(_TRIES if offers else 0):
        new = one_of(offers, context.rng)
        is_useless = said.isdisjoint(new.stems) and new.refuses(used[name] if used else ())
        if is_useless and (twin := _swapped(tool, name, new.name, new.schema)):
            return twin
    return None


def _needed(tool: Tool, used: Uses | None) -> list[str]:
    """What the calls cannot do without. Of a tool that is not called, what it requires."""
    arguments, required = _swappable(tool.parameters).items(), tool.parameters.get("required")
    if used is None:
        return [name for name, schema in arguments if "type" in schema and (not required or name in required)]
    return [
        name
        for name, schema in arguments
        if name in used and not any(map((None, "", [], {}, schema.get("default")).__contains__, used[name]))
    ]


@memoized
def _swappable(schema: Json) -> dict[str, Json]:
    if not schema.keys().isdisjoint(("anyOf", "oneOf", "allOf", "if")) or () in outline(schema).fixed:
        return {}  # a branch may declare them again, or their names cannot change
    properties = schema.get("properties", {}).items()
    return {name: node for name, node in properties if isinstance(node, dict) and node.get("description")}


def _stems_in(schema: Json, *more: str) -> frozenset[str]:
    known = outline(schema)
    names = [path[-1] for path in known.paths]
    return description_stems(schema) | stems(" ".join({*known.values, *names, *more}))


def _swapped(tool: Tool, old: str, name: str, schema: Json) -> Tool | None:
    given = tool.parameters
    parameters = shared_like(given, given | {"properties": given["properties"] | {old: schema}})
    if not is_label(ARGUMENT, old):  # a label stays, but a real name would promise the old meaning
        if (name,) in outline(given).paths:
            return None
        parameters = ArgumentRenaming({(old,): name}).schema(parameters)
    kept = {path: source for path, source in tool.origin.arguments.items() if path[0] != old}
    return tool.replace(parameters=parameters, origin=tool.origin.replace(arguments=kept))


def _invented(
    old: Argument, avoided: list[frozenset[str]], separator: str, rng: random.Random
) -> tuple[str, Json] | None:
    """Only for a plain argument: an enum, a format or a default would still speak of the old meaning."""
    schema, text = old.schema, old.schema["description"]
    item = schema.get("items", schema)
    is_plain = isinstance(item, dict) and schema.keys() - _BOUNDS <= {"type", "items", *PROSE}
    if (
        not is_plain
        or (item is not schema and item.keys() != {"type"})
        or old.says_optional
        or not text.isascii()
    ):
        return None
    name_length, length = None if is_label(ARGUMENT, old.name) else len(old.name), len(text.removesuffix("."))
    drawn = inventions(str(item.get("type")), item is not schema, name_length, length, separator, rng)
    for words, meaning, padding in drawn:
        if all(map(stems(" ".join([*words, meaning])).isdisjoint, avoided)):
            return "_".join(words), schema | {"description": meaning + padding}
    return None


def _styled(name: str, schema: Json, old: Argument, separator: str) -> tuple[str, Json]:
    """The new name and schema, with the capitals, full stop and order of keywords that the old ones have."""

    def begun_like(model: str, text: str) -> str:
        return (text[:1].upper() if model[:1].isupper() else text[:1].lower()) + text[1:]

    words, model = split_words(name), old.schema["description"]
    name = begun_like(old.name, separator.join(words) if separator else "".join(map(str.capitalize, words)))
    text = begun_like(model, schema["description"].strip().removesuffix(".")) + "." * model.endswith(".")
    own = schema | {"description": text, "title": "title" in old.schema and as_words(name).title()}
    return name.upper() if old.name.isupper() else name, {keyword: own[keyword] for keyword in old.schema}
