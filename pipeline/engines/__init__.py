"""Engines only schedule `build_slice`. The bytes written never depend on which one does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ...core.errors import CiprError, suggest
from ...support.console import Advance
from ...support.imports import require_extra
from ...support.storage import Storage
from ..plan import Plan
from ..shards import Task

ENGINES = ("local", "ray")


class Engine(Protocol):
    workers: int

    def warm_up(self) -> None:
        """There will be work for every worker."""

    def run(self, plan: Plan, out: Storage, tasks: list[Task], advance: Advance) -> None: ...

    def close(self) -> None:
        """Stops whatever still runs."""


@contextmanager
def open_engine(name: str, workers: int, address: str | None) -> Iterator[Engine]:
    if name not in ENGINES:
        raise CiprError(f"unknown engine {name!r}. {suggest(name, ENGINES)}")
    engine: Engine
    if name == "ray":
        require_extra("ray", "--engine ray")
        from .cluster import RayEngine

        engine = RayEngine(address)
    elif address:
        raise CiprError("an address is for a Ray cluster: add --engine ray")
    else:
        from .local import LocalEngine

        engine = LocalEngine(workers)
    try:
        yield engine
    finally:
        engine.close()
