"""Generating responses from a policy."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, DynamicLayer, GenerationConfig, PreTrainedModel

from ..core.errors import CiprError
from ..support.imports import load_function
from .attention import TREE_ATTENTION
from .model import Policy
from .packing import PrefixTree
from .tokens import Tokens

Prompt = tuple[Tokens, int]  # with the seed of its responses

_LOOK_EVERY, _SPARE_ROOM = 16, 64  # tokens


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
    log_probs: tuple[float, ...] | None = None  # at the temperature, from an engine with other numerics

    @property
    def content(self) -> Tokens:
        return self.tokens[:-1] if self.finish_reason == "stop" else self.tokens


class EngineError(CiprError):
    """An engine in another process has failed. The trainer's own state is sound."""


class Engine(Protocol):
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """`sampling.count` responses to each prompt."""

    def update_weights(self, model: PreTrainedModel) -> None:
        """Called before generating, whenever the model may have changed."""


class LocalEngine:
    """Each prompt is computed once, and drawn from by its own seed. Its batch matters only in rounding."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def update_weights(self, model: PreTrainedModel) -> None:
        """It runs that very model."""

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        responses: dict[int, list[Completion]] = {}
        for batch in _batches([len(tokens) for tokens, _ in prompts], sampling):
            rows = self._decode_in_parts([prompts[index] for index in batch], sampling)
            for place, index in enumerate(batch):
                responses[index] = rows[place * sampling.count : (place + 1) * sampling.count]
        return [responses[index] for index in range(len(prompts))]

    def _decode_in_parts(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        try:
            with self.policy.precision():
                return _decode(self.policy, prompts, sampling)
        except torch.OutOfMemoryError:
            if len(prompts) == 1:
                raise
        halves = prompts[: len(prompts) // 2], prompts[len(prompts) // 2 :]
        return [row for half in halves for row in self._decode_in_parts(half, sampling)]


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
    """The tokens stay on the device. The host looks at them only now and then, to drop finished rows."""
    device, shape = policy.model.device, (sampling.count, sampling.max_new_tokens)
    uniforms = torch.cat([torch.rand(shape, generator=torch.Generator().manual_seed(s)) for _, s in prompts])
    stops, uniforms = torch.tensor(policy.stop_tokens, device=device), uniforms.to(device)
    drawn = torch.zeros_like(uniforms, dtype=torch.long)
    running = torch.arange(len(drawn), device=device)
    look_every = 1 if device.type == "cpu" else _LOOK_EVERY

    logits, rows = _read_prompts(policy, [tokens for tokens, _ in prompts])
    copies = running // sampling.count
    logits = logits[copies]
    rows.keep(copies)
    for step in range(1, sampling.max_new_tokens + 1):
        tokens = drawn[running, step - 1] = _draw(logits, sampling.temperature, uniforms[running, step - 1])
        if step == sampling.max_new_tokens:
            break
        if step % look_every == 0:
            (going,) = (~torch.isin(drawn[running, :step], stops).any(1)).nonzero(as_tuple=True)
            if not len(going):
                break
            if len(going) <= 0.8 * len(running):  # dropping any row copies all the others
                running, tokens = running[going], tokens[going]
                rows.keep(going)
        logits = rows.extend(tokens[:, None], torch.ones_like(tokens)[:, None])

    def until_stop(tokens: list[int]) -> list[int]:
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in policy.stop_tokens), None)]

    return [_completion(policy, until_stop(tokens)) for tokens in drawn.tolist()]


@dataclass
class _Rows:
    """Sequences that grow side by side, padded on the left."""

    model: PreTrainedModel
    mask: Tensor
    cache: Any = None

    def extend(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """The logits after each row's last token."""
        self.mask = torch.cat([self.mask, mask], dim=1)
        # Mamba has no attention, and misreads a long mask.
        attends = getattr(self.model.config.get_text_config(), "num_attention_heads", None)
        output = self.model(
            input_ids=tokens,
            attention_mask=self.mask if attends or self.cache is None else None,
            position_ids=(self.mask.cumsum(1) - 1).clamp_min(0)[:, -tokens.shape[1] :],
            cache=self.cache,
            use_cache=True,
            # An index, since torch would copy the output layer for each row of a slice.
            logits_to_keep=tokens.new_full((1,), tokens.shape[1] - 1),
        )
        self.cache, logits = output.cache, output.logits[:, -1]
        return cast(Tensor, logits)

    def keep(self, rows: Tensor) -> None:
        self.cache.reorder_cache(rows)
        self.mask = self.mask[rows]


class _RoomyLayer(DynamicLayer):
    """Keeps room for further tokens, where its base class copies the whole cache for each."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.device, self.is_initialized = keys, values, keys.device, True
        self._stores = [keys, values]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if (missing := end - self._stores[0].shape[2]) > 0:
            self._stores = [
                torch.nn.functional.pad(s, (0, 0, 0, missing + _SPARE_ROOM)) for s in self._stores
            ]
        keys, values = (store[:, :, :end] for store in self._stores)
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        self.keys, self.values = keys, values
        return keys, values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length, self._stores = self.get_seq_length(), [store[beam_idx] for store in self._stores]
        self.keys, self.values = (store[:, :, :length] for store in self._stores)


def _read_prompts(policy: Policy, prompts: Sequence[Tokens]) -> tuple[Tensor, _Rows]:
    """The logits after each prompt, and the rows to go on from. What the prompts share is computed once."""
    model, width = policy.model, max(map(len, prompts))

    def padded(rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor([[0] * (width - len(row)) + list(row) for row in rows], device=model.device)

    mask = padded([[1] * len(prompt) for prompt in prompts])
    tree = PrefixTree()
    paths = [tree.add(prompt)[1:] for prompt in prompts]
    ends = sorted({path[-1] for path in paths})
    if not (read := policy.choose_pass.prefill(tree, ends)):
        rows = _Rows(model, mask[:, :0])
        return rows.extend(padded(prompts), mask), rows
    (logits, cache), nodes = read, padded(paths)
    for n, layer in enumerate(cache.layers):
        # Under autocast keys are float32, and attention would cast them all again for each token.
        states = (own.bfloat16() if policy.bf16 else own for own in (layer.keys, layer.values))
        cache.layers[n] = _RoomyLayer(*(own[0][:, nodes].transpose(0, 1) for own in states))
    return logits[[ends.index(path[-1]) for path in paths]], _Rows(model, mask, cache)


def _draw(logits: Tensor, temperature: float, uniforms: Tensor) -> Tensor:
    if not temperature:
        return logits.argmax(-1)
    cumulative = (logits.float() / temperature).softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp_max(logits.shape[1] - 1)


def _completion(policy: Policy, tokens: Sequence[int]) -> Completion:
    return Completion(tuple(tokens), "stop" if tokens[-1] in policy.stop_tokens else "length")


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
