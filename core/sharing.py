"""Working on a schema once, however many samples offer it.

Inside `sharing()`, equal schemas are read as one `Shared` object, which remembers what is computed from it.
Anywhere else they are plain dicts, and the same functions simply compute.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from .jsontext import Json

_POOL_BYTES = 3 * 2**20  # of JSON. With all that is memoized, it takes some thirty times that.

P = ParamSpec("P")
T = TypeVar("T")


class Shared(dict[str, Any]):
    """A schema that never changes. Any copy of it is a plain dict, which remembers nothing."""

    __slots__ = ("memory", "outline")
    memory: dict[object, Any]
    outline: Any  # what `schema.outline` found, or None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def shared_like(model: Json, schema: Json, outline: object = None) -> Json:
    """A copy of `schema`, which is shared if the `model` that it comes from is. Its outline may be known."""
    if type(model) is not Shared:
        return schema.copy()
    made = Shared(schema)
    made.memory, made.outline = {}, outline
    return made


def shared(schema: Json) -> Json:
    return shared_like(Shared(), schema)


def memoized(compute: Callable[Concatenate[Json, P], T]) -> Callable[Concatenate[Json, P], T]:
    """For a pure function of a schema. Only the last result is kept, so memory is bounded by the schemas."""

    @functools.wraps(compute)
    def recall(schema: Json, *arguments: Any) -> Any:
        if type(schema) is not Shared:
            return compute(schema, *arguments)  # type: ignore[call-arg]
        last = schema.memory.get(compute)
        if last is None or last[0] != arguments:
            last = schema.memory[compute] = arguments, compute(schema, *arguments)  # type: ignore[call-arg]
        return last[1]

    return recall  # type: ignore[return-value]  # the arguments are positional


class Pool:
    def __init__(self) -> None:
        self._schemas: dict[bytes, tuple[Json, frozenset[str]]] = {}
        self._bytes = 0

    def read(self, text: bytes, convert: Callable[[set[str]], Json], notes: set[str]) -> Json:
        """The schema that is written so. If it is new, `convert` makes it and notes what had to change."""
        known = self._schemas.get(text)
        if known is None:
            if self._bytes > _POOL_BYTES:
                self.clear()
            own: set[str] = set()
            known = self._schemas[text] = shared(convert(own)), frozenset(own)
            # Inlining can make a schema far larger than it was written.
            self._bytes += 200 + len(msgspec.json.encode(known[0]) if own else text)
        if known[1]:
            notes |= known[1]
        return known[0]

    def clear(self) -> None:
        for schema, _ in self._schemas.values():
            schema.memory.clear()  # type: ignore[attr-defined]  # it refers back to the schema
        self._schemas, self._bytes = {}, 0


CURRENT_POOL: ContextVar[Pool | None] = ContextVar("pool", default=None)


@contextlib.contextmanager
def sharing(pool: Pool) -> Iterator[None]:
    token = CURRENT_POOL.set(pool)
    try:
        yield
    except BaseException:
        pool.clear()  # a step may have changed a schema in place
        raise
    finally:
        CURRENT_POOL.reset(token)
