"""What hosted APIs refuse in a request, and the least change that has them take it.

An endpoint's own refusal sets each one off. A list of models would be out of date within weeks, and would
know nothing of gateways.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..core.jsontext import Json, without
from ..core.linking import as_sent
from ..core.protocols.chat_completions import api_names
from ..core.protocols.items import filled
from ..core.records import ArgumentPath, Sample, Tool
from ..core.renaming import rename
from ..core.schema import renamable, walk

T = TypeVar("T")

_UNWANTED = (
    "unsupported|not support|deprecated|unrecognized|unknown|unexpected|not permitted|extra_forbidden"
    "|may only|only 1"
)
_ACCEPTED_ARGUMENT = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# What Google documents for calls that its model did not write.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


@dataclass(frozen=True)
class Workaround(Generic[T]):
    refusal: str  # a pattern
    change: Callable[[T], T]
    note: str


def _unwanted(field: str) -> str:
    return rf"(?:{_UNWANTED}).{{0,60}}\b{field}\b|\b{field}\b.{{0,60}}(?:{_UNWANTED})"


def _leaving_out(field: str, refusal: str = "") -> Workaround[Json]:
    note = f"{field} was left out, as the endpoint refuses it"
    return Workaround(refusal or _unwanted(field), lambda body: without(body, field), note)


def _with_newer_limit(body: Json) -> Json:
    return {"max_completion_tokens" if key == "max_tokens" else key: value for key, value in body.items()}


def _without_reasoning(body: Json) -> Json:
    return body | {"messages": [without(message, "reasoning_content") for message in body["messages"]]}


def _with_signatures(body: Json) -> Json:
    messages = (
        m | {"tool_calls": [call | _UNSIGNED for call in m["tool_calls"]]} if "tool_calls" in m else m
        for m in body["messages"]
    )
    return body | {"messages": list(messages)}


def _loosened(body: Json, is_refused: Callable[[Json], bool] = lambda _: True) -> Json:
    """The tools whose schema `is_refused` are no longer strict."""
    tools = [
        tool | {"function": without(own, "strict")}
        if is_refused((own := tool["function"])["parameters"])
        else tool
        for tool in body.get("tools", ())
    ]
    return body | filled(tools=tools or None)


def _is_open(schema: Json) -> bool:
    """Whether some argument may be left out or added, as after many a step."""
    return any(
        node.get("additionalProperties") is not False or node["properties"].keys() - node.get("required", ())
        for node, _ in walk(schema)
        if "properties" in node
    )


def _renamed(sample: Sample, names: list[str], labels: list[dict[ArgumentPath, str]] | None = None) -> Sample:
    is_same = names == [tool.name for tool in sample.tools] and not any(labels or ())
    return sample if is_same else rename(sample, names, labels, mentions=())


def _unused(candidates: Iterable[str], taken: set[str]) -> str:
    taken.add(name := next(each for each in candidates if each not in taken))
    return name


def _with_distinct_names(sample: Sample) -> Sample:
    """All of the namesakes get a number, or the plain name would stand out."""
    names = [tool.name for tool in sample.tools]
    bearers, taken = Counter(names), set(names)
    numbered = [
        _unused((f"{name}_{n}" for n in itertools.count(1)), taken) if bearers[name] > 1 else name
        for name in names
    ]
    return _renamed(sample, numbered)


def _with_api_names(sample: Sample) -> Sample:
    sent = api_names(tool.name for tool in sample.tools)
    return _renamed(sample, [sent[tool.name] for tool in sample.tools])


def _with_letters_first(sample: Sample) -> Sample:
    names = [tool.name for tool in sample.tools]
    taken = set(names)
    new = {
        name: _unused(("_" * n + name for n in itertools.count(1)), taken)
        for name in names
        if re.match("[0-9-]", name)
    }
    return _renamed(sample, [new.get(name, name) for name in names])


def _with_plain_arguments(sample: Sample) -> Sample:
    def labels(tool: Tool) -> dict[ArgumentPath, str]:
        sent = api_names(key for key, *below in renamable(tool.parameters) if not below)
        return {(key,): name for key, name in sent.items() if not _ACCEPTED_ARGUMENT.fullmatch(key)}

    return _renamed(sample, [tool.name for tool in sample.tools], list(map(labels, sample.tools)))


_OF_NAMES: tuple[Workaround[Sample], ...] = (
    Workaround(
        r"\bduplicat|\bunique\b|same name",
        _with_distinct_names,
        "tools of one name were numbered, as the endpoint refuses namesakes",
    ),
    Workaround(
        r"\bname\b.{0,120}(match pattern|too long|must be a-z|regular expression)",
        _with_api_names,
        "tools with odd names were respelled, as the endpoint refuses them",
    ),
    Workaround(
        "must start with a letter",
        _with_letters_first,
        "names that begin with no letter got an underscore, as the endpoint refuses them",
    ),
    Workaround(
        "property keys should match",
        _with_plain_arguments,
        "arguments with odd names were respelled, as the endpoint refuses them",
    ),
)
_OF_FIELDS: tuple[Workaround[Json], ...] = (
    Workaround(_unwanted("max_tokens"), _with_newer_limit, "max_tokens was sent as max_completion_tokens"),
    Workaround(
        _unwanted("temperature"),
        lambda body: without(body, "temperature"),
        "temperature was left out, as the endpoint refuses it, so a rerun may answer differently",
    ),
    _leaving_out("tool_choice", refusal="tool_choice"),
    _leaving_out("parallel_tool_calls"),
    _leaving_out("chat_template_kwargs"),
    Workaround(_unwanted("strict"), _loosened, "strict was left out, as the endpoint refuses it"),
    Workaround(
        "is required to be supplied and to be|additionalProperties.{0,40}false",
        lambda body: _loosened(body, _is_open),
        "strict was left out of tools with optional arguments, as the endpoint refuses those",
    ),
    Workaround(
        _unwanted("reasoning_content"),
        _without_reasoning,
        "earlier turns' reasoning was left out, as the endpoint refuses it",
    ),
    Workaround(
        "missing a thought.signature",
        _with_signatures,
        "earlier calls were marked as unsigned, as the endpoint wants signatures",
    ),
)


class Workarounds:
    """Those in use for one request. `notes` tells of the ones that have changed it."""

    def __init__(self, chosen: Collection[Workaround[Any]]) -> None:
        self.chosen = set(chosen)
        self.notes: list[str] = []

    def add_for(self, refusal: str) -> bool:
        """Returns whether there is anything new to try."""
        every: list[Workaround[Any]] = [*_OF_NAMES, *_OF_FIELDS]
        new = {each for each in every if re.search(each.refusal, refusal, re.IGNORECASE)} - self.chosen
        self.chosen |= new
        return bool(new)

    def sample(self, sample: Sample) -> Sample:
        """If it is changed, its tools' origins lead back to the names that it had."""
        if self.chosen.isdisjoint(_OF_NAMES):
            return sample
        changed = self._applied(_OF_NAMES, sent := as_sent(sample))
        return sample if changed is sent else changed

    def body(self, body: Json) -> Json:
        return self._applied(_OF_FIELDS, body)

    def _applied(self, workarounds: Iterable[Workaround[T]], value: T) -> T:
        for each in workarounds:
            if each in self.chosen and (changed := each.change(value)) != value:
                value = changed
                if each.note not in self.notes:
                    self.notes.append(each.note)
        return value
