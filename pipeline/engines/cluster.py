"""Tasks on a Ray cluster. One whose worker or node is lost, or whose storage falters, is run again."""

import logging
import os
from typing import Any

import ray

from ...core.errors import CiprError
from ...support.console import Advance
from ...support.storage import Storage
from ..keys import release
from ..plan import Plan
from ..shards import PairBuilder, Task, build_slice

_RETRIES = 3


class RayEngine:
    def __init__(self, address: str | None) -> None:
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
        options: Any = {
            "max_retries": _RETRIES,
            "retry_exceptions": [OSError],
            "scheduling_strategy": "SPREAD",
        }
        work = ray.remote(_work).options(**options)
        shared = ray.put(plan)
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
        if self._is_ours:
            ray.shutdown()  # which ends the job's tasks
        else:
            for task in self._pending:
                ray.cancel(task, force=True)


def _work(expected: str, plan: Plan, out: Storage, task: Task) -> None:
    if release() != expected:
        raise CiprError(
            "a Ray node has other versions of cipr-toolkit or its libraries: install the same on all"
        )
    build_slice(PairBuilder(plan), out, task)
