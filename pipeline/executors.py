"""Where `build_slice` runs: in processes on this machine, or on Ray. The bytes written are the same."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any, Protocol

from ..core.errors import CiprError, suggest
from ..support.console import Advance
from ..support.imports import require_extra
from ..support.storage import Storage
from .fingerprints import release
from .plan import Plan
from .shards import PairBuilder, Task, build_slice

_SPAWN = multiprocessing.get_context("spawn")  # not forked: Arrow's threads do not survive it
_RAY_OPTIONS: Any = {"max_retries": 3, "retry_exceptions": [OSError], "scheduling_strategy": "SPREAD"}


class Executor(Protocol):
    workers: int

    def warm_up(self) -> None:
        """There will be work for every worker."""

    def run(self, plan: Plan, out: Storage, tasks: list[Task], advance: Advance) -> None: ...

    def close(self) -> None:
        """Stops whatever still runs."""


def make_executor(engine: str, workers: int, address: str | None) -> Executor:
    if engine == "ray":
        require_extra("ray", "--engine ray")
        return RayExecutor(address)
    if engine != "local":
        raise CiprError(f"unknown engine {engine!r}. {suggest(engine, ('local', 'ray'))}")
    if address:
        raise CiprError("an address is for a Ray cluster: add --engine ray")
    return LocalExecutor(workers)


class LocalExecutor:
    """Its worker processes end when the build does, however it ends."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: ProcessPoolExecutor | None = None

    def warm_up(self) -> None:
        """The workers load their modules while the build is planned."""
        if self.workers > 1:
            for _ in range(self.workers):
                self._submit(os.getpid)  # any task makes the pool start a process

    def run(self, plan: Plan, out: Storage, tasks: list[Task], advance: Advance) -> None:
        if min(self.workers, len(tasks)) <= 1:
            builder = PairBuilder(plan)
            for task in tasks:
                build_slice(builder, out, task, advance)
            return
        try:
            pending, reported = {self._submit(_Worker.run, plan, out, task) for task in tasks}, 0
            while pending:
                finished, pending = wait(pending, 0.2, FIRST_EXCEPTION)
                for each in finished:
                    each.result()
                done = self._rows_done.get_obj().value  # without its lock, which a dead worker may hold
                advance(done - reported)
                reported = done
        except BrokenProcessPool:
            raise OSError("a worker process died. If it ran out of memory, use fewer --workers") from None

    def close(self) -> None:
        if self._pool:
            self._lifeline.close()
            self._pool.shutdown(cancel_futures=True)

    def _submit(self, *work: Any) -> Any:
        if not self._pool:
            watched, self._lifeline = _SPAWN.Pipe(duplex=False)
            self._rows_done = _SPAWN.Value("q")
            self._pool = ProcessPoolExecutor(self.workers, _SPAWN, _Worker.start, (watched, self._rows_done))
        with _interrupts_blocked():
            return self._pool.submit(*work)


class _Worker:
    """The state of a worker process, which serves one plan."""

    rows_done: Any  # the count that all of them share
    builder: PairBuilder | None = None

    @classmethod
    def start(cls, lifeline: Connection, rows_done: Any) -> None:
        def end_with_the_build() -> None:
            with contextlib.suppress(OSError):
                lifeline.poll(None)  # nothing is ever sent: it returns when the other end closes
            os._exit(1)

        cls.rows_done = rows_done
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=end_with_the_build, daemon=True).start()

    @classmethod
    def run(cls, plan: Plan, out: Storage, task: Task) -> None:
        cls.builder = cls.builder or PairBuilder(plan)
        build_slice(cls.builder, out, task, cls.advance)

    @classmethod
    def advance(cls, rows: int) -> None:
        with cls.rows_done.get_lock():
            cls.rows_done.value += rows


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A worker inherits the block, so that Ctrl-C cannot catch it while it starts."""
    mask = getattr(signal, "pthread_sigmask", None)
    before = mask and mask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)


class RayExecutor:
    """A task whose worker or node is lost, or whose storage falters, is run again."""

    def __init__(self, address: str | None) -> None:
        import ray

        self._is_ours = not ray.is_initialized()
        self._pending: dict[Any, int] = {}  # with their rows
        if self._is_ours:
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, include_dashboard=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise CiprError(f"cannot reach Ray at {address or 'this machine'}: {error}") from None
        self.workers = max(1, int(ray.cluster_resources().get("CPU", 1)))

    def warm_up(self) -> None:
        pass

    def run(self, plan: Plan, out: Storage, tasks: list[Task], advance: Advance) -> None:
        import ray

        work, shared = ray.remote(_run_on_node).options(**_RAY_OPTIONS), ray.put(plan)
        for task in tasks:
            rows = task.slice.records * len(task.keys) * plan.manifest.variants
            self._pending[work.remote(release(), shared, out, task)] = rows
        while self._pending:
            for finished in ray.wait(list(self._pending), timeout=0.5)[0]:
                rows = self._pending.pop(finished)
                try:
                    ray.get(finished)
                except ray.exceptions.RayTaskError as error:
                    raise error.cause from None
                except ray.exceptions.RayError as error:
                    raise OSError(f"Ray gave up on a task: {str(error).splitlines()[0]}") from None
                advance(rows)

    def close(self) -> None:
        import ray

        if self._is_ours:
            ray.shutdown()  # which ends the job's tasks
        else:
            for task in self._pending:
                ray.cancel(task, force=True)


def _run_on_node(expected: str, plan: Plan, out: Storage, task: Task) -> None:
    if release() != expected:
        raise CiprError(
            "a Ray node has other versions of cipr-toolkit or its libraries: install the same on all"
        )
    build_slice(PairBuilder(plan), out, task)
