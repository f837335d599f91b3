"""Having a model mend its invalid calls, after SchemaShield-Lite (arXiv 2610.23342).

A procedure does no I/O. It yields each further request and is sent the reply, so that the proxy and the
evaluation run the same one. It returns the turn's new calls, or None if the reply is to stay as it was.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import msgspec
from jsonschema import Draft202012Validator, validators
from referencing import Registry

from ..core.jsontext import Json, spaced
from ..core.records import ArgumentPath, Call, Message, Record, Tool
from ..core.replies import Attempt, ParsedReply, UnparsedCall
from ..core.schema import declared, rewrite, to_pointer, walk

_HANDOVER = Message("assistant", "I will call a tool.")  # many chat templates insist that roles alternate
_LONGEST_QUOTE = 4000


class Followup(Record, frozen=True):
    messages: tuple[Message, ...]  # to follow those of the request
    tools: Sequence[Tool]
    must_call: bool = False


# It is sent an empty reply for a request that failed.
Procedure = Generator[Followup, ParsedReply, list[Call] | None]


def repair(first: ParsedReply, tools: Sequence[Tool]) -> Procedure:
    """A choice of tool where one is needed, and then one request for all the invalid calls."""
    invalid = _invalid(first, tools)
    if not invalid:
        return None
    meant = {place: _names_in(attempt, tools) for place, attempt in invalid.items()}
    if nameless := [invalid[place] for place in meant if not meant[place]]:
        offered = ", ".join(dict.fromkeys(tool.name for tool in tools))
        reply = yield _followup(
            f"This names no tool that is on offer:\n{_quoted(nameless)}\n"
            f"Which of these is needed: {offered}? Answer with its name alone, or with: none",
            tools,
        )
        said: Sequence[Attempt] = reply.calls or [*reply.attempts, UnparsedCall(reply.content, "")]
        if not (chosen := {name for attempt in said for name in _names_in(attempt, tools)}):
            return None
        if len(chosen) > len(nameless) and not reply.calls:  # it has repeated the list
            return None
        meant = {place: names or chosen for place, names in meant.items()}

    kept = [tool for tool in tools if any(tool.name in names for names in meant.values())]
    reports = (
        f"Call: {_quoted([attempt])}\nErrors: {spaced(msgspec.to_builtins(validate(attempt, tools)))}"
        for attempt in invalid.values()
    )
    names = ", ".join(dict.fromkeys(tool.name for tool in kept))
    order = f"Call {names} again with the errors corrected. Keep what was right, and say nothing else."
    reply = yield _followup("\n".join(("That was not valid.", *reports, order)), kept, must_call=True)
    return _mended(first, meant, reply, kept)


def plain_retry(first: ParsedReply, tools: Sequence[Tool]) -> Procedure:
    """The control: on the same replies, one more try with no errors given and no tool ruled out."""
    invalid = _invalid(first, tools)
    if not invalid:
        return None
    reply = yield _followup(f"That was not valid.\nCall: {_quoted(invalid.values())}\nTry again.", tools)
    return _mended(first, {place: {tool.name for tool in tools} for place in invalid}, reply, tools)


def _invalid(first: ParsedReply, tools: Sequence[Tool]) -> dict[int, Attempt]:
    """By place. What the length limit cut off would only be cut off again."""
    if first.cut_off or not tools:
        return {}
    return {place: attempt for place, attempt in enumerate(first.attempts) if validate(attempt, tools)}


def _names_in(attempt: Attempt, tools: Sequence[Tool]) -> set[str]:
    names = {tool.name for tool in tools}
    if isinstance(attempt, Call):
        return names & {attempt.name}
    likely = (name for name in names if name in attempt.text)
    return {name for name in likely if re.search(rf"(?<![\w.]){re.escape(name)}(?!\.?\w)", attempt.text)}


def _followup(text: str, tools: Sequence[Tool], must_call: bool = False) -> Followup:
    return Followup((_HANDOVER, Message("user", text)), tools, must_call)


def _quoted(attempts: Collection[Attempt]) -> str:
    texts = (
        each.text
        if isinstance(each, UnparsedCall)
        else spaced({"name": each.name, "arguments": each.arguments})
        for each in attempts
    )
    return "\n".join(text[:_LONGEST_QUOTE] for text in texts)


def _mended(
    first: ParsedReply, meant: dict[int, set[str]], reply: ParsedReply, tools: Sequence[Tool]
) -> list[Call] | None:
    """Each invalid call gives its place to a valid one of a tool that it `meant`. All must, or none does."""
    calls = {n: call for n, call in enumerate(first.attempts) if n not in meant and isinstance(call, Call)}
    repeats = [(call.name, call.arguments) for call in calls.values()]
    new = [c for c in reply.calls if not validate(c, tools) and (c.name, c.arguments) not in repeats]
    for place in sorted(meant, key=lambda place: len(meant[place])):
        call = next((call for call in new if call.name in meant[place]), None)
        if call is None:
            return None
        new.remove(call)
        calls[place] = call
    # Text that does not parse may have held several calls.
    further = new if any(isinstance(attempt, UnparsedCall) for attempt in first.attempts) else []
    return [calls[place] for place in sorted(calls)] + further


# What is wrong with a call, in terms that a model can act on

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
_MAX_ISSUES, _LONGEST_MESSAGE = 12, 400


class ValidationIssue(Record, frozen=True, omit_defaults=True):
    code: str
    message: str
    path: str = ""


def validate(attempt: Attempt, tools: Sequence[Tool]) -> list[ValidationIssue]:
    """Empty for a valid call. Of tools that share a name, one is enough."""
    if isinstance(attempt, UnparsedCall):
        return [ValidationIssue("malformed_call", attempt.cause)]
    found = (_issues(attempt.arguments, tool.parameters) for tool in tools if tool.name == attempt.name)
    return min(found, key=len, default=[ValidationIssue("wrong_tool", f"{attempt.name!r} is not on offer")])


def _issues(arguments: Json, schema: Json) -> list[ValidationIssue]:
    found = list(_undeclared(arguments, schema))
    reported = {(issue.code, issue.path) for issue in found}
    # A schema that the validator cannot follow is no fault of the call.
    with contextlib.suppress(Exception):
        kind = validators.validator_for(schema, default=Draft202012Validator)
        errors = kind(_bounded(schema), registry=Registry()).iter_errors(arguments)  # which fetches nothing
        for error in itertools.islice(errors, _MAX_ISSUES):
            code, path = _CODES.get(str(error.validator), "invalid_value"), _pointer(error.absolute_path)
            if (code, path) not in reported:
                found.append(ValidationIssue(code, error.message[:_LONGEST_MESSAGE], path))
    return found[:_MAX_ISSUES]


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


def _undeclared(arguments: Json, schema: Json) -> Iterator[ValidationIssue]:
    """JSON Schema allows what it does not mention, but a function has no place for it."""
    nodes, known = list(walk(schema)), set(declared(schema))
    closed = {path for node, path in nodes if node.get("properties") or (path == () and "properties" in node)}
    closed -= {path for node, path in nodes if any(node.get(key, False) is not False for key in _OPENING)}

    def search(value: Any, path: ArgumentPath, place: tuple[object, ...]) -> Iterator[ValidationIssue]:
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from search(item, path, (*place, index))
        elif isinstance(value, dict):
            for key, child in value.items():
                if (*path, key) in known:
                    yield from search(child, (*path, key), (*place, key))
                elif path in closed:
                    yield ValidationIssue("unknown_field", f"{key!r} is not declared", _pointer(place))

    return search(arguments, (), ())


def _pointer(place: Sequence[object]) -> str:
    return to_pointer(tuple(map(str, place)))
