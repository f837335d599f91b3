"""Whether a stored run, finished or not, is the one that a recipe asks for."""

import importlib.util
from pathlib import Path

import msgspec
import torch
from msgspec import Struct, structs

from ..core.errors import CiprError
from ..core.jsontext import Json, dumps
from ..support.storage import sha256
from .policy import uses_bf16
from .pretrained import identify
from .recipe import Recipe

_FREE_TO_CHANGE = frozenset(
    {"data", "out", "overwrite", "resume", "gradient_checkpointing", "micro_batch_tokens", "sampling_tokens"}
    | {"log_rollouts", "validate_every", "checkpoint_every", "report_to", "push_to_hub", "public"}
    | {"validation_size", "validation_split"}
)
_DEFAULTS = structs.asdict(Recipe(data="", model=""))
# The settings that a recipe may leave open, each with what release 0.1 then took.
_OPEN: Json = {"batch_size": 8, "learning_rate": 4e-4, "warmup_steps": 0, "schedule": "constant"}
_OPEN |= {"lora_rank": None, "freeze_layers": None, "hold_out": None, "precision": "auto", "drop_long": False}


class Identity(Struct, frozen=True, kw_only=True):
    """All that decides a run's weights. Release 0.1 stored no more than the first three."""

    dataset_hash: str
    recipe: Json  # with the values in force
    weights: str | None = None  # identifies the model that the run began from
    code: dict[str, str] = {}  # by setting, the hash of the file that holds the user's function
    chosen: list[str] | None = None  # the settings that the recipe left open

    @classmethod
    def of(cls, given: Recipe, in_force: Recipe, dataset_hash: str) -> "Identity":
        used = ("divergence", "reward", "sampler") if given.algorithm == "grpo" else ("divergence",)
        return cls(
            dataset_hash=dataset_hash,
            recipe=msgspec.to_builtins(in_force),
            weights=identify(given.model),
            code={key: sha256(_source(getattr(given, key))) for key in used if ":" in getattr(given, key)},
            chosen=[key for key in _OPEN if getattr(given, key) == _DEFAULTS[key]],
        )

    def migrated(self, device: torch.device) -> "Identity":
        """Release 0.1 dropped long pairs, held nothing out, wrote null for 0, and took bf16 only on CUDA."""
        if self.chosen is not None:
            return self
        recipe = _DEFAULTS | self.recipe
        defaults = _OPEN | ({"learning_rate": 2e-5} if recipe["algorithm"] == "grpo" else {})
        chosen = [key for key in _OPEN if recipe[key] == defaults[key]]
        if recipe["precision"] == "auto":
            recipe["precision"] = "bf16" if device.type == "cuda" and uses_bf16("auto", device) else "fp32"
        recipe |= {key: recipe[key] or 0 for key in ("hold_out", "lora_rank", "freeze_layers")}
        return structs.replace(self, recipe=recipe | {"drop_long": True}, chosen=chosen)

    def continued_by(self, recipe: Recipe) -> Recipe:
        """What was chosen for this run stays, although another machine might choose otherwise."""
        still_open = (key for key in self.chosen or () if getattr(recipe, key) == _DEFAULTS[key])
        return structs.replace(recipe, **{key: self.recipe[key] for key in still_open})

    def check_same(self, now: "Identity", place: object) -> None:
        was = _DEFAULTS | self.recipe
        by_content = {*self.code, *(["model"] if self.weights else [])}  # so these may have moved
        changes = [
            f"{key} was {dumps(was[key])}, and is now {dumps(value)}"
            for key, value in now.recipe.items()
            if key not in _FREE_TO_CHANGE | by_content and dumps(was[key]) != dumps(value)
        ]
        if self.weights not in (None, now.weights):
            changes.append(f"{now.recipe['model']} is not the model that it began from")
        for key, digest in self.code.items():
            if (digest, _function(was[key])) != (now.code.get(key), _function(now.recipe[key])):
                changes.append(f"the {key} {now.recipe[key]} is not the code that it was trained with")
        if self.dataset_hash != now.dataset_hash:
            changes.append(f"the rows in {now.recipe['data']} are not those that it was trained on")
        if changes:
            raise CiprError(
                f"cannot resume {place}: {'; '.join(changes)}. To start anew, pass --overwrite alone."
            )


def _function(reference: str) -> str:
    return reference.rpartition(":")[2]


def _source(reference: str) -> Path:
    """Of a function that has been loaded."""
    place = reference.rpartition(":")[0]
    spec = None if place.endswith(".py") else importlib.util.find_spec(place)
    return Path(spec.origin if spec and spec.origin else place)
