"""Loading a user's own code by name."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ..core.errors import CiprError, explain, suggest

T = TypeVar("T")


def load_object(reference: str, folder: Path) -> Any:
    """What `file.py:name`, relative to `folder`, or `module:name` stands for."""
    place, _, name = reference.rpartition(":")
    try:
        module = _load_file(folder / place) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        raise CiprError(f"cannot load {place}: {explain(error)}") from error
    if not hasattr(module, name):
        public = (key for key in vars(module) if not key.startswith("_"))
        raise CiprError(f"{place} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def load_function(kind: str, name: str, built_in: Mapping[str, T], folder: Path) -> T:
    if name in built_in:
        return built_in[name]
    if ":" not in name:
        raise CiprError(f"unknown {kind} {name!r}. {suggest(name, (*built_in, 'file.py:function'))}")
    function: T = load_object(name, folder)
    if not callable(function):
        raise CiprError(f"the {kind} {name} is not a function")
    return function


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CiprError(f"there is no file {path}")
    source = path.read_bytes()
    name = f"_cipr_plugin_{hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader  # true of every .py file
        # Registered first: classes look their module up while they are being defined.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
