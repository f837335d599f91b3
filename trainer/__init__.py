"""Training with Cross-Interface Policy Regularization."""

from typing import TYPE_CHECKING

from ..support.imports import lazy_exports
from .recipe import Recipe

if TYPE_CHECKING:
    from .actions import ActionDistribution
    from .loop import train
    from .losses import consistency_kl
    from .policy import Policy, action_distribution
    from .rollouts import Rollout
    from .sampling import Sampling

__all__ = [
    "ActionDistribution",
    "Policy",
    "Recipe",
    "Rollout",
    "Sampling",
    "action_distribution",
    "consistency_kl",
    "train",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "ActionDistribution": "actions",
        "Policy": "policy",
        "Rollout": "rollouts",
        "Sampling": "sampling",
        "action_distribution": "policy",
        "consistency_kl": "losses",
        "train": "loop",
    },
)
