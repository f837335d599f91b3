"""The settings of a run. Each field is both a key of a YAML recipe and a flag."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from ..core.errors import CiprError
from ..support.files import expand_home
from ..support.flags import about
from ..support.model_info import NotationSetting
from ..support.settings import Setting

Method = Literal["standard", "multi", "cipr"]

_Count = Annotated[int, Meta(ge=1)]
_Weight = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_NEEDED = ("data", "model")


class Recipe(Struct, frozen=True, kw_only=True):
    data: Annotated[str, about("A folder that cipr-data built.")]
    model: Annotated[str, about("A causal language model: a name on the Hub, or a folder.")]
    out: Annotated[str | None, about("Where to save the model and its metrics.")] = None
    overwrite: Annotated[bool, about("Replace a model that an earlier run saved there.")] = False

    algorithm: Annotated[Literal["sft"], about("How to learn.")] = "sft"
    method: Annotated[Method, about("The canonical side, both sides, or both and the KL.")] = "cipr"
    rescoring_weight: Annotated[_Weight, about("Weight of the KL between the two sides.")] = 0.1
    divergence: Annotated[str, about("kl, js or file.py:function.")] = "kl"

    perturbation: Annotated[tuple[str, ...], about("Repeatable. Default: all that are not held out.")] = ()
    split: Annotated[str, about("The split to train on.")] = "train"
    notation: Annotated[NotationSetting, about("How tools and calls are written.")] = "auto"
    thinking: Annotated[Literal["auto", "on", "off"], about("Whether turns begin with reasoning.")] = "auto"
    max_length: Annotated[_Count | None, about("Drop pairs with a longer turn. At most the context.")] = None
    max_dropped: Annotated[float, Meta(ge=0, le=1), about("Stop if a larger share is dropped.")] = 0.05

    epochs: Annotated[_Count | None, about("Default: 1, or as many as --max-steps takes.")] = None
    max_steps: Annotated[_Count | None, about("Stop after this many updates.")] = None
    batch_size: Annotated[_Count, about("Pairs in an update.")] = 8
    learning_rate: Annotated[_Weight, about("For AdamW.")] = 2e-5
    weight_decay: Annotated[_Weight, about("For AdamW.")] = 0.0
    max_grad_norm: Annotated[float, Meta(gt=0), about("Clip gradients to this norm.")] = 1.0
    precision: Annotated[Literal["auto", "bf16", "fp32"], about("auto is bf16 on CUDA, else fp32.")] = "auto"
    seed: Annotated[int, Meta(ge=0, lt=2**32), about("For the order of the data.")] = 0

    validation_split: Annotated[str | None, about("Default: `validation`, if there is one.")] = None
    validation_size: Annotated[int, Meta(ge=0), about("Most pairs to validate on; 0 for none.")] = 64
    validate_every: Annotated[_Count | None, about("Steps between. Default: at the start and end.")] = None


def load_recipe(path: Path | None, flags: Mapping[str, Any]) -> Recipe:
    """The recipe in a file, if there is one, with the flags laid over it."""
    written: dict[str, Any] = dict.fromkeys(_NEEDED, "")
    if path is not None:
        setting = Setting.load(path)
        written |= setting.read(dict)
        _read(setting.holding(written))  # on its own first, so that errors have their lines
        written |= _beside(path.parent, written)
    recipe = _read(Setting(written | dict(flags), "the command line"))
    for key in _NEEDED:
        if not getattr(recipe, key):
            raise CiprError(f"--{key} is missing: give it as a flag, or as `{key}` in a recipe")
    return recipe


def checked(recipe: Recipe) -> Recipe:
    """Constructing a `Recipe` checks nothing."""
    return _read(Setting(structs.asdict(recipe), "the recipe"))


def _read(setting: Setting) -> Recipe:
    values = {key: str(value) if isinstance(value, Path) else value for key, value in setting.value.items()}
    if isinstance(values.get("perturbation"), str):
        values["perturbation"] = [values["perturbation"]]
    if isinstance(values.get("thinking"), bool):
        values["thinking"] = "on" if values["thinking"] else "off"
    return setting.holding(values).read(Recipe)


def _beside(folder: Path, written: Mapping[str, Any]) -> dict[str, str]:
    """A recipe's paths start from its own folder."""
    paths = {}
    for key in ("data", "out", "model", "divergence"):
        if value := written.get(key):
            path = folder / expand_home(value)
            if key in ("data", "out") or path.is_dir() or ".py:" in value:
                paths[key] = os.path.normpath(path)
    return paths
