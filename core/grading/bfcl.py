"""The Berkeley Function Calling Leaderboard's rules for the arguments of one call.

Its quirks are kept, so that scores compare with published ones.
"""

from collections.abc import Iterator
from typing import Any

from ..jsontext import Json
from ..records import OMITTABLE, Answers, Call
from .failures import Failure, Grade, argument_faults, value_fault
from .literals import read_literal

_TYPE_NAMES: dict[type, tuple[str, ...]] = {
    str: ("string", "String", "char", "any"),
    int: ("integer", "byte", "short", "long", "Bigint"),
    float: ("float", "double"),
    bool: ("boolean", "Boolean"),
    list: ("array", "tuple", "Array", "ArrayList", "Set", "Queue", "Stack"),
    dict: ("dict", "HashMap", "Hashtable"),
}
_TYPES = {name: kind for kind, names in _TYPE_NAMES.items() for name in names}
_IGNORED = str.maketrans("'", '"', " ,./-_*^")


def faults(answers: Answers, given: Json, expected: Call, schema: Json) -> Iterator[Grade]:
    accepted = expected.arguments
    needed = {*schema.get("required", ()), *(key for key in accepted if OMITTABLE not in accepted[key])}
    known = accepted.keys() & schema.get("properties", accepted).keys()
    yield from argument_faults(needed - given.keys(), given.keys() - known)

    types = next((call.arguments for call in answers.types if call.name == expected.name), {})
    for key in sorted(given.keys() & known):
        value, names = given[key], [str(name) for name in types.get(key, ())]
        if isinstance(value, str) and names:
            value = read_literal(value, answers.language, *names[:2])
        if answers.language != "python" and names[1:2] == ["any"]:
            names = names[:1]  # given as JSON, such items are not all text
        if failure := _failure(value, accepted[key], *map(_TYPES.get, names[:2])):
            yield value_fault(failure, key, given[key], accepted[key])


def normalised(value: Any) -> Any:
    """Text without case, spaces and some punctuation. Other values stay."""
    return value.translate(_IGNORED).lower() if isinstance(value, str) else value


def _failure(
    value: Any, accepted: list[Any], declared: type | None = None, items: type | None = None
) -> Failure | None:
    written = _type_of(accepted)
    declared = declared or written or type(value)
    if declared is float and type(value) is int and abs(value) < 2**1023:
        value = float(value)
    if type(value) not in (declared, written):
        return "wrong_type"
    if isinstance(value, list) and items and not any(_items_fit(value, one, items) for one in accepted):
        return "wrong_type"

    if written not in (None, declared):  # an answer of another type stands for a variable, and is exact
        is_right = value in accepted
    elif isinstance(value, dict):
        is_right = any(_object_fits(value, one) for one in accepted)
    elif isinstance(value, list):
        is_right = any(_list_fits(value, [] if one == OMITTABLE else one, items) for one in accepted)
    else:
        is_right = normalised(value) in map(normalised, accepted)
    return None if is_right else "wrong_value"


def _type_of(accepted: list[Any]) -> type | None:
    return next((type(value) for value in accepted if value != OMITTABLE), None)


def _items_fit(value: list[Any], accepted: Any, items: type) -> bool:
    return not isinstance(accepted, list) or all(type(item) in (items, _type_of(accepted)) for item in value)


def _list_fits(value: list[Any], accepted: Any, items: type | None) -> bool:
    if not isinstance(accepted, list) or len(value) != len(accepted):
        return False
    if items is dict:
        return all(map(_object_fits, value, accepted))
    return list(map(normalised, value)) == list(map(normalised, accepted))


def _object_fits(value: Any, accepted: Any) -> bool:
    """Only the first level of an object holds lists of accepted values."""
    if not (isinstance(value, dict) and isinstance(accepted, dict)):
        return False
    lists = {key: options if isinstance(options, list) else [options] for key, options in accepted.items()}
    return value.keys() <= lists.keys() and all(
        normalised(value[key]) in map(normalised, options) if key in value else OMITTABLE in options
        for key, options in lists.items()
    )
