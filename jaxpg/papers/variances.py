"""The measured variances of one trajectory's gradient and correction, on the exact tasks."""

from functools import cache
from typing import NamedTuple

import jax
import optax

import jaxpg
from jaxpg.papers.guarantees import make_exact_problem

BATCH_SIZE = 16
REPEAT_COUNT = 2048


class Variances(NamedTuple):
    """Variances for a single trajectory."""

    gradient: float  # of GPOMDP's gradient
    correction: float  # of the method's estimate of the gradient's change from the anchor


@cache
def measure_variances(task: str, horizon: int, method: str, distance: float) -> Variances:
    """Return the variances at `distance` from the anchor θ = 0, along the exact gradient.

    `method` is "SVRPG" or "HAPG".
    """
    algo = _make_algorithm(task, horizon, method)
    state = algo.init(jax.random.key(0))
    gradient = jax.grad(algo.problem.objective)(state.params)
    params = optax.tree.add_scale(state.params, distance / optax.tree.norm(gradient), gradient)
    # The next update is then an inner one, and its anchor's gradient has no error.
    memory = state.memory._replace(anchor_gradient=gradient, refresh=~state.refresh)
    state = state._replace(params=params, memory=memory)
    errors = jaxpg.diagnostics.errors(algo, state, jax.random.key(0), repeats=REPEAT_COUNT)
    return Variances(
        gradient=BATCH_SIZE * float(errors.gpomdp.variance),
        correction=BATCH_SIZE * float(errors.method.variance),
    )


@cache  # All distances share one compilation.
def _make_algorithm(task: str, horizon: int, method: str) -> jaxpg.Algorithm:
    recipe = jaxpg.svrpg if method == "SVRPG" else jaxpg.hapg
    return recipe(make_exact_problem(task, horizon), optax.sgd(0.0), BATCH_SIZE, BATCH_SIZE, 1)
