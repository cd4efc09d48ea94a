"""`Policy.spec`: the constructor and the settings from which a built-in policy can be rebuilt.

A spec does not affect what its policy computes. `serialization.py` converts it to and from JSON.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxpg.core.types import Array, Policy, PolicySpec


def record_spec[F: Callable[..., Policy]](name: str) -> Callable[[F], F]:
    """Return a decorator that sets the `spec` of the policies of `constructor(env, ...)`.

    Saved agents store `name`. It must never change, and `serialization.CONSTRUCTORS` must list it.
    """

    def decorate(constructor: Any) -> Any:
        signature = inspect.signature(constructor)

        @wraps(constructor)
        def create_policy(*args: Any, **kwargs: Any) -> Policy:
            policy = constructor(*args, **kwargs)
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            env = bound.arguments.pop("env")
            spec = PolicySpec(name, _snapshot_settings(bound.arguments), env.action_space)
            return _set_spec(policy, spec)

        return create_policy

    return decorate


def mark_as_default(policy: Policy, method: str, overrides: Mapping[str, Any]) -> None:
    """Record that `default_algorithm(env, method, **overrides)` has just created `policy`.

    `overrides` holds the user's arguments that affect the policy. A later release may retune all
    other settings, and `Agent.load` then prefers the saved ones.
    """
    if policy.spec is not None:
        default_call = {"method": method, "overrides": _snapshot_settings(overrides)}
        _set_spec(policy, policy.spec._replace(default_call=default_call))


def get_traced_settings(policy: Policy) -> dict[str, Array]:
    """Return the leaves of `policy.spec` that are tracers, such as a swept `std`, by path."""
    return {
        jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree.leaves_with_path(policy.spec)
        if isinstance(leaf, jax.core.Tracer)
    }


def copy_spec(source: Policy, target: Policy, traced_values: Mapping[str, Array]) -> Policy:
    """Give `target`, a new policy that computes the same as `source`, its spec, and return it.

    `traced_values` replaces the leaves that `get_traced_settings` returned with concrete values.
    """

    def select_leaf(path: tuple, leaf: Any) -> Any:
        return traced_values.get(jax.tree_util.keystr(path), leaf)

    return _set_spec(target, jax.tree.map_with_path(select_leaf, source.spec))


def _snapshot_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Copy `settings`, whose lists and arrays the caller may modify. A policy becomes its spec."""

    def snapshot_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Policy):
            return leaf.spec or leaf
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return {name: jax.tree.map(snapshot_leaf, value) for name, value in settings.items()}


def _set_spec(policy: Policy, spec: PolicySpec | None) -> Policy:
    # `spec` is no argument of `Policy`, so that `dataclasses.replace` cannot copy a stale one.
    object.__setattr__(policy, "spec", spec)
    return policy
