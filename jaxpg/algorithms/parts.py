"""Components to pass to `jaxpg.recursion` and `jaxpg.ppo`, and the functions to write new ones.

Any schedule can be combined with any correction.
"""

from jaxpg.algorithms.actor_critic.reward_transforms import novelty
from jaxpg.algorithms.variance_reduced.corrections import (
    Correction,
    Estimate,
    defensive,
    extrapolated,
    hessian,
    importance,
    on_policy,
)
from jaxpg.algorithms.variance_reduced.schedules import (
    Schedule,
    Update,
    adaptive,
    every,
    with_probability,
)
from jaxpg.estimators.baselines import leave_one_out
from jaxpg.optimizers.natural import fisher_product

__all__ = [
    "Correction",
    "Estimate",
    "Schedule",
    "Update",
    "adaptive",
    "defensive",
    "every",
    "extrapolated",
    "fisher_product",
    "hessian",
    "importance",
    "leave_one_out",
    "novelty",
    "on_policy",
    "with_probability",
]
