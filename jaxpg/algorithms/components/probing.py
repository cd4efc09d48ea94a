"""Fixed inputs for probes, and the summary of their outputs.

Checkpoints store the outputs of probes, so the numbers in this module must never change.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxpg.core import prng
from jaxpg.core.types import Array, Key, Params, PyTree
from jaxpg.problem import Problem

EPISODE_COUNT = 16


class ProbeInputs(NamedTuple):
    """The inputs that the probes of one algorithm share."""

    obs: PyTree  # [EPISODE_COUNT, ...], near the first observations of episodes
    initial_params: Params
    params: Params  # `initial_params` with a perturbation, so that no layer is zero


def create_probe_inputs(problem: Problem) -> ProbeInputs:
    """Return the fixed observations and parameters for `problem`."""

    def observe_reset(index: Array) -> PyTree:
        return problem.shapes.cast_state_and_obs(*problem.env.reset(create_key(index)))[1]

    def add_offset(x: Array, offset: Array) -> Array:
        return x + offset if jnp.issubdtype(x.dtype, jnp.floating) else x

    first_obs = jax.vmap(observe_reset)(jnp.arange(EPISODE_COUNT))
    # Many tasks start at zero, where the weights of a network have no effect.
    obs = jax.tree.map(add_offset, first_obs, create_pattern(first_obs))
    initial_params = problem.policy.init(create_key(0))
    return ProbeInputs(obs, initial_params, perturb_params(initial_params))


def perturb_params(params: Params) -> Params:
    """Return `params` plus a small fixed pattern."""
    return optax.tree.add_scale(params, 0.1, create_pattern(params))


def create_key(index: Array | int) -> Key:
    """Return the fixed PRNG key with this `index`."""
    return prng.derive_keys(jnp.zeros(2, jnp.uint32), jnp.asarray(index), np.uint32(0))


def create_pattern(tree: PyTree, phase: Array | int = 0) -> PyTree:
    """Return cosines with this `phase`, as floats in the shapes of `tree`."""

    def create_leaf(x: Array) -> Array:
        values = jnp.cos(jnp.arange(jnp.size(x)) % 101 + phase + 0.5).reshape(jnp.shape(x))
        return values.astype(jnp.result_type(x, jnp.float16))

    return jax.tree.map(create_leaf, tree)


def summarize_tree(tree: PyTree) -> Array:
    """Return the norm and two projections of the finite elements of `tree`, as `[3]`."""
    flat = ravel_pytree(jax.tree.map(lambda x: jnp.asarray(x, float), tree))[0]
    flat = jnp.where(jnp.isfinite(flat), flat, 0)
    projections = [jnp.sum(flat * create_pattern(flat, phase)) for phase in (1, 2)]
    return jnp.stack([jnp.sqrt(jnp.sum(flat**2)), *projections])
