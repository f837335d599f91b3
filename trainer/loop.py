"""The one training loop. Supervised and reinforcement learning differ only in their objective."""

import functools
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import msgspec
from accelerate.utils import set_seed

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..support.console import counted, logger, progress
from . import hub, tracking
from .checkpoints import Checkpoints, noting_sigterm
from .groups import seeded
from .grpo import Grpo
from .learner import Learner
from .losses import load_divergence
from .output import METRICS, ROLLOUTS, VALIDATION, RunFolder, complete_replacing, read_log
from .preparation import Preparation, check_trainable, prepare
from .processes import Processes
from .recipe import Recipe, checked
from .resuming import Identity
from .rewards import load_reward
from .sampling import load_sampler
from .supervised import Supervised
from .validation import validate
from .watchdog import Watchdog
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
    processes = Processes()
    if not processes.is_main:
        logger.setLevel(logging.ERROR)
    recipe = checked(recipe)
    if recipe.out and processes.is_main:
        complete_replacing(Path(recipe.out))
    processes.wait()
    folder = RunFolder(recipe, processes.is_main)
    objective = _objective(recipe, folder)
    tracking.check_installed(recipe)
    checkpoints = Checkpoints(folder, recipe, processes)
    prepared, identity, done = _find_start(recipe, folder, checkpoints, processes)
    training, steps = prepared.training, prepared.plan.steps
    pushes = recipe.push_to_hub and processes.is_main

    if done == steps:
        logger.info(f"{folder.path} holds this run already.")
        folder.remove_checkpoints()  # which a kill may have left
    else:
        if pushes:
            hub.check_target(recipe)
        logger.info(f"In force: {prepared.plan}.")
        learner = Learner(prepared, processes)
        if done:
            checkpoints.load(learner, done)
            logger.info(f"Resuming after step {done:,}.")
        processes.wait()  # all have looked at the folder before it changes
        folder.start(done)
        with tracking.tracked(prepared.recipe, folder) as track:
            _Run(learner, objective(learner), prepared, identity, folder, checkpoints, track).go_on(done)
        folder.finish()
    if pushes:
        logger.info(f"Pushed to {hub.push(folder.path, recipe)}.")
    validation = read_log(folder.path / VALIDATION)
    return Result(str(folder.path), steps, len(training), dict(training.survey.dropped), validation)


def _objective(recipe: Recipe, folder: RunFolder) -> Callable[[Learner], Objective]:
    """A user's functions are loaded now, so that a mistake shows before any weights do."""
    divergence = load_divergence(recipe.divergence)
    if recipe.algorithm == "sft":
        return lambda learner: Supervised(recipe, divergence, learner.policy.encoder, learner.processes)
    reward, sampler = load_reward(recipe.reward, recipe.twin_penalty), load_sampler(recipe.sampler)
    return lambda learner: Grpo(learner, divergence, reward, sampler, functools.partial(folder.log, ROLLOUTS))


def _find_start(
    recipe: Recipe, folder: RunFolder, checkpoints: Checkpoints, processes: Processes
) -> tuple[Preparation, Identity, int]:
    """With the steps that are done: a checkpoint's, or all if `--resume` finds its own finished model."""

    def prepared_after(earlier: Identity | None) -> tuple[Preparation, Identity]:
        prepared = prepare(earlier.continued_by(recipe) if earlier else recipe, processes)
        check_trainable(prepared.training, recipe)
        return prepared, Identity.of(recipe, prepared.recipe, prepared.dataset.hash)

    if checkpoint := checkpoints.latest():
        earlier = checkpoint.migrated(processes.device)
        prepared, identity = prepared_after(earlier)
        earlier.check_same(identity, checkpoints.place(checkpoint.step))
        return prepared, identity, checkpoint.step
    if recipe.resume and folder.earlier:
        earlier = msgspec.convert(folder.earlier, Identity, from_attributes=True).migrated(processes.device)
        try:
            prepared, identity = prepared_after(earlier)
            earlier.check_same(identity, folder.path)
            if (done := folder.earlier.steps) != prepared.plan.steps:
                raise CiprError(f"{folder.path} holds a run that failed after step {done}: pass --overwrite")
            return prepared, identity, done
        except CiprError:
            if not recipe.overwrite:
                raise
    return *prepared_after(None), 0


@dataclass
class _Run:
    learner: Learner
    objective: Objective
    prepared: Preparation
    identity: Identity
    folder: RunFolder
    checkpoints: Checkpoints
    track: Callable[[Metrics, int], None]

    def go_on(self, done: int) -> None:
        recipe, plan, processes = self.prepared.recipe, self.prepared.plan, self.learner.processes
        batches = functools.partial(self.prepared.training.batches, plan.batch_size, recipe.seed, skip=done)
        self._watchdog = Watchdog(self.learner, next(batches()), done)
        if not done:
            self._validate(0)
        with noting_sigterm() as sigterm, progress("Training", plan.steps) as advance:
            advance(done)
            for step, batch in enumerate(itertools.islice(batches(), plan.steps - done), done + 1):
                metrics = self._step(step, batch)
                self.folder.log(METRICS, {"step": step} | metrics)
                self.track(metrics, step)
                advance(
                    status=" ".join(
                        f"{key} {metrics[key]:.4f}" for key in ("loss", "reward") if key in metrics
                    )
                )
                is_last, must_stop = step == plan.steps, any(processes.gather(sigterm.is_set()))
                must_save = must_stop or self.checkpoints.is_due(step)
                if fault := self._watchdog.watch(step, metrics, now=is_last or must_save):
                    self._give_up(step, fault)
                if is_last or (recipe.validate_every and step % recipe.validate_every == 0):
                    self._validate(step)
                if must_save and not is_last:
                    self.checkpoints.save(self.learner, self.identity, step)
                    if must_stop:
                        raise CiprError(
                            f"stopped by SIGTERM, with a checkpoint after step {step}: --resume goes on"
                        )
            self._save(plan.steps)

    def _step(self, step: int, batch: Sequence[Pair]) -> Metrics:
        started, totals, updates = time.perf_counter(), Counter[str](), 0
        seed = seeded(self.learner.recipe.seed, step, self.learner.processes.rank)
        set_seed(seed % 2**32)  # for a user's own functions
        rate = self.prepared.plan.rate_at(step)
        for update in self.objective.updates(batch, step):
            metrics = self.learner.accumulate(update)
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                self._give_up(step, "the loss or its gradient is not finite")
            self.learner.apply(rate)
            totals.update(metrics)
            updates += 1
        means = {key: totals[key] / updates for key in ("loss", "grad_norm")}
        return {**totals, **means, "learning_rate": rate, "seconds": time.perf_counter() - started}

    def _validate(self, step: int) -> None:
        if self.prepared.validation:
            metrics = validate(self.learner.policy, self.prepared.validation, self.learner.processes)
            if not math.isfinite(metrics["loss"]):
                self._give_up(step, "the validation loss is not finite")
            self.folder.log(VALIDATION, {"step": step} | metrics)
            self.track({f"validation/{key}": value for key, value in metrics.items()}, step)

    def _give_up(self, step: int, fault: str) -> NoReturn:
        self._watchdog.go_back()
        self._save(good := self._watchdog.good_step)
        raise CiprError(
            f"training diverged by step {step}: {fault}. {self.folder.working} holds the last good state, "
            f"from after step {good}. Try a --learning-rate below {self.prepared.plan.learning_rate:g}."
        )

    def _save(self, step: int) -> None:
        if (model := self.learner.finished_model()) is not None:
            info, samples = self.prepared.model_info(self.identity, step), self.prepared.trained_samples(step)
            self.folder.save(model, self.learner.policy, info, samples)
        self.learner.processes.wait()
