"""Loading from the Hub or a folder, with errors that a user can act on."""

import hashlib
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.hub import cached_file

from ..core.errors import CiprError
from ..core.jsontext import dumps
from ..support.model_info import FILE, ModelInfo
from ..support.storage import sha256

_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model")


def load(kind: Any, name: str | Path, **options: Any) -> Any:
    """`kind.from_pretrained`. Code that comes with a model is never run."""
    if str(name).startswith((".", "/")) and not Path(name).is_dir():
        raise CiprError(f"cannot load the model {name}: there is no such folder")
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # every file format has errors of its own
        raise CiprError(f"cannot load the model {name}: {textwrap.shorten(str(error), 400)}") from error


def identify(model: str) -> str:
    """A Hub model's commit, or a hash of a folder's files: a model trained anew there is another model."""
    load(AutoConfig, model)
    if not Path(model).is_dir():
        return Path(str(cached_file(model, "config.json"))).parent.name
    files = sorted(path for path in Path(model).iterdir() if path.suffix in _MODEL_FILES and path.is_file())
    return hashlib.sha256(dumps([[path.name, sha256(path)] for path in files]).encode()).hexdigest()[:16]


def context_length(name: str | Path) -> int | None:
    return getattr(load(AutoConfig, name).get_text_config(), "max_position_embeddings", None)


class ModelSize(NamedTuple):
    parameters: int
    layers: int


def model_size(name: str | Path) -> ModelSize:
    """Without loading any weights."""
    config = load(AutoConfig, name)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except ValueError:
        raise CiprError(f"{name} is a {config.model_type} model, and not a causal language model") from None
    return ModelSize(model.num_parameters(), config.get_text_config().num_hidden_layers)


def model_info(name: str | Path) -> ModelInfo | None:
    """How a model was prompted in training, if it is one that `cipr-train` saved."""
    try:
        path = cached_file(name, FILE)
    except (OSError, ValueError):
        return None
    return ModelInfo.read(Path(path).parent) if path else None
