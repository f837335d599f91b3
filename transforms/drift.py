"""An interface that drifts: new names, and descriptions in a new voice."""

import random
import re
import string
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Literal, get_args

from msgspec import Meta

from ..core.jsontext import spaced
from ..core.records import ArgumentPath, Sample, Tool
from ..core.renaming import rename
from ..core.schema import renamable, type_names, walk
from .canonical import ready_for_new_names
from .requests import requests_of, unless_a_value_is_lost
from .step import Context, Step
from .words import abbreviated, as_sentence, as_words, mistyped, split_words, unused

NameStyle = Literal["case", "abbreviation", "version", "noise", "swap", "random"]
Voice = Literal["verbose", "formal", "casual", "marketing", "example"]

_CASES: tuple[Callable[[list[str]], str], ...] = (
    lambda words: "_".join(words),
    lambda words: "_".join(words).upper(),
    lambda words: "-".join(words),
    lambda words: "".join(map(str.capitalize, words)),
    lambda words: "".join([*words[:1], *map(str.capitalize, words[1:])]),
)
# None may hint at cost, speed or defects, which other perturbations test.
_VOICES: dict[Voice, str] = {
    "verbose": "This entry describes one of the operations that the assistant can carry out for the user. "
    "In full, its purpose is the following. {text} To use it, read the request with care, work out a value "
    "for each parameter that applies, and pass those values in the form that the schema sets out.",
    "formal": "Statement of function: {text} Invocations shall conform to the accompanying schema.",
    "casual": "OK, so here's what this one's for: {text} Just hand it what it needs and you're set.",
    "marketing": "Meet the helper you'll wonder how you lived without! {text} Try it today!",
    "example": "{text} For example, its arguments might look like this: {example}",
}
_SPELLED = re.compile(r"""(?<!\w)(?:\w+(?=\s*=|["'`]|:)|\w+_\w+)""")
_PLACEHOLDERS = {"integer": 0, "number": 0.0, "boolean": False, "array": [], "object": {}}


class Rename(Step, frozen=True):
    """Give tools, arguments or both new names in one style."""

    style: Annotated[NameStyle, Meta(description="How names change.")]
    tools: Annotated[bool, Meta(description="Rename tools.")] = True
    arguments: Annotated[bool, Meta(description="Rename arguments.")] = True

    def __post_init__(self) -> None:
        if not (self.tools or self.arguments):
            raise ValueError("with both `tools` and `arguments` false, there is nothing to rename")

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        draw = self._convention(sample, context.rng)
        old = list(dict.fromkeys(tool.name for tool in sample.tools))
        names = self._renamed(old, draw, context.rng, sample.undeclared_names()) if self.tools else {}
        # After "a=1, b=2", swapping `a` and `b` would change the right answer.
        spelled = set(_SPELLED.findall(requests_of(sample))) if self.style == "swap" else set()
        labels = [
            self._arguments(tool, draw, context.rng, spelled) if self.arguments else {}
            for tool in sample.tools
        ]
        if not (names or any(labels)):
            return None
        if self.style in ("swap", "random"):  # these leave nothing of a name's meaning
            sample = sample.replace(tools=tuple(map(_self_explanatory, sample.tools, labels)))
        renamed = rename(sample, [names.get(tool.name, tool.name) for tool in sample.tools], labels)
        return unless_a_value_is_lost(sample, renamed)

    def _convention(self, sample: Sample, rng: random.Random) -> Callable[[str], str]:
        """One case or version serves the whole sample, as it would in a real catalog."""
        if self.style == "case":
            names = [tool.name for tool in sample.tools if self.tools]
            names = names or [path[-1] for tool in sample.tools for path in renamable(tool.parameters)]
            others = [case for case in _CASES if any(case(split_words(name)) != name for name in names)]
            case = rng.choice(others or _CASES)
            return lambda name: case(split_words(name)) or name
        version = rng.randint(2, 9)
        conventions: dict[NameStyle, Callable[[str], str]] = {
            "abbreviation": lambda name: abbreviated("_".join(split_words(name)) or name),
            "version": lambda name: f"{name}_v{version}",
            "noise": lambda name: mistyped(name, rng),
            "random": lambda _: "".join(rng.choices(string.ascii_letters, k=rng.randint(5, 12))),
        }
        return conventions.get(self.style, str)

    def _renamed(
        self,
        names: Sequence[str],
        draw: Callable[[str], str],
        rng: random.Random,
        taken: Collection[str] = (),
    ) -> dict[str, str]:
        """The names of one list that change. They stay distinct."""
        if self.style == "swap":  # in one cycle, so that none keeps its own
            cycle = rng.sample(names, len(names))
            renamed = dict(zip(cycle, cycle[1:] + cycle[:1], strict=True))
        else:
            renamed, used = {}, {*names, *taken}
            for name in names:
                renamed[name] = name if (new := draw(name)) == name else unused(new, used)
                used.add(renamed[name])
        return {old: new for old, new in renamed.items() if old != new}

    def _arguments(
        self, tool: Tool, draw: Callable[[str], str], rng: random.Random, kept: Collection[str]
    ) -> dict[ArgumentPath, str]:
        objects: dict[ArgumentPath, list[str]] = {}
        for path in (path for path in renamable(tool.parameters) if path[-1] not in kept):
            objects.setdefault(path[:-1], []).append(path[-1])
        return {
            (*parent, old): new
            for parent, keys in objects.items()
            for old, new in self._renamed(keys, draw, rng).items()
        }


def _self_explanatory(tool: Tool, renamed: Collection[ArgumentPath]) -> Tool:
    # A name that stands in `required` alone gets no schema, which the other side would lack.
    with_schemas = [path for _, path in walk(tool.parameters) if path and path in renamed]
    return ready_for_new_names(tool, with_schemas, set(), describe=True)


class RestyleDescriptions(Step, frozen=True):
    """Wrap each tool's description in another voice, as SchemaShield does (arXiv 2610.23342)."""

    style: Annotated[Voice | Literal["mixed"], Meta(description="`mixed` draws one for each tool.")] = "mixed"

    def apply(self, sample: Sample, context: Context) -> Sample | None:
        def restyled(tool: Tool) -> Tool:
            voice = context.rng.choice(get_args(Voice)) if self.style == "mixed" else self.style
            text = as_sentence(tool.description.strip() or as_words(tool.origin.name or tool.name))
            return tool.replace(description=_VOICES[voice].format(text=text, example=_example(tool)))

        return sample.replace(tools=tuple(map(restyled, sample.tools))) if sample.tools else None


def _example(tool: Tool) -> str:
    """From the schema alone: the reference's values would give the answer away."""
    properties = tool.parameters.get("properties", {})
    example = {}
    for key in tool.parameters.get("required") or properties:
        kinds = type_names(properties[key]) if isinstance(properties.get(key), dict) else []
        example[key] = _PLACEHOLDERS.get(kinds[0], "...") if kinds else "..."
    return spaced(example)
