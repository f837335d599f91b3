"""Sampled responses to a reference turn's prompt, each alone and as a group."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.linking import link_calls
from ..core.notations.base import THINK
from ..core.records import Message, Sample
from ..core.replies import check_abstains
from ..policy.engine import Completion
from ..policy.model import Policy
from ..policy.tokens import Tokens, Turn
from .losses import group_advantages

Flaw = Literal["empty", "cut_off", "malformed", "undeclared"]
FLAWS: tuple[Flaw, ...] = get_args(Flaw)


@dataclass(frozen=True)
class Rollout:
    sample: Sample
    turn: int  # among the sample's reference turns
    text: str  # with a `<think>` that the prompt opened, and without the token that ended it
    reply: Message | None  # None if the text cannot be parsed
    flaw: Flaw | None  # what keeps it out of the KL terms
    notation: str
    thinking: bool

    @classmethod
    def of(cls, policy: Policy, sample: Sample, turn: int, completion: Completion) -> "Rollout":
        cut_off = completion.finish_reason == "length"
        text = policy.tokenizer.decode(list(completion.content), clean_up_tokenization_spaces=False)
        names = {tool.name for tool in sample.tools}
        reply: Message | None
        try:
            reply = policy.parse(str(text), sample.tools)
            check_abstains(reply, names, cut_off)
        except CiprError:
            reply = None
        text = f"{THINK}{text}" if policy.renderer.opens_reasoning else str(text)
        flaws: dict[Flaw, object] = {
            "cut_off": cut_off,
            "malformed": reply is None,
            "empty": reply and not (reply.calls or reply.content),
            "undeclared": reply and any(call.name not in names for call in reply.calls),
        }
        flaw = next((name for name, applies in flaws.items() if applies), None)
        return cls(sample, turn, text, reply, flaw, policy.renderer.syntax.name, policy.renderer.thinking)

    @property
    def reference(self) -> Message:
        return self.sample.messages[self.sample.reference_index(self.turn)]

    @property
    def calls_a_twin(self) -> bool:
        twins = {tool.name for tool in self.sample.tools if tool.origin.role == "twin"}
        return bool(self.reply and any(call.name in twins for call in self.reply.calls))

    def as_sample(self) -> Sample:
        """The conversation with this reply as its last turn."""
        assert self.reply
        calls = tuple(call.replace(id=f"roll{number:05d}") for number, call in enumerate(self.reply.calls))
        history = self.sample.messages[: self.sample.reference_index(self.turn)]
        return link_calls(Sample((*history, self.reply.replace(calls=calls)), self.sample.tools))


Reward = Callable[[Rollout], float]


class Sampled(NamedTuple):
    rollout: Rollout
    prompt: Tokens
    completion: Completion


@dataclass
class Group:
    """The attempts at one prompt. Each is one rollout, or in an episode one for each reply."""

    sample: Sample
    turn: int
    seed: int
    prompt: Tokens
    rollouts: list[Rollout] = field(default_factory=list)
    responses: list[Turn] = field(default_factory=list)  # the same, as tokens to score
    owners: list[int] = field(default_factory=list)  # the attempt that each belongs to
    rewards: list[float] = field(default_factory=list)  # of the attempts
    # The rest is filled in where it is needed.
    decisions: dict[int, Turn] = field(default_factory=dict)  # by the number of each valid rollout
    old_log_probs: Tensor | None = None  # of all the responses' tokens
    sampled_log_probs: Tensor | None = None  # the same by the engine, if its numerics are not ours
    ref_log_probs: Tensor | None = None

    @property
    def advantages(self) -> list[float]:
        """Of the rollouts."""
        return list(map(group_advantages(self.rewards).__getitem__, self.owners))

    @property
    def first_decisions(self) -> list[int]:
        """The valid rollouts of the prompt itself. Later ones have no history in common."""
        return [number for number in self.decisions if self.responses[number].prompt == self.prompt]

    @property
    def tokens(self) -> int:
        return sum(len(response.completion) for response in self.responses)

    def sample_of(self, number: int) -> Sample:
        """One with that rollout's tools. Items share a tree only if they have the very same sample."""
        own = self.rollouts[number].sample
        return self.sample if len(own.tools) == len(self.sample.tools) else own

    def fill(self, policy: Policy, completions: list[Completion], reward: Reward) -> None:
        rollouts = [Rollout.of(policy, self.sample, self.turn, each) for each in completions]
        attempts = [[Sampled(r, self.prompt, each)] for r, each in zip(rollouts, completions, strict=True)]
        self.keep(attempts, list(map(reward, rollouts)))

    def keep(self, attempts: list[list[Sampled]], rewards: list[float]) -> None:
        replies = [reply for attempt in attempts for reply in attempt]
        self.rollouts, self.rewards = [reply.rollout for reply in replies], rewards
        self.responses = [Turn(r.rollout.reference, r.prompt, r.completion.tokens) for r in replies]
        self.owners = [number for number, attempt in enumerate(attempts) for _ in attempt]
        if told := [value for reply in replies for value in reply.completion.log_probs or ()]:
            self.sampled_log_probs = torch.tensor(told)

    def find_decisions(self, policy: Policy) -> None:
        """Where each valid rollout decides what to call. One that the template refuses becomes malformed."""
        for number, rollout in enumerate(self.rollouts):
            if not rollout.flaw:
                try:
                    self.decisions[number] = last_decisions(policy, rollout.as_sample())
                except CiprError:
                    self.rollouts[number] = replace(rollout, flaw="malformed")

    def described(self) -> Json:
        """For people to read."""
        rollouts = zip(self.rollouts, (self.rewards[n] for n in self.owners), self.advantages, strict=True)
        calls = self.rollouts[0].reference.calls
        return {
            "reference": [{"name": call.name, "arguments": call.arguments} for call in calls],
            "rollouts": [
                {"text": r.text, "reward": w, "advantage": a, "flaw": r.flaw} for r, w, a in rollouts
            ],
        }


def last_decisions(policy: Policy, sample: Sample) -> Turn:
    """Of the reply as its notation writes it, which may differ from the sampled text in spacing."""
    return policy.encoder.turn(sample, len(sample.messages) - 1, decisions=True).choices_only()


def derive_seed(*parts: object) -> int:
    """The same in whichever process it is made."""
    return int.from_bytes(hashlib.sha256(dumps(parts).encode()).digest()[:7])
