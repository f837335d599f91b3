"""Worker processes on this machine, which end when the build does, however it ends."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from typing import Any

from ...support.console import Advance
from ...support.memory import FEW_COLLECTIONS
from ...support.storage import Storage
from ..plan import Plan
from ..shards import PairBuilder, Task, build_slice

_SPAWN = multiprocessing.get_context("spawn")  # not forked: Arrow's threads do not survive it
_rows_done: Any = None  # in a worker, the count that all of them share
_builder: PairBuilder | None = None  # in a worker, which serves one plan


class LocalEngine:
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
            pending, reported = {self._submit(_work, plan, out, task) for task in tasks}, 0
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
            self._pool = ProcessPoolExecutor(self.workers, _SPAWN, _start, (watched, self._rows_done))
        with _interrupts_held():
            return self._pool.submit(*work)


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """A worker inherits the block, so that Ctrl-C cannot catch it while it starts."""
    mask = getattr(signal, "pthread_sigmask", None)
    before = mask and mask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        if mask:
            mask(signal.SIG_SETMASK, before)


def _start(lifeline: Connection, rows_done: Any) -> None:
    def end_with_the_build() -> None:
        with contextlib.suppress(OSError):
            lifeline.poll(None)  # nothing is ever sent: it returns when the other end closes
        os._exit(1)

    global _rows_done
    _rows_done = rows_done
    gc.set_threshold(FEW_COLLECTIONS)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_build, daemon=True).start()


def _work(plan: Plan, out: Storage, task: Task) -> None:
    def advance(rows: int) -> None:
        with _rows_done.get_lock():
            _rows_done.value += rows

    global _builder
    _builder = _builder or PairBuilder(plan)
    build_slice(_builder, out, task, advance)
