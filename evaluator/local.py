"""The client for a transformers model in this process."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from ..core.errors import CiprError, OverLimit
from ..policy.engine import LocalEngine, Sampling
from ..policy.model import Policy, context_length, load_model, load_tokenizer, uses_bf16
from ..policy.rendering import Renderer
from ..policy.scoring import ActionDistribution, ScoreRequest
from ..policy.tokens import Encoder, Tokens, Turn
from ..support.console import logger
from .clients import Choice, Client, EvalResponse, GenerationSettings
from .requests import EvalRequest

_BATCHES_SORTED_TOGETHER = 8


def choose_precision(setting: str) -> str:
    return "bf16" if uses_bf16(setting, _device()) else "fp32"


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class _Prompt(NamedTuple):
    request: EvalRequest
    tokens: Tokens
    room: int  # how many new tokens may follow
    decisions: list[Turn]  # to read in choice mode


class LocalClient(Client):
    batched = True

    def __init__(self, generation: GenerationSettings, batch_size: int) -> None:
        self._generation, self._batch_size = generation, batch_size
        self.capacity = batch_size * _BATCHES_SORTED_TOGETHER
        self._tokenizer = load_tokenizer(generation.model)
        self._context = context_length(generation.model)
        self._renderer = Renderer(self._tokenizer, generation.notation, bool(generation.thinking))
        self._encoder = Encoder(self._renderer)
        if generation.mode == "generate":
            self._renderer.check_parsable()
        logger.info(f"Notation: {self._renderer}.")

    def answer(self, requests: list[EvalRequest]) -> Iterator[tuple[EvalRequest, EvalResponse]]:
        try:
            yield from self._answer_all(requests)
        except torch.OutOfMemoryError:
            raise CiprError("the device ran out of memory: resume with a lower --batch-size") from None

    @functools.cached_property
    def _policy(self) -> Policy:
        """Loaded on first use: a finished run needs no weights."""
        generation = self._generation
        dtype = torch.bfloat16 if generation.precision == "bf16" else torch.float32
        model = load_model(generation.model, dtype, device=_device()).eval()
        if generation.mode == "choice" and dtype != torch.float32:
            _keep_logits_in_float32(model)
        return Policy(model, self._tokenizer, generation.notation, bool(generation.thinking))

    def _answer_all(self, requests: list[EvalRequest]) -> Iterator[tuple[EvalRequest, EvalResponse]]:
        """Prompts that begin alike go together, since a batch computes once what they share."""
        prompts, failures = [], []
        for request in requests:
            try:
                prompts.append(self._encode(request))
            except CiprError as error:
                failures.append(
                    (request, EvalResponse(error=str(error), overflow=isinstance(error, OverLimit)))
                )
        answer = self._choose if self._generation.mode == "choice" else self._generate
        prompts.sort(key=lambda prompt: (prompt.room, prompt.tokens))
        for _, group in itertools.groupby(prompts, lambda prompt: prompt.room):
            while batch := list(itertools.islice(group, self._batch_size)):
                yield from zip((prompt.request for prompt in batch), answer(batch), strict=True)
        yield from failures  # last, since many errors before any answer stop the run

    def _encode(self, request: EvalRequest) -> _Prompt:
        shown = request.shown
        if self._generation.mode == "generate":
            tokens = self._encoder.prompt(shown, len(shown.messages))
            return _Prompt(request, tokens, self._room_after(tokens), [])
        turn = self._encoder.turn(shown, len(shown.messages) - 1, decisions=True)
        return _Prompt(
            request, turn.prompt, self._room_after(turn.prompt + turn.completion), [turn.choices_only()]
        )

    def _room_after(self, tokens: Tokens) -> int:
        context, most = self._context, self._generation.max_new_tokens
        if context and len(tokens) >= context:
            raise OverLimit(f"the prompt does not fit the model's context of {context:,} tokens")
        return min(most, context - len(tokens)) if context else most

    @torch.no_grad()
    def _choose(self, batch: list[_Prompt]) -> Iterator[EvalResponse]:
        items = [ScoreRequest(prompt.request.shown, prompt.decisions) for prompt in batch]
        for prompt, (scores,) in zip(batch, self._policy.score(items, one_tree=True), strict=True):
            assert scores.actions
            yield _chosen(scores.actions, len(prompt.tokens))

    def _generate(self, batch: list[_Prompt]) -> Iterator[EvalResponse]:
        """Each request has its own seed, so that its batch matters only through rounding."""
        policy, generation, room = self._policy, self._generation, batch[0].room
        seeded = [
            (prompt.tokens, int(prompt.request.key[:8], 16) ^ (generation.seed or 0)) for prompt in batch
        ]
        whole_batch = len(batch) * (max(len(prompt.tokens) for prompt in batch) + room)
        responses = LocalEngine(policy).generate(
            seeded, Sampling(1, room, generation.temperature, whole_batch)
        )
        for (request, tokens, *_), (response,) in zip(batch, responses, strict=True):
            new = list(response.content)
            text = str(self._tokenizer.decode(new, clean_up_tokenization_spaces=False))
            yield EvalResponse.parsed(
                text,
                functools.partial(self._renderer.parse, text, request.shown.tools),
                request,
                cut_off=response.finish_reason == "length",
                prompt_tokens=len(tokens),
                output_tokens=len(new),
            )


def _keep_logits_in_float32(model: PreTrainedModel) -> None:
    """bf16 rounds a logit to about an eighth, so close tools would tie and the first would win."""
    head = model.get_output_embeddings()
    for name, weight in list(head.named_parameters()):  # a copy, since the embeddings may share it
        setattr(head, name, torch.nn.Parameter(weight.float()))
    head.register_forward_pre_hook(lambda _, inputs: inputs[0].float())


def _chosen(actions: ActionDistribution, prompt_tokens: int) -> EvalResponse:
    # A request has no twins to fold away, so its last column holds undeclared names alone.
    names = torch.stack([*actions.offered.values(), actions.tools[:, -1]], dim=1)
    if names.isnan().any() or actions.gate.isnan().any():
        return EvalResponse(error="the model's probabilities are not numbers")
    return EvalResponse(choice=Choice(actions.gate.tolist(), names.tolist()), prompt_tokens=prompt_tokens)
