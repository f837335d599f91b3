"""Saving a run's state between steps, and going on from it.

All chance is drawn from the seed and the step, so there is no random state to keep.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import safetensors
from msgspec import structs
from safetensors.torch import load_file, save_file

from ..core.errors import CiprError
from ..support.storage import read_versioned, write_json
from .learner import Learner
from .output import CHECKPOINTS, RunFolder
from .processes import Processes
from .recipe import Recipe
from .resuming import Identity

FORMAT_VERSION = 2
_INDEX = "checkpoint.json"
_SECONDS_BETWEEN = 600


class Checkpoint(Identity, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    step: int
    shards: int


class Checkpoints:
    """Only the latest is kept. It gets its name when it is whole, and then the one before it goes."""

    def __init__(self, run: RunFolder, recipe: Recipe, processes: Processes) -> None:
        self._ledger, self._folder = run.ledger, run.working / CHECKPOINTS
        self._recipe, self._processes = recipe, processes
        self._shards = processes.count if processes.are_sharded else 1
        self._file = f"state-{processes.rank % self._shards}.safetensors"
        self._saved_at = time.monotonic()

    def place(self, step: int) -> Path:
        return self._folder / f"step-{step}"

    def latest(self) -> Checkpoint | None:
        """The one to go on from."""
        own = (self._ledger.folder / file for file in self._ledger.under(CHECKPOINTS))
        names = (
            path.parent.name.removeprefix("step-") for path in own if path.name == _INDEX and path.exists()
        )
        steps = [int(name) for name in names if name.isdecimal()]
        if not steps or (self._recipe.overwrite and not self._recipe.resume):
            return None
        place = self.place(max(steps))
        if not self._recipe.resume:
            raise CiprError(
                f"{place} is an unfinished run's: pass --resume to go on, or --overwrite to start anew"
            )
        saved = read_versioned(place / _INDEX, Checkpoint, FORMAT_VERSION)
        if saved.shards != self._shards:
            raise CiprError(f"{place} was saved in {saved.shards} shards, and this run has {self._shards}")
        return saved

    def load(self, learner: Learner, step: int) -> None:
        path = self.place(step) / self._file
        try:
            learner.restore(load_file(path))
        except safetensors.SafetensorError as error:
            raise CiprError(f"{path} is damaged: {error}") from None

    def is_due(self, step: int) -> bool:
        if self._recipe.checkpoint_every:
            return step % self._recipe.checkpoint_every == 0
        return any(self._processes.gather(time.monotonic() - self._saved_at > _SECONDS_BETWEEN))

    def save(self, learner: Learner, identity: Identity, step: int) -> None:
        partial, is_main = self._folder / f".step-{step}", self._processes.is_main
        names = (_INDEX, *(f"state-{shard}.safetensors" for shard in range(self._shards)))
        kept = {f"{CHECKPOINTS}/step-{step}/{name}" for name in names}
        if is_main:
            self._ledger.claim(*kept, *(f"{CHECKPOINTS}/{partial.name}/{name}" for name in names))
            partial.mkdir(parents=True, exist_ok=True)
        self._processes.wait()
        if self._processes.rank < self._shards:
            try:
                save_file(
                    {name: tensor.contiguous() for name, tensor in learner.state().items()},
                    partial / self._file,
                )
            except safetensors.SafetensorError as error:
                raise CiprError(f"cannot write {partial / self._file}: {error}") from None
            _flush(partial / self._file)
        self._processes.wait()
        if is_main:
            write_json(
                partial / _INDEX, Checkpoint(**structs.asdict(identity), step=step, shards=self._shards)
            )
            _flush(partial / _INDEX)
            partial.rename(self.place(step))
            self._ledger.remove(self._ledger.under(CHECKPOINTS) - kept)
        self._processes.wait()
        self._saved_at = time.monotonic()


def _flush(path: Path) -> None:
    """Or a power cut could leave the name without the contents."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def noting_sigterm() -> Iterator[threading.Event]:
    """Within it, SIGTERM sets the event and does not end the process."""
    received = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    earlier = signal.signal(signal.SIGTERM, lambda *_: received.set())
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
