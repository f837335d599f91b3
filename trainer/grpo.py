"""Group Relative Policy Optimization (Shao et al., arXiv 2402.03300), with CIPR's two KL terms."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.jsontext import Json
from ..core.pairs import Pair
from .consistency import Consistency, Terms
from .groups import Group, Task, roll_out, seeded, tasks_of
from .learner import Learner
from .losses import Divergence, clipped_surrogate, reference_kl
from .policy import Policy
from .reading import Reading
from .rewards import Reward
from .rollouts import FLAWS
from .sampling import Sampler, Sampling
from .work import Metrics, Update, Work, micro_batches


@dataclass(frozen=True)
class Grpo:
    """A step samples for the whole batch, and then updates once for each minibatch."""

    learner: Learner
    divergence: Divergence
    reward: Reward
    sampler: Sampler
    log: Callable[[Json], None]

    def updates(self, batch: Sequence[Pair], step: int) -> Iterator[Update]:
        recipe, policy, processes = self.learner.recipe, self.learner.policy, self.learner.processes
        numbered, size = list(enumerate(batch)), recipe.minibatch_size or len(batch)
        minibatches = [
            [
                task
                for number, pair in processes.share(numbered[start : start + size])
                for task in tasks_of(pair, policy, recipe, seeded(recipe.seed, step, number))
            ]
            for start in range(0, len(batch), size)
        ]
        with processes.inference(policy.model):
            self._sample(minibatches)

        consistency = Consistency(recipe, policy, processes, self.divergence, 1 / len(minibatches))
        terms = [consistency.terms(tasks) for tasks in minibatches]
        metrics = self._outcomes(list(itertools.chain(*minibatches)))
        for task in list(itertools.chain(*minibatches))[: recipe.log_rollouts]:
            for group, side in zip(task, ("canonical", "perturbed"), strict=False):
                self.log(
                    {"step": step, "side": side, "prompt": policy.tokenizer.decode(list(group.prompt))}
                    | group.described()
                )

        for tasks, own in zip(minibatches, terms, strict=True):
            tokens = processes.total(
                {"tokens": sum(len(r) for task in tasks for g in task for r in g.responses)}
            )
            works = [
                work
                for task, extra in zip(tasks, own, strict=True)
                for work in self._works(task, extra, tokens["tokens"], 1 / len(minibatches))
            ]
            yield Update(
                works, metrics | consistency.zeros(), recipe.temperature, entropy=recipe.entropy_weight > 0
            )
            metrics = {}

    def _sample(self, minibatches: list[list[Task]]) -> None:
        recipe, policy = self.learner.recipe, self.learner.policy
        first, *later = ([group for task in tasks for group in task] for tasks in minibatches)
        groups = list(itertools.chain(first, *later))
        sampling = Sampling(
            recipe.group_size, recipe.max_new_tokens, recipe.temperature, recipe.sampling_tokens
        )
        roll_out(groups, policy, self.sampler, sampling, self.reward)
        # The first update is made to the very policy that sampled, so it needs no pass of its own.
        for group, log_probs in self._read(policy, groups[len(first) :]):
            group.when_sampled = log_probs
        if recipe.reference_weight:
            with self.learner.reference() as reference:
                for group, log_probs in self._read(reference, groups):
                    group.in_reference = log_probs

    def _read(self, policy: Policy, groups: list[Group]) -> Iterator[tuple[Group, Tensor]]:
        batches = micro_batches([group.readable() for group in groups], self.learner.micro_batch_tokens)
        read = (each for batch in batches for each in policy.read_all(batch, self.learner.recipe.temperature))
        return zip(
            groups, (torch.cat([reading.log_probs for reading in readings]) for readings in read), strict=True
        )

    def _works(self, task: Task, terms: Terms, tokens: float, share: float) -> Iterator[Work]:
        """A group's decisions are read in the same tree as its responses, to share their prompt."""
        for group, rider in itertools.zip_longest(task, terms.riders):

            def score(
                readings: list[Reading], group: Group = group, rider: Work | None = rider
            ) -> tuple[Tensor, Metrics]:
                count = len(group.responses)
                loss, metrics = self._policy_loss(group, readings[:count], tokens)
                metrics = {name: share * value for name, value in metrics.items()}
                if rider:
                    more, its_metrics = rider.score(readings[count:])
                    loss, metrics = loss + more, metrics | its_metrics
                return loss, metrics

            yield Work(group.sample, [*group.readable().turns, *(rider.turns if rider else ())], score)
        yield from terms.others

    def _policy_loss(self, group: Group, readings: list[Reading], tokens: float) -> tuple[Tensor, Metrics]:
        recipe, log_probs = self.learner.recipe, torch.cat([reading.log_probs for reading in readings])
        advantages = [
            a for a, response in zip(group.advantages, group.responses, strict=True) for _ in response
        ]
        old = log_probs.detach() if group.when_sampled is None else group.when_sampled
        losses, clipped = clipped_surrogate(log_probs, old, log_probs.new_tensor(advantages), recipe.clip)
        weighted = {"policy_loss": (1.0, losses), "clipped": (0.0, clipped.float())}
        if entropies := [reading.entropy for reading in readings if reading.entropy is not None]:
            weighted["entropy"] = -recipe.entropy_weight, torch.cat(entropies)
        if group.in_reference is not None:
            weighted["reference_kl"] = recipe.reference_weight, reference_kl(log_probs, group.in_reference)
        loss = torch.stack([weight * values.sum() for weight, values in weighted.values()]).sum() / tokens
        return loss, {name: values.sum().item() / tokens for name, (_, values) in weighted.items()}

    def _outcomes(self, tasks: list[Task]) -> Metrics:
        """This process's part of the step's means and counts."""
        recipe, groups = self.learner.recipe, [group for task in tasks for group in task]
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        total = self.learner.processes.total({"rollouts": len(rollouts)})["rollouts"]
        metrics: Metrics = {
            "reward": sum(sum(group.rewards) for group in groups) / total,
            "rollouts": len(rollouts),
            "trained_tokens": sum(len(response) for group in groups for response in group.responses),
            "tied_groups": sum(not any(group.advantages) for group in groups),
            **{str(flaw): sum(rollout.flaw == flaw for rollout in rollouts) for flaw in FLAWS},
        }
        if recipe.method != "standard":
            metrics["perturbed_reward"] = 2 * sum(sum(task[1].rewards) for task in tasks) / total
            metrics["twin_calls"] = sum(rollout.calls_a_twin for rollout in rollouts)
        return metrics
