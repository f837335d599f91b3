"""Generating responses from a policy."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from ..core.errors import CiprError
from ..support.imports import load_function
from .model import Policy
from .packing import TREE_ATTENTION
from .tokens import Tokens

Prompt = tuple[Tokens, int]  # with the seed of its responses


@dataclass(frozen=True)
class Sampling:
    """How to sample: from the whole vocabulary, at a temperature."""

    count: int  # responses to each prompt
    max_new_tokens: int
    temperature: float  # 0 is greedy, which only `LocalEngine` is asked for
    batch_tokens: int  # about how many tokens may be cached at once


class Completion(NamedTuple):
    tokens: Tokens  # with the one that ended it
    finish_reason: Literal["stop", "length"]
    log_probs: tuple[float, ...] | None = None  # at the temperature, if the engine tells them

    @property
    def content(self) -> Tokens:
        return self.tokens[:-1] if self.finish_reason == "stop" else self.tokens


class Engine(Protocol):
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """`sampling.count` responses to each prompt."""

    def update_weights(self, model: PreTrainedModel) -> None:
        """Called before generating, whenever the model may have changed."""


class LocalEngine:
    """Each prompt is computed once, and its responses depend on its own seed, whatever shares the batch."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def update_weights(self, model: PreTrainedModel) -> None:
        """It runs that very model."""

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        responses: dict[int, list[Completion]] = {}
        for batch in _batches([len(tokens) for tokens, _ in prompts], sampling):
            with self.policy.precision():
                rows = _decode(self.policy, [prompts[index] for index in batch], sampling)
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


def _decode(policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
    model, device, width = policy.model, policy.model.device, max(len(tokens) for tokens, _ in prompts)
    tokens = torch.tensor([(0,) * (width - len(own)) + own for own, _ in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(own)) + [1] * len(own) for own, _ in prompts], device=device)
    shape = sampling.count, sampling.max_new_tokens
    uniforms = torch.cat(
        [torch.rand(shape, generator=torch.Generator().manual_seed(seed)) for _, seed in prompts]
    )
    stops, uniforms = torch.tensor(policy.stop_tokens, device=device), uniforms.to(device)

    # Mamba has no attention, and misreads a long mask.
    attends = getattr(model.config.get_text_config(), "num_attention_heads", None)
    responses: list[list[int]] = [[] for _ in uniforms]
    log_probs: list[list[float]] = [[] for _ in uniforms]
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
        drawn, likelihood = _draw(logits[rows], sampling.temperature, uniforms[running, step])
        for row, token, log_prob in zip(running.tolist(), drawn.tolist(), likelihood.tolist(), strict=True):
            responses[row].append(token)
            log_probs[row].append(log_prob)

        goes_on = ~torch.isin(drawn, stops)
        running, rows, tokens = running[goes_on], rows[goes_on], drawn[goes_on, None]
        if not len(running):
            break
        # A prompt's cache is copied for its responses, and finished ones leave.
        if not (step and goes_on.all()):
            cache.reorder_cache(rows)
        mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
    return [_completion(policy, own, tuple(scores)) for own, scores in zip(responses, log_probs, strict=True)]


def _draw(logits: Tensor, temperature: float, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability."""
    probabilities = (logits / (temperature or 1)).float().softmax(-1)
    if temperature:
        cumulative = probabilities.cumsum(-1)
        drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        drawn = drawn.clamp_max(logits.shape[1] - 1)
    else:
        drawn = logits.argmax(-1, keepdim=True)
    return drawn[:, 0], probabilities.gather(1, drawn)[:, 0].log()


def _completion(
    policy: Policy, tokens: Sequence[int], log_probs: tuple[float, ...] | None = None
) -> Completion:
    return Completion(tuple(tokens), "stop" if tokens[-1] in policy.stop_tokens else "length", log_probs)


# A user's own way to generate: from prompts to the token ids of each one's responses.
Sampler = Callable[[Policy, Sequence[Prompt], Sampling], Sequence[Sequence[Sequence[int]]]]


class SamplerEngine(LocalEngine):
    def __init__(self, policy: Policy, sampler: Sampler) -> None:
        super().__init__(policy)
        self._sampler = sampler

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        drawn = self._sampler(self.policy, prompts, sampling) if prompts else []
        if [len(own) for own in drawn] != [sampling.count] * len(prompts) or not all(
            all(map(len, own)) for own in drawn
        ):
            raise CiprError(
                f"the sampler should give {sampling.count} responses to each prompt, each of some tokens"
            )
        return [[_completion(self.policy, tokens) for tokens in own] for own in drawn]


def continuous(policy: Policy, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Tokens]]:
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
    attention = model.config._attn_implementation
    model.set_attn_implementation(attention.replace(TREE_ATTENTION, "sdpa"))  # it takes only names of its own
    try:
        outputs = model.generate_batch([list(tokens) for tokens, _ in prompts], generation, batching)
    finally:
        model.set_attn_implementation(attention)
    waiting: dict[Tokens, list[Tokens]] = {}
    for output in outputs.values():
        if output.error:
            raise CiprError(f"continuous batching failed ({output.error}): use --sampler batched")
        waiting.setdefault(tuple(output.prompt_ids), []).append(tuple(output.generated_tokens))
    return [[waiting[tokens].pop() for _ in range(sampling.count)] for tokens, _ in prompts]


def load_engine(sampler: str) -> Callable[[Policy], Engine]:
    """`batched`, `continuous`, or a user's `file.py:function`."""
    function: Sampler | None = load_function(
        "sampler", sampler, {"batched": None, "continuous": continuous}, Path()
    )
    return functools.partial(SamplerEngine, sampler=function) if function else LocalEngine
