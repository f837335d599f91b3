"""Taking a built dataset elsewhere: into the formats of other tools, or to the Hugging Face Hub."""

from ...core.errors import CiprError
from ...core.notations import NOTATIONS
from .bfcl import Bfcl
from .formats import Exporter, OpenAI, ShareGPT, Trl, Verl
from .run import Selection, export

__all__ = ["Selection", "export", "make_target"]


def make_target(name: str, notation: str | None = None, train_on_history: bool = False) -> Exporter:
    if train_on_history and name not in ("trl", "sharegpt"):
        raise CiprError(f"--train-on-history is only for trl and sharegpt: {name} keeps history apart")
    if notation and name != "verl":
        raise CiprError(f"--notation is only for verl: {name} keeps calls apart from text")
    return {
        "bfcl": Bfcl(),
        "openai": OpenAI(),
        "sharegpt": ShareGPT(train_on_history),
        "trl": Trl(train_on_history),
        "verl": Verl(NOTATIONS[notation or "hermes"]),
    }[name]
