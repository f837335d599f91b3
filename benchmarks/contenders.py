"""The pieces of work that `training.py` times. Each runs in a process of its own."""

import itertools
import json
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from cipr.policy import engine
from cipr.policy.tokens import Tokens, Turn
from cipr.trainer import Policy, Recipe, Rollout, Sampling, action_distribution, train
from cipr.trainer.distributed import Distributed
from cipr.trainer.plan import prepare

Figures = dict[str, Any]
_UNUSED_TOKEN = 3  # as the stop token: both trainers then generate all that they may, and do the same work


def ours(recipe: Recipe) -> Figures:
    train(recipe)
    lines = (Path(str(recipe.out)) / "metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines]
    return {"seconds": [step["seconds"] for step in steps], "tokens": [step["tokens"] for step in steps]}


def batched(policy: Policy, prompts: Sequence[engine.Prompt], sampling: Sampling) -> list[list[Tokens]]:
    policy.stop_tokens = [_UNUSED_TOKEN]
    return [[each.tokens for each in own] for own in engine.LocalEngine(policy).generate(prompts, sampling)]


def continuous(policy: Policy, prompts: Sequence[engine.Prompt], sampling: Sampling) -> list[list[Tokens]]:
    policy.stop_tokens = [_UNUSED_TOKEN]
    return engine.continuous(policy, prompts, sampling)


def reward(rollout: Rollout) -> float:
    """Arbitrary, so that no group ties."""
    return zlib.crc32(rollout.text.encode()) / 2**32


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.seconds.append(-time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        _finish()
        self.seconds[-1] += time.perf_counter()


def _finish() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _turns(recipe: Recipe) -> list[Turn]:
    """What our trainer would train on, in its order."""
    setup = prepare(recipe, Distributed())
    batches = itertools.islice(setup.training.batches(setup.plan.batch_size, recipe.seed), recipe.max_steps)
    sides = (side for batch in batches for pair in batch for side in recipe.sides(pair))
    return [turn for side in sides for turn in setup.encoder.encode(side, decisions=False)]


def _trl_settings(recipe: Recipe) -> Figures:
    return {
        "output_dir": recipe.out,
        "max_steps": recipe.max_steps,
        "learning_rate": recipe.learning_rate,
        "lr_scheduler_type": "constant",
        "bf16": recipe.precision == "bf16",
        "gradient_checkpointing": recipe.gradient_checkpointing,
        "use_cpu": not torch.cuda.is_available(),
        "model_init_kwargs": {"dtype": torch.float32},
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "report_to": "none",
    }


def trl_sft(recipe: Recipe, one_by_one: bool = False) -> Figures:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    rows = [
        {
            "input_ids": [*t.prompt, *t.completion],
            "completion_mask": [0] * len(t.prompt) + [1] * len(t.completion),
        }
        for t in _turns(recipe)
    ]
    sequences, clock = 2 * recipe.batch_size, _Clock()
    config = SFTConfig(
        per_device_train_batch_size=1 if one_by_one else sequences,
        gradient_accumulation_steps=sequences if one_by_one else 1,
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
        **_trl_settings(recipe),
    )
    SFTTrainer(recipe.model, config, train_dataset=Dataset.from_list(rows), callbacks=[clock]).train()
    return {"seconds": clock.seconds}


def trl_grpo(recipe: Recipe, one_by_one: bool = False) -> Figures:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def rewards(completions: list[str], **_: Any) -> list[float]:
        return [zlib.crc32(text.encode()) / 2**32 for text in completions]

    tokenizer, turns, clock = AutoTokenizer.from_pretrained(recipe.model), _turns(recipe), _Clock()
    prompts = Dataset.from_list([{"prompt": tokenizer.decode(turn.prompt)} for turn in turns])
    config = GRPOConfig(
        per_device_train_batch_size=recipe.group_size * (1 if one_by_one else recipe.batch_size),
        gradient_accumulation_steps=recipe.batch_size if one_by_one else 1,
        steps_per_generation=1,
        num_generations=recipe.group_size,
        max_completion_length=recipe.max_new_tokens,
        generation_kwargs={"min_new_tokens": recipe.max_new_tokens},
        shuffle_dataset=False,
        **_trl_settings(recipe),
    )
    GRPOTrainer(recipe.model, rewards, config, train_dataset=prompts, callbacks=[clock]).train()
    return {"seconds": clock.seconds, "prompt_tokens": [len(turn.prompt) for turn in turns]}


@torch.no_grad()
def readout(recipe: Recipe) -> Figures:
    """One pass for all the tools, against a plain pass for each up to the end of its name."""
    model = AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.float32).to(Distributed().device)
    policy = Policy(
        model, AutoTokenizer.from_pretrained(recipe.model), "hermes", bf16=recipe.precision == "bf16"
    )
    sides = (pair.perturbed for pair in prepare(recipe, Distributed()).training)
    figures: Figures = {"seconds": [], "plain_seconds": []}
    for side in itertools.islice((side for side in sides if len(side.tools) == 8), recipe.max_steps):
        started = time.perf_counter()
        action_distribution(policy, side).probabilities().tolist()
        figures["seconds"].append(time.perf_counter() - started)

        started, prompt = time.perf_counter(), policy.prompt(side.messages[:-1], side.tools)
        for tool in side.tools:
            tokens = policy.tokenizer.encode(f'{prompt}<tool_call>\n{{"name": "{tool.name}')
            with policy.precision():
                model(torch.tensor([tokens], device=model.device), logits_to_keep=16, use_cache=False)
        _finish()
        figures["plain_seconds"].append(time.perf_counter() - started)
    return figures


class LargestTensor(TorchDispatchMode):
    """Watches every operation, in the backward pass too."""

    elements = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.elements = max(self.elements, *sizes, 0)
        return result


def long_pair(recipe: Recipe) -> Figures:
    figures = ours(recipe)
    with LargestTensor() as largest:
        train(replace(recipe, overwrite=True, max_steps=1))
    return figures | {"largest_tensor": largest.elements}
