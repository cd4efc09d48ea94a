"""The adapter from gymnax's interface to `Env`."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.core import symbolic
from jaxpg.core.contract import FourValueStep, have_same_shapes
from jaxpg.core.spaces import Continuous, Discrete, SpaceTree
from jaxpg.core.types import Array, Env, Key, PyTree

# The field of `params` that holds the time limit: gymnax's, then Craftax's.
TIME_LIMIT_FIELDS = ("max_steps_in_episode", "max_timesteps")


def from_gymnax(
    env: Any, params: Any = None, horizon: int | None = None, *, clip_actions: bool = True
) -> Env:
    """Adapt a gymnax environment, or one with gymnax's interface, such as Craftax's.

    The result's `step` returns four values, whose flag is true at a termination or a truncation.
    jaxpg's samplers still distinguish the two, and use the observation from before an auto-reset.

    Args:
        env: The environment, with or without wrappers.
        params: Its parameters, whose time limit always applies. The default is
            `env.default_params`, with the time limit raised to `horizon` if that is longer.
        horizon: The maximum number of steps in an episode. The default is the limit in `params`.
        clip_actions: Whether actions are clipped to the task's `Box`. For an integer `Box` they are
            also rounded.

    Returns:
        The environment, with the fields of `params` as its `settings`.

    Raises:
        TypeError: If `env` does not have gymnax's interface, if its actions are not `Discrete`,
            `Box`, `Dict` or `Tuple`, or if `horizon` is omitted and `params` has no concrete limit.
    """
    if params is None:
        if not hasattr(env, "default_params"):
            raise TypeError(
                f"expected a gymnax environment, not a {type(env).__name__}: write "
                "from_gymnax(*gymnax.make(name)). Gymnasium's environments cannot be compiled"
            )
        params = extend_time_limit(env.default_params, horizon)
    if horizon is None:
        horizon = _get_time_limit(params)
    action_space, convert_action = _convert_action_space(env.action_space(params), clip_actions)
    # `step` also resets, which costs more than most transitions. `step_env` does not, but it would
    # bypass a wrapper or a subclass that overrides `step`.
    can_skip_reset = _has_default_step(env)

    def reset(key: Key) -> tuple[PyTree, PyTree]:
        obs, state = env.reset(key, params)
        return state, obs

    def step(key: Key, state: PyTree, action: Array) -> tuple:
        action = convert_action(action)
        if can_skip_reset:
            obs, state, reward, terminated, _ = env.step_env(key, state, action, params)
            return state, obs, reward, terminated, env.is_truncated(state, params), {}
        obs, state, reward, *end_flags, info = env.step(key, state, action, params)
        return state, *_undo_auto_reset(obs, reward, end_flags, info), {}

    return Env(
        _explain_x64_errors(reset),
        FourValueStep(_explain_x64_errors(step)),
        horizon,
        action_space,
        name=getattr(env, "name", type(env).__name__),
        settings=dict(vars(params)) if dataclasses.is_dataclass(params) else {},
    )


def extend_time_limit(params: Any, horizon: int | None) -> Any:
    """Return `params` with a time limit of at least `horizon`, if they have a time limit."""
    field = _find_time_limit_field(params)
    if horizon is None or field is None or getattr(params, field) >= horizon:
        return params
    return dataclasses.replace(params, **{field: horizon})


def _find_time_limit_field(params: Any) -> str | None:
    fields = (field for field in TIME_LIMIT_FIELDS if getattr(params, field, None) is not None)
    return next(fields, None)


def _get_time_limit(params: Any) -> int:
    if (field := _find_time_limit_field(params)) is None:
        raise TypeError(f"params has no {' or '.join(TIME_LIMIT_FIELDS)}, so pass a horizon")
    if isinstance(time_limit := getattr(params, field), jax.core.Tracer):
        raise TypeError(f"{field} is traced, so pass a static horizon as well")
    return int(time_limit)


def _has_default_step(env: Any) -> bool:
    """Return whether `env.step` is that of gymnax's base class, without importing gymnax."""
    base_module = sys.modules.get("gymnax.environments.environment")
    if base_module is None:
        return False
    inherits_step = getattr(type(env), "step", None) is base_module.Environment.step
    return inherits_step and "step" not in vars(env)


@symbolic.declare_function("from_gymnax.final_observation")
def _undo_auto_reset(obs: PyTree, reward: Array, end_flags: list[Array], info: Any) -> tuple:
    """Return (obs, reward, terminated, truncated) from the results of a `step` that auto-resets.

    `end_flags` is [terminated, truncated], or [done] from a wrapper older than gymnax 1.0. With one
    flag, or without `info["final_observation"]`, no value can be bootstrapped, so every end of an
    episode counts as a termination.
    """
    is_done = jnp.logical_or(end_flags[0], end_flags[-1])
    final_obs = info.get("final_observation") if isinstance(info, Mapping) else None
    if len(end_flags) == 1 or not have_same_shapes(final_obs, obs):
        return obs, reward, is_done, False

    def select_leaf(final_leaf: Array, leaf: Array) -> Array:
        return jnp.where(is_done, final_leaf, leaf).astype(jnp.result_type(leaf))

    return jax.tree.map(select_leaf, final_obs, obs), reward, *end_flags


def _convert_action_space(gymnax_space: Any, clip: bool) -> tuple[SpaceTree, Callable]:
    """Return jaxpg's equivalent of `gymnax_space`, and the map from its actions to the task's."""
    # Classes are matched by name, since other libraries ship copies of gymnax's.
    class_names = {cls.__name__ for cls in type(gymnax_space).__mro__}
    if class_names & {"Dict", "Tuple"}:
        subspaces = (dict if "Dict" in class_names else tuple)(gymnax_space.spaces)
        leaves, structure = jax.tree.flatten(subspaces)
        converted = [_convert_action_space(leaf, clip) for leaf in leaves]
        converters = jax.tree.unflatten(structure, [converter for _, converter in converted])
        spaces = jax.tree.unflatten(structure, [space for space, _ in converted])
        return spaces, lambda action: jax.tree.map(operator.call, converters, action)
    if "Discrete" in class_names:
        start = int(getattr(gymnax_space, "start", 0))  # Gymnasium's `Discrete` has an offset.
        return Discrete(int(gymnax_space.n)), lambda action: action + start if start else action
    if "Box" not in class_names:
        raise TypeError(
            f"actions must be Discrete, Box, Dict or Tuple, not {type(gymnax_space).__name__}"
        )
    is_integer = not jnp.issubdtype(gymnax_space.dtype, jnp.floating)
    low, high = gymnax_space.low, gymnax_space.high
    space = Continuous(gymnax_space.shape, low=low, high=high, clip=clip, integer=is_integer)
    if is_integer:
        return space, lambda action: space.clip_action(action).astype(gymnax_space.dtype)
    return space, space.clip_action


def _explain_x64_errors(function: Callable) -> Callable:
    """Wrap `function` so that an error from mixing 32-bit and 64-bit dtypes names its remedy."""

    def call_function(*args: Any) -> Any:
        try:
            return function(*args)
        except TypeError as error:
            if not (jax.enable_x64.value and "64" in str(error) and "32" in str(error)):
                raise
            raise TypeError(
                "this gymnax task mixes 32-bit and 64-bit dtypes when jax_enable_x64 is on: "
                f"turn x64 off to use it ({error})"
            ) from error

    return call_function
