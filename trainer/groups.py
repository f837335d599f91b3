"""Sampling and rewarding a group of rollouts for each reference turn under each interface."""

import hashlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..core.pairs import Pair
from ..core.records import Sample
from .encoding import Turn, trained_turns
from .policy import Policy
from .reading import Readable
from .recipe import Recipe
from .rewards import Reward
from .rollouts import Rollout
from .sampling import Sampler, Sampling
from .vocabulary import Tokens


@dataclass
class Group:
    """The rollouts of one prompt."""

    sample: Sample
    turn: int
    seed: int
    prompt: Tokens
    responses: list[Tokens] = field(default_factory=list)
    rollouts: list[Rollout] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    # The log-probabilities of all the responses' tokens, where they are needed.
    when_sampled: Tensor | None = None
    in_reference: Tensor | None = None

    @property
    def advantages(self) -> list[float]:
        mean, deviation = statistics.fmean(self.rewards), statistics.stdev(self.rewards)
        return [(reward - mean) / (deviation + 1e-6) if deviation else 0.0 for reward in self.rewards]

    @property
    def valid(self) -> list[int]:
        return [number for number, rollout in enumerate(self.rollouts) if not rollout.flaw]

    def readable(self) -> Readable:
        turns = (
            Turn(r.reference, self.prompt, tokens, [], True)
            for r, tokens in zip(self.rollouts, self.responses, strict=True)
        )
        return Readable(self.sample, list(turns))

    def described(self) -> Json:
        """For people to read."""
        rollouts = zip(self.rollouts, self.rewards, self.advantages, strict=True)
        return {
            "reference": [
                {"name": c.name, "arguments": c.arguments} for c in self.rollouts[0].reference.calls
            ],
            "rollouts": [
                {"text": r.text, "reward": w, "advantage": a, "flaw": r.flaw} for r, w, a in rollouts
            ],
        }


Task = list[Group]  # one reference turn: its canonical group, and then its perturbed one if that is trained


def seeded(*parts: object) -> int:
    """A seed that is the same in whichever process it is made."""
    return int.from_bytes(hashlib.sha256(dumps(parts).encode()).digest()[:7])


def tasks_of(pair: Pair, policy: Policy, recipe: Recipe, seed: int) -> Iterator[Task]:
    for turn in range(len(trained_turns(pair.canonical))):
        yield [
            Group(
                side,
                turn,
                seeded(seed, turn, number),
                policy.encoder.prompt(side, side.reference_index(turn)),
            )
            for number, side in enumerate(recipe.sides(pair))
        ]


def roll_out(
    groups: Sequence[Group], policy: Policy, sampler: Sampler, sampling: Sampling, reward: Reward
) -> None:
    drawn = sampler(policy, [(group.prompt, group.seed) for group in groups], sampling) if groups else []
    if [len(responses) for responses in drawn] != [sampling.count] * len(groups) or not all(
        response for responses in drawn for response in responses
    ):
        raise CiprError(
            f"the sampler should give {sampling.count} responses to each prompt, each of some tokens"
        )
    for group, responses in zip(groups, drawn, strict=True):
        group.responses = list(map(tuple, responses))
        group.rollouts = [Rollout.read(policy, group.sample, group.turn, each) for each in group.responses]
        group.rewards = list(map(reward, group.rollouts))


def decisions(group: Group, policy: Policy) -> dict[int, Turn]:
    """Where each valid rollout decides what to call. One that the chat template refuses becomes malformed.

    They are read on the reply as its notation writes it, which may differ from the sampled text in spacing.
    """
    turns = {}
    for number in group.valid:
        sample = group.rollouts[number].as_sample()
        try:
            turns[number] = policy.encoder.turn(sample, len(sample.messages) - 1, decisions=True)
        except CiprError:
            group.rollouts[number] = replace(group.rollouts[number], flaw="malformed")
    return turns
