"""Measuring how much a model's tool calls depend on the interface."""

from typing import TYPE_CHECKING

from ..support.imports import lazy_exports
from .certificates.settings import Certification
from .settings import Evaluation

if TYPE_CHECKING:
    from .certificates.run import certify
    from .comparison import compare
    from .noise import audit
    from .run import evaluate, regrade

__all__ = ["Certification", "Evaluation", "audit", "certify", "compare", "evaluate", "regrade"]
__getattr__ = lazy_exports(
    __name__,
    {
        "audit": "noise",
        "certify": "certificates.run",
        "compare": "comparison",
        "evaluate": "run",
        "regrade": "run",
    },
)
