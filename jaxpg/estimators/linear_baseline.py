"""The linear feature baseline (Duan et al. 2016), cross-fitted so that it adds no bias.

V is linear in (s, s², u, u², u³, 1), with the flattened observation s and u = time / 100. The V of
the even trajectories is fitted to the odd ones, and vice versa.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.observations import features
from jaxpg.core.resources import limit_lapack_threads
from jaxpg.core.types import Array
from jaxpg.execution.backend import Backend, Block
from jaxpg.rollout.trajectories import Trajectories

FOLD_COUNT = 2
RIDGE = 1e-3  # for features that are scaled to a norm of 1
TIME_SCALE = 100


class _RegressionSums(NamedTuple):
    """The sufficient statistics of each fold's regression on F features."""

    gram: Array  # [FOLD_COUNT, F, F]
    cross_moment: Array  # [FOLD_COUNT, F]
    min_target: Array  # [FOLD_COUNT]
    max_target: Array  # [FOLD_COUNT]


def compute_linear_values(
    backend: Backend, group: Trajectories, reward: Array, discount_factors: Array
) -> Array:
    """Return γʰ V(sₕ) as `[T, N]`, from the discounted `reward`, `[T, N]`, and γʰ, `[T]`."""
    einsum = partial(jnp.einsum, precision="highest")

    def compute_features(block: Block) -> Array:
        s = jax.vmap(jax.vmap(features))(block.take(group.obs))
        u = block.time[..., None] / TIME_SCALE
        scale = block.mask(discount_factors[block.time])[..., None]
        return scale * jnp.concatenate([s, s * s, u, u**2, u**3, jnp.ones_like(u)], -1)

    def accumulate_sums(sums: _RegressionSums, block: Block) -> _RegressionSums:
        inputs = compute_features(block)
        (return_to_go,) = block.cumsum(block.take(reward)[None], reverse=True)
        folds = jnp.arange(FOLD_COUNT)[:, None]
        is_training_tile = (block.trajectory[None] % FOLD_COUNT != folds)[..., None]
        targets = jnp.where(is_training_tile, block.mask(return_to_go)[None], 0)
        training_inputs = is_training_tile[..., None] * inputs[None]
        return _RegressionSums(
            sums.gram + einsum("kmli,mlj->kij", training_inputs, inputs),
            sums.cross_moment + einsum("kml,mli->ki", targets, inputs),
            jnp.minimum(sums.min_target, targets.min((1, 2))),
            jnp.maximum(sums.max_target, targets.max((1, 2))),
        )

    def add_predictions(values: Array, block: Block) -> Array:
        fold = block.trajectory % FOLD_COUNT
        prediction = einsum("mli,mi->ml", compute_features(block), coefficients[fold])
        # A cubic that was fitted to short episodes extrapolates badly to a long one.
        clipped = jnp.clip(prediction, sums.min_target[fold, None], sums.max_target[fold, None])
        return block.add_steps(values, clipped)

    feature_count = 2 * sum(leaf[0, 0].size for leaf in jax.tree.leaves(group.obs)) + 4
    shapes = (feature_count, feature_count), (feature_count,), (), ()
    zeros = _RegressionSums(*(jnp.zeros((FOLD_COUNT, *shape)) for shape in shapes))
    sums = backend.fold_blocks(accumulate_sums, zeros, len(reward), group.lengths)
    coefficients = jax.vmap(partial(_solve_ridge, backend))(sums.gram, sums.cross_moment)
    return backend.fold_blocks(add_predictions, jnp.zeros_like(reward), len(reward), group.lengths)


def _solve_ridge(backend: Backend, gram: Array, cross_moment: Array) -> Array:
    """Return the ridge regression's coefficients, `[F]`, with 0 for a feature that is always 0."""
    norms = jnp.sqrt(jnp.diag(gram))
    norms = jnp.where(norms > 1e-15, norms, jnp.inf)
    system = gram / jnp.outer(norms, norms) + RIDGE * jnp.eye(len(gram))
    limit_lapack_threads()
    solve = partial(jax.scipy.linalg.solve, system, cross_moment / norms, assume_a="pos")
    # A batched solve waits for XLA's other threads, which deadlocks if each does so for its run.
    return backend.run_program(solve) / norms
