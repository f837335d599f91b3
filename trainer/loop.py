"""The training loop. It runs in one process, at a constant learning rate, on all of the weights."""

import itertools
import math
import time
from collections import Counter
from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM

from ..core.errors import CiprError
from ..support.console import counted, inform, progress
from .losses import load_divergence
from .objectives import Metrics, Objective, Supervised
from .output import METRICS, VALIDATION, RunFolder
from .policy import Policy
from .preparation import Preparation, check_enough_remains, prepare
from .pretrained import load
from .recipe import Recipe, checked
from .snapshot import Snapshot
from .validation import validate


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
    recipe = checked(recipe)
    folder = RunFolder(recipe.out, recipe.overwrite)
    divergence = load_divergence(recipe.divergence)
    objective: Objective = Supervised(recipe.method, recipe.rescoring_weight, divergence)
    accelerator = Accelerator()
    if accelerator.num_processes > 1:
        raise CiprError("cipr-train runs in one process: start it without a multi-process launcher")
    prepared = prepare(recipe)
    training = prepared.training
    check_enough_remains(training, recipe)

    set_seed(recipe.seed)
    policy = _load_policy(recipe, prepared, accelerator.device)
    optimizer = torch.optim.AdamW(
        policy.model.parameters(),
        lr=recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        fused=accelerator.device.type in ("cuda", "cpu"),
    )
    policy.model, optimizer = accelerator.prepare(policy.model, optimizer)

    per_epoch = training.steps_per_epoch(recipe.batch_size)
    steps = min(filter(None, (recipe.max_steps, (recipe.epochs or 0) * per_epoch)), default=per_epoch)
    batches = itertools.islice(training.batches(recipe.batch_size, recipe.seed), steps)
    result = Result(str(folder.path), steps, len(training), dict(training.survey.dropped))
    last_good = Snapshot(policy.model)

    def require_finite(step: int, *values: float) -> None:
        if all(map(math.isfinite, values)):
            return
        if last_good.step is None:
            raise CiprError("the loss or its gradient is not finite even before training: check the model")
        last_good.restore()
        folder.save(policy, prepared.model_info(recipe, last_good.step))
        raise CiprError(
            f"the loss or its gradient is not finite at step {step}. {folder.working} holds the last good "
            f"state, from after step {last_good.step}. Try a lower --learning-rate."
        )

    def run_validation(step: int) -> None:
        if prepared.validation:
            metrics = validate(policy, prepared.validation)
            require_finite(step, metrics["loss"])
            result.validation.append({"step": step} | metrics)
            folder.log(VALIDATION, result.validation[-1])

    folder.start()
    run_validation(0)
    with progress("Training", steps) as advance:
        for step, batch in enumerate(batches, 1):
            started, tokens, totals = time.perf_counter(), policy.tokens_read, Counter[str]()
            for loss, metrics in objective.losses(policy, batch):
                accelerator.backward(loss)
                totals.update({"loss": loss.item()} | metrics)
            norm = float(accelerator.clip_grad_norm_(policy.model.parameters(), recipe.max_grad_norm))
            require_finite(step, totals["loss"], norm)
            last_good.offer(step - 1)
            optimizer.step()
            optimizer.zero_grad()

            cost = {"seconds": time.perf_counter() - started, "tokens": policy.tokens_read - tokens}
            folder.log(METRICS, {"step": step, **totals, "grad_norm": norm, **cost})
            advance(status=f"loss {totals['loss']:.4f}")
            if recipe.validate_every and step % recipe.validate_every == 0 and step < steps:
                run_validation(step)

    with torch.no_grad():  # no later step will show whether the last update did harm
        require_finite(steps, next(objective.losses(policy, batch[:1]))[0].item())
    run_validation(steps)
    folder.save(policy, prepared.model_info(recipe, steps))
    folder.finish()
    return result


def _load_policy(recipe: Recipe, prepared: Preparation, device: torch.device) -> Policy:
    # Float32 weights, since small updates would round away in bf16. Evaluation mode, since the noise of
    # dropout would count as disagreement between the two sides.
    model = load(AutoModelForCausalLM, recipe.model, dtype=torch.float32).to(device).eval()
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = has_bf16 if recipe.precision == "auto" else recipe.precision == "bf16"
    prompter = prepared.encoder.prompter
    policy = Policy(model, prompter.tokenizer, prepared.notation, prompter.thinking, bf16=bf16)
    inform(f"Running on {device} in {'bf16' if bf16 else 'fp32'}. Readout: {policy.choose_pass}.")
    return policy
