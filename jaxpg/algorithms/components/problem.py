"""The components of a `Problem`, and the context in which components are traced for a hash."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from jaxpg.algorithms.components.baseline import declare_baseline, trace_critic
from jaxpg.algorithms.components.component import Component, declare_setting, merge_dicts
from jaxpg.algorithms.components.environment import declare_environment
from jaxpg.algorithms.components.policy import declare_policy
from jaxpg.core import symbolic
from jaxpg.core.types import Env, Policy, PyTree
from jaxpg.estimators.critic import ValueFunction
from jaxpg.execution.plan import ignore_plans
from jaxpg.physics import World
from jaxpg.problem import Problem

# The fields of an `MjModel` that affect the dynamics, and those among them that only affect images.
MODEL_PREFIXES = (
    *("actuator_", "body_", "dof_", "eq_", "exclude_", "geom_"),
    *("jnt_", "pair_", "qpos", "site_", "tendon_", "wrap_"),
)
VISUAL_SUFFIXES = ("_group", "_matid", "_rgba", "_user", "_width")
TRACEABLE_MODEL_FIELDS = ("gravity", "mass_scale", "friction_scale")  # of `physics.load`


def declare_problem(problem: Problem, batch_sizes: Sequence[int]) -> dict[str, Component]:
    """Return the components of `problem` by field name, for a method with these `batch_sizes`."""
    discount = Component(
        problem.discount,
        settings={"discount": problem.discount},
        trace=lambda: {"discount": symbolic.encode_value(problem.discount)},
        lift=lambda lifter: lifter.lift_setting(float(problem.discount)),
    )
    return {
        "env": declare_environment(problem),
        "policy": declare_policy(problem.policy, problem.shapes),
        "discount": discount,
        "estimator": declare_setting("estimator", problem.estimator),
        "baseline": declare_baseline(problem, batch_sizes),
    }


def trace_components(components: Iterable[Component]) -> dict[str, list]:
    """Return the numbers in the traces of `components`, by key. It needs `use_symbols`."""
    traces = merge_dicts(component.trace() for component in components)
    return {key: select_numbers(outputs) for key, outputs in traces.items()}


@contextmanager
def use_symbols(main_problem: Problem | None, batch_sizes: Sequence[int]) -> Iterator[None]:
    """Within this context, plans are ignored and declared functions trace to symbols.

    Args:
        main_problem: A problem whose components get hashes of their own. A symbol that takes it
            or its policy does not depend on them.
        batch_sizes: Those of the method that is being hashed.
    """
    main_components = declare_problem(main_problem, batch_sizes) if main_problem else {}

    def is_main(problem: Problem) -> bool:
        is_same = [getattr(problem, name) is x.value for name, x in main_components.items()]
        return bool(main_problem) and all(is_same)

    def resolve_argument(value: Any) -> Any:
        """Return the data that represents an argument of a declared function."""
        match value:
            case Problem() if is_main(value):
                return [], (), value.critic_state
            case Problem():
                traces = trace_components(declare_problem(value, batch_sizes).values())
                settings = value.estimator, value.env.horizon
                return select_numbers(traces), settings, value.critic_state
            case Policy() if main_problem and value is main_problem.policy:
                return "the policy"
            case ValueFunction():
                return select_numbers(trace_critic(value)), value.discount, value.horizon
            case Env():  # A policy's factory reads only the action space and the shapes.
                return value.action_space
            case World():
                fields = (getattr(value.model, name) for name in TRACEABLE_MODEL_FIELDS)
                return _hash_mujoco_model(value.model.mj_model), *map(_select_tracers, fields)
        return value

    with ignore_plans(True), symbolic.use_resolver(resolve_argument):
        yield


def select_numbers(tree: PyTree) -> list:
    """Return the leaves of `tree` that are arrays or numbers."""
    numeric = jax.Array | np.ndarray | np.generic | int | float
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, numeric)]


def _select_tracers(tree: PyTree) -> list:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer)]


def _hash_mujoco_model(model: Any) -> str:
    """Hash an `MjModel`, in float32 so that the last bits of its compilation do not count."""
    names = [name for name in dir(model) if name.startswith(MODEL_PREFIXES)]
    fields = [getattr(model, name) for name in names if not name.endswith(VISUAL_SUFFIXES)]
    fields += [getattr(model.opt, name) for name in dir(model.opt) if not name.startswith("_")]
    digest = hashlib.sha256()
    for array in (np.asarray(field) for field in fields if not callable(field)):
        digest.update(array.astype(np.float32 if array.dtype.kind == "f" else np.int64).tobytes())
    return digest.hexdigest()
