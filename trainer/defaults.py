"""The settings that a recipe leaves open, chosen from the model's size, the device and the data."""

import math
from typing import Literal

import torch
from msgspec import Struct, structs

from ..support.console import counted
from .policy import uses_bf16
from .pretrained import ModelSize
from .processes import Processes
from .recipe import Recipe, Schedule

_BYTES_TO_TRAIN = 18  # a weight: itself, its gradient and AdamW's two moments in float32, and a cast to bf16
_LAPTOP_MEMORY = 2 * 2**30  # for those. It is fixed, so that a recipe means the same on every CPU
_LORA_RANK = 16
_HIGHEST_RATE = 4e-4


class Plan(Struct, frozen=True, kw_only=True):
    """Each field but `steps` is the value in force for the recipe's key of that name."""

    steps: int
    batch_size: int
    learning_rate: float
    warmup_steps: int
    schedule: Schedule
    lora_rank: int
    freeze_layers: int
    precision: Literal["bf16", "fp32"]

    def rate_at(self, step: int) -> float:
        """Steps count from 1. A decay would reach zero one step after the last."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - self.warmup_steps - 1) / (self.steps - self.warmup_steps)
        factors = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * factors[self.schedule]

    def written_into(self, recipe: Recipe) -> Recipe:
        return structs.replace(recipe, **{k: v for k, v in structs.asdict(self).items() if k != "steps"})

    def __str__(self) -> str:
        weights = f"LoRA of rank {self.lora_rank}" if self.lora_rank else "all weights"
        weights += f" above layer {self.freeze_layers}" if self.freeze_layers else ""
        steps, warmup = counted(self.steps, "step"), counted(self.warmup_steps, "warm-up step")
        return (
            f"{steps} of {counted(self.batch_size, 'pair')}, {weights}, {self.precision}, "
            f"learning rate {self.learning_rate:g} after {warmup}, then {self.schedule}"
        )


def make_plan(recipe: Recipe, size: ModelSize, samples: int, processes: Processes) -> Plan:
    is_grpo = recipe.algorithm == "grpo"
    # Little data learns more from many small steps than from a few large ones.
    batch_size = recipe.batch_size or (8 if is_grpo else min(8, max(2, samples // 128)))
    per_epoch = math.ceil(samples / batch_size)
    steps = min(filter(None, (recipe.max_steps, (recipe.epochs or 0) * per_epoch)), default=per_epoch)
    rank, rate, warmup = recipe.lora_rank, recipe.learning_rate, recipe.warmup_steps
    frozen = 0
    if rank is None:
        is_asked_for = recipe.lora_target or recipe.lora_alpha
        rank = _LORA_RANK if is_asked_for or size.parameters * _BYTES_TO_TRAIN > _memory(processes) else 0
        if rank and processes.device.type == "cpu":
            frozen = size.layers // 2  # which saves a third of the time, and half of the activations
    return Plan(
        steps=steps,
        batch_size=batch_size,
        learning_rate=safe_rate(size.parameters, bool(rank), is_grpo) if rate is None else rate,
        warmup_steps=min(100, math.ceil(steps / 10)) if warmup is None else warmup,
        schedule=recipe.schedule or "linear",
        lora_rank=rank,
        freeze_layers=frozen if recipe.freeze_layers is None else recipe.freeze_layers,
        precision="bf16" if uses_bf16(recipe.precision, processes.device) else "fp32",
    )


def safe_rate(parameters: int, lora: bool, grpo: bool) -> float:
    """The customary 1e-5 for all of three billion weights, scaled by the square root of the size."""
    rate = min(_HIGHEST_RATE, 1e-5 * math.sqrt(3e9 / parameters) * (10 if lora else 1))
    return float(f"{rate / 10 if grpo else rate:.1g}")


def _memory(processes: Processes) -> int:
    """For the weights and the optimizer. Half of a GPU is left to the activations."""
    if processes.device.type != "cuda":
        return _LAPTOP_MEMORY
    each: int = min(processes.gather(torch.cuda.get_device_properties(processes.device).total_memory // 2))
    return each * processes.count if processes.are_sharded else each
