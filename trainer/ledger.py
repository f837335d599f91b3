"""The list of the files that a run wrote in a folder. No other file is ever removed or replaced."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct

from ..core.errors import CiprError
from ..support.model_info import FILE, SAMPLES
from ..support.storage import read_versioned, write_json

LEDGER = ".cipr-run"
FORMAT_VERSION = 1
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
_LOGS = ("metrics.jsonl", "validation.jsonl", "rollouts.jsonl")
_OF_A_MODEL = (
    *(FILE, SAMPLES, "README.md", "config.json", "generation_config.json", WEIGHTS),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


class _Stored(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    files: list[str]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / LEDGER
        if path.is_file() and path.stat().st_size:
            files = read_versioned(path, _Stored, FORMAT_VERSION).files
        else:
            files = _unlisted(folder)
        # A list that came with a downloaded model must not lead out of its folder.
        self.files = {file for file in files if (folder / file).resolve().is_relative_to(folder.resolve())}

    def claim(self, *files: str) -> None:
        """Before writing them, so that a kill leaves nothing unlisted."""
        if new := set(files) - self.files:
            for path in (self.folder / file for file in sorted(new)):
                if path.exists():
                    raise CiprError(f"cipr-train did not write {path}: move it away, and pass --resume")
            self.adopt(new)

    def adopt(self, files: Iterable[str]) -> None:
        self.files.update(files)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / LEDGER, _Stored(files=sorted(self.files)))

    def remove(self, files: Iterable[str]) -> None:
        """With the folders that this empties."""
        for file in sorted(self.files.intersection(files)):
            (self.folder / file).unlink(missing_ok=True)
            self.files.remove(file)
            for parent in Path(file).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.folder / parent).rmdir()
        self.adopt(())

    def under(self, folder: str) -> set[str]:
        return {file for file in self.files if file.startswith(f"{folder}/")}

    def take(self, source: Path, files: list[str]) -> None:
        """Move files in. `cipr.json` arrives last, since it says that a model is whole."""
        self.claim(*files)
        for file in sorted(files, key=lambda file: file == FILE):
            if (source / file).is_file():  # or a killed run has moved it already
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                (source / file).replace(self.folder / file)


def weight_files(index: Path) -> list[str]:
    return [index.name, *json.loads(index.read_bytes())["weight_map"].values()] if index.is_file() else []


def _unlisted(folder: Path) -> list[str]:
    """Release 0.1 kept no list, and none comes with a model from the Hub."""
    if not any((folder / sign).exists() for sign in (LEDGER, FILE, _LOGS[0])):
        return []
    paths = [folder / log for log in _LOGS]
    for name in ("checkpoint.json", "state-[0-9]*.safetensors"):  # whole, or cut short by a kill
        paths += [
            *folder.glob(f"checkpoints/step-[0-9]*/{name}"),
            *folder.glob(f"checkpoints/.step-*/{name}"),
        ]
    if (folder / FILE).is_file():
        paths += [folder / file for file in (*_OF_A_MODEL, *weight_files(folder / WEIGHTS_INDEX))]
        paths += folder.glob("additional_chat_templates/*.jinja")
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
