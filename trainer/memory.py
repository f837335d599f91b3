"""What training takes of a device's memory, and so how many tokens a pass gets and what it recomputes."""

import torch

from ..policy.logits import chunk_rows
from ..policy.model import ModelSize
from .distributed import Distributed
from .recipe import Recipe

_USABLE = 0.9  # of the free memory. The rest is for fragments, kernels and this estimate's error
_FEWEST_TOKENS, _MOST_TOKENS = 2048, 16384  # in a pass on a GPU
_CPU_TOKENS, _CPU_SAMPLING_TOKENS = 1024, 65536


def free_memory(distributed: Distributed) -> int | None:
    """In bytes, on the fullest GPU. A CPU's settings are fixed, so that a recipe means the same on each."""
    if (device := distributed.device).type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(min(distributed.all_gather(torch.cuda.mem_get_info(device)[0] + cached)))


class Memory:
    """An estimate in bytes, for a recipe with nothing left open. `benchmarks/simulated.py` checks it."""

    def __init__(self, recipe: Recipe, size: ModelSize, distributed: Distributed) -> None:
        self._size, self._free = size, free_memory(distributed)
        self._layers = size.layers - (recipe.freeze_layers or 0)  # that the backward pass reaches
        self._keepable = 0 if recipe.gradient_checkpointing else self._layers
        number = 2 if recipe.precision == "bf16" else 4  # bytes of a weight or an activation in a pass
        self._layer = (3 if number == 2 else 4) * size.features + size.scanned  # for each token
        self._fixed = _weights(recipe, size, number, distributed)
        # A chunk's logits, their softmax and the gradients of both, and then the output layer's own gradient.
        self._fixed += (
            16
            * min(chunk_rows(size.vocabulary), _MOST_TOKENS if self._free else _CPU_TOKENS)
            * size.vocabulary
        )
        self._fixed += 0 if recipe.lora_rank else 8 * size.vocabulary * size.hidden

        if self._free is None:
            self.tokens = recipe.micro_batch_tokens or _CPU_TOKENS
            self.sampling_tokens = recipe.sampling_tokens or _CPU_SAMPLING_TOKENS
            self._room = self._activations(self.tokens * 3 // 2, self._layers)
        else:
            self._room = int(_USABLE * self._free) - self._fixed
            fitting = self._room // self._activations(1, self._keepable) // 256 * 256
            self.tokens = recipe.micro_batch_tokens or min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS)
            sampled = 3 * number * size.cached + self._layer // recipe.group_size  # a cache grows by copying
            self.sampling_tokens = recipe.sampling_tokens or max(1, self._room // sampled)

    def recomputed(self, tokens: int) -> int:
        """How many layers a pass must run again in the backward pass, to fit."""
        spare = (self._room - self._activations(tokens, 0)) // max(1, tokens * self._layer)
        return self._layers - min(max(spare, 0), self._keepable)

    def peak(self, tokens: int) -> int:
        return self._fixed + self._activations(tokens, self._layers - self.recomputed(tokens))

    def fits(self, tokens: int) -> bool:
        return self._free is None or self._activations(tokens, 0) <= self._room

    def shrink(self, tokens: int, trees: int) -> bool:
        """After a pass ran out of memory, plan for half of it. False if nothing is left to give up."""
        kept = self._layers - self.recomputed(tokens)
        self._room = self._activations(tokens, kept) // 2
        if can_split := trees > 1 and self.tokens > 1:
            self.tokens = min(self.tokens, tokens) // 2
        return can_split or kept > 0

    def describe(self, longest: int) -> str:
        """`longest` is the most tokens that must go in one pass."""
        peak = max(self.peak(self.tokens), self.peak(longest))
        free = "" if self._free is None else f" of {self._free / 2**30:.1f} free"
        text = f"about {peak / 2**30:.1f} GiB{free}, in passes of {self.tokens:,} tokens"
        if layers := self.recomputed(most := max(self.tokens, longest)):
            text += f"; at {most:,} tokens, {layers} of {self._layers} layers are recomputed"
        return text

    def _activations(self, tokens: int, kept: int) -> int:
        """Each layer's input, all of the layers that are kept, and one at work with its gradients."""
        return tokens * (4 * self._size.hidden * (self._layers - kept) + (2 * kept + 3) * self._layer // 2)


def _weights(recipe: Recipe, size: ModelSize, number: int, distributed: Distributed) -> int:
    """A trained weight has a gradient and AdamW's two moments, all in float32, and perhaps a cast to bf16."""
    layers, rank = size.layers - (recipe.freeze_layers or 0), recipe.lora_rank
    trained = rank * size.features * layers if rank else size.parameters * layers // size.layers
    frozen = size.parameters - (0 if rank else trained)
    reference = (
        number * size.parameters if recipe.algorithm == "grpo" and recipe.reference_weight and not rank else 0
    )
    if distributed.is_fsdp:  # which gathers the whole model to sample and validate
        return (16 * trained + 4 * frozen) // distributed.world_size + number * size.parameters + reference
    return (18 if number == 2 else 16) * trained + (number if rank else 4) * frozen + reference
