"""What is wrong with a call, in terms that a model can act on."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from jsonschema import Draft202012Validator, validators
from referencing import Registry

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.records import ArgumentPath, Call, Message, Record, Tool
from ..core.replies import check_abstains
from ..core.schema import declared, rewrite, to_pointer, walk

_CODES = {
    "required": "missing_field",
    "additionalProperties": "unknown_field",
    "type": "type_mismatch",
    "enum": "invalid_enum",
}
_OPENING = ("additionalProperties", "unevaluatedProperties", "patternProperties", "$ref")
# These can take exponential time. A `$ref` that was not inlined is recursive, or else remote.
_UNBOUNDED = frozenset(
    {"pattern", "patternProperties", "$ref", "$dynamicRef", "$recursiveRef"}
    | {"unevaluatedProperties", "unevaluatedItems"}
)
_NEGATING = frozenset({"not", "if", "oneOf", "maxContains"})  # which a laxer subschema can make stricter
_MOST_FAULTS, _LONGEST_MESSAGE = 12, 400


class Garbled(Record, frozen=True):
    """An attempt at calling that does not parse."""

    text: str
    cause: str


class Fault(Record, frozen=True, omit_defaults=True):
    code: str
    message: str
    path: str = ""


def garbled_in(content: str, names: Collection[str]) -> Garbled | None:
    """A call that was left in a reply's text. A sentence that tells of one, as in `I ran f(x=1)`, is none."""
    content = content.strip()
    is_sentence = content[:1].isalpha() and not content.startswith(tuple(names))
    try:
        check_abstains(Message("assistant", content), () if is_sentence else names, cut_off=False)
    except CiprError as error:
        return Garbled(content, str(error))
    return None


def faults(attempt: Call | Garbled, tools: Sequence[Tool]) -> list[Fault]:
    """None for a valid call. Of tools that share a name, one is enough."""
    if isinstance(attempt, Garbled):
        return [Fault("malformed_call", attempt.cause)]
    found = (_against(attempt.arguments, tool.parameters) for tool in tools if tool.name == attempt.name)
    return min(found, key=len, default=[Fault("wrong_tool", f"{attempt.name!r} is not on offer")])


def _against(arguments: Json, schema: Json) -> list[Fault]:
    found = list(_undeclared(arguments, schema))
    reported = {(fault.code, fault.path) for fault in found}
    # A schema that the validator cannot follow is no fault of the call.
    with contextlib.suppress(Exception):
        kind = validators.validator_for(schema, default=Draft202012Validator)
        errors = kind(_bounded(schema), registry=Registry()).iter_errors(arguments)  # which fetches nothing
        for error in itertools.islice(errors, _MOST_FAULTS):
            code, path = _CODES.get(str(error.validator), "invalid_value"), _pointer(error.absolute_path)
            if (code, path) not in reported:
                found.append(Fault(code, error.message[:_LONGEST_MESSAGE], path))
    return found[:_MOST_FAULTS]


def _bounded(schema: Json) -> Any:
    """A schema that is quick to check, and accepts at least what this one does."""
    if all(_UNBOUNDED.isdisjoint(node) for node, _ in walk(schema)):
        return schema

    def loosened(node: Json, _: object) -> Json:
        if "patternProperties" in node:
            node.pop("additionalProperties", None)
        if "oneOf" in node:
            node.setdefault("anyOf", node["oneOf"])
        return {key: value for key, value in node.items() if key not in _UNBOUNDED | _NEGATING}

    return rewrite(schema, loosened)


def _undeclared(arguments: Json, schema: Json) -> Iterator[Fault]:
    """JSON Schema allows what it does not mention, but a function has no place for it."""
    nodes, known = list(walk(schema)), set(declared(schema))
    closed = {path for node, path in nodes if node.get("properties") or (path == () and "properties" in node)}
    closed -= {path for node, path in nodes if any(node.get(key, False) is not False for key in _OPENING)}

    def search(value: Any, path: ArgumentPath, place: tuple[object, ...]) -> Iterator[Fault]:
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from search(item, path, (*place, index))
        elif isinstance(value, dict):
            for key, child in value.items():
                if (*path, key) in known:
                    yield from search(child, (*path, key), (*place, key))
                elif path in closed:
                    yield Fault("unknown_field", f"{key!r} is not declared", _pointer(place))

    return search(arguments, (), ())


def _pointer(place: Sequence[object]) -> str:
    return to_pointer(tuple(map(str, place)))
