"""Which of a model's weights train, and what it keeps for the backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.errors import CiprError
from .recipe import Recipe

# Their kernels read `out_proj`'s weight directly, so PEFT refuses to adapt it.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def choose_weights(model: PreTrainedModel, recipe: Recipe) -> Any:
    """In place. With LoRA, what is returned can switch the adapters off, and merge them."""
    lora = _add_lora(model, recipe)
    if recipe.freeze_layers:
        _freeze(model, recipe.freeze_layers)
    return lora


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


def _add_lora(model: PreTrainedModel, recipe: Recipe) -> Any:
    """In place. What is returned can switch the adapters off, and merge them."""
    if not recipe.lora_rank:
        return None
    import peft

    torch.manual_seed(recipe.seed)  # the same in every process
    alpha, targets = recipe.lora_alpha or 2 * recipe.lora_rank, list(recipe.lora_target) or "all-linear"
    for target in recipe.lora_target:
        modules = [module for name, module in model.named_modules() if f".{name}".endswith(f".{target}")]
        if not modules:
            raise CiprError(f"the model has no module {target!r} for --lora-target")
        if any(getattr(module, "weight", None) is model.get_input_embeddings().weight for module in modules):
            raise CiprError(f"--lora-target {target} holds the embeddings, and could not be merged exactly")
    fused = ["out_proj"] if model.config.model_type in _MAMBAS and not recipe.lora_target else None
    try:
        config = peft.LoraConfig(
            r=recipe.lora_rank, lora_alpha=alpha, target_modules=targets, exclude_modules=fused
        )
        lora = peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise CiprError(f"cannot add LoRA: {error}") from None
    for layer in lora.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.cast_input_dtype_enabled = False  # a cast to float32, which autocast would only undo
    return lora


class Recomputing:
    """Gradient checkpointing, for every pass or for some."""

    def __init__(self, model: PreTrainedModel, always: bool) -> None:
        self._always, self._layers = always, []
        if model.supports_gradient_checkpointing:
            model.activation_checkpointing_enable({"use_reentrant": False})
            model.disable_input_require_grads()  # only the reentrant kind needs it, and it undoes freezing
            self._layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        elif always:
            raise CiprError(f"{type(model).__name__} does not support gradient checkpointing")
        self._switch(always)

    @contextlib.contextmanager
    def during(self, wanted: bool) -> Iterator[None]:
        self._switch(wanted or self._always)
        try:
            yield
        finally:
            self._switch(self._always)

    def _switch(self, on: bool) -> None:
        for layer in self._layers:
            layer.training = on  # which it goes by. Its dropout modules stay off
