"""All that a run settles before it loads any weights, so that mistakes show at once."""

import functools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs
from transformers import AutoTokenizer

from ..core.errors import CiprError
from ..pipeline.store import Dataset
from ..support.console import counted, logger
from ..support.model_info import ModelInfo, TrainedSamples
from ..transforms import Canonicalize
from .data import Pairs
from .defaults import Plan, make_plan
from .encoding import Encoder
from .hub import open_dataset
from .lengths import size_of
from .pretrained import context_length, load, model_info, model_size
from .processes import Processes
from .prompts import Prompter
from .recipe import Recipe
from .resuming import Identity

_BRANCH_TOKENS = 64  # of the context, kept for the calls that the readout tries


@dataclass(frozen=True)
class Preparation:
    recipe: Recipe  # with nothing left open
    plan: Plan
    dataset: Dataset
    canonicalize: Canonicalize | None
    notation: str
    encoder: Encoder
    training: Pairs
    validation: Pairs | None

    def model_info(self, identity: Identity, steps: int) -> ModelInfo:
        prompter = self.encoder.prompter
        return ModelInfo(
            notation=prompter.syntax.name,
            native=prompter.native,
            thinking=prompter.thinking,
            one_system_message=prompter.template.takes_one_system_message,
            canonicalize=self.canonicalize,
            steps=steps,
            **structs.asdict(identity),
        )

    def trained_samples(self, steps: int) -> TrainedSamples:
        """With those of the model that the run began from."""
        earlier = TrainedSamples.read(Path(self.recipe.model))
        rows = self.training.visited(self.plan.batch_size, self.recipe.seed, steps)
        known = set(earlier.fingerprints if earlier else ()).union(*map(self.dataset.fingerprints, rows))
        return TrainedSamples(fingerprints=sorted(known))


def prepare(recipe: Recipe, processes: Processes) -> Preparation:
    dataset = open_dataset(recipe.data)
    perturbations = _perturbations(dataset, recipe)
    training = Pairs(dataset, perturbations, recipe.split)
    validation = _validation_pairs(dataset, perturbations, recipe)
    hold_out = recipe.hold_out
    if hold_out is None:
        hold_out = 0 if validation else min(recipe.validation_size, training.samples // 10)
    if hold_out:
        held = training.set_aside(hold_out)
        validation = validation or (held if recipe.validation_size else None)
        logger.info(f"Holding {counted(hold_out, 'sample')} out of training. --hold-out 0 trains on all.")
    options = [dataset.config(name).canonicalize for name in perturbations]
    if len(set(options)) > 1:
        logger.warning(
            f"these perturbations are canonicalized differently: cipr.json will follow {perturbations[0]}"
        )

    is_grpo, context = recipe.algorithm == "grpo", context_length(recipe.model)
    room = context and context - _BRANCH_TOKENS - (recipe.max_new_tokens if is_grpo else 0)
    if room is not None and room < 1:
        raise CiprError(f"--max-new-tokens leaves no room for a prompt in the model's context of {context:,}")
    max_length = min(filter(None, (recipe.max_length, room)), default=None)
    earlier = model_info(recipe.model)
    notation = earlier.notation_setting if earlier and recipe.notation == "auto" else recipe.notation
    thinking = _thinking(recipe, training.reasoning(processes), earlier.thinking if earlier else None)
    encoder = Encoder(Prompter(load(AutoTokenizer, recipe.model), notation, thinking))
    logger.info(f"Notation: {encoder.prompter}.")
    if is_grpo:
        encoder.prompter.check_parsable()

    measure = functools.partial(
        size_of, encoder=encoder, max_length=max_length, prompts_only=is_grpo, whole=recipe.drop_long
    )
    training.keep_usable(measure, processes)
    logger.info(f"Training on {training.survey}.")
    if hidden := training.survey.turns_with_hidden_text:
        logger.warning(
            f"text in {counted(hidden, 'turn')} is not trained: the chat template leaves it out, "
            "or it is reasoning with no answer"
        )
    if validation:
        validation.keep_some(measure, recipe.validation_size)
        logger.info(f"Validating on {validation.survey}.")
    if not training:
        raise CiprError(f"no trainable token is left in the split {recipe.split!r} ({training.survey})")
    plan = make_plan(recipe, model_size(recipe.model), training.samples, processes)
    recipe = structs.replace(plan.written_into(recipe), hold_out=hold_out)
    return Preparation(recipe, plan, dataset, options[0], notation, encoder, training, validation or None)


def check_trainable(training: Pairs, recipe: Recipe) -> None:
    survey = training.survey
    if (share := survey.dropped.total() / (survey.pairs - survey.graded_only)) > recipe.max_dropped:
        raise CiprError(
            f"{share:.1%} of the pairs would be dropped, and --max-dropped allows {recipe.max_dropped:.1%} "
            f"({survey}). Raise that, or --max-length for long pairs, or set a --notation for refused ones."
        )
    if not survey.calls:
        raise CiprError(
            f"no turn to train on calls a tool, so the model would learn never to ({survey}). "
            f"See how the records were read: cipr-data show {recipe.data}"
        )


def _perturbations(dataset: Dataset, recipe: Recipe) -> list[str]:
    configs = dataset.info.configs
    names = list(dict.fromkeys(recipe.perturbation)) or [
        name for name in configs if configs[name].group is None
    ]
    if not names:
        raise CiprError(
            f"every perturbation of {dataset.folder} is held out for evaluation ({', '.join(configs)}). "
            "To train on one all the same, name it with --perturbation."
        )
    return names


def _validation_pairs(dataset: Dataset, perturbations: list[str], recipe: Recipe) -> Pairs | None:
    has_default = "validation" in dataset.config(perturbations[0]).rows and recipe.split != "validation"
    split = recipe.validation_split or ("validation" if has_default else None)
    if split == recipe.split:
        logger.warning(f"validating on {split!r}, the split that is trained on")
    return Pairs(dataset, perturbations, split) if split and recipe.validation_size else None


def _thinking(recipe: Recipe, turns: Counter[bool], earlier: bool | None) -> bool:
    """`auto` follows the run that made the model, or else most of the data."""
    by_default = turns[True] > turns[False] if earlier is None else earlier
    thinking = by_default if recipe.thinking == "auto" else recipe.thinking == "on"
    if recipe.algorithm == "sft" and (disagreeing := turns[not thinking]):
        share = f"{disagreeing:,} of {counted(turns.total(), 'reference turn')}"
        if thinking:
            logger.warning(f"thinking is on, but {share} have no reasoning: the model will learn to skip it")
        else:
            logger.warning(
                f"thinking is off, so the reasoning in {share} is left out: --thinking on keeps it"
            )
    return thinking
