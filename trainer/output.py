"""The folder that a run writes: its logs, and the model."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..support.files import write_json, write_whole
from ..support.model_info import FILE, ModelInfo
from .card import model_card
from .policy import Policy
from .recipe import Recipe

METRICS, VALIDATION, ROLLOUTS = "metrics.jsonl", "validation.jsonl", "rollouts.jsonl"
CHECKPOINTS = "checkpoints"
TRACKERS = ("tensorboard", "wandb")
_MARKER, _UNFINISHED, _MOVING = ".cipr-run", "unfinished", ".moving.json"


class RunFolder:
    """While an earlier model is there, a run works in a subfolder, so that failing costs nothing.

    Only the main process writes.
    """

    def __init__(self, recipe: Recipe, is_main: bool = True) -> None:
        if not recipe.out:
            raise CiprError("--out is missing: give it as a flag, or as `out` in a recipe")
        self.path = self.working = Path(recipe.out)
        self._is_main = is_main
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir():
            raise CiprError(f"{nearest} is a file: choose a folder for --out")
        self.earlier = ModelInfo.read(self.path)
        if self.earlier:
            if not (recipe.overwrite or recipe.resume):
                raise CiprError(
                    f"{self.path} holds a trained model: choose another --out, or pass --overwrite"
                )
            self.working = self.path / _UNFINISHED
        elif any(self.path.glob("*")) and not (self.path / _MARKER).exists():
            raise CiprError(
                f"{self.path} holds files that cipr-train did not write: choose a new or empty folder"
            )

    def start(self, after_step: int) -> None:
        """What was logged past that step will be logged again."""
        if not self._is_main:
            return
        self.working.mkdir(parents=True, exist_ok=True)
        (self.path / _MARKER).touch()
        if not after_step:
            for folder in (CHECKPOINTS, *TRACKERS):
                shutil.rmtree(self.working / folder, ignore_errors=True)
        for file in (METRICS, VALIDATION, ROLLOUTS):
            if kept := [
                each for each in read_log(self.working / file) if after_step and each["step"] <= after_step
            ]:
                write_whole(self.working / file, "".join(map(_line, kept)).encode())
            else:
                (self.working / file).unlink(missing_ok=True)

    def log(self, file: str, record: Json) -> None:
        if self._is_main:
            with (self.working / file).open("a", encoding="utf-8") as lines:
                lines.write(_line(record))

    def save(self, model: PreTrainedModel | None, policy: Policy, info: ModelInfo) -> None:
        if model is None:
            return
        # A base model's `generate` would run past the token that now ends its turns.
        model.generation_config.eos_token_id = policy.stop_tokens
        with tempfile.TemporaryDirectory(dir=self.working, prefix=".") as temporary:
            model.save_pretrained(temporary)
            policy.tokenizer.save_pretrained(temporary)
            card = model_card(info, read_log(self.working / VALIDATION))
            (Path(temporary) / "README.md").write_text(card, encoding="utf-8")
            info.write(Path(temporary))
            _move_model(Path(temporary), self.working, _files(Path(temporary)))

    def finish(self) -> None:
        if not self._is_main:
            return
        if self.working != self.path and (self.working / FILE).is_file():
            write_json(self.working / _MOVING, _files(self.working))
            complete_replacing(self.path)
        shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)


def complete_replacing(folder: Path) -> None:
    """Put a finished run in the earlier model's place. After a kill, this takes it up where it stopped."""
    working = folder / _UNFINISHED
    if (working / _MOVING).is_file():
        files = json.loads((working / _MOVING).read_bytes())
        for old in (folder / VALIDATION, folder / ROLLOUTS, *folder.glob("tensorboard/*")):
            if old.relative_to(folder).as_posix() not in files:
                old.unlink(missing_ok=True)
        _move_model(working, folder, files)
        shutil.rmtree(working)


def read_log(path: Path) -> list[Any]:
    """Less a last line that a kill has cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def _line(record: Json) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"


def _files(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return [path.as_posix() for path in paths if path.parts[0] != CHECKPOINTS and path.parts[0][0] != "."]


def _move_model(source: Path, target: Path, files: list[str]) -> None:
    """`cipr.json` arrives last. Old weights may have been sharded differently."""
    for file in sorted(files, key=lambda file: file == FILE):
        if (source / file).is_file():
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            (source / file).replace(target / file)
    for old in target.glob("model*.safetensors*"):
        if old.name not in files:
            old.unlink()
