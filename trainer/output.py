"""The folder that a run writes: its logs, and the model."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import CiprError
from ..support.model_info import FILE, ModelInfo
from .policy import Policy

METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
_MARKER = ".cipr-run"


class RunFolder:
    """While an earlier model is there, a run works in a subfolder, so that failing costs nothing."""

    def __init__(self, path: str | None, overwrite: bool) -> None:
        if not path:
            raise CiprError("--out is missing: give it as a flag, or as `out` in a recipe")
        self.path = self.working = Path(path)
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not nearest.is_dir():
            raise CiprError(f"{nearest} is a file: choose a folder for --out")
        if ModelInfo.read(self.path):
            if not overwrite:
                raise CiprError(f"{path} holds a trained model: choose another --out, or pass --overwrite")
            self.working = self.path / "unfinished"
        elif any(self.path.glob("*")) and not (self.path / _MARKER).exists():
            raise CiprError(f"{path} holds files that cipr-train did not write: choose a new or empty folder")

    def start(self) -> None:
        self.working.mkdir(parents=True, exist_ok=True)
        (self.path / _MARKER).touch()
        (self.working / METRICS).write_text("")
        (self.working / VALIDATION).unlink(missing_ok=True)

    def log(self, file: str, record: Mapping[str, float]) -> None:
        with (self.working / file).open("a") as lines:
            lines.write(json.dumps(record) + "\n")

    def save(self, policy: Policy, info: ModelInfo) -> None:
        _stop_where_trained(policy)
        with tempfile.TemporaryDirectory(dir=self.working, prefix=".") as temporary:
            policy.model.save_pretrained(temporary)
            policy.tokenizer.save_pretrained(temporary)
            info.write(Path(temporary))
            _move_model(Path(temporary), self.working)

    def finish(self) -> None:
        if self.working != self.path:
            (self.path / VALIDATION).unlink(missing_ok=True)
            _move_model(self.working, self.path)
            shutil.rmtree(self.working)


def _move_model(source: Path, target: Path) -> None:
    """Old weights go first, since they may be sharded differently, and `cipr.json` arrives last."""
    for old in target.glob("model*.safetensors*"):
        old.unlink()
    for new in sorted(filter(Path.is_file, source.rglob("*")), key=lambda file: file.name == FILE):
        place = target / new.relative_to(source)
        place.parent.mkdir(exist_ok=True)
        new.replace(place)


def _stop_where_trained(policy: Policy) -> None:
    """A base model's `generate` would run past the token that now ends its turns."""
    config, ids = policy.model.generation_config, policy.tokenizer.get_vocab()
    known = config.eos_token_id
    stops = [] if known is None else known if isinstance(known, list) else [known]
    trained = [ids[token] for token in policy.prompter.template.stop_tokens]
    config.eos_token_id = list(dict.fromkeys(stops + trained))
