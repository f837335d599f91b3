"""Saving a run's state between steps, and going on from it.

All chance is drawn from the seed and the step, so there is no random state to keep.
"""

import contextlib
import functools
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import safetensors
from msgspec import Struct
from safetensors.torch import load_file, save_file

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..support.files import read_versioned, write_json
from .learner import Learner
from .output import CHECKPOINTS
from .pretrained import identify
from .processes import Processes
from .recipe import Recipe, check_unchanged

FORMAT_VERSION = 1
_INDEX = "checkpoint.json"
_SECONDS_BETWEEN = 600


class Checkpoint(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    step: int
    shards: int
    dataset_hash: str
    recipe: Json
    weights: str | None = None  # identifies the model that the run began from


class Checkpoints:
    """Only the latest is kept. It gets its name when it is whole, and then the one before it goes."""

    def __init__(self, run: Path, recipe: Recipe, dataset_hash: str, processes: Processes) -> None:
        self._folder, self._processes = run / CHECKPOINTS, processes
        self._recipe, self._dataset_hash = recipe, dataset_hash
        self._shards = processes.count if processes.are_sharded else 1
        self._file = f"state-{processes.rank % self._shards}.safetensors"
        self._saved_at = time.monotonic()

    @functools.cached_property
    def _weights(self) -> str:
        return identify(self._recipe.model)

    def latest(self) -> int:
        """The step to go on from, or 0. Raises `CiprError` if that would be another run."""
        steps = [int(path.name[5:]) for path in self._folder.glob("step-*") if path.name[5:].isdecimal()]
        if not steps or (self._recipe.overwrite and not self._recipe.resume):
            return 0
        place = self._folder / f"step-{max(steps)}"
        if not self._recipe.resume:
            raise CiprError(
                f"{place} is an unfinished run's: pass --resume to go on, or --overwrite to start anew"
            )
        saved = read_versioned(place / _INDEX, Checkpoint, FORMAT_VERSION)
        if saved.weights not in (None, self._weights):
            raise CiprError(
                f"cannot resume {place}: {self._recipe.model} is not the model that it began from"
            )
        earlier = saved.recipe | ({"model": self._recipe.model} if saved.weights else {})  # it may have moved
        check_unchanged(str(place), earlier, saved.dataset_hash, self._recipe, self._dataset_hash)
        if saved.shards != self._shards:
            raise CiprError(f"{place} was saved in {saved.shards} shards, and this run has {self._shards}")
        return saved.step

    def load(self, learner: Learner, step: int) -> None:
        path = self._folder / f"step-{step}" / self._file
        try:
            learner.restore(load_file(path))
        except safetensors.SafetensorError as error:
            raise CiprError(f"{path} is damaged: {error}") from None

    def is_due(self, step: int) -> bool:
        if self._recipe.checkpoint_every:
            return step % self._recipe.checkpoint_every == 0
        return any(self._processes.gather(time.monotonic() - self._saved_at > _SECONDS_BETWEEN))

    def save(self, learner: Learner, step: int) -> None:
        partial, is_main = self._folder / f".step-{step}", self._processes.is_main
        partial.mkdir(parents=True, exist_ok=True)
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
            recipe = msgspec.to_builtins(self._recipe)
            saved = Checkpoint(
                step=step,
                shards=self._shards,
                dataset_hash=self._dataset_hash,
                recipe=recipe,
                weights=self._weights,
            )
            write_json(partial / _INDEX, saved)
            _flush(partial / _INDEX)
            whole = partial.rename(self._folder / f"step-{step}")
            for earlier in set(self._folder.iterdir()) - {whole}:
                shutil.rmtree(earlier)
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
