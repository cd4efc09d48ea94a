"""The contract of an environment: its shapes, checked by tracing, and its step in a canonical form.

`networks/checks.py` checks a policy against these shapes.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import spaces, symbolic
from jaxpg.core.observations import describe_shapes
from jaxpg.core.types import Array, Env, Key, Params, PyTree

RESET_SIGNATURE = "env.reset(key) -> (state, obs)"
STEP_SIGNATURE = "env.step(key, state, action) -> (state, obs, reward, terminated)"


class Shapes(NamedTuple):
    """The shapes and dtypes of one trajectory's values, which are the same at every step.

    Arrays are described by `jax.ShapeDtypeStruct`. The last four fields need a policy.

    Attributes:
        state: The environment's state.
        obs: One observation.
        scalar_names: The keys of the scalars in a step's `info`.
        params: The policy's parameters.
        distribution: The policy's distribution at one observation.
        action: One action, as the policy returns it.
        activation_bytes: The size of all intermediate values of one call of the network.
    """

    state: PyTree
    obs: PyTree
    scalar_names: tuple[str, ...] = ()
    params: Params = None
    distribution: Any = None
    action: Any = None
    activation_bytes: int = 0

    def cast_state_and_obs(self, state: PyTree, obs: PyTree) -> tuple[PyTree, PyTree]:
        """Return `state` and `obs` as arrays of these dtypes."""
        return jax.tree.map(
            lambda leaf, shape: jnp.asarray(leaf, shape.dtype), (state, obs), (self.state, self.obs)
        )


class StepResult(NamedTuple):
    """The result of one environment step, in dtypes that do not depend on the step."""

    state: PyTree
    obs: PyTree
    reward: Array  # float[]
    terminated: Array  # bool[]
    truncated: Array  # bool[]
    scalars: dict[str, Array]  # float[], the scalars in `info`


class FourValueStep:
    """An `env.step` that returns four values to users, while `step_env` receives all six.

    The six-value function is an attribute of the step instead of a field of `Env`, so that
    replacing `env.step` cannot leave a stale one behind.
    """

    __slots__ = ("__weakref__", "six_value_step")

    def __init__(self, six_value_step: Callable[[Key, PyTree, Array], tuple]) -> None:
        self.six_value_step = six_value_step

    def __call__(self, key: Key, state: PyTree, action: Array) -> tuple:
        """Return `(state, obs, reward, terminated | truncated)`."""
        state, obs, reward, terminated, truncated, _ = self.six_value_step(key, state, action)
        return state, obs, reward, jnp.logical_or(terminated, truncated)


def step_env(env: Env, shapes: Shapes, key: Key, state: PyTree, action: Array) -> StepResult:
    """Clip `action` to the action space, call `env.step`, and cast its results to `shapes`."""
    result = _call_step(env, key, state, spaces.clip_action(env.action_space, action))
    return StepResult(
        *shapes.cast_state_and_obs(result.state, result.obs),
        reward=_cast_scalar(result.reward, float),
        terminated=_cast_scalar(result.terminated, bool),
        truncated=_cast_scalar(result.truncated, bool),
        scalars={name: _cast_scalar(value, float) for name, value in result.scalars.items()},
    )


def call_env_symbolically(env: Env, shapes: Shapes) -> dict[str, PyTree]:
    """Return the results of `env` on symbolic inputs, for `tracing.hash_function_results`."""
    input_shapes = get_key_shape(), shapes.state, get_action_shapes(env)
    result = step_env(env, shapes, *symbolic.make_symbolic_inputs("input", input_shapes))
    reset_key = symbolic.make_symbolic_inputs("key", get_key_shape())
    return {
        "the environment's reset": shapes.cast_state_and_obs(*env.reset(reset_key)),
        "the environment's rewards": result.reward,
        "the environment's step": result._replace(reward=None),  # type: ignore[arg-type]
    }


def infer_env_shapes(env: Env) -> Shapes:
    """Check `env`, and return its shapes, in dtypes that hold the results of `reset` and `step`."""
    if not isinstance(env, Env):
        raise TypeError(
            f"env must be a jaxpg.Env, not a {type(env).__name__}: use jaxpg.envs.make(name), "
            "jaxpg.envs.from_gymnax(env, params) or jaxpg.Env(reset, step, ...)"
        )
    key, action = get_key_shape(), get_action_shapes(env)
    state, obs = trace_user_function(RESET_SIGNATURE, lambda key: _call_reset(env, key), key)
    while True:  # A step may promote a dtype, and the next step another: iterate to a fixed point.
        result = trace_user_function(
            STEP_SIGNATURE, lambda *args: _call_step(env, *args), key, state, action
        )
        _check_reward_and_flags(result)
        promoted = (
            _promote_dtypes("state", state, result.state),
            _promote_dtypes("obs", obs, result.obs),
        )
        # Only leaves are compared: a state's own `==` may be missing, or fail on a static array.
        if jax.tree.leaves(promoted) == jax.tree.leaves((state, obs)):
            return Shapes(*promoted, scalar_names=tuple(result.scalars))
        state, obs = promoted


def trace_user_function(description: str, function: Callable, *args: Any) -> Any:
    """Return `jax.eval_shape(function, *args)`, with errors that start with `description`."""
    try:
        return jax.eval_shape(function, *args)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            f"{description} uses a traced value in Python or NumPy code: write jnp.where for `if`, "
            "and jax.numpy for numpy, math, float() and int()"
        ) from error
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        raise TypeError(f"{description} failed: {error}") from error


def have_same_shapes(first: PyTree, second: PyTree) -> bool:
    """Return whether two pytrees have equal structures and shapes, without calling their `==`."""

    def get_layout(tree: PyTree) -> tuple:
        return jax.tree.structure(tree), list(map(np.shape, jax.tree.leaves(tree)))

    return get_layout(first) == get_layout(second)


def get_action_shapes(env: Env) -> PyTree:
    """Return the shapes and dtypes of one action of `env`."""
    return spaces.get_action_shapes(env.action_space)


def get_key_shape() -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of the keys that environments and networks receive."""
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def _call_reset(env: Env, key: Key) -> tuple:
    values = env.reset(key)
    if _count_values(values) != 2:
        raise ValueError(f"it must return 2 values, not {_count_values(values)}")
    return tuple(values)


def _call_step(env: Env, key: Key, state: PyTree, action: PyTree) -> StepResult:
    """Return the four or six values of `env.step` as a `StepResult`, without casting them."""
    step = env.step.six_value_step if isinstance(env.step, FourValueStep) else env.step
    values = step(key, state, action)
    value_count = _count_values(values)
    if value_count not in (4, 6):
        raise ValueError(
            f"it must return 4 values, not {value_count}, or 6 with truncated and info"
        )
    if value_count == 4:
        values = (*values, False, {})
    state, obs, reward, terminated, truncated, info = values
    if not isinstance(info, Mapping):
        raise ValueError(f"info must be a dict, not a {type(info).__name__}")
    scalars = {name: value for name, value in info.items() if _is_scalar(value)}
    return StepResult(state, obs, reward, terminated, truncated, scalars)


def _check_reward_and_flags(result: StepResult) -> None:
    for name in ("reward", "terminated", "truncated"):
        value = getattr(result, name)
        if getattr(value, "size", None) != 1:
            raise ValueError(
                f"{STEP_SIGNATURE} must return one number as {name}, not {describe_shapes(value)}"
            )
    if result.reward.dtype == bool and jnp.issubdtype(result.terminated.dtype, jnp.floating):
        raise ValueError(
            f"{STEP_SIGNATURE} returns a bool reward and a float terminated: swap them"
        )


def _promote_dtypes(name: str, reset_shapes: PyTree, step_shapes: PyTree) -> PyTree:
    """Return the common shapes of the state or observation `name`, in dtypes that hold both."""

    def promote_leaf(first: Any, second: Any) -> jax.ShapeDtypeStruct:
        dtype = first.dtype if first.dtype == second.dtype else jnp.result_type(first, second)
        return jax.ShapeDtypeStruct(first.shape, dtype)

    if not have_same_shapes(reset_shapes, step_shapes):
        raise ValueError(
            f"env.reset returns the {name} {describe_shapes(reset_shapes)} but env.step returns "
            f"{describe_shapes(step_shapes)}: both must have the same structure and shapes, and "
            "the state comes before obs"
        )
    return jax.tree.map(promote_leaf, reset_shapes, step_shapes)


def _count_values(result: Any) -> int:
    return len(result) if isinstance(result, tuple | list) else 1


def _is_scalar(value: Any) -> bool:
    is_numeric = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
    return is_numeric and np.size(value) == 1


def _cast_scalar(value: Any, dtype: type) -> Array:
    return jnp.asarray(value, dtype).reshape(())
