"""Datasets from the Hugging Face Hub, and models to it."""

import re
import tempfile
from pathlib import Path, PureWindowsPath

from huggingface_hub import hf_hub_download
from msgspec import structs

from ..core.errors import CiprError
from ..pipeline.store import INDEX, Dataset
from ..support.console import without_credentials
from ..support.hub import Branch, hub_errors, is_written
from ..support.model_info import FILE, SAMPLES, ModelInfo
from ..support.storage import json_bytes
from .output import CHECKPOINTS, LEDGER, ROLLOUTS, VALIDATION, WEIGHTS, WEIGHTS_INDEX, Ledger, weight_files
from .recipe import PLACES, Recipe

_REPO = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/[\w.-]+)(?:@(.+))?")
_CARD = "README.md"


def open_dataset(data: str) -> Dataset:
    """A folder, or else `owner/name`, which may begin with `hf://datasets/` and end in `@revision`.

    A shard is downloaded when it is first read.
    """
    if not (named := _on_the_hub(data)):
        return Dataset(data)

    def download(file: str, revision: str | None) -> Path:
        with hub_errors(f"{data} is not a folder, and {file} cannot be had from that dataset on the Hub"):
            return Path(hf_hub_download(named[1], file, repo_type="dataset", revision=revision))

    snapshot = download(INDEX, named[2]).parent  # named after its commit
    return Dataset(snapshot, fetch=lambda shard: download(shard, snapshot.name))


def _on_the_hub(place: str) -> re.Match[str] | None:
    return None if Path(place.partition("/")[0]).is_dir() else _REPO.fullmatch(place)


def check_target(recipe: Recipe) -> None:
    """Before training, so that a missing token or a taken name shows at once."""
    with hub_errors(f"cannot push to {recipe.push_to_hub}"):
        _replaceable(recipe, {})


def push(folder: Path, recipe: Recipe) -> str:
    """Only the model and its figures: the rollouts and the samples' hashes tell of the training data."""
    own = Ledger(folder)
    withheld = {ROLLOUTS, SAMPLES, *own.under("tensorboard"), *own.under(CHECKPOINTS)}
    files = {file: folder / file for file in own.files - withheld if (folder / file).is_file()}
    failed = f"the model is saved in {folder}, and --resume will push it again. This push failed"
    with tempfile.TemporaryDirectory() as temporary, hub_errors(failed):
        stage = Path(temporary)
        (stage / FILE).write_bytes(json_bytes(_without_paths(ModelInfo.require(folder))))
        Ledger(stage).adopt(files)
        files |= {name: stage / name for name in (FILE, LEDGER)}
        branch, replaced = _replaceable(recipe, files)
        branch.commit(files, replaced, "Add a model trained with cipr-train")
    return branch.repo


def _replaceable(recipe: Recipe, new: dict[str, Path]) -> tuple[Branch, set[str]]:
    """The repository, and the files of an earlier push. Any other file there is someone else's."""
    branch = Branch(str(recipe.push_to_hub), "model", public=recipe.public)
    with tempfile.TemporaryDirectory() as temporary:
        there = Path(temporary)
        branch.download((FILE, _CARD, LEDGER, WEIGHTS_INDEX), there)
        if FILE not in branch.files:
            taken = branch.files & ({"config.json", WEIGHTS, WEIGHTS_INDEX, *new} - {_CARD})
            if taken or is_written(there / _CARD):
                raise CiprError(
                    f"nothing was sent, since {branch.repo} has a {min(taken, default=_CARD)} that cipr did "
                    "not write: remove it there, or choose another name"
                )
            return branch, set()
        is_same = all(
            name in new and name in branch.files and new[name].read_bytes() == (there / name).read_bytes()
            for name in (FILE, _CARD)
        )
        if not (is_same or recipe.overwrite):
            raise CiprError(
                f"nothing was sent, since {branch.repo} holds another model, or a card that was edited "
                "there: pass --resume --overwrite to replace it"
            )
        # Release 0.1 pushed no list.
        return branch, Ledger(there).files | {WEIGHTS, VALIDATION, *weight_files(there / WEIGHTS_INDEX)}


def _without_paths(info: ModelInfo) -> ModelInfo:
    def shown(key: str, place: str) -> str:
        if key in ("data", "model") and _on_the_hub(place):
            return place
        return PureWindowsPath(without_credentials(place)).name  # which splits at either slash

    places = {key: shown(key, info.recipe[key]) for key in PLACES if info.recipe.get(key)}
    return structs.replace(info, recipe=info.recipe | places)
