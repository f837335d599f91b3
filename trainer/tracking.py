"""Sending metrics to TensorBoard or Weights & Biases, through Accelerate's trackers."""

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path

from accelerate import tracking
from msgspec import structs

from ..core.errors import CiprError
from .output import RunFolder
from .recipe import Recipe
from .work import Metrics


def check_installed(recipe: Recipe) -> None:
    for name in recipe.report_to:
        if not importlib.util.find_spec(name):
            raise CiprError(f"--report-to {name} needs its package. Run: pip install {name}")


@contextlib.contextmanager
def tracked(recipe: Recipe, folder: RunFolder) -> Iterator[Callable[[Metrics, int], None]]:
    """Yields `log(metrics, step)`. Trackers act in the main process only."""
    trackers = [
        tracking.TensorBoardTracker("tensorboard", folder.working)
        if name == "tensorboard"
        else tracking.WandBTracker("cipr", name=folder.path.name, dir=folder.path)
        for name in dict.fromkeys(recipe.report_to)
    ]
    settings = {k: v if isinstance(v, int | float) else str(v) for k, v in structs.asdict(recipe).items()}

    def log(metrics: Metrics, step: int) -> None:
        for tracker in trackers:
            tracker.log(metrics, step=step)

    def events() -> set[str]:
        paths = filter(Path.is_file, folder.working.glob("tensorboard/**/*"))
        return {path.relative_to(folder.working).as_posix() for path in paths}

    with contextlib.ExitStack() as stack:
        earlier = events()
        for tracker in trackers:
            tracker.start()
            stack.callback(tracker.finish)
            tracker.store_init_configuration(settings)
        if folder.is_main:
            folder.ledger.adopt(events() - earlier)
        yield log
