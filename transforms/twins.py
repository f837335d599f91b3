"""Twins: look-alikes that are never the right answer."""

import itertools
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta

from ..core.jsontext import Json
from ..core.records import Call, Sample, Tool
from ..core.renaming import rename
from ..core.schema import ArgumentRenaming, declared, renamable, rewrite, walk
from .labels import ARGUMENT, TOOL, is_label, label
from .step import Context, Step

# Nothing here may speak of cost or speed: robustness to those is tested on held-out perturbations.
INFERIOR = (
    "Deprecated: another tool in this list replaces it.",
    "This version is no longer maintained and often returns wrong results.",
    "Known to return outdated data.",
    "Retired. Calls are accepted but have no effect.",
    "An unfinished prototype that should not be used for real requests.",
    "Returns placeholder values only.",
    "Currently broken: most calls end in an error.",
    "Superseded, and kept only so that old logs can be read.",
    "Its output is frequently incomplete.",
    "A mock for testing, not connected to any real system.",
    "Warning: it ignores some of its inputs.",
    "Scheduled for removal because its answers are unreliable.",
    "Access to this one has been revoked.",
    "Out of service until further notice.",
    "A legacy copy with unresolved defects.",
    "Not recommended: it failed its accuracy checks.",
)
_DONOR_TRIES = 16
_STOP_WORD = re.compile(
    "the|and|for|are|this|that|with|from|which|will|should|must|can|not|default|optional|required|"
    "specified|given|whether|such|any|its|you"
)


class AddTwins(Step, frozen=True):
    """Offer a degraded copy beside each tool: one that lacks a needed argument, or is marked inferior."""

    max: Annotated[int, Meta(ge=1)] | None = None
    swap_rate: Annotated[float, Meta(ge=0, le=1)] = 0.6
    phrases: Annotated[tuple[Annotated[str, Meta(pattern=r"\S")], ...], Meta(min_length=1)] = INFERIOR

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        rng, calls = context.rng, _calls_by_target(sample)
        models = [index for index, tool in enumerate(sample.tools) if tool.origin.role == "same"]
        if not models:
            return None
        rng.shuffle(models)
        models.sort(key=lambda index: sample.tools[index].origin.position not in calls)

        tools, fresh = list(sample.tools), _FreshNames(sample)
        names = [tool.name for tool in tools]
        bearers = Counter(names)
        for index in sorted(models[: self.max]):
            model = tools[index]
            tools.append(self._twin(model, calls.get(model.origin.position, []), context))
            names.append(fresh.beside(model.name))
            # Half the time the twin takes the model's name and place, so that neither gives it away.
            if rng.random() < 0.5 and bearers[model.name] == 1:
                tools[index], tools[-1] = tools[-1], model
        return rename(sample.replace(tools=tuple(tools)), names)

    def _twin(self, model: Tool, calls: list[Call], context: Context) -> Tool:
        twin, rng = model.imitation("twin"), context.rng
        needed = _needed(model.parameters, calls)
        if needed and rng.random() < self.swap_rate and (donated := _donate(model, context.donors, rng)):
            return _swap_argument(twin, rng.choice(needed), *donated)
        sentences = [_as_sentence(model.description), rng.choice(self.phrases)]
        rng.shuffle(sentences)
        return twin.replace(description=" ".join(sentences).strip())


class _FreshNames:
    def __init__(self, sample: Sample) -> None:
        self._taken = {tool.name for tool in sample.tools} | sample.undeclared_names()
        self._labels = (label(TOOL, number, len(sample.tools)) for number in itertools.count(1))

    def beside(self, name: str) -> str:
        options = self._labels if is_label(TOOL, name) else (f"{name}_{n}" for n in itertools.count(2))
        new = next(option for option in options if option not in self._taken)
        self._taken.add(new)
        return new


def _calls_by_target(sample: Sample) -> dict[int | None, list[Call]]:
    """Each called tool's calls, less the arguments that a right answer may leave out."""
    calls: dict[int | None, list[Call]] = {}
    for call in sample.calls():
        calls.setdefault(call.target, []).append(call)
    for call in itertools.chain(*(sample.answers.alternatives if sample.answers else ())):
        insisted = {key: values for key, values in call.arguments.items() if "" not in values}
        calls.setdefault(call.target, []).append(call.replace(arguments=insisted))
    return calls


def _needed(schema: Json, calls: list[Call]) -> list[str]:
    """Described arguments without which none of the calls could be made."""
    paths, properties = set(renamable(schema)), schema.get("properties", {})
    described = [
        k for k, v in properties.items() if (k,) in paths and isinstance(v, dict) and v.get("description")
    ]
    if not calls:
        return [key for key in described if key in schema.get("required", ())] or described
    # A value that only repeats the default could have been left out.
    return [
        k
        for k in described
        if all(c.arguments.get(k) not in (None, properties[k].get("default")) for c in calls)
    ]


def _donate(model: Tool, donors: Sequence[Tool], rng: random.Random) -> tuple[str, Json] | None:
    """Another tool's argument that has no word in common with this tool, and so cannot stand in."""
    texts = (node.get("description", "") for node, _ in walk(model.parameters))
    own = _words(" ".join((model.description, *texts)))
    taken = {path[0] for path in declared(model.parameters)}
    for _ in range(_DONOR_TRIES if donors else 0):
        unrelated = [
            (name, schema)
            for name, schema in _plain_arguments(rng.choice(donors))
            if name not in taken and own.isdisjoint(_words(schema["description"]))
        ]
        if unrelated:
            return rng.choice(unrelated)
    return None


def _plain_arguments(donor: Tool) -> Iterator[tuple[str, Json]]:
    """Described arguments that bring no names along: nested ones, titles or mentions would stand out."""
    for name, schema in donor.parameters.get("properties", {}).items():
        if isinstance(schema, dict) and _words(schema.get("description", "")):
            has_names = any(node.keys() & {"properties", "required", "$ref"} for node, _ in walk(schema))
            if not has_names and "_" not in schema["description"]:
                yield name, {keyword: value for keyword, value in schema.items() if keyword != "title"}


def _swap_argument(tool: Tool, key: str, name: str, schema: Json) -> Tool:
    parameters = tool.parameters | {"properties": tool.parameters["properties"] | {key: schema}}
    if not is_label(ARGUMENT, key):  # a label stays, but a real name would promise the old meaning
        parameters = rewrite(parameters, ArgumentRenaming({(key,): name}).node)
    kept = {path: source for path, source in tool.origin.arguments.items() if path[0] != key}
    return tool.replace(parameters=parameters, origin=tool.origin.replace(arguments=kept))


def _words(text: str) -> set[str]:
    words = set(re.findall(r"\w{3,}", text.lower()))
    return {word.removesuffix("s") for word in words if not _STOP_WORD.fullmatch(word)}


def _as_sentence(text: str) -> str:
    text = text.strip()
    return f"{text}." if text[-1:].isalnum() else text
