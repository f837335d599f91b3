"""A model together with the way it is prompted, and what can be read from it."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..core.errors import CiprError
from ..core.records import Message, Sample, Tool
from .actions import ActionDistribution, fold
from .encoding import Encoder, Turn
from .passes import PassChooser
from .pretrained import load, model_info
from .prompts import Prompter
from .tree import TokenTree


@dataclass(frozen=True)
class Readable:
    """Turns that offer the same tools, and share much of their prompts."""

    sample: Sample
    turns: Sequence[Turn]

    @property
    def size(self) -> int:
        """About how many tokens it takes to read."""
        return max(len(turn.prompt) for turn in self.turns) + sum(len(turn.completion) for turn in self.turns)


@dataclass(frozen=True)
class Reading:
    """What the model makes of one turn."""

    log_probs: Tensor  # (targets,): of each token of the completion, or of not calling if there is none
    actions: ActionDistribution | None
    entropy: Tensor | None = None  # (targets,): of the next token, if asked for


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
        return stop_tokens(self.model, self.prompter)

    def precision(self) -> AbstractContextManager[object]:
        """Around many passes, it lets them share one cast of the weights."""
        return torch.autocast(self.model.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def read(self, sample: Sample, turns: Sequence[Turn]) -> list[Reading]:
        """Score the turns and their decisions together: all that they share is computed once."""
        return self.read_all([Readable(sample, turns)])[0]

    def read_all(
        self, items: Sequence[Readable], temperature: float = 1, entropy: bool = False
    ) -> list[list[Reading]]:
        """In one pass. The temperature applies to completions, and not to decisions."""
        tree, turns = TokenTree(), [turn for item in items for turn in item.turns]
        predicting: list[int] = []  # the nodes before each token of each completion
        forks: list[list[int]] = []  # those of each choice
        for item in items:
            tree.start_another()
            ends = {
                prompt: tree.add(prompt)[-1] for prompt in dict.fromkeys(turn.prompt for turn in item.turns)
            }
            for turn in item.turns:
                predicting += tree.add(turn.completion[:-1], ends[turn.prompt])[: len(turn.completion)]
                for choice in turn.choices:
                    root = tree.add(choice.root, ends[turn.prompt])[-1]
                    forks.append([tree.add(fork, root)[-1] for fork in choice.forks])

        wanted = sorted(set(predicting).union(*forks))
        row = {node: index for index, node in enumerate(wanted)}
        self.tokens_read += len(tree)
        with self.precision():
            logits = self.choose_pass(tree)(self.model, tree, wanted).float()
        # Each use of the logits costs a gradient of their whole size, so all turns share each one.
        log_probs, rows = (
            (logits if temperature == 1 else logits / temperature).log_softmax(-1),
            [row[n] for n in predicting],
        )
        lengths = [len(turn.completion) for turn in turns]
        tokens = iter(log_probs[rows, [token for turn in turns for token in turn.completion]].split(lengths))
        entropies = iter((-log_probs.exp() * log_probs).sum(-1)[rows].split(lengths) if entropy else ())
        at_forks = iter(
            logits[[row[n] for nodes in forks for n in nodes]].log_softmax(-1).split(list(map(len, forks)))
        )

        def reading(sample: Sample, turn: Turn) -> Reading:
            own, read = next(tokens), [choice.read(next(at_forks)) for choice in turn.choices]
            actions = fold(sample, read[0], torch.stack(read[1:])) if read else None
            return Reading(own if turn.completion else read[0][1:], actions, next(entropies, None))

        return [[reading(item.sample, turn) for turn in item.turns] for item in items]


def stop_tokens(model: PreTrainedModel, prompter: Prompter) -> list[int]:
    """All that end a turn: the model's own, and those of its chat template."""
    own, ids = model.generation_config.eos_token_id, prompter.tokenizer.get_vocab()
    stops = [
        *(own if isinstance(own, list) else [own]),
        *(ids[token] for token in prompter.template.stop_tokens),
    ]
    return [token for token in dict.fromkeys([*stops, prompter.tokenizer.eos_token_id]) if token is not None]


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
