"""The one training loop. Supervised and reinforcement learning differ only in their objective."""

import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accelerate.utils import set_seed

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..support.console import counted, inform, progress, silence
from . import hub, tracking
from .checkpoints import Checkpoints, noting_sigterm
from .groups import seeded
from .grpo import Grpo
from .learner import Learner, learning_rate
from .losses import load_divergence
from .output import CHECKPOINTS, METRICS, ROLLOUTS, VALIDATION, RunFolder, complete_replacing, read_log
from .preparation import Preparation, check_enough_remains, prepare
from .processes import Processes
from .recipe import Recipe, check_unchanged, checked
from .rewards import load_reward
from .sampling import load_sampler
from .snapshot import Snapshot
from .supervised import Supervised
from .validation import validate
from .work import Metrics, Objective


@dataclass
class Result:
    out: str
    steps: int
    pairs: int
    dropped: dict[str, int]
    validation: list[Metrics] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Trained {counted(self.steps, 'step')} on {counted(self.pairs, 'pair')}. Saved {self.out}."]
        if self.validation:
            first, last = self.validation[0], self.validation[-1]
            lines.append(f"{'validation':20} {'before':>8} {'after':>8}")
            lines += [f"{key:20} {first[key]:8.4f} {last[key]:8.4f}" for key in first if key != "step"]
        return "\n".join(lines)


def train(recipe: Recipe) -> Result:
    """Train as the recipe says, and save the model with its metrics."""
    recipe, processes = checked(recipe), Processes()
    if not processes.is_main:
        silence()
    if recipe.out and processes.is_main:
        complete_replacing(Path(recipe.out))
    processes.wait()
    folder = RunFolder(recipe, processes.is_main)
    objective = _objective(recipe, folder)
    tracking.check_installed(recipe)
    prepared = prepare(recipe, processes)
    training = prepared.training
    check_enough_remains(training, recipe)
    per_epoch = training.steps_per_epoch(recipe.batch_size)
    steps = min(filter(None, (recipe.max_steps, (recipe.epochs or 0) * per_epoch)), default=per_epoch)
    repository = (
        hub.create_repository(recipe.push_to_hub) if recipe.push_to_hub and processes.is_main else None
    )

    if _is_done(folder, recipe, prepared, steps):
        inform(f"{folder.path} holds this run already.")
        folder.working = folder.path  # what a failed replacement left must not take its place
    else:
        checkpoints = Checkpoints(folder.working, recipe, prepared.dataset.hash, processes)
        done = checkpoints.latest()
        learner = Learner(recipe, prepared, processes)
        if done:
            checkpoints.load(learner, done)
            inform(f"Resuming after step {done:,}.")
        processes.wait()  # all have looked at the folder before it changes
        folder.start(done)
        with tracking.tracked(recipe, folder.working) as track:
            _Run(learner, objective(learner), prepared, folder, checkpoints, track, steps).go_on(done)
    folder.finish()
    if repository:
        hub.push(folder.path, repository)
        inform(f"Pushed to {repository}.")
    validation = read_log(folder.path / VALIDATION)
    return Result(str(folder.path), steps, len(training), dict(training.survey.dropped), validation)


def _objective(recipe: Recipe, folder: RunFolder) -> Callable[[Learner], Objective]:
    """A user's functions are loaded now, so that a mistake shows before any weights do."""
    divergence = load_divergence(recipe.divergence)
    if recipe.algorithm == "sft":
        return lambda learner: Supervised(recipe, divergence, learner.policy.encoder, learner.processes)
    reward, sampler = load_reward(recipe.reward, recipe.twin_penalty), load_sampler(recipe.sampler)
    return lambda learner: Grpo(learner, divergence, reward, sampler, functools.partial(folder.log, ROLLOUTS))


def _is_done(folder: RunFolder, recipe: Recipe, prepared: Preparation, steps: int) -> bool:
    """Whether `--resume` finds its own finished model. With `--overwrite` too, any other is replaced."""
    if not (recipe.resume and folder.earlier) or any(folder.working.glob(f"{CHECKPOINTS}/step-*")):
        return False
    try:
        earlier = folder.earlier
        check_unchanged(str(folder.path), earlier.recipe, earlier.dataset_hash, recipe, prepared.dataset.hash)
        if earlier.steps != steps:
            raise CiprError(
                f"{folder.path} holds a run that failed after step {earlier.steps}: pass --overwrite"
            )
    except CiprError:
        if recipe.overwrite:
            return False
        raise
    return True


@dataclass
class _Run:
    learner: Learner
    objective: Objective
    prepared: Preparation
    folder: RunFolder
    checkpoints: Checkpoints
    track: Callable[[Metrics, int], None]
    steps: int

    def __post_init__(self) -> None:
        self._last_good = Snapshot(list(self.learner.parameters.values()))

    def go_on(self, done: int) -> None:
        recipe, processes = self.learner.recipe, self.learner.processes
        batches = self.prepared.training.batches(recipe.batch_size, recipe.seed, skip=done)
        with noting_sigterm() as sigterm, progress("Training", self.steps) as advance:
            advance(done)
            if not done:
                self._validate(0)
            for step, batch in enumerate(itertools.islice(batches, self.steps - done), done + 1):
                metrics = self._step(step, batch)
                self.folder.log(METRICS, {"step": step} | metrics)
                self.track(metrics, step)
                advance(
                    status=" ".join(
                        f"{key} {metrics[key]:.4f}" for key in ("loss", "reward") if key in metrics
                    )
                )
                if step == self.steps:
                    break
                if recipe.validate_every and step % recipe.validate_every == 0:
                    self._validate(step)
                must_stop = any(processes.gather(sigterm.is_set()))
                if must_stop or self.checkpoints.is_due(step):
                    self.checkpoints.save(self.learner, step)
                if must_stop:
                    raise CiprError(
                        f"stopped by SIGTERM, with a checkpoint after step {step}: --resume goes on"
                    )

            # No later step will show whether the last update did harm.
            self._require_finite(self.steps, validate(self.learner.policy, batch[:1], processes)["loss"])
            self._validate(self.steps)
            self._save(self.steps)

    def _step(self, step: int, batch: Sequence[Pair]) -> Metrics:
        started, totals, updates = time.perf_counter(), Counter[str](), 0
        seed = seeded(self.learner.recipe.seed, step, self.learner.processes.rank)
        set_seed(seed % 2**32)  # for a user's own functions
        rate = learning_rate(self.learner.recipe, step, self.steps)
        for updates, update in enumerate(self.objective.updates(batch, step), 1):
            metrics = self.learner.accumulate(update)
            self._require_finite(step, metrics["loss"], metrics["grad_norm"])
            if updates == 1:
                self._last_good.offer(step - 1)
            self.learner.apply(rate)
            totals.update(metrics)
        means = {key: totals[key] / updates for key in ("loss", "grad_norm")}
        return {**totals, **means, "learning_rate": rate, "seconds": time.perf_counter() - started}

    def _validate(self, step: int) -> None:
        if self.prepared.validation:
            metrics = validate(self.learner.policy, self.prepared.validation, self.learner.processes)
            self._require_finite(step, metrics["loss"])
            self.folder.log(VALIDATION, {"step": step} | metrics)
            self.track({f"validation/{key}": value for key, value in metrics.items()}, step)

    def _require_finite(self, step: int, *values: float) -> None:
        if all(map(math.isfinite, values)):
            return
        if self._last_good.step is None:
            raise CiprError(f"the loss or its gradient is not finite at step {step}, the first of this run")
        self._last_good.restore()
        self._save(self._last_good.step)
        raise CiprError(
            f"the loss or its gradient is not finite at step {step}. {self.folder.working} holds the last "
            f"good state, from after step {self._last_good.step}. Try a lower --learning-rate."
        )

    def _save(self, step: int) -> None:
        info = self.prepared.model_info(self.learner.recipe, step)
        self.folder.save(self.learner.finished_model(), self.learner.policy, info)
        self.learner.processes.wait()
