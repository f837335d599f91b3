"""Learning from the reference turns, in `cipr-train` or in a loop of your own."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..core.pairs import Pair
from ..core.records import Call, Sample
from ..policy.forward import idle_pass
from ..policy.model import Policy
from ..policy.scoring import (
    ActionDistribution,
    Divergence,
    PackedBatch,
    ScoreRequest,
    Scores,
    actions_of,
    consistency_kl,
    kl,
)
from ..policy.tokens import Encoder, Turn, trained_turns
from .abstaining import is_picked, without_its_tools
from .distributed import Distributed
from .learner import LossItem, Metrics, Minibatch
from .recipe import ABSTAIN_WEIGHT, RESCORING_WEIGHT, Recipe


@dataclass(frozen=True)
class EncodedPair:
    sides: list[ScoreRequest]  # the canonical one, and then the perturbed one if that is trained
    unanswerable: ScoreRequest | None  # the last of them without its tools

    @classmethod
    def of(cls, encoder: Encoder, sides: Sequence[Sample], decisions: bool, abstains: bool) -> "EncodedPair":
        rest = without_its_tools(sides[-1]) if abstains and is_picked(sides[-1]) else None
        encoded = [ScoreRequest(side, encoder.encode(side, decisions)) for side in sides]
        if rest is None:
            return cls(encoded, None)
        return cls(encoded, ScoreRequest(rest, [encoder.turn(rest, len(rest.messages) - 1, decisions=False)]))


def cross_entropy(scores: list[Scores], _: list[Scores], *, counts: Metrics) -> tuple[Tensor, Metrics]:
    """One side's part in  -Σ log π(token) / tokens."""
    log_probs = torch.cat([each.log_probs for each in scores])
    loss = -log_probs.sum() / counts["tokens"]
    return loss, {"cross_entropy": loss.item(), "trained_tokens": len(log_probs)}


def regularized_loss(
    scores: list[Scores], target: list[Scores], *, counts: Metrics, weight: float, divergence: Divergence
) -> tuple[Tensor, Metrics]:
    """The perturbed side's part in  cross-entropy + weight · Σ D(perturbed ‖ canonical) / turns."""
    turns = zip(actions_of(scores), actions_of(target), strict=True)
    penalties = [consistency_kl(own, other, divergence) for own, other in turns]
    return _penalised(scores, "rescoring_kl", penalties, counts, weight)


def control_loss(
    scores: list[Scores], _: list[Scores], *, turns: Sequence[Turn], counts: Metrics, weight: float
) -> tuple[Tensor, Metrics]:
    """The same, with -log P(the reference's action) in place of D."""

    def surprise(actions: ActionDistribution, calls: Sequence[Call]) -> Tensor:
        names = [actions.offered.get(call.name, actions.tools[:, -1])[n] for n, call in enumerate(calls)]
        return -(actions.gate[0] + torch.stack(names).mean() if calls else actions.gate[1])

    own = zip(actions_of(scores), turns, strict=True)
    penalties = [surprise(actions, turn.message.calls) for actions, turn in own]
    return _penalised(scores, "choice_loss", penalties, counts, weight)


def abstain_loss(
    scores: list[Scores], _: list[Scores], *, counts: Metrics, weight: float
) -> tuple[Tensor, Metrics]:
    """An unanswerable request's part in  weight · -Σ log(1 - c) / turns."""
    penalty = -scores[0].log_probs.sum() / counts["turns"]
    return weight * penalty, {"abstain_loss": penalty.item()}


def _penalised(
    scores: list[Scores], name: str, penalties: list[Tensor], counts: Metrics, weight: float
) -> tuple[Tensor, Metrics]:
    loss, metrics = cross_entropy(scores, [], counts=counts)
    penalty = torch.stack(penalties).sum() / counts["turns"]
    twin_mass = sum(actions.twin_mass.item() for actions in actions_of(scores)) / counts["turns"]
    return loss + weight * penalty, metrics | {name: penalty.item(), "twin_mass": twin_mass}


def _counts(pairs: Sequence[EncodedPair]) -> Metrics:
    tokens = sum(turn.targets for pair in pairs for side in pair.sides for turn in side.turns)
    return {"tokens": tokens, "turns": sum(len(pair.sides[0].turns) for pair in pairs)}


def _minibatch(
    pairs: Sequence[EncodedPair],
    counts: Metrics,
    weight: float,
    abstain_weight: float,
    divergence: Divergence,
    is_control: bool = False,
) -> Minibatch:
    plain = functools.partial(cross_entropy, counts=counts)
    regularized = functools.partial(regularized_loss, counts=counts, weight=weight, divergence=divergence)
    abstaining = functools.partial(abstain_loss, counts=counts, weight=abstain_weight)
    items = []
    for pair in pairs:
        canonical, *others = pair.sides
        items.append(target := LossItem(canonical.sample, canonical.turns, plain))
        for side in others:
            if not weight:
                items.append(LossItem(side.sample, side.turns, plain))
            elif is_control:
                control = functools.partial(control_loss, turns=side.turns, counts=counts, weight=weight)
                items.append(LossItem(side.sample, side.turns, control))
            else:
                items.append(LossItem(side.sample, side.turns, regularized, target))
        if abstain_weight and pair.unanswerable:
            items.append(LossItem(pair.unanswerable.sample, pair.unanswerable.turns, abstaining))
    return Minibatch(items, {"abstain_loss": 0} if abstain_weight else {})


@dataclass(frozen=True)
class Sft:
    recipe: Recipe
    divergence: Divergence
    encoder: Encoder
    distributed: Distributed

    @property
    def _weight(self) -> float:
        return self.recipe.rescoring if self.recipe.method in ("cipr", "control") else 0

    @property
    def _abstain_weight(self) -> float:
        return 0 if self.recipe.method == "standard" else self.recipe.abstain_weight

    def prepare(self, batch: Sequence[Pair]) -> list[EncodedPair]:
        """This process's pairs, as tokens."""
        own = map(self.recipe.sides, self.distributed.shard(batch))
        return [EncodedPair.of(self.encoder, s, self._weight > 0, self._abstain_weight > 0) for s in own]

    def minibatches(self, pairs: Sequence[EncodedPair], step: int) -> Iterator[Minibatch]:
        counts, is_control = self.distributed.all_reduce(_counts(pairs)), self.recipe.method == "control"
        yield _minibatch(pairs, counts, self._weight, self._abstain_weight, self.divergence, is_control)


class PairCollator:
    """A `collate_fn` for the rows of a built dataset. It tokenizes both sides, for `cipr_loss`."""

    def __init__(self, policy: Policy) -> None:
        self._encoder = policy.encoder  # and not the model, which a loader's workers would copy

    def __call__(self, rows: Iterable[Json]) -> dict[str, list[EncodedPair]]:
        pairs = (pair for pair in map(Pair.from_row, rows) if trained_turns(pair.canonical))
        both = ((pair.canonical, pair.perturbed) for pair in pairs)
        return {"pairs": [EncodedPair.of(self._encoder, sides, True, True) for sides in both]}


def cipr_loss(
    policy: Policy,
    batch: Mapping[str, Sequence[EncodedPair]],
    *,
    rescoring_weight: float = RESCORING_WEIGHT["sft"],
    abstain_weight: float = ABSTAIN_WEIGHT,
    divergence: Divergence = kl,
    model: PreTrainedModel | None = None,
) -> tuple[Tensor, Metrics]:
    """The loss of `cipr-train` on a batch from `PairCollator`, in one pass, and its terms.

    If something wraps the policy's model, as DDP does, pass that as `model`.
    """
    if isinstance(model, torch.nn.DataParallel):
        raise CiprError("DataParallel cannot split a packed batch: use `accelerate launch`, or show one GPU")
    if model is policy.model and not torch.distributed.is_initialized():
        model = None  # nothing waits for its one call, so a quicker pass may make several
    if not (pairs := batch["pairs"]):  # no row had anything to teach
        return idle_pass(policy.model if model is None else model), {"loss": 0}
    minibatch = _minibatch(pairs, _counts(pairs), rescoring_weight, abstain_weight, divergence)
    packed = PackedBatch(minibatch.items)
    loss, metrics = minibatch.loss(minibatch.items, packed, policy.logits(packed, model))
    return loss.to(policy.model.device), metrics
