"""What an objective asks for, and the model and optimizer that turn it into an update."""

import contextlib
import functools
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..policy.forward import Exact, idle_pass, probe, row_losses
from ..policy.logits import Logits
from ..policy.model import Policy, load_model, model_size
from ..policy.packing import ROOT
from ..policy.rendering import Renderer
from ..policy.scoring import PackedBatch, ScoreRequest, Scores, micro_batches
from ..support.console import logger
from .distributed import Distributed, full_tensor
from .memory import Memory
from .recipe import Recipe

Metrics = dict[str, float]

# Their kernels read `out_proj`'s weight directly, so PEFT refuses to adapt it.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def _no_loss(scores: list[Scores], target: list[Scores]) -> tuple[Tensor, Metrics]:
    return scores[0].log_probs.sum() * 0, {}


@dataclass(frozen=True, eq=False)
class LossItem(ScoreRequest):
    """Turns to score, and their loss. It gets their scores and, detached, those of an earlier `target`."""

    loss: Callable[[list[Scores], list[Scores]], tuple[Tensor, Metrics]] = _no_loss
    target: "LossItem | None" = None


@dataclass
class Minibatch:
    """One process's part in one update.

    Losses and metrics are summed over all items and processes, so each comes divided by its global count.
    """

    items: list[LossItem]
    metrics: Metrics = field(default_factory=dict)
    temperature: float = 1.0
    entropy: bool = False
    _scored: dict[LossItem | None, list[Scores]] = field(default_factory=lambda: {None: []})

    def loss(self, items: Sequence[LossItem], packed: PackedBatch, logits: Logits) -> tuple[Tensor, Metrics]:
        """Of the next few items. Targets outlast their micro-batch, and so need no pass of their own."""
        losses, metrics = [], Counter[str]()
        for item, scores in zip(items, packed.score(logits, self.temperature, self.entropy), strict=True):
            loss, own = item.loss(scores, self._scored[item.target])
            self._scored[item] = [each.detach() for each in scores]
            losses.append(loss)
            metrics.update(own)
        total = torch.stack(losses).sum()
        return total, {**metrics, "loss": total.item()}


class Objective(Protocol):
    def prepare(self, batch: Sequence[Pair]) -> Any:
        """Every process gets the whole batch. It may run ahead in a worker, so it leaves the model alone."""

    def minibatches(self, prepared: Any, step: int, /) -> Iterator[Minibatch]:
        """Every process yields as many as the others. An update follows each."""


class Learner:
    """Trained weights are float32, since small updates would round away in bf16.

    The model stays in evaluation mode, since dropout would count as disagreement between the sides.
    """

    def __init__(self, recipe: Recipe, renderer: Renderer, distributed: Distributed) -> None:
        self.recipe, self.distributed, self._renderer = recipe, distributed, renderer
        device, self._bf16 = distributed.device, recipe.precision == "bf16"
        self.memory = Memory(recipe, model_size(recipe.model), distributed)

        # Frozen float32 weights would be cast again in every pass.
        in_bf16 = self._bf16 and bool(recipe.lora_rank)
        self.policy = self._load_policy_to_shard() if distributed.is_fsdp else self._load_policy(in_bf16)
        model = self.policy.model
        self._lora = _choose_weights(model, recipe)
        self._checkpointed = _checkpointed_layers(model, required=recipe.gradient_checkpointing)
        self._recompute(self.memory.recomputed(1))
        if distributed.is_fsdp:
            distributed.shard_model(model, self._bf16)
        self.policy.choose_pass.in_one_call = distributed.is_fsdp
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=recipe.weight_decay, fused=device.type in ("cuda", "cpu")
        )
        trained = sum(parameter.numel() for parameter in self.parameters.values())
        spread = f", in {distributed.world_size} processes" if distributed.world_size > 1 else ""
        spread += " with FSDP" if distributed.is_fsdp else ""
        logger.info(f"Training {trained:,} parameters on {device} in {recipe.precision}{spread}.")
        logger.info(f"Readout: {self.policy.choose_pass}.")

    def accumulate(self, minibatch: Minibatch) -> Metrics:
        """Compute the gradient, clipped. The metrics are those of all processes."""
        while (totals := self._sum_passes(minibatch)) is None:
            self.drop_gradient()  # the failed pass has left a part of its own
            gc.collect()
        parameters = list(self.parameters.values())
        self.distributed.sum_gradients(parameters)
        norm = full_tensor(torch.nn.utils.clip_grad_norm_(parameters, self.recipe.max_grad_norm)).item()
        return self.distributed.all_reduce(totals) | {"grad_norm": norm}

    def _sum_passes(self, minibatch: Minibatch) -> Metrics | None:
        """None if memory ran out, and smaller passes are worth a try."""
        totals = Counter({"loss": 0.0} | minibatch.metrics)
        for items in self.distributed.in_step(micro_batches(minibatch.items, self.memory.tokens)):
            packed = PackedBatch(items or [])
            tokens, trees = len(packed.tree), len(packed.tree.children(ROOT))
            self._recompute(self.memory.recomputed(tokens))
            try:
                totals.update(self._backward(packed, functools.partial(minibatch.loss, items or [], packed)))
            except torch.OutOfMemoryError:
                # Under FSDP, the other processes are waiting inside this pass.
                if self.distributed.is_fsdp or not self.memory.shrink(tokens, trees):
                    raise
                logger.warning(f"a pass of {tokens:,} tokens ran out of memory: going on with half as much")
                return None
            totals["tokens"] += tokens
        return dict(totals)

    def step(self, learning_rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self.drop_gradient()

    def drop_gradient(self) -> None:
        self._optimizer.zero_grad()

    def _backward(self, packed: PackedBatch, loss_of: Callable[[Logits], tuple[Tensor, Metrics]]) -> Metrics:
        """With an empty batch, this process only keeps in step with the others."""
        policy, distributed, budget = self.policy, self.distributed, self.memory.tokens
        by_rows = policy.choose_pass.repeats_past(packed.tree, budget)
        by_rows = any(distributed.all_gather(by_rows)) if distributed.is_fsdp else by_rows
        if packed.tree and not by_rows:
            loss, metrics = loss_of(policy.logits(packed))
            distributed.backward(loss)
            return metrics

        metrics, passes = {}, []
        if by_rows:  # too many for one pass: first the gradient at the logits, then a few rows at a time
            with distributed.inference(policy.model):
                logits = policy.run(packed).float() if packed.tree else None
            if logits is not None:
                loss, metrics = loss_of(Logits.whole(logits.requires_grad_()))
                (gradient,) = torch.autograd.grad(loss, logits)
                passes = row_losses(policy.model, packed.tree, packed.wanted, gradient, budget)
        for run in distributed.in_step(passes) if by_rows else [None]:
            with policy.precision():
                loss = run() if run else idle_pass(policy.model)
            distributed.backward(loss)
        return metrics

    def _recompute(self, count: int) -> None:
        """The lowest layers, since the others' activations are gone when their turn comes."""
        for number, layer in enumerate(self._checkpointed):
            layer.training = number < count  # checkpointing goes by it. Dropout modules stay off

    @contextlib.contextmanager
    def reference(self) -> Iterator[Policy]:
        """The model as it was before training. With LoRA, that is this one without its adapters."""
        with contextlib.ExitStack() as restore:
            # PEFT's `disable_adapter` would thaw the adapters of frozen layers.
            for layer in _adapters(self._lora) if self._lora else ():
                layer.set_scale("default", 0)
                restore.callback(layer.set_scale, "default", 1)
            yield self.policy if self._lora else self._frozen_copy

    def state_dict(self) -> dict[str, Tensor]:
        """The trained weights and the optimizer's state, sharing their memory."""
        tensors: dict[str, Tensor] = dict(self.parameters)
        for name, parameter in self.parameters.items():
            tensors |= {f"{name}/{key}": v for key, v in self._optimizer.state.get(parameter, {}).items()}
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def state_to_load(self, stored: Container[str]) -> dict[str, Tensor]:
        """With room for the moments of each weight that had a gradient before."""
        for name, parameter in self.parameters.items():
            if f"{name}/step" in stored:
                moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[parameter] = moments | {
                    "step": torch.zeros((), device=parameter.device)
                }
        return self.state_dict()

    def finished_model(self) -> PreTrainedModel | None:
        """Whole, and with LoRA merged in, for the main process. Training cannot go on afterwards."""
        model, lora = self.policy.model, self._lora
        if self.distributed.is_fsdp or model.dtype != torch.float32:
            gathered = ((name, full_tensor(parameter)) for name, parameter in self.parameters.items())
            weights = {name: tensor.cpu() for name, tensor in gathered if self.distributed.is_main}
            if self.distributed.is_main:
                model = load_model(self.recipe.model)
                lora = _choose_weights(model, self.recipe)
                model.load_state_dict(weights, strict=False)
        if not self.distributed.is_main:
            return None
        return lora.merge_and_unload() if lora else model

    @functools.cached_property
    def _frozen_copy(self) -> Policy:
        policy = self._load_policy(self._bf16)
        policy.model.requires_grad_(False)
        return policy

    def _load_policy(self, in_bf16: bool) -> Policy:
        dtype = torch.bfloat16 if in_bf16 else torch.float32
        return self._policy_of(load_model(self.recipe.model, dtype, self._bf16, self.distributed.device))

    def _load_policy_to_shard(self) -> Policy:
        """Only the main process holds the weights, on the host. The others have a model of meta tensors."""
        is_main = self.distributed.is_main
        model = load_model(
            self.recipe.model, bf16=self._bf16, device=torch.device("cpu" if is_main else "meta")
        )
        return self._policy_of(model, self.distributed.all_gather(probe(model) if is_main else None)[0])

    def _policy_of(self, model: PreTrainedModel, exact: Exact | None = None) -> Policy:
        renderer = self._renderer
        prompting = renderer.tokenizer, renderer.notation_setting, renderer.thinking
        return Policy(model.eval(), *prompting, bf16=self._bf16, exact=exact)


def _choose_weights(model: PreTrainedModel, recipe: Recipe) -> Any:
    """In place. With LoRA, what is returned can merge the adapters."""
    lora = _add_lora(model, recipe, recipe.lora_rank) if recipe.lora_rank else None
    if recipe.freeze_layers:
        _freeze(model, recipe.freeze_layers)
    return lora


def _add_lora(model: PreTrainedModel, recipe: Recipe, rank: int) -> Any:
    import peft  # slow, and only LoRA needs it

    torch.manual_seed(recipe.seed)  # the same in every process
    alpha, targets = recipe.lora_alpha or 2 * rank, list(recipe.lora_target) or "all-linear"
    for target in recipe.lora_target:
        modules = [module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not modules:
            raise CiprError(f"the model has no module {target!r} for --lora-target")
        if any(getattr(module, "weight", None) is model.get_input_embeddings().weight for module in modules):
            raise CiprError(f"--lora-target {target} holds the embeddings, and could not be merged exactly")
    fused = ["out_proj"] if model.config.model_type in _MAMBAS and not recipe.lora_target else None
    try:
        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, exclude_modules=fused)
        lora = peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise CiprError(f"cannot add LoRA: {error}") from None
    for layer in _adapters(lora):
        layer.cast_input_dtype_enabled = False  # a cast to float32, which autocast would only undo
    return lora


def _adapters(lora: torch.nn.Module) -> list[Any]:
    return [layer for layer in lora.modules() if hasattr(layer, "lora_A")]


def _freeze(model: PreTrainedModel, count: int) -> None:
    """All that comes before the trained layers is frozen too, so that the backward pass ends there."""
    depth = model.config.get_text_config().num_hidden_layers
    if count >= depth:
        raise CiprError(f"--freeze-layers {count} leaves none of the model's {depth} layers to train")
    modules = list(model.get_decoder().modules())
    layers = next((m for m in modules if isinstance(m, torch.nn.ModuleList) and len(m) == depth), None)
    if layers is None:
        raise CiprError(f"--freeze-layers cannot find the layers of {type(model).__name__}")
    for module in (*layers[:count], *(m for m in modules if isinstance(m, torch.nn.Embedding))):
        module.requires_grad_(False)


def _checkpointed_layers(model: PreTrainedModel, required: bool) -> list[torch.nn.Module]:
    if not model.supports_gradient_checkpointing:
        if required:
            raise CiprError(f"{type(model).__name__} does not support gradient checkpointing")
        return []
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only the reentrant kind needs it, and it undoes freezing
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return list(
        itertools.dropwhile(lambda layer: not any(p.requires_grad for p in layer.parameters()), layers)
    )
