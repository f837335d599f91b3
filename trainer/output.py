"""The folder that a run writes: its logs, and the model."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..core.errors import CiprError
from ..support.model_info import FILE, ModelInfo
from .policy import Policy

METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"


class RunFolder:
    def __init__(self, path: str | None, overwrite: bool) -> None:
        if not path:
            raise CiprError("--out is missing: give it as a flag, or as `out` in a recipe")
        self.path = Path(path)
        if self.path.exists() and not self.path.is_dir():
            raise CiprError(f"{path} is a file: choose a folder for --out")
        if ModelInfo.read(self.path):
            if not overwrite:
                raise CiprError(f"{path} holds a trained model: choose another --out, or pass --overwrite")
        elif any(file.name not in (METRICS, VALIDATION) for file in self.path.glob("[!.]*")):
            raise CiprError(f"{path} holds files that cipr-train did not write: choose a new or empty folder")

    def start(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / METRICS).write_text("")
        (self.path / VALIDATION).unlink(missing_ok=True)

    def log(self, file: str, record: Mapping[str, float]) -> None:
        with (self.path / file).open("a") as lines:
            lines.write(json.dumps(record) + "\n")

    def save(self, policy: Policy, info: ModelInfo) -> None:
        """An earlier model stays until the new one is written in full."""
        _stop_where_trained(policy)
        with tempfile.TemporaryDirectory(dir=self.path, prefix=".") as temporary:
            policy.model.save_pretrained(temporary)
            policy.tokenizer.save_pretrained(temporary)
            info.write(Path(temporary))
            for old in self.path.glob("model*.safetensors*"):
                old.unlink()
            for new in sorted(Path(temporary).rglob("*"), key=lambda file: file.name == FILE):
                if new.is_file():
                    target = self.path / new.relative_to(temporary)
                    target.parent.mkdir(exist_ok=True)
                    new.replace(target)


def _stop_where_trained(policy: Policy) -> None:
    """A base model's `generate` would run past the token that now ends its turns."""
    config = policy.model.generation_config
    stop = policy.tokenizer.convert_tokens_to_ids(policy.prompter.stop_token)
    known = config.eos_token_id
    stops = [] if known is None else known if isinstance(known, list) else [known]
    if stop not in stops:
        config.eos_token_id = [*stops, stop]
