"""A model together with the way it is prompted, and what can be read from it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..core.errors import CiprError
from ..core.records import Message, Sample, Tool
from .actions import ActionDistribution, fold
from .choices import Choice
from .encoding import Encoder, Turn
from .passes import PassChooser
from .pretrained import load, model_info
from .prompts import Prompter
from .tree import TokenTree


@dataclass(frozen=True)
class Reading:
    """What the model makes of one turn."""

    log_probs: Tensor  # (targets,): of each token of the completion, or of not calling if there is none
    actions: ActionDistribution | None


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

    def read(self, sample: Sample, turns: Sequence[Turn]) -> list[Reading]:
        """Score the turns and their decisions together: all that they share is computed once."""
        tree = TokenTree()
        ends = [tree.add(turn.prompt)[-1] for turn in turns]

        def forks(choice: Choice, end: int) -> list[int]:
            root = tree.add(choice.root, end)[-1]
            return [tree.add(fork, root)[-1] for fork in choice.forks]

        # For each turn, the nodes that predict its completion, and then those of each of its choices.
        places = [
            [
                tree.add(turn.completion[:-1], end)[: len(turn.completion)],
                *(forks(c, end) for c in turn.choices),
            ]
            for turn, end in zip(turns, ends, strict=True)
        ]
        wanted = sorted({node for groups in places for nodes in groups for node in nodes})
        self.tokens_read += len(tree)
        # Around the whole pass, so that its forward calls share one cast of the weights.
        with torch.autocast(self.model.device.type, torch.bfloat16) if self._bf16 else nullcontext():
            logits = self.choose_pass(tree)(self.model, tree, wanted)
        log_probs = logits.float().log_softmax(-1)
        row = {node: index for index, node in enumerate(wanted)}

        readings = []
        for turn, groups in zip(turns, places, strict=True):
            completion, *choices = ([row[node] for node in nodes] for nodes in groups)
            read = [choice.read(log_probs[rows]) for choice, rows in zip(turn.choices, choices, strict=True)]
            targets = log_probs[completion, list(turn.completion)] if completion else read[0][1:]
            readings.append(Reading(targets, fold(sample, read[0], torch.stack(read[1:])) if read else None))
        return readings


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
