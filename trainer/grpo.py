"""Group Relative Policy Optimization (Shao et al., arXiv 2402.03300), with CIPR's two KL terms.

L = Σ (surrogate - entropy_weight · H + reference_weight · KL_ref) / tokens
    + rollout_weight · mean over prompts of D(mean perturbed rollout ‖ mean canonical rollout)
    + rescoring_weight · mean over canonical rollouts of D(that rollout, relabelled ‖ itself)
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ..core.jsontext import Json
from ..core.pairs import Pair
from ..core.records import Sample
from ..policy.engine import Engine, EngineError, Sampling
from ..policy.model import Policy
from ..policy.scoring import (
    Divergence,
    ScoreRequest,
    Scores,
    actions_of,
    average,
    consistency_kl,
    micro_batches,
)
from ..policy.tokens import trained_turns
from ..transforms import Context, Relabel, perturb
from .learner import Learner, LossItem, Metrics, Minibatch
from .losses import clipped_surrogate, importance_weights, reference_kl
from .rollouts import FLAWS, Group, Reward, derive_seed, last_decisions

GroupPair = list[Group]  # one reference turn: its canonical group, and its perturbed one if that is trained
Numbered = Sequence[tuple[int, Pair]]  # pairs, by their places in the batch

_RELABEL_TRIES = 8
_GROUPS_CHECKED = 4
_MOST_MISMATCH = 0.25  # nats a token. Rounding to bf16 gives hundredths


class Grpo:
    """A step samples for the whole batch, and then updates once for each minibatch."""

    def __init__(
        self,
        learner: Learner,
        divergence: Divergence,
        reward: Reward | None,
        engine: Engine,
        log: Callable[[Json], None],
    ) -> None:
        self.learner, self.engine, self.log = learner, engine, log
        self.divergence, self.reward = divergence, reward
        self.recipe, self.policy, self.distributed = learner.recipe, learner.policy, learner.distributed
        self.rescores = self.recipe.method == "cipr" and self.recipe.rescoring > 0
        self.compares = self.recipe.method == "cipr" and self.recipe.rollout_weight > 0

    def prepare(self, batch: Sequence[Pair]) -> Sequence[Pair]:
        """Nearly all that is tokenized comes from the rollouts."""
        return batch

    def minibatches(self, batch: Sequence[Pair], step: int) -> Iterator[Minibatch]:
        recipe, numbered = self.recipe, list(enumerate(batch))
        size = recipe.minibatch_size or len(batch)
        own: list[Numbered] = [
            self.distributed.shard(numbered[start : start + size]) for start in range(0, len(batch), size)
        ]
        with self.distributed.inference(self.policy.model), self.distributed.failing_together(EngineError):
            parts = self._roll_out(own, step)
        everything = list(chain(*parts))
        for groups in everything[: recipe.log_rollouts]:
            for group, side in zip(groups, ("canonical", "perturbed"), strict=False):
                prompt = self.policy.tokenizer.decode(list(group.prompt))
                self.log({"step": step, "side": side, "prompt": prompt} | group.described())

        metrics = self._outcomes(everything)
        for part in parts:
            items = list(self._items(part, share=1 / len(parts)))
            yield Minibatch(items, metrics, recipe.temperature, entropy=recipe.entropy_weight > 0)
            metrics = {}

    def _groups(self, numbered: Iterable[tuple[int, Pair]], step: int) -> Iterator[GroupPair]:
        prompt = self.policy.encoder.prompt
        for number, pair in numbered:
            seed = derive_seed(self.recipe.seed, step, number)
            for turn in range(len(trained_turns(pair.canonical))):
                yield [
                    Group(side, turn, derive_seed(seed, turn, n), prompt(side, side.reference_index(turn)))
                    for n, side in enumerate(self.recipe.sides(pair))
                ]

    def _sample(self, parts: list[Numbered], step: int, sampling: Sampling) -> list[list[GroupPair]]:
        """Each minibatch's groups, with their rewards."""
        assert self.reward
        made = [list(self._groups(part, step)) for part in parts]
        groups = list(chain(*chain(*made)))
        generated = self.engine.generate([(group.prompt, group.seed) for group in groups], sampling)
        for group, completions in zip(groups, generated, strict=True):
            group.fill(self.policy, completions, self.reward)
        return made

    def _roll_out(self, pairs: list[Numbered], step: int) -> list[list[GroupPair]]:
        recipe = self.recipe
        sampling = Sampling(
            recipe.group_size, recipe.max_new_tokens, recipe.temperature, self.learner.memory.sampling_tokens
        )
        self.engine.update_weights(self.policy.model)
        parts = self._sample(pairs, step, sampling)
        groups = list(chain(*chain(*parts)))
        self._check_engine(groups[:_GROUPS_CHECKED])
        for pair in chain(*parts):
            for group in pair[: 2 if self.compares else int(self.rescores)]:
                group.find_decisions(self.policy)

        # These are our own, since another engine's numerics would differ. The first update is made to the
        # very policy that sampled, so it needs none.
        for group, log_probs in self._log_probs(self.policy, list(chain(*chain(*parts[1:])))):
            group.old_log_probs = log_probs
        if recipe.reference_weight:
            with self.learner.reference() as reference:
                for group, log_probs in self._log_probs(reference, groups):
                    group.ref_log_probs = log_probs
        return parts

    def _check_engine(self, groups: list[Group]) -> None:
        """Before any update: a server may take weights without a word, and still run others."""
        scored = self._log_probs(self.policy, [g for g in groups if g.sampled_log_probs is not None])
        gaps = [ours - g.sampled_log_probs for g, ours in scored if g.sampled_log_probs is not None]
        if gaps and (mismatch := torch.cat(gaps).abs().mean().item()) > _MOST_MISMATCH:
            raise EngineError(
                f"the engine's log-probabilities are {mismatch:.2f} a token from the trainer's, so it runs "
                f"other weights. Restart it with {self.recipe.model}"
            )

    def _log_probs(self, policy: Policy, groups: list[Group]) -> Iterator[tuple[Group, Tensor]]:
        requests = [ScoreRequest(group.sample, group.responses) for group in groups]
        batches = micro_batches(requests, self.learner.memory.tokens)
        scored = chain.from_iterable(policy.score(batch, self.recipe.temperature) for batch in batches)
        return zip(groups, (torch.cat([each.log_probs for each in scores]) for scores in scored), strict=True)

    def _items(self, part: list[GroupPair], share: float) -> Iterator[LossItem]:
        """`share` is this minibatch's in the step's means. A group's items follow it, to share its tree."""
        tokens = sum(self.distributed.all_gather(sum(group.tokens for group in chain(*part))))
        # The KL terms take those with the lowest seeds, however they are spread over the processes.
        rescorable = (pair[0] for pair in part if self.rescores and pair[0].sample.tools)
        seeds = [derive_seed(group.seed, number) for group in rescorable for number in group.decisions]
        rescored = self._lowest(seeds, self.recipe.rescoring_sample)
        seeds = [
            pair[0].seed for pair in part if self.compares and all(group.first_decisions for group in pair)
        ]
        compared = self._lowest(seeds, self.recipe.rollout_sample)

        def policy_item(group: Group) -> LossItem:
            return LossItem(group.sample, group.responses, partial(self._policy_loss, group, tokens, share))

        for canonical, *others in part:
            own = [
                number for number in canonical.decisions if derive_seed(canonical.seed, number) in rescored
            ]
            firsts = canonical.first_decisions if canonical.seed in compared else []
            # An episode may gain tools as it goes, and the turns of an item offer the same.
            by_tools: dict[int, list[int]] = {}
            for number in sorted({*firsts, *own}):
                by_tools.setdefault(len(canonical.rollouts[number].sample.tools), []).append(number)
            targets = [
                (
                    LossItem(canonical.sample_of(numbers[0]), [canonical.decisions[n] for n in numbers]),
                    numbers,
                )
                for numbers in by_tools.values()
            ]
            yield policy_item(canonical)
            yield from (target for target, _ in targets)
            for perturbed in others:
                yield policy_item(perturbed)
                if firsts:
                    target, numbers = targets[0]
                    loss = partial(self._rollout_kl, list(map(numbers.index, firsts)), len(compared), share)
                    turns = [perturbed.decisions[number] for number in perturbed.first_decisions]
                    yield LossItem(perturbed.sample, turns, loss, target)
            for target, numbers in targets:
                if rows := [row for row, number in enumerate(numbers) if number in own]:
                    sides = [self._relabelled(canonical, numbers[row]) for row in rows]
                    loss = partial(self._rescoring_kl, rows, len(rescored), share)
                    yield LossItem(
                        sides[0], [last_decisions(self.policy, side) for side in sides], loss, target
                    )

    def _policy_loss(
        self, group: Group, tokens: int, share: float, scores: list[Scores], _: list[Scores]
    ) -> tuple[Tensor, Metrics]:
        recipe, log_probs = self.recipe, torch.cat([each.log_probs for each in scores])
        advantages = [
            a for a, turn in zip(group.advantages, group.responses, strict=True) for _ in turn.completion
        ]
        old = log_probs.detach() if group.old_log_probs is None else group.old_log_probs
        losses, clipped = clipped_surrogate(log_probs, old, log_probs.new_tensor(advantages), recipe.clip)
        terms = {"policy_loss": (1.0, losses), "clipped": (0.0, clipped.float())}
        if (sampled := group.sampled_log_probs) is not None:
            terms["policy_loss"] = 1.0, importance_weights(old, sampled) * losses
            terms["engine_mismatch"] = 0.0, (old - sampled).abs()
        if entropies := [each.entropy for each in scores if each.entropy is not None]:
            terms["entropy"] = -recipe.entropy_weight, torch.cat(entropies)
        if group.ref_log_probs is not None:
            terms["reference_kl"] = recipe.reference_weight, reference_kl(log_probs, group.ref_log_probs)
        loss = torch.stack([weight * values.sum() for weight, values in terms.values()]).sum() / tokens
        return loss, {name: share * (values.sum().item() / tokens) for name, (_, values) in terms.items()}

    def _rollout_kl(
        self, rows: list[int], prompts: int, share: float, scores: list[Scores], target: list[Scores]
    ) -> tuple[Tensor, Metrics]:
        perturbed, canonical = average(actions_of(scores)), average(actions_of([target[row] for row in rows]))
        kl = consistency_kl(perturbed, canonical, self.divergence) / prompts
        means = {"rollout_kl": share * kl.item(), "twin_mass": share * (perturbed.twin_mass.item() / prompts)}
        return self.recipe.rollout_weight * kl, means | {"compared_prompts": 1}

    def _rescoring_kl(
        self, rows: list[int], rollouts: int, share: float, scores: list[Scores], target: list[Scores]
    ) -> tuple[Tensor, Metrics]:
        pairs = zip(actions_of(scores), actions_of([target[row] for row in rows]), strict=True)
        kl = torch.stack([consistency_kl(*pair, self.divergence) for pair in pairs]).sum() / rollouts
        return self.recipe.rescoring * kl, {"rescoring_kl": share * kl.item(), "rescored_rollouts": len(rows)}

    def _relabelled(self, group: Group, number: int) -> Sample:
        """Only the labels change. A group's rollouts get the same new ones, and so still share a prompt."""
        sample, context = group.rollouts[number].as_sample(), Context(random.Random(group.seed))
        for _ in range(_RELABEL_TRIES):
            changed, skipped = perturb(sample, [Relabel(arguments=self.recipe.rescore_arguments)], context)
            if not skipped and changed.tools != sample.tools:
                break
        return changed

    def _lowest(self, seeds: list[int], count: int) -> set[int]:
        return set(sorted(chain(*self.distributed.all_gather(seeds)))[:count])

    def _outcomes(self, pairs: list[GroupPair]) -> Metrics:
        """This process's part of the step's means and counts."""
        groups, perturbed = list(chain(*pairs)), [group for pair in pairs for group in pair[1:]]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        attempts = self.distributed.all_gather(
            [sum(len(g.rewards) for g in side) for side in (groups, perturbed)]
        )
        total, on_perturbed = map(sum, zip(*attempts, strict=True))
        metrics: Metrics = {
            "reward": sum(sum(group.rewards) for group in groups) / total,
            "rollouts": len(rollouts),
            "trained_tokens": sum(group.tokens for group in groups),
            "tied_groups": sum(not any(group.advantages) for group in groups),
            **{str(flaw): sum(rollout.flaw == flaw for rollout in rollouts) for flaw in FLAWS},
        }
        if self.recipe.method != "standard":
            metrics["perturbed_reward"] = sum(sum(group.rewards) for group in perturbed) / on_perturbed
            metrics["twin_calls"] = sum(rollout.calls_a_twin for rollout in rollouts)
        # A term is logged even in a step that has nothing to read it on.
        metrics |= dict.fromkeys(("rescoring_kl", "rescored_rollouts") if self.rescores else (), 0)
        return metrics | dict.fromkeys(
            ("rollout_kl", "twin_mass", "compared_prompts") if self.compares else (), 0
        )
