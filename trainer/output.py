"""The folder that a run writes: its logs, and the model."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from ..core.errors import CiprError
from ..core.jsontext import Json
from ..support.model_info import SAMPLES, ModelInfo, TrainedSamples
from ..support.storage import write_atomic, write_json
from .card import model_card
from .ledger import LEDGER, Ledger
from .policy import Policy
from .recipe import Recipe

METRICS, VALIDATION, ROLLOUTS = "metrics.jsonl", "validation.jsonl", "rollouts.jsonl"
CHECKPOINTS = "checkpoints"
_UNFINISHED, _MOVING = "unfinished", ".moving.json"
# A call repeats its tool's label, token for token.
_AGAINST_REPEATING = (
    *("repetition_penalty", "encoder_repetition_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
)


class RunFolder:
    """While an earlier model is there, a run works in a subfolder, so that failing costs nothing.

    Only the main process writes.
    """

    def __init__(self, recipe: Recipe, is_main: bool = True) -> None:
        if not recipe.out:
            raise CiprError("--out is missing: give it as a flag, or as `out` in a recipe")
        self.path = self.working = Path(recipe.out)
        self.is_main = is_main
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
        elif any(self.path.glob("*")) and not (self.path / LEDGER).exists():
            raise CiprError(
                f"{self.path} holds files that cipr-train did not write: choose a new or empty folder"
            )
        self.ledger = Ledger(self.working)

    def start(self, after_step: int) -> None:
        """What was logged past that step will be logged again."""
        if not self.is_main:
            return
        self.ledger.remove(() if after_step else self.ledger.files)
        for file in self.ledger.files & {METRICS, VALIDATION, ROLLOUTS}:
            kept = (each for each in read_log(self.working / file) if each["step"] <= after_step)
            write_atomic(self.working / file, "".join(map(_line, kept)).encode())

    def log(self, file: str, record: Json) -> None:
        if self.is_main:
            self.ledger.claim(file)
            with (self.working / file).open("a", encoding="utf-8") as lines:
                lines.write(_line(record))

    def save(self, model: PreTrainedModel, policy: Policy, info: ModelInfo, samples: TrainedSamples) -> None:
        # A base model's `generate` would run past the token that now ends its turns.
        model.generation_config.eos_token_id = policy.stop_tokens
        for setting in _AGAINST_REPEATING:
            setattr(model.generation_config, setting, None)
        with tempfile.TemporaryDirectory(dir=self.working, prefix=".") as temporary:
            stage = Path(temporary)
            model.save_pretrained(stage)
            policy.tokenizer.save_pretrained(stage)
            card = model_card(info, read_log(self.working / VALIDATION))
            (stage / "README.md").write_text(card, encoding="utf-8")
            info.write(stage)
            write_json(stage / SAMPLES, samples)
            self.ledger.take(
                stage, [p.relative_to(stage).as_posix() for p in stage.rglob("*") if p.is_file()]
            )

    def finish(self) -> None:
        """After `save`."""
        if self.is_main and self.working != self.path:
            write_json(self.working / _MOVING, sorted(self.ledger.files - self.ledger.under(CHECKPOINTS)))
            complete_replacing(self.path)
        self.remove_checkpoints()

    def remove_checkpoints(self) -> None:
        if self.is_main and (checkpoints := (ledger := Ledger(self.path)).under(CHECKPOINTS)):
            ledger.remove(checkpoints)


def complete_replacing(folder: Path) -> None:
    """Put a finished run in the earlier model's place. After a kill, this takes it up where it stopped."""
    working = folder / _UNFINISHED
    if not (working / _MOVING).is_file():
        return
    files, ledger, left = json.loads((working / _MOVING).read_bytes()), Ledger(folder), Ledger(working)
    ledger.take(working, files)
    ledger.remove(ledger.files.difference(files))
    left.remove(left.files)
    for file in (LEDGER, _MOVING):
        (working / file).unlink()
    with contextlib.suppress(OSError):  # someone else's file is in it
        working.rmdir()


def read_log(path: Path) -> list[Any]:
    """Less a last line that a kill has cut short."""
    records = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def _line(record: Json) -> str:
    return json.dumps(record, ensure_ascii=False) + "\n"
