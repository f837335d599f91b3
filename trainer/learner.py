"""The model in training, with its optimizer."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..core.errors import CiprError
from ..support.console import logger
from .adapting import Recomputing, choose_weights
from .passes import row_losses
from .policy import Policy
from .preparation import Preparation
from .pretrained import load
from .processes import Processes, idle_pass, local, whole
from .reading import Layout
from .work import Metrics, Update, Work, micro_batches

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Learner:
    """Trained weights are float32, since small updates would round away in bf16.

    The model stays in evaluation mode, since dropout would count as disagreement between the sides.
    """

    def __init__(self, prepared: Preparation, processes: Processes) -> None:
        recipe = prepared.recipe
        self.recipe, self.processes, self._prepared = recipe, processes, prepared
        device = processes.device
        self._bf16 = recipe.precision == "bf16"
        self.micro_batch_tokens = recipe.micro_batch_tokens or (1024 if device.type == "cpu" else 8192)

        # Frozen float32 weights would be cast again in every pass. A sharded model may not fit on one device.
        is_halved = self._bf16 and recipe.lora_rank and not processes.are_sharded
        dtype = torch.bfloat16 if is_halved else torch.float32
        self.policy = self._load_policy(dtype, torch.device("cpu") if processes.are_sharded else device)
        self._lora = choose_weights(self.policy.model, recipe)
        self._recompute = Recomputing(self.policy.model, always=recipe.gradient_checkpointing)
        processes.distribute(self.policy.model, self._bf16)
        self.policy.choose_pass.in_one_call = processes.are_sharded
        self.parameters = {name: p for name, p in self.policy.model.named_parameters() if p.requires_grad}
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), weight_decay=recipe.weight_decay, fused=device.type in ("cuda", "cpu")
        )
        trained = sum(parameter.numel() for parameter in self.parameters.values())
        logger.info(f"Training {trained:,} parameters on {device} in {recipe.precision}{_spread(processes)}.")
        logger.info(f"Readout: {self.policy.choose_pass}.")

    def accumulate(self, update: Update) -> Metrics:
        """Compute the update's gradient, clipped. The metrics are those of all processes."""
        totals, tokens = Counter({"loss": 0.0} | update.metrics), self.policy.tokens_read
        for works in self.processes.in_step(micro_batches(update.works, self.micro_batch_tokens)):
            layout = Layout(works or [])
            # A side is never cut, so one far past the budget would take memory without bound.
            with self._recompute.during(len(layout.tree) > 1.5 * self.micro_batch_tokens):
                totals.update(self._backward(layout, works or [], update))
        parameters = list(self.parameters.values())
        self.processes.sum_gradients(parameters)
        norm = whole(torch.nn.utils.clip_grad_norm_(parameters, self.recipe.max_grad_norm)).item()
        totals["tokens"] = self.policy.tokens_read - tokens
        return self.processes.total(totals) | {"grad_norm": norm}

    def _backward(self, layout: Layout, works: list[Work], update: Update) -> Metrics:
        """With no works, this process only keeps in step with the others."""
        repeats = self.policy.choose_pass.repeats_past(layout.tree, self.micro_batch_tokens)
        if self.processes.any_in_step(repeats):
            return self._backward_by_rows(layout, works, update)
        if not works:
            self._carry_back(None)
            return {}
        loss, metrics = _score(layout, self.policy.logits(layout), works, update)
        self.processes.backward(loss)
        return metrics

    def _backward_by_rows(self, layout: Layout, works: list[Work], update: Update) -> Metrics:
        """Rows past the budget take two rounds: the gradient at the logits, and then a few rows at a time."""
        model = self.policy.model
        with self.processes.inference(model):
            logits = self.policy.logits(layout) if works else None
        metrics: Metrics = {}
        passes: list[Callable[[], Tensor]] = []
        if logits is not None:
            loss, metrics = _score(layout, logits.requires_grad_(), works, update)
            (gradient,) = torch.autograd.grad(loss, logits)
            passes = row_losses(model, layout.tree, layout.wanted, gradient, self.micro_batch_tokens)
        for run in self.processes.in_step(passes):
            self._carry_back(run)
        return metrics

    def _carry_back(self, run: Callable[[], Tensor] | None) -> None:
        with self.policy.precision():
            loss = run() if run else idle_pass(self.policy.model)
        self.processes.backward(loss)

    def apply(self, learning_rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()

    @contextlib.contextmanager
    def reference(self) -> Iterator[Policy]:
        """The model as it was before training. With LoRA, that is this one without its adapters."""
        with self._lora.disable_adapter() if self._lora else contextlib.nullcontext():
            yield self.policy if self._lora else self._frozen_copy

    def state(self) -> dict[str, Tensor]:
        """This process's part of the trained weights and of the optimizer's state."""
        tensors = {name: local(parameter) for name, parameter in self.parameters.items()}
        for name, parameter in self.parameters.items():
            tensors |= {
                f"{name}/{key}": local(v) for key, v in self._optimizer.state.get(parameter, {}).items()
            }
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            if f"{name}/step" in tensors:
                moments = {key: torch.zeros_like(parameter) for key in _MOMENTS}
                self._optimizer.state[parameter] = moments | {
                    "step": torch.zeros((), device=self.processes.device)
                }
        state = self.state()
        if {k: v.shape for k, v in state.items()} != {k: v.shape for k, v in tensors.items()}:
            raise CiprError(f"the checkpoint does not fit the model {self.recipe.model}")
        for name, tensor in state.items():
            tensor.copy_(tensors[name])

    def finished_model(self) -> PreTrainedModel | None:
        """Whole, and with LoRA merged in, for the main process. Training cannot go on afterwards."""
        model, lora = self.policy.model, self._lora
        if self.processes.are_sharded or model.dtype != torch.float32:
            gathered = ((name, whole(parameter)) for name, parameter in self.parameters.items())
            weights = {name: tensor.cpu() for name, tensor in gathered if self.processes.is_main}
            if self.processes.is_main:
                model = load(AutoModelForCausalLM, self.recipe.model, dtype=torch.float32)
                lora = choose_weights(model, self.recipe)
                model.load_state_dict(weights, strict=False)
        if not self.processes.is_main:
            return None
        return lora.merge_and_unload() if lora else model

    @functools.cached_property
    def _frozen_copy(self) -> Policy:
        policy = self._load_policy(torch.bfloat16 if self._bf16 else torch.float32, self.processes.device)
        policy.model.requires_grad_(False)
        return policy

    def _load_policy(self, dtype: torch.dtype, device: torch.device) -> Policy:
        model = load(AutoModelForCausalLM, self.recipe.model, dtype=dtype)
        prompter = self._prepared.encoder.prompter
        return Policy(
            model.to(device).eval(),
            prompter.tokenizer,
            self._prepared.notation,
            prompter.thinking,
            bf16=self._bf16,
        )


def _spread(processes: Processes) -> str:
    if processes.count == 1:
        return ""
    return f", in {processes.count} processes{' with FSDP' if processes.are_sharded else ''}"


def _score(layout: Layout, logits: Tensor, works: list[Work], update: Update) -> tuple[Tensor, Metrics]:
    losses, metrics = [], Counter[str]()
    for work, readings in zip(works, layout.read(logits, update.temperature, update.entropy), strict=True):
        loss, own = work.score(readings)
        losses.append(loss)
        metrics.update(own)
    total = torch.stack(losses).sum()
    return total, {**metrics, "loss": total.item()}
