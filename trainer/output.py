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
from ..support.files import write_whole
from ..support.model_info import FILE, ModelInfo
from .card import model_card
from .policy import Policy
from .recipe import Recipe

METRICS, VALIDATION, ROLLOUTS = "metrics.jsonl", "validation.jsonl", "rollouts.jsonl"
CHECKPOINTS = "checkpoints"
_MARKER = ".cipr-run"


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
            self.working = self.path / "unfinished"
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
            shutil.rmtree(self.working / CHECKPOINTS, ignore_errors=True)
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
            _move_model(Path(temporary), self.working)

    def finish(self) -> None:
        if not self._is_main:
            return
        for folder in (self.working, self.path):
            shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
        if self.working != self.path:
            for file in (VALIDATION, ROLLOUTS):
                (self.path / file).unlink(missing_ok=True)
            _move_model(self.working, self.path)
            shutil.rmtree(self.working)


def read_log(path: Path) -> list[Any]:
    """Less a last line that a kill has cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def _line(record: Json) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"


def _move_model(source: Path, target: Path) -> None:
    """Old weights go first, since they may be sharded differently, and `cipr.json` arrives last."""
    for old in target.glob("model*.safetensors*"):
        old.unlink()
    for new in sorted(filter(Path.is_file, source.rglob("*")), key=lambda file: file.name == FILE):
        place = target / new.relative_to(source)
        place.parent.mkdir(parents=True, exist_ok=True)
        new.replace(place)
