"""Steps: a sample in, a sample out."""

from .canonical import Canonicalize
from .labels import Relabel
from .order import ShuffleArguments, ShuffleTools
from .step import Context, Step, perturb
from .twins import AddTwins

STEPS: dict[str, type[Step]] = {
    step.step_name(): step for step in (AddTwins, Relabel, ShuffleTools, ShuffleArguments)
}

__all__ = [
    "AddTwins",
    "Canonicalize",
    "Context",
    "Relabel",
    "ShuffleArguments",
    "ShuffleTools",
    "Step",
    "perturb",
]
