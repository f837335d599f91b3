"""The training loop. It runs in one process, at a constant learning rate, on all of the weights."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

import msgspec
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from transformers import AutoModelForCausalLM

from ..core.errors import CiprError
from ..support.console import counted, inform, progress
from ..support.model_info import ModelInfo
from .losses import load_divergence
from .objectives import Metrics, Objective, Supervised
from .output import METRICS, VALIDATION, RunFolder
from .policy import Policy
from .preparation import check_enough_remains, prepare
from .pretrained import load
from .recipe import Recipe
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
    folder = RunFolder(recipe.out, recipe.overwrite)
    objective: Objective = Supervised(
        recipe.method, recipe.rescoring_weight, load_divergence(recipe.divergence)
    )
    accelerator = _accelerator(recipe)
    prepared = prepare(recipe)
    training, prompter = prepared.training, prepared.encoder.prompter
    check_enough_remains(training, recipe)

    set_seed(recipe.seed)
    # The weights stay in float32: in bf16, small updates would round away.
    model = load(AutoModelForCausalLM, recipe.model, dtype=torch.float32).to(accelerator.device)
    _disable_dropout(model)
    policy = Policy(model, prompter.tokenizer, prepared.notation, prompter.thinking)
    optimizer = torch.optim.AdamW(
        model.parameters(),
        lr=recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        fused=accelerator.device.type in ("cuda", "cpu"),
    )
    policy.model, optimizer = accelerator.prepare(model, optimizer)
    policy.autocast = accelerator.autocast
    precision = "bf16" if accelerator.mixed_precision == "bf16" else "fp32"
    inform(f"Running on {accelerator.device} in {precision}. Readout: {policy.choose_pass}.")

    per_epoch = training.steps_per_epoch(recipe.batch_size)
    steps = min(filter(None, (recipe.max_steps, (recipe.epochs or 0) * per_epoch)), default=per_epoch)
    result = Result(str(folder.path), steps, len(training), dict(training.survey.dropped))
    last_good = Snapshot(model)

    def run_validation(step: int) -> None:
        if prepared.validation:
            model.eval()
            metrics = validate(policy, prepared.validation)
            require_finite(step, metrics["loss"])
            result.validation.append({"step": step} | metrics)
            folder.log(VALIDATION, result.validation[-1])

    def save(step: int) -> None:
        info = ModelInfo(
            notation=prompter.syntax.name,
            native=prompter.native,
            thinking=prompter.thinking,
            canonicalize=prepared.canonicalize,
            dataset_hash=prepared.dataset.hash,
            steps=step,
            recipe=msgspec.to_builtins(recipe),
        )
        folder.save(policy, info)

    def require_finite(step: int, *values: float) -> None:
        if all(map(math.isfinite, values)):
            return
        if last_good.step is None:
            raise CiprError("the loss or its gradient is not finite even before training: check the model")
        last_good.restore()
        save(last_good.step)
        raise CiprError(
            f"the loss or its gradient is not finite at step {step}. {folder.path} holds the last good "
            f"state, from after step {last_good.step}. Try a lower --learning-rate."
        )

    folder.start()
    run_validation(0)
    with progress("Training", steps) as advance:
        for step, batch in zip(
            range(1, steps + 1), training.batches(recipe.batch_size, recipe.seed), strict=False
        ):
            started, tokens, totals = time.perf_counter(), policy.tokens_read, Counter[str]()
            model.train()
            for loss, metrics in objective.losses(policy, batch):
                accelerator.backward(loss)
                totals.update({"loss": loss.item()} | metrics)
            norm = float(accelerator.clip_grad_norm_(model.parameters(), recipe.max_grad_norm))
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
    save(steps)
    return result


def _accelerator(recipe: Recipe) -> Accelerator:
    has_bf16_gpu = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    use_bf16 = has_bf16_gpu if recipe.precision == "auto" else recipe.precision == "bf16"
    accelerator = Accelerator(mixed_precision="bf16" if use_bf16 else "no")
    if accelerator.num_processes > 1:
        raise CiprError("cipr-train runs in one process: start it without a multi-process launcher")
    return accelerator


def _disable_dropout(model: torch.nn.Module) -> None:
    """Its noise would count as disagreement between the two sides."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            vars(module)["attention_dropout"] = 0.0
