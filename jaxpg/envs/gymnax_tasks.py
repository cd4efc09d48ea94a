"""The tasks in gymnax's registry, with a check that each setting has an effect."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxpg.core import contract, tracing, validation
from jaxpg.core.types import Env
from jaxpg.envs.gymnax_adapter import extend_time_limit, from_gymnax

# Fields of `EnvParams` that follow from other fields, but that gymnax does not recompute.
# For each task and field: the formula, and the fields that are its arguments.
DERIVED_FIELDS: dict[str, dict[str, tuple[Callable, tuple[str, ...]]]] = {
    "CartPole-v1": {
        "total_mass": (operator.add, ("masscart", "masspole")),
        "polemass_length": (operator.mul, ("masspole", "length")),
    }
}

# The ids of gymnax 1.1, so that an error can name the remedy where gymnax is not installed.
RELEASED_IDS = (
    *("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"),
    *(
        f"{task}-MinAtar"
        for task in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
    ),
    *(f"{task}-bsuite" for task in ("Catch", "DeepSea", "DiscountingChain", "MemoryChain")),
    *(f"{task}-bsuite" for task in ("MNISTBandit", "SimpleBandit", "UmbrellaChain")),
    *(f"{task}-misc" for task in ("BernoulliBandit", "FourRooms", "FrozenLake", "GaussianBandit")),
    *(f"{task}-misc" for task in ("MetaMaze", "PointRobot", "Pong", "Reacher", "Snake", "Swimmer")),
)


def get_registered_ids() -> list[str]:
    """Return the ids in gymnax's registry, or none if gymnax cannot be imported."""
    try:
        import gymnax
    except ImportError:
        return []
    return list(gymnax.registered_envs)


def _import_gymnax(task_id: str) -> ModuleType:
    """Return the `gymnax` package, or raise an ImportError that says how to install it."""
    try:
        import gymnax
    except ImportError as error:
        raise ImportError(
            f"{task_id} is a gymnax task, and gymnax cannot be imported ({error}). gymnax 1.1 "
            "supports Python 3.14 at most: create the environment with Python 3.12 to 3.14, "
            "where gymnax is installed with jaxpg, or use a name from `jaxpg list`"
        ) from error
    return gymnax


def make_env(
    task_id: str, horizon: int | None, clip_actions: bool, settings: Mapping[str, Any]
) -> Env:
    """Return a gymnax task as an `Env`. See `envs.make` for the parameters."""
    task, default_params, factory_arguments = _call_factory(task_id, settings)

    def adapt_task(fields: Mapping[str, Any]) -> Env:
        params = _replace_fields(task_id, extend_time_limit(default_params, horizon), fields)
        return from_gymnax(task, params, horizon, clip_actions=clip_actions)

    fields = {name: value for name, value in settings.items() if name not in factory_arguments}
    env = adapt_task(fields)
    if tracing.is_outside_trace():
        for name, value in fields.items():
            default = getattr(default_params, name)
            if name == "max_steps_in_episode" or not _is_non_default(value, default):
                continue
            remaining_fields = {key: fields[key] for key in fields if key != name}
            if _hash_env(env) == _hash_env(adapt_task(remaining_fields)):
                raise ValueError(
                    f"{name}={value!r} would change nothing, since {task_id} does not read it "
                    "with these settings: leave it out"
                )
    return dataclasses.replace(env, name=task_id, settings={**env.settings, **factory_arguments})


def make_gymnax_env(env: Env) -> tuple[Any, Any]:
    """Return gymnax's environment and `EnvParams` for an `env` from `make_env`."""
    task, params, factory_arguments = _call_factory(env.name, env.settings)
    fields = {name: value for name, value in env.settings.items() if name not in factory_arguments}
    return task, dataclasses.replace(params, **fields)


def _call_factory(task_id: str, settings: Mapping[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Return gymnax's environment, its default parameters, and the `settings` its factory took.

    Raises:
        ValueError: If a setting is neither an argument of the factory nor a field of `EnvParams`.
    """
    gymnax = _import_gymnax(task_id)
    # gymnax has no public access to a factory, whose signature separates arguments from fields.
    parameters = inspect.signature(gymnax.registration._registry[task_id]).parameters.values()
    variadic_kinds = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
    argument_names = [param.name for param in parameters if param.kind not in variadic_kinds]
    arguments = {name: value for name, value in settings.items() if name in argument_names}
    task, params = gymnax.make(task_id, **arguments)

    known_names = [*(field.name for field in dataclasses.fields(params)), *argument_names]
    unknown_settings = {name: value for name, value in settings.items() if name not in known_names}
    if unknown_settings and any(param.kind == param.VAR_KEYWORD for param in parameters):
        arguments |= unknown_settings
        task, params = gymnax.make(task_id, **arguments)
    else:
        validation.check_parameter_names(task_id, unknown_settings, ["horizon", *known_names])
    return task, params, arguments


def _replace_fields(task_id: str, params: Any, fields: Mapping[str, Any]) -> Any:
    """Return `params` with `fields` set, and with the `DERIVED_FIELDS` of those recomputed."""
    params = dataclasses.replace(params, **fields)
    derived_fields = {
        name: formula(*(getattr(params, source) for source in sources))
        for name, (formula, sources) in DERIVED_FIELDS.get(task_id, {}).items()
        if name not in fields and fields.keys() & set(sources)
    }
    return dataclasses.replace(params, **derived_fields)


def _is_non_default(value: Any, default: Any) -> bool:
    """Return whether `value` is concrete and differs from `default`."""
    return not isinstance(value, jax.core.Tracer) and not np.array_equal(value, default)


def _hash_env(env: Env) -> dict[str, str]:
    """Return hashes of the operations and constants in `env.reset` and `env.step`."""
    return tracing.hash_function_results(
        lambda: contract.call_env_symbolically(env, contract.infer_env_shapes(env))
    )
