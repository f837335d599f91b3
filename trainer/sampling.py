"""Drawing responses from the policy. A sampler is one function, so that another engine can take its place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig

from ..core.errors import CiprError
from ..support.imports import load_function
from .policy import Policy
from .vocabulary import Tokens


@dataclass(frozen=True)
class Sampling:
    """How to sample: from the whole vocabulary, at a temperature."""

    count: int  # responses to each prompt
    max_new_tokens: int
    temperature: float  # 0 is greedy, which only `batched` is asked for
    batch_tokens: int  # about how many tokens may be cached at once


# From prompts, each with a seed, to each one's responses. A response includes the token that ended it.
Sampler = Callable[[Policy, Sequence[tuple[Tokens, int]], Sampling], Sequence[Sequence[Sequence[int]]]]


def batched(policy: Policy, prompts: Sequence[tuple[Tokens, int]], sampling: Sampling) -> list[list[Tokens]]:
    """Each prompt is computed once, and its responses depend on its own seed, whatever shares the batch."""
    responses: dict[int, list[Tokens]] = {}
    for batch in _batches([len(tokens) for tokens, _ in prompts], sampling):
        with policy.precision():
            rows = _decode(policy, [prompts[index] for index in batch], sampling)
        for place, index in enumerate(batch):
            responses[index] = rows[place * sampling.count : (place + 1) * sampling.count]
    return [responses[index] for index in range(len(prompts))]


def _batches(lengths: list[int], sampling: Sampling) -> Iterator[list[int]]:
    """Prompts of like length go together, to spare padding."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while waiting:
        size = max(
            1, sampling.batch_tokens // (sampling.count * (lengths[waiting[0]] + sampling.max_new_tokens))
        )
        yield waiting[:size]
        waiting = waiting[size:]


def _decode(policy: Policy, prompts: Sequence[tuple[Tokens, int]], sampling: Sampling) -> list[Tokens]:
    model, device, width = policy.model, policy.model.device, max(len(tokens) for tokens, _ in prompts)
    tokens = torch.tensor([(0,) * (width - len(own)) + own for own, _ in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own, _ in prompts], device=device)
    shape = sampling.count, sampling.max_new_tokens
    chances = torch.cat(
        [torch.rand(shape, generator=torch.Generator().manual_seed(seed)) for _, seed in prompts]
    )
    stops, chances = torch.tensor(policy.stop_tokens, device=device), chances.to(device)

    # Mamba has no attention, and misreads a long mask.
    attends = getattr(model.config.get_text_config(), "num_attention_heads", None)
    responses: list[list[int]] = [[] for _ in chances]
    running, cache = torch.arange(len(responses), device=device), None
    for step in range(sampling.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp_min(0)[:, -tokens.shape[1] :]
        inputs = {
            "input_ids": tokens,
            "attention_mask": mask if attends or not step else None,
            "position_ids": positions,
        }
        # An index, since torch would copy the output layer for each row of a slice.
        last = torch.tensor([tokens.shape[1] - 1], device=device)
        output = model(**inputs, cache=cache, use_cache=True, logits_to_keep=last)
        cache, logits = output.cache, output.logits[:, -1]
        rows = torch.arange(len(logits), device=device).repeat_interleave(1 if step else sampling.count)
        drawn = _draw(logits[rows], sampling.temperature, chances[running, step])
        for response, token in zip(running.tolist(), drawn.tolist(), strict=True):
            responses[response].append(token)

        goes_on = ~torch.isin(drawn, stops)
        running, rows, tokens = running[goes_on], rows[goes_on], drawn[goes_on, None]
        if not len(running):
            break
        # A prompt's cache is copied for its responses, and finished ones leave.
        if not (step and goes_on.all()):
            cache.reorder_cache(rows)
        mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
    return list(map(tuple, responses))


def _draw(logits: Tensor, temperature: float, chances: Tensor) -> Tensor:
    if not temperature:
        return logits.argmax(-1)
    cumulative = (logits / temperature).float().softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, chances[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_max(logits.shape[1] - 1)


def continuous(
    policy: Policy, prompts: Sequence[tuple[Tokens, int]], sampling: Sampling
) -> list[list[Tokens]]:
    """Through transformers' continuous batching. Its draws depend on all the prompts together."""
    if policy.choose_pass.in_one_call:
        raise CiprError("continuous batching does not work with FSDP: use --sampler batched")
    generation = GenerationConfig(
        max_new_tokens=sampling.max_new_tokens,
        do_sample=True,
        temperature=sampling.temperature,
        top_k=0,
        eos_token_id=policy.stop_tokens,
        num_return_sequences=sampling.count,
    )
    pages = max(
        sampling.batch_tokens, sampling.count * (max(len(p) for p, _ in prompts) + sampling.max_new_tokens)
    )
    batching = ContinuousBatchingConfig(
        num_blocks=pages // 256 + 2 * sampling.count, max_batch_tokens=2048, seed=prompts[0][1]
    )
    model: Any = policy.model
    outputs = model.generate_batch([list(tokens) for tokens, _ in prompts], generation, batching)
    waiting: dict[Tokens, list[Tokens]] = {}
    for output in outputs.values():
        if output.error:
            raise CiprError(f"continuous batching failed ({output.error}): use --sampler batched")
        waiting.setdefault(tuple(output.prompt_ids), []).append(tuple(output.generated_tokens))
    return [[waiting[tokens].pop() for _ in range(sampling.count)] for tokens, _ in prompts]


SAMPLERS: dict[str, Sampler] = {"batched": batched, "continuous": continuous}


def load_sampler(name: str) -> Sampler:
    return load_function("sampler", name, SAMPLERS, Path())
