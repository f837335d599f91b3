"""A model together with the way it is prompted, and what can be read from it."""

import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..core.errors import CiprError
from ..core.records import Message, Sample, Tool
from .actions import ActionDistribution
from .encoding import Encoder, Turn
from .passes import PassChooser
from .pretrained import load, model_info
from .prompts import Prompter
from .reading import Layout, Readable, Reading

# On a CPU, bf16 products keep a kernel for each of the last 1,024 shapes, which comes to gigabytes.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "64")


class Policy:
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        notation: str = "auto",
        thinking: bool = False,
        *,
        bf16: bool = False,
    ) -> None:
        if len(tokenizer) > (rows := model.config.get_text_config().vocab_size):
            raise CiprError(f"the tokenizer has {len(tokenizer):,} tokens, but the model only {rows:,}")
        self.model = model
        self.tokenizer = tokenizer
        self.prompter = Prompter(tokenizer, notation, thinking)
        self.encoder = Encoder(self.prompter)
        self.choose_pass = PassChooser(model)
        self.tokens_read = 0
        self._bf16 = bf16

    @classmethod
    def load(cls, name: str | Path) -> "Policy":
        """A model from a folder or the Hub. One that `cipr-train` saved is prompted as it was in training."""
        model, tokenizer = load(AutoModelForCausalLM, name, dtype=torch.float32), load(AutoTokenizer, name)
        info = model_info(name)
        return cls(model, tokenizer, info.notation_setting, info.thinking) if info else cls(model, tokenizer)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        """The text to generate the next turn from."""
        return self.prompter.prompt(messages, tools)

    def parse(self, output: str, tools: Sequence[Tool] = ()) -> Message:
        """The turn in generated text, decoded with its special tokens."""
        return self.prompter.parse(output, tools)

    @functools.cached_property
    def stop_tokens(self) -> list[int]:
        """All that end a turn: the model's own, and those of its chat template."""
        own, ids = self.model.generation_config.eos_token_id, self.tokenizer.get_vocab()
        stops = [
            *(own if isinstance(own, list) else [own]),
            *(ids[token] for token in self.prompter.template.stop_tokens),
            self.tokenizer.eos_token_id,
        ]
        return [token for token in dict.fromkeys(stops) if token is not None]

    def precision(self) -> AbstractContextManager[object]:
        """Around many passes, it lets them share one cast of the weights."""
        return torch.autocast(self.model.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def read(self, sample: Sample, turns: Sequence[Turn]) -> list[Reading]:
        """Score the turns and their decisions together: all that they share is computed once."""
        return self.read_all([Readable(sample, turns)])[0]

    def read_all(self, items: Sequence[Readable], temperature: float = 1) -> list[list[Reading]]:
        layout = Layout(items)
        return layout.read(self.logits(layout), temperature)

    def logits(self, layout: Layout) -> Tensor:
        self.tokens_read += len(layout.tree)
        with self.precision():
            return self.choose_pass(layout.tree)(self.model, layout.tree, layout.wanted).float()


def uses_bf16(precision: str, device: torch.device) -> bool:
    """`auto` takes it where the hardware has it: emulated, it is slower than float32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def action_distribution(policy: Policy, sample: Sample, turn: int = -1) -> ActionDistribution:
    """The policy's actions at one of the sample's reference turns, by default the last.

    For a sample that ends with a request, it is the turn that would come next. Gradients flow through it.
    """
    if not sample.messages or sample.messages[-1].role != "assistant":
        sample = sample.replace(messages=(*sample.messages, Message("assistant")))
    index = sample.reference_index(turn)
    (reading,) = policy.read(sample, [policy.encoder.turn(sample, index, decisions=True)])
    assert reading.actions
    return reading.actions
