"""Training with Cross-Interface Policy Regularization."""

from typing import TYPE_CHECKING

from ..support.imports import lazy_exports
from .recipe import Recipe

if TYPE_CHECKING:
    from ..policy.engine import Sampling
    from ..policy.model import Policy, action_distribution
    from ..policy.scoring import ActionDistribution, consistency_kl
    from .loop import train
    from .rollouts import Rollout
    from .sft import PairCollator, cipr_loss

__all__ = [
    "ActionDistribution",
    "PairCollator",
    "Policy",
    "Recipe",
    "Rollout",
    "Sampling",
    "action_distribution",
    "cipr_loss",
    "consistency_kl",
    "train",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "ActionDistribution": ".policy.scoring",
        "PairCollator": "sft",
        "Policy": ".policy.model",
        "Rollout": "rollouts",
        "Sampling": ".policy.engine",
        "action_distribution": ".policy.model",
        "cipr_loss": "sft",
        "consistency_kl": ".policy.scoring",
        "train": "loop",
    },
)
