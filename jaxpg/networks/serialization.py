"""The JSON description of a built-in policy, from which a saved agent is rebuilt.

A description is part of the stored format: see docs/format.md. Its names are only looked up in the
tables below, so reading one imports nothing and runs no stored code.
"""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.spaces import Continuous, Discrete, MultiDiscrete, SpaceTree
from jaxpg.core.types import Env, Key, Policy, PolicySpec, PyTree
from jaxpg.networks import default_policies, layers, policies, specs

Description = dict[str, Any]

CONSTRUCTORS: dict[str, Callable[..., Policy]] = {
    "policies.mlp": policies.mlp,
    "policies.recurrent": policies.recurrent,
    "policies.normalized": policies.normalized,
    "default_algorithm.policy": default_policies.build_actor_critic_policy,
    "default_algorithm.episodic_policy": default_policies.build_episodic_policy,
}
ACTIVATIONS: dict[str, Callable] = {
    "layers.tanh": layers.tanh,
    "jax.nn.elu": jax.nn.elu,
    "jax.nn.gelu": jax.nn.gelu,
    "jax.nn.leaky_relu": jax.nn.leaky_relu,
    "jax.nn.relu": jax.nn.relu,
    "jax.nn.sigmoid": jax.nn.sigmoid,
    "jax.nn.silu": jax.nn.silu,
    "jax.nn.softplus": jax.nn.softplus,
    "jax.nn.tanh": jnp.tanh,
}
MAPPING_TYPES = {"dict": dict, "OrderedDict": OrderedDict}
SEQUENCE_TYPES = {"list": list, "tuple": tuple}
SPACE_TYPES = {"Continuous": Continuous, "Discrete": Discrete, "MultiDiscrete": MultiDiscrete}


class UnknownSettingError(ValueError):
    """A description has a name that this release does not know."""


class _NotSerializableError(TypeError):
    """A value is user code or a custom pytree node, which JSON cannot describe."""


def describe_policy(
    policy: Policy, obs_shapes: PyTree, action_space: SpaceTree | None
) -> Description | None:
    """Return `policy` as JSON, or None if it contains user code.

    Args:
        policy: Any policy.
        obs_shapes: The shapes and dtypes of one observation.
        action_space: The space that it acts in, or None for the one that it was created for.
    """
    spec = policy.spec
    if spec is None or (description := _try_encode(_encode_setting, spec)) is None:
        return None
    action_space = spec.action_space if action_space is None else action_space
    return description | {
        "default_call": _try_encode(_encode_setting, spec.default_call),
        "action_space": _try_encode(_encode_tree, action_space),
        "observation": _try_encode(_encode_tree, obs_shapes),
    }


def rebuild_policy(description: Description, env: Env) -> Policy:
    """Return the policy that `description` describes, for `env`."""
    policy = _decode_setting(description, env)
    if default_call := description["default_call"]:
        specs.mark_as_default(policy, default_call["method"], default_call["overrides"])
    return policy


def has_spaces(description: Description) -> bool:
    """Return whether the actions and observations are described: custom pytree nodes are not."""
    return description["action_space"] is not None and description["observation"] is not None


def make_placeholder_env(description: Description) -> Env:
    """Return an environment without dynamics that has the described actions and observations."""
    obs_shapes = _decode_tree(description["observation"])

    def reset(key: Key) -> tuple:
        return (), jax.tree.map(jnp.zeros_like, obs_shapes)

    def step(key: Key, state: PyTree, action: PyTree) -> tuple:
        return *reset(key), 0.0, True

    return Env(reset, step, 1, _decode_tree(description["action_space"]))


def is_same_default(description: Description | None, policy: Policy) -> bool:
    """Return whether `policy` comes from the same call of `default_algorithm` as `description`.

    Their settings may then differ only because the default has been retuned. The call may repeat
    a saved setting that it left to the default before.
    """
    if description is None or policy.spec is None:
        return False
    saved_call = description["default_call"]
    call = _try_encode(_encode_setting, policy.spec.default_call)
    if saved_call is None or call is None or call["method"] != saved_call["method"]:
        return False
    saved_settings = description["settings"] | saved_call["overrides"]
    has_all_overrides = saved_call["overrides"].keys() <= call["overrides"].keys()
    return has_all_overrides and call["overrides"].items() <= saved_settings.items()


def _try_encode(encode: Callable[[Any], Any], value: Any) -> Any:
    """Return `encode(value)`, or None if `value` cannot be described."""
    try:
        return encode(value)
    except _NotSerializableError:
        return None


def _encode_setting(value: Any) -> Any:
    """Return a spec, or an argument of a constructor, as JSON."""
    match value:
        case PolicySpec():
            return {"constructor": value.constructor, "settings": _encode_setting(value.settings)}
        case np.ndarray() | np.generic() | jax.Array():
            return _encode_setting(value.tolist())
        case float() if not math.isfinite(value):
            return str(value)  # JSON has no infinity.
        case None | bool() | int() | float() | str():
            return value
        case Mapping():
            return {name: _encode_setting(item) for name, item in value.items()}
        case Sequence():
            return [_encode_setting(item) for item in value]
    for name, activation in ACTIVATIONS.items():
        if value is activation:
            return {"activation": name}
    raise _NotSerializableError(f"cannot describe the setting {value!r}")


def _decode_setting(value: Any, env: Env) -> Any:
    """Invert `_encode_setting`, building a policy for `env` from each spec."""
    match value:
        case {"constructor": name, "settings": settings}:
            constructor = _get_by_name("constructor", name, CONSTRUCTORS)
            for key in settings:
                _get_by_name(f"parameter of {name}", key, inspect.signature(constructor).parameters)
            arguments = {key: _decode_setting(item, env) for key, item in settings.items()}
            return constructor(env, **arguments)
        case {"activation": name}:
            return _get_by_name("activation", name, ACTIVATIONS)
        case list() if all(isinstance(item, int) for item in value):  # such as layer sizes
            return tuple(value)
        case list():
            return np.asarray(value, float)
    return value


def _encode_tree(node: Any) -> Any:
    """Return a pytree of spaces, or of `jax.ShapeDtypeStruct`, as JSON."""
    type_name = type(node).__name__
    if node is None:
        return None
    if isinstance(node, jax.ShapeDtypeStruct):
        return {"type": "array", "shape": list(node.shape), "dtype": node.dtype.name}
    if type(node) in SPACE_TYPES.values():
        return {"type": type_name} | _encode_setting(vars(node))
    if type(node) in SEQUENCE_TYPES.values():
        return {"type": type_name, "items": [_encode_tree(child) for child in node]}
    if type(node) in MAPPING_TYPES.values() and all(type(key) in (str, int) for key in node):
        # The items are pairs, since a JSON object has no integer keys.
        items = [[key, _encode_tree(child)] for key, child in node.items()]
        return {"type": type_name, "items": items}
    raise _NotSerializableError(f"cannot describe a pytree node of type {type_name}")


def _decode_tree(node: Any) -> PyTree:
    """Invert `_encode_tree`."""
    match node:
        case None:
            return None
        case {"type": "array", "shape": shape, "dtype": dtype}:
            return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(dtype))
        case {"type": name, "items": items} if name in MAPPING_TYPES:
            return MAPPING_TYPES[name]((key, _decode_tree(child)) for key, child in items)
        case {"type": name, "items": items} if name in SEQUENCE_TYPES:
            return SEQUENCE_TYPES[name](map(_decode_tree, items))
    fields = dict(node)  # `Continuous` converts the strings "inf" and "-inf" to floats.
    return _get_by_name("type", fields.pop("type"), SPACE_TYPES)(**fields)


def _get_by_name[T](kind: str, name: str, table: Mapping[str, T]) -> T:
    if name not in table:
        raise UnknownSettingError(f"unknown {kind} {name!r}")
    return table[name]
