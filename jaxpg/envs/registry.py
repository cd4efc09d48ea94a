"""The lookup of environments by name."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxpg.core import symbolic, validation
from jaxpg.core.types import Env
from jaxpg.envs import gymnax_tasks, robots
from jaxpg.envs.cartpole import make_cartpole
from jaxpg.envs.chain import make_chain
from jaxpg.envs.lqr import make_lqr
from jaxpg.envs.mountain_car import make_mountain_car

# To add an environment, list its factory here. The factory's parameters, which all need defaults,
# become keywords of `make`. Checkpoints store the names of both.
BUILT_IN: dict[str, Callable[..., Env]] = {
    "Cartpole-rllab": make_cartpole,
    "MountainCar-rllab": make_mountain_car,
    "LQR-exact": make_lqr,
    "Chain-exact": make_chain,
}


def names() -> list[str]:
    """List the names that `make` accepts.

    Returns:
        The built-in tasks, then the robots, then the ids in gymnax's registry if it is installed.
    """
    return [*BUILT_IN, *robots.TASKS, *gymnax_tasks.get_registered_ids()]


def make(
    name: str, horizon: int | None = None, *, clip_actions: bool = True, **settings: Any
) -> Env:
    """Create a built-in task, one of Gymnasium's MuJoCo tasks (a robot), or a gymnax task.

    Args:
        name: One of `names()`. Case and separators are ignored.
        horizon: The maximum number of steps in an episode. The default is the task's time limit.
            A longer one raises a gymnax task's limit, unless `max_steps_in_episode` is passed too.
        clip_actions: Whether actions are clipped to the task's bounds before the task receives
            them. If not, a robot's control cost is that of the unclipped action. The built-in tasks
            declare no bounds, and accept only `True`.
        **settings: The task's parameters. A robot takes Gymnasium's keywords, and `gravity`,
            `mass_scale` and `friction_scale` as `physics.load` does. A gymnax task takes the fields
            of its `EnvParams` and the arguments of its factory. Floats may be traced.

    Returns:
        The environment. Its `settings` hold the value of every parameter.

    Raises:
        ValueError: If `name` or a setting is unknown, or a setting is out of range or would have
            no effect. The message lists the alternatives.
        ImportError: If the task needs MuJoCo or gymnax, which is not installed.
    """
    horizon = None if horizon is None else validation.validate_int("horizon", horizon)
    name = _resolve_name(name)
    if name in BUILT_IN:
        return _make_built_in(name, horizon, clip_actions, settings)
    if name in robots.TASKS:
        return robots.make_env(name, horizon, clip_actions, settings)
    return gymnax_tasks.make_env(name, horizon, clip_actions, settings)


def _resolve_name(name: str) -> str:
    """Return the registered spelling of `name`. gymnax is imported only if it may be needed."""
    jaxpg_names = [*BUILT_IN, *robots.TASKS]
    if name in jaxpg_names:
        return name
    robots.check_version(name)
    gymnax_ids = gymnax_tasks.get_registered_ids() or gymnax_tasks.RELEASED_IDS
    return validation.validate_choice("environment", name, [*jaxpg_names, *gymnax_ids])


def _make_built_in(
    name: str, horizon: int | None, clip_actions: bool, settings: Mapping[str, Any]
) -> Env:
    if not clip_actions:
        raise ValueError(f"{name} declares no Box, so clip_actions=False has no effect: omit it")
    factory = BUILT_IN[name]
    parameters = inspect.signature(factory).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}
    validation.check_parameter_names(name, settings, ["horizon", *defaults])
    env = symbolic.declare(factory(**settings), name, settings, defaults)
    return dataclasses.replace(
        env, name=name, horizon=horizon or env.horizon, settings={**defaults, **settings}
    )
