"""The settings of a run. Each field is both a key of a YAML recipe and a flag."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from ..core.errors import CiprError
from ..core.pairs import Pair
from ..core.records import Sample
from ..support.commands import Count, about
from ..support.config import ConfigNode
from ..support.console import COMMAND_LINE, as_flag, logger
from ..support.model_info import NotationSetting, ThinkingSetting
from ..support.storage import expand_home

Method = Literal["standard", "multi", "cipr", "control"]
Schedule = Literal["constant", "linear", "cosine"]

_Weight = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Whole = Annotated[int, Meta(ge=0)]
RESCORING_WEIGHT = {"sft": 0.1, "grpo": 0.02}
ABSTAIN_WEIGHT = 0.01
PLACES = ("data", "out", "model", "divergence", "reward", "sampler", "environment")  # may be paths
_NEEDED = ("data", "model")
_OF_GRPO = (
    *("reward", "twin_penalty", "group_size", "minibatch_size", "max_new_tokens", "temperature", "clip"),
    *("entropy_weight", "reference_weight", "sampler", "sampling_tokens", "log_rollouts"),
    *("engine", "engine_url"),
)
_OF_CIPR_IN_GRPO = ("rollout_weight", "rollout_sample", "rescoring_sample", "rescore_arguments")


class Recipe(Struct, frozen=True, kw_only=True):
    data: Annotated[str, about("A folder that cipr-data built, or such a dataset on the Hub.")] = ""
    environment: Annotated[
        str | None, about("In place of --data: GRPO on its episodes. As in cipr-eval episodes.")
    ] = None
    model: Annotated[str, about("A causal language model: a name on the Hub, or a folder.")]
    out: Annotated[str | None, about("Where to save the model. Only a dry run needs none.")] = None
    overwrite: Annotated[bool, about("Replace the model that an earlier run saved, or pushed.")] = False
    resume: Annotated[bool, about("Go on from the checkpoint there, if there is one.")] = False

    algorithm: Annotated[Literal["sft", "grpo"], about("Learn from the references, or from rewards.")] = "sft"
    method: Annotated[
        Method, about("standard trains one side, multi both. cipr adds the KL; control, the right choice.")
    ] = "cipr"
    rescoring_weight: Annotated[
        _Weight | None, about("Of cipr's KL, or of control's term. Default: 0.1; 0.02 for grpo.")
    ] = None
    divergence: Annotated[str, about("kl, js or file.py:function.")] = "kl"
    abstain_weight: Annotated[_Weight, about("SFT: of declining when no tool fits.")] = ABSTAIN_WEIGHT

    perturbation: Annotated[tuple[str, ...], about("Repeatable. Default: all that are not held out.")] = ()
    split: Annotated[str, about("The split to train on.")] = "train"
    notation: Annotated[NotationSetting, about("How tools and calls are written.")] = "auto"
    thinking: Annotated[ThinkingSetting, about("Whether turns begin with reasoning.")] = "auto"
    max_length: Annotated[Count | None, about("Leave out longer turns; for grpo, prompts.")] = None
    drop_long: Annotated[bool, about("Drop the whole pair of such a turn.")] = False
    max_dropped: Annotated[float, Meta(ge=0, le=1), about("Stop if more pairs are dropped.")] = 0.05

    epochs: Annotated[Count | None, about("Passes over the data. Default: 1, or up to --max-steps.")] = None
    max_steps: Annotated[Count | None, about("Stop after this many steps.")] = None
    batch_size: Annotated[
        Count | None, about("Pairs in a step, over all processes. Default: 8; fewer for little data.")
    ] = None
    learning_rate: Annotated[_Weight | None, about("AdamW's peak. Default: by the model's size.")] = None
    warmup_steps: Annotated[
        _Whole | None, about("Steps over which the rate rises. Default: a tenth, up to 100.")
    ] = None
    schedule: Annotated[Schedule | None, about("How it then decays. Default: linear.")] = None
    weight_decay: Annotated[_Weight, about("AdamW's decay of the weights.")] = 0.0
    max_grad_norm: Annotated[float, Meta(gt=0), about("Clip gradients to this norm.")] = 1.0
    precision: Annotated[Literal["auto", "bf16", "fp32"], about("auto is bf16 where it is native.")] = "auto"
    seed: Annotated[int, Meta(ge=0, lt=2**32), about("For the data's order, rollouts and LoRA.")] = 0

    freeze_layers: Annotated[
        _Whole | None, about("Lowest layers to leave alone. Default: half with a CPU's default LoRA, else 0.")
    ] = None
    lora_rank: Annotated[
        _Whole | None, about("Of LoRA adapters; 0 trains all weights. Default: 0 if that fits, else 16.")
    ] = None
    lora_alpha: Annotated[Count | None, about("LoRA's scale. Default: twice the rank.")] = None
    lora_target: Annotated[tuple[str, ...], about("A module's name. Repeatable. Default: all linear.")] = ()
    gradient_checkpointing: Annotated[bool, about("Recompute every layer, even where it would fit.")] = False
    micro_batch_tokens: Annotated[
        Count | None, about("In one pass. Default: by free memory; 1024 on CPUs.")
    ] = None
    loader_workers: Annotated[
        _Whole | None, about("Processes that tokenize, for each device. Default: up to 4; 0 on CPUs.")
    ] = None

    reward: Annotated[str, about("GRPO: toolrl, grader or file.py:function.")] = "toolrl"
    twin_penalty: Annotated[_Weight, about("GRPO: taken from the reward for calling a twin.")] = 0.0
    group_size: Annotated[int, Meta(ge=2), about("GRPO: rollouts for each prompt and interface.")] = 4
    minibatch_size: Annotated[Count | None, about("GRPO: pairs in an update. Default: the batch.")] = None
    max_new_tokens: Annotated[Count, about("GRPO: the longest response.")] = 1024
    temperature: Annotated[float, Meta(ge=0.01, le=100), about("GRPO: for sampling.")] = 1.0
    clip: Annotated[float, Meta(gt=0, le=1), about("GRPO: how far the ratio may leave 1.")] = 0.2
    entropy_weight: Annotated[_Weight, about("GRPO: of the entropy bonus.")] = 0.0
    reference_weight: Annotated[_Weight, about("GRPO: of the KL from the model before training.")] = 0.0
    rollout_weight: Annotated[_Weight, about("GRPO: of the rollout KL.")] = 0.005
    rollout_sample: Annotated[Count, about("GRPO: most prompts in an update's rollout KL.")] = 16
    rescoring_sample: Annotated[Count, about("GRPO: most rollouts in an update's rescoring KL.")] = 16
    rescore_arguments: Annotated[bool, about("GRPO: relabel arguments too when rescoring.")] = False
    engine: Annotated[Literal["local", "vllm"], about("GRPO: what samples the rollouts.")] = "local"
    engine_url: Annotated[str | None, about("GRPO: the address of the vLLM server.")] = None
    sampler: Annotated[str, about("GRPO: batched, continuous or file.py:function.")] = "batched"
    sampling_tokens: Annotated[
        Count | None, about("GRPO: tokens to cache at once. Default: by free memory; 65536 on CPUs.")
    ] = None
    log_rollouts: Annotated[_Whole, about("GRPO: prompts to log with their rollouts, each step.")] = 1

    validation_split: Annotated[
        str | None, about("The split to validate on. Default: validation, if there is one.")
    ] = None
    validation_size: Annotated[_Whole, about("Most pairs to validate on; 0 for none.")] = 32
    hold_out: Annotated[
        _Whole | None, about("Samples to validate on, with no such split. Default: a tenth, up to that size.")
    ] = None
    validate_every: Annotated[
        Count | None, about("Steps between validations. Default: at the start and end.")
    ] = None
    checkpoint_every: Annotated[Count | None, about("Steps between checkpoints. Default: ten minutes.")] = (
        None
    )
    report_to: Annotated[
        tuple[Literal["tensorboard", "wandb"], ...], about("A tracker for the metrics. Repeatable.")
    ] = ()
    push_to_hub: Annotated[str | None, about("A repository for the finished model.")] = None
    public: Annotated[bool, about("Let anyone read that repository.")] = False

    @property
    def rescoring(self) -> float:
        """The rescoring KL's weight."""
        return RESCORING_WEIGHT[self.algorithm] if self.rescoring_weight is None else self.rescoring_weight

    def sides(self, pair: Pair) -> tuple[Sample, ...]:
        """Those that are trained on."""
        return (pair.canonical,) if self.method == "standard" else (pair.canonical, pair.perturbed)


def load_recipe(path: Path | None, flags: Mapping[str, Any]) -> Recipe:
    """The recipe in a file, if there is one, with the flags laid over it."""
    written = dict.fromkeys(_NEEDED, "") | (_written(path, ()) if path else {})
    recipe = _read(ConfigNode(written | dict(flags), COMMAND_LINE))
    _check_needed(recipe)
    return recipe


def _check_needed(recipe: Recipe) -> None:
    if recipe.data and recipe.environment:
        raise CiprError("give --data or --environment, not both")
    for key in _NEEDED:
        if not (getattr(recipe, key) or (key == "data" and recipe.environment)):
            raise CiprError(f"--{key} is missing: give it as a flag, or as `{key}` in a recipe")


def _written(path: Path, extending: tuple[Path, ...]) -> dict[str, Any]:
    """A file's keys, over those of the recipe that it `extends`."""
    setting = ConfigNode.load(path)
    written, inherited = dict(setting.read(dict)), {}
    if written.pop("extends", None) is not None:
        base = path.parent / setting["extends"].read(str)
        if base.resolve() in (*extending, path.resolve()):
            raise setting["extends"].error("these recipes extend each other")
        inherited = _written(base, (*extending, path.resolve()))
    # Read on its own, so that errors have their lines.
    _read(setting.with_value(dict.fromkeys(_NEEDED, "") | written))
    return inherited | written | _beside(path.parent, written)


def checked(recipe: Recipe) -> Recipe:
    """Constructing a `Recipe` checks nothing."""
    recipe = _read(ConfigNode(structs.asdict(recipe), "the recipe"))
    _check_needed(recipe)
    if (recipe.lora_target or recipe.lora_alpha) and recipe.lora_rank == 0:
        raise CiprError("--lora-target and --lora-alpha need a --lora-rank above 0")
    if recipe.algorithm == "grpo" and recipe.method == "control":
        raise CiprError("--method control weights the reference's choice, and so needs --algorithm sft")
    if recipe.algorithm == "grpo" and (recipe.engine == "vllm") != bool(recipe.engine_url):
        raise CiprError("--engine vllm and --engine-url go together")
    if ignored := _ignored(recipe):
        logger.warning(f"this run ({recipe.algorithm}, {recipe.method}) ignores {', '.join(ignored)}")
    return structs.replace(recipe, rescoring_weight=recipe.rescoring)


def _ignored(recipe: Recipe) -> list[str]:
    is_grpo, is_cipr = recipe.algorithm == "grpo", recipe.method == "cipr"
    unused = (
        *(() if is_grpo else _OF_GRPO),
        *(() if is_cipr or recipe.method == "control" else ("rescoring_weight",)),
        *(() if is_cipr else ("divergence",)),
        *(("abstain_weight",) if is_grpo or recipe.method == "standard" else ()),
        *(() if is_grpo and is_cipr else _OF_CIPR_IN_GRPO),
        *(("sampler", "sampling_tokens") if is_grpo and recipe.engine == "vllm" else ()),
        *(("reward", "perturbation", "split", "validation_split") if recipe.environment else ()),
        *(() if recipe.push_to_hub else ("public",)),
        *(("twin_penalty",) if is_grpo and recipe.method == "standard" else ()),
    )
    default = Recipe(data="", model="")
    return [as_flag(key) for key in unused if getattr(recipe, key) != getattr(default, key)]


def _read(setting: ConfigNode) -> Recipe:
    values = {key: str(value) if isinstance(value, Path) else value for key, value in setting.value.items()}
    for key in ("perturbation", "lora_target", "report_to"):
        if isinstance(values.get(key), str):
            values[key] = [values[key]]
    if isinstance(values.get("thinking"), bool):
        values["thinking"] = "on" if values["thinking"] else "off"
    recipe = setting.with_value(values).read(Recipe)
    if recipe.environment and recipe.algorithm != "grpo":
        return structs.replace(recipe, algorithm="grpo")
    return recipe


def _beside(folder: Path, written: Mapping[str, Any]) -> dict[str, str]:
    """A recipe's paths start from its own folder."""
    paths = {}
    for key in PLACES:
        if (value := written.get(key)) and not value.startswith("hf://"):
            path = folder / expand_home(value)
            is_there = path.is_dir() if key == "model" else key == "environment" and path.is_file()
            if key in ("data", "out") or is_there or ".py:" in value:
                paths[key] = os.path.normpath(path)
    return paths
