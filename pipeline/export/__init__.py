"""Writing a built dataset in the formats of other tools."""

from ...core.errors import CiprError
from ...core.notations import NOTATIONS
from .base import Exporter, Unweighted
from .bfcl import Bfcl
from .openai import OpenAI
from .run import Selection, export
from .sharegpt import ShareGPT
from .trl import Trl
from .verl import Verl

__all__ = ["Selection", "export", "make_target"]

_TARGETS: dict[str, type[Exporter]] = {"openai": OpenAI, "bfcl": Bfcl}
_UNWEIGHTED: dict[str, type[Unweighted]] = {"trl": Trl, "sharegpt": ShareGPT}


def make_target(name: str, notation: str | None = None, train_on_history: bool = False) -> Exporter:
    if train_on_history and name not in _UNWEIGHTED:
        raise CiprError(f"--train-on-history is only for trl and sharegpt: {name} keeps history apart")
    if name == "verl":
        return Verl(NOTATIONS[notation or "hermes"])
    if notation:
        raise CiprError(f"--notation is only for verl: {name} keeps calls apart from text")
    return _UNWEIGHTED[name](train_on_history) if name in _UNWEIGHTED else _TARGETS[name]()
