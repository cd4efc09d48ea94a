"""Checks that a policy fits an environment. They trace functions, and compile nothing."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import contract, spaces
from jaxpg.core.contract import Shapes
from jaxpg.core.observations import describe_shapes
from jaxpg.core.spaces import Continuous, Discrete, SpaceTree
from jaxpg.core.types import Env, Params, Policy
from jaxpg.networks.distributions import Categorical, Joint, build_distribution


def check(env: Env, policy: Policy | None = None) -> Shapes:
    """Check that an environment, and optionally a policy for it, can be trained.

    `Problem` calls this. It traces the functions, but compiles and runs nothing.

    Args:
        env: The environment.
        policy: A policy that should act in `env`, or None to check only the environment.

    Returns:
        The shapes and dtypes of one trajectory's values, as pytrees of `jax.ShapeDtypeStruct`:
        `state` and `obs`, and with a policy also `params`, `distribution` and `action`.

    Raises:
        TypeError: If a function cannot be traced or returns the wrong number of values, or a
            parameter is not a float array.
        ValueError: If the shapes of `reset`, `step`, the network and the action space disagree, or
            the parameters include Flax collections that must not be trained.
    """
    shapes = infer_shapes(env, policy)
    _check_only_trainable(shapes.params)
    return shapes


def infer_shapes(env: Env, policy: Policy | None) -> Shapes:
    """Check that `policy`, unless it is None, can act in `env`, and return the shapes of both."""
    shapes = contract.infer_env_shapes(env)
    if policy is None:
        return shapes
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must come from jaxpg.policies, not be a {type(policy).__name__}")
    params = contract.trace_user_function(
        "the network's init(key) -> params",
        lambda key: _validate_params(policy.init(key)),
        contract.get_key_shape(),
    )
    step_inputs = params, policy.memory, shapes.obs
    distribution, next_memory = contract.trace_user_function(
        f"the network's apply(params, obs), on one observation {describe_shapes(shapes.obs)},",
        lambda *args: policy.step(*args),
        *step_inputs,
    )
    if describe_shapes(next_memory) != describe_shapes(policy.memory):
        raise ValueError(
            f"the network is given the memory {describe_shapes(policy.memory)} but returns "
            f"{describe_shapes(next_memory)}: keep its structure, shapes and dtypes"
        )
    _check_distribution(env.action_space, distribution)
    equations = jax.make_jaxpr(policy.step)(*step_inputs).eqns
    activation_count = sum(x.aval.size for equation in equations for x in equation.outvars)  # type: ignore[attr-defined]
    return shapes._replace(
        params=params,
        distribution=distribution,
        action=jax.eval_shape(lambda x: x.mode(), distribution),
        activation_bytes=4 * activation_count,
    )


def _validate_params(params: Params) -> Params:
    """Return `params`, if it has at least one leaf and all its leaves are floats."""
    for path, leaf in jax.tree.leaves_with_path(params):
        is_numeric = isinstance(leaf, jax.Array | np.ndarray | np.generic | float)
        if not (is_numeric and jnp.issubdtype(jnp.result_type(leaf), jnp.floating)):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is not a floating-point array: keep it out "
                "of params, for example with equinox.partition or nnx.split"
            )
    if not jax.tree.leaves(params):
        raise ValueError("it returned no arrays, so there are no parameters to train")
    return params


def _check_only_trainable(params: Params) -> None:
    """Raise if `params` has a Flax collection that an optimiser would update like weights."""
    nodes = jax.tree.leaves(params, is_leaf=lambda node: bool(_find_untrainable_collections(node)))
    for node in nodes:
        if names := _find_untrainable_collections(node):
            raise ValueError(
                f"the network's init returns {names[0]} beside its params, and an optimiser would "
                "train that too: return only the weights (variables['params'] in linen, "
                "nnx.state(model, nnx.Param) in NNX), and pass the rest to apply as constants"
            )


def _find_untrainable_collections(node: Any) -> list[str]:
    """Return the names of the non-parameter collections, if `node` is an NNX or linen variable."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(node, nnx.Variable):
        return [] if isinstance(node, nnx.Param) else [type(node).__name__]
    if isinstance(node, Mapping) and isinstance(node.get("params"), Mapping):
        return [name for name in node if name != "params" and isinstance(node[name], Mapping)]
    return []


def _check_distribution(action_space: SpaceTree, distribution: Any) -> None:
    """Raise unless `distribution` has the structure and the shapes that `action_space` needs."""
    if isinstance(action_space, Continuous | Discrete) and not isinstance(distribution, Joint):
        _check_single_distribution(action_space, distribution)
        return
    outputs = jax.ShapeDtypeStruct((spaces.count_outputs(action_space),), jnp.result_type(float))
    expected = jax.eval_shape(lambda x: build_distribution(action_space, x, jnp.ones(())), outputs)
    if jax.tree.map(np.shape, distribution) != jax.tree.map(np.shape, expected):
        raise ValueError(
            f"the action space is {action_space}: build the policy with policies.mlp, recurrent "
            "or custom"
        )


def _check_single_distribution(space: Continuous | Discrete, distribution: Any) -> None:
    is_discrete = isinstance(space, Discrete)
    if is_discrete != isinstance(distribution, Categorical):
        constructor = "categorical" if is_discrete else "gaussian"
        raise ValueError(
            f"the action space is {space}: build the policy with policies.{constructor}"
        )
    output_shape = distribution[0].shape  # of the means or the logits
    expected_shape = (space.n,) if isinstance(space, Discrete) else space.shape
    if output_shape != expected_shape:
        raise ValueError(
            f"the network's output has shape {output_shape}, but {space} needs shape "
            f"{expected_shape}: make apply(params, obs) return that shape for one observation"
        )
    valid_std_shapes = (), (1,) * len(expected_shape), expected_shape
    if not is_discrete and distribution.std.shape not in valid_std_shapes:
        raise ValueError(
            f"std has shape {distribution.std.shape}: give it shape () or {expected_shape}"
        )
