"""Policies: a built-in MLP and GRU, and Gaussian, categorical or composite ones on any network."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import contract, spaces, symbolic, validation
from jaxpg.core.observations import count_features, features, validate_observation
from jaxpg.core.spaces import Continuous, Discrete, SpaceTree
from jaxpg.core.spaces import count_outputs as outputs
from jaxpg.core.types import Array, Env, FloatLike, Key, Params, Policy, PyTree
from jaxpg.networks import checks, normalization, specs
from jaxpg.networks.distributions import Categorical, Gaussian, build_distribution
from jaxpg.networks.layers import build_gru, build_mlp, tanh
from jaxpg.networks.normalization import Statistics

__all__ = [
    "categorical",
    "custom",
    "gaussian",
    "mlp",
    "normalized",
    "outputs",
    "perceptron",
    "recurrent",
]

InitFunction = Callable[[Key], Params]
ApplyFunction = Callable[[Params, PyTree], Array]


@specs.record_spec("policies.mlp")
@symbolic.declare_factory("policies.mlp")
def mlp(
    env: Env,
    hidden: Sequence[int] = (64,),
    std: FloatLike = 1.0,
    learn_std: bool = False,
    *,
    activation: Callable[[Array], Array] = tanh,
    output_scale: FloatLike = 1.0,
    normalize: bool = False,
) -> Policy:
    """Create a multilayer perceptron on `observations.features(obs)`, for any action space.

    Continuous actions are Gaussian, and discrete ones categorical. Weights start Glorot-uniform,
    and biases at 0.

    Args:
        env: The environment, from which the observation's shapes and the action space are taken.
        hidden: The sizes of the hidden layers. `()` gives a linear policy.
        std: The standard deviation of continuous actions: a number, or one for each dimension.
        learn_std: Whether the standard deviation is trained, for each dimension, from `std`.
        activation: The elementwise function after each hidden layer.
        output_scale: The factor on the initial weights of the last layer.
        normalize: Whether all features are standardised with running statistics.

    Returns:
        A policy whose network has the parameters
        `[{"weight": [inputs, outputs], "bias": [outputs]}, ...]`. `learn_std` nests them as in
        `gaussian`, and `normalize` as in `normalized`.
    """
    obs_shapes = contract.infer_env_shapes(env).obs
    input_size = count_features(obs_shapes)
    vector_policy = perceptron(
        input_size, env.action_space, hidden, std, learn_std, activation, output_scale
    )
    return _add_feature_extraction(vector_policy, obs_shapes, normalize)


@specs.record_spec("policies.recurrent")
@symbolic.declare_factory("policies.recurrent")
def recurrent(
    env: Env,
    hidden: int = 32,
    std: FloatLike = 1.0,
    learn_std: bool = False,
    *,
    output_scale: FloatLike = 1.0,
    normalize: bool = False,
) -> Policy:
    """Create a GRU on `observations.features(obs)`, with a linear head for any action space.

    Args:
        env: The environment, from which the observation's shapes and the action space are taken.
        hidden: The number of units.
        std: The standard deviation of continuous actions: a number, or one for each dimension.
        learn_std: Whether the standard deviation is trained, for each dimension, from `std`.
        output_scale: The factor on the initial weights of the head.
        normalize: Whether all features are standardised with running statistics.

    Returns:
        A recurrent policy whose memory, `[hidden]`, is zero at the start of an episode.
    """
    obs_shapes = contract.infer_env_shapes(env).obs
    hidden = validation.validate_int("hidden", hidden)
    gru = build_gru(count_features(obs_shapes), hidden, outputs(env.action_space), output_scale)
    vector_policy = custom(
        env.action_space, gru.init, gru.apply, std, learn_std, memory=jnp.zeros(hidden)
    )
    return _add_feature_extraction(vector_policy, obs_shapes, normalize)


@specs.record_spec("policies.normalized")
@symbolic.declare_factory("policies.normalized", container="policy")
def normalized(env: Env, policy: Policy) -> Policy:
    """Wrap a policy, so that it receives its float observations standardised and clipped to ±10.

    Every method first samples 8 trajectories to calibrate the statistics, and then updates them
    after each of its updates. Action masks pass unchanged: integers, bools, and each float feature
    for as long as all its values are 0, ±1 or at most −10⁸.

    Args:
        env: The environment.
        policy: A policy for `env`.

    Returns:
        A policy whose parameters are a dict: those of `policy` under `"policy"`, and the
        statistics `"mean"`, `"scale"`, `"variance"` and `"count"`.

    Raises:
        ValueError: If `policy` normalises its observations already.
    """
    obs_shapes = checks.infer_shapes(env, policy).obs
    if policy.normalizes:
        raise ValueError("policy normalises its observations already: use it without normalized")

    def select_leaf(z_scores: Array, leaf: Array, shape: jax.ShapeDtypeStruct) -> Array:
        is_float = jnp.issubdtype(shape.dtype, jnp.floating)
        return z_scores.reshape(leaf.shape) if is_float else leaf

    def standardize_floats(statistics: Statistics, obs: PyTree) -> PyTree:
        z_scores = normalization.standardize_except_masks(statistics, features(obs))
        leaves, treedef = jax.tree.flatten(obs)
        slices = jnp.split(z_scores, np.cumsum([leaf.size for leaf in leaves])[:-1])
        leaves = list(map(select_leaf, slices, leaves, jax.tree.leaves(obs_shapes)))
        return jax.tree.unflatten(treedef, leaves)

    normalizing_policy = _add_statistics(policy, obs_shapes, standardize_floats)
    return dataclasses.replace(normalizing_policy, keeps_masks=True)


@symbolic.declare_factory("policies.gaussian")
def gaussian(
    init: InitFunction,
    apply: ApplyFunction,
    std: FloatLike | ApplyFunction = 1.0,
    learn_std: bool = False,
) -> Policy:
    """Create the policy a ~ N(`apply(params, obs)`, `std`²), for a `Continuous` action space.

    Args:
        init: `init(key) -> params`, a pytree of float arrays.
        apply: `apply(params, obs) -> mean` for one observation, in the action's shape.
        std: A number, an array of the action's shape, or a function `std(params, obs)`.
        learn_std: Whether the logarithm of `std` is trained.

    Returns:
        A policy whose parameters are `init(key)`. With `learn_std` they are
        `{"network": init(key), "log_std": log(std)}`, where `log_std` has the shape of `std`.

    Raises:
        ValueError: If `std` is not positive, or is a function while `learn_std` is set.
    """
    if not callable(std):
        validation.validate_positive("std", std)
    elif learn_std:
        raise ValueError("a std(params, obs) function is learned already: remove learn_std=True")

    def network(params: Params, obs: PyTree) -> Gaussian:
        mean = _validate_output(apply(params, obs))
        return Gaussian(mean, jnp.asarray(std(params, obs) if callable(std) else std, mean.dtype))

    def init_with_log_std(key: Key) -> Params:
        return {"network": init(key), "log_std": jnp.log(jnp.asarray(std, float))}

    def network_with_log_std(params: Params, obs: PyTree) -> Gaussian:
        mean = _validate_output(apply(params["network"], obs))
        return Gaussian(mean, jnp.exp(params["log_std"]).astype(mean.dtype))

    return Policy(init_with_log_std, network_with_log_std) if learn_std else Policy(init, network)


@symbolic.declare_factory("policies.categorical")
def categorical(init: InitFunction, apply: ApplyFunction) -> Policy:
    """Create the policy a ~ softmax(`apply(params, obs)`), for the action space `Discrete(n)`.

    Args:
        init: `init(key) -> params`, a pytree of float arrays.
        apply: `apply(params, obs) -> logits` of shape `[n]`, for one observation. A logit of −inf
            masks its action.

    Returns:
        A policy whose parameters are `init(key)`.
    """

    def network(params: Params, obs: PyTree) -> Categorical:
        logits = _validate_output(apply(params, obs))
        if logits.ndim != 1:
            raise ValueError(
                f"the logits have shape {logits.shape}, but a policy returns one vector for one "
                "observation: use jax.vmap or an Agent for a batch"
            )
        return Categorical(logits)

    return Policy(init, network)


@symbolic.declare_factory("policies.custom")
def custom(
    space: SpaceTree,
    init: InitFunction,
    apply: Callable,
    std: FloatLike = 1.0,
    learn_std: bool = False,
    *,
    memory: PyTree = None,
) -> Policy:
    """Create a policy for any action space from your own feedforward or recurrent network.

    Args:
        space: The action space: a space, or a pytree of spaces.
        init: `init(key) -> params`, a pytree of float arrays.
        apply: `apply(params, obs) -> vector`, or with a `memory`
            `apply(params, memory, obs) -> (vector, memory)`. The vector, `[outputs(space)]`, holds
            the means or logits of each leaf of `space`, in the order of `jax.tree.leaves`.
        std: The standard deviation of continuous actions: a number, or one for each dimension.
        learn_std: Whether the standard deviation is trained, for each dimension, from `std`.
        memory: The recurrent state at the start of an episode, or None for a feedforward network.

    Returns:
        A policy whose parameters are as in `gaussian`.

    Raises:
        ValueError: If `std` is not positive, or has the wrong size.
    """
    spaces.check_spaces(space)
    validation.validate_positive("std", std)
    dimension_count, output_size = spaces.count_continuous_dimensions(space), outputs(space)
    if np.size(std) not in (1, dimension_count):
        raise ValueError(
            f"std must be a number or have {dimension_count} elements, not {np.size(std)}"
        )
    has_log_std = learn_std and dimension_count > 0

    def init_with_log_std(key: Key) -> Params:
        log_std = jnp.log(jnp.asarray(std, float)).ravel()
        return {"network": init(key), "log_std": jnp.broadcast_to(log_std, dimension_count)}

    def get_network_params(params: Params) -> Params:
        return params["network"] if has_log_std else params

    def compute_distribution(params: Params, vector: Any) -> Any:
        vector = _validate_output(vector)
        if vector.shape != (output_size,):
            raise ValueError(
                f"the network's output has shape {vector.shape}, but {space} needs ({output_size},)"
            )
        action_std = jnp.exp(params["log_std"]) if has_log_std else jnp.asarray(std)
        return build_distribution(space, vector, action_std.astype(vector.dtype))

    def feedforward_network(params: Params, obs: PyTree) -> Any:
        return compute_distribution(params, apply(get_network_params(params), obs))

    def recurrent_network(params: Params, obs: PyTree, memory: PyTree) -> tuple[Any, PyTree]:
        result = apply(get_network_params(params), memory, obs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"with a memory, apply must return (vector, memory), not a {type(result).__name__}"
            )
        vector, memory = result
        return compute_distribution(params, vector), memory

    return Policy(
        init_with_log_std if has_log_std else init,
        feedforward_network if memory is None else recurrent_network,
        memory=jax.tree.map(jnp.asarray, memory),
    )


@symbolic.declare_factory("policies.perceptron")
def perceptron(
    inputs: int,
    space: SpaceTree,
    hidden: Sequence[int],
    std: FloatLike,
    learn_std: bool,
    activation: Callable[[Array], Array],
    output_scale: FloatLike,
) -> Policy:
    """Create the network of `mlp` as a policy on feature vectors, for your own preprocessing.

    Args:
        inputs: The length of the input vector.
        space: The action space: a space, or a pytree of spaces.
        hidden: The sizes of the hidden layers.
        std: The standard deviation of continuous actions: a number, or one for each dimension.
        learn_std: Whether the standard deviation is trained, for each dimension, from `std`.
        activation: The elementwise function after each hidden layer.
        output_scale: The factor on the initial weights of the last layer.

    Returns:
        A policy whose observation is a float vector `[inputs]`, with the parameters of `mlp`.
    """
    network = build_mlp(inputs, hidden, outputs(space), activation, output_scale)
    if not isinstance(space, Continuous | Discrete):
        return custom(space, network.init, network.apply, std, learn_std)
    output_shape = (space.n,) if isinstance(space, Discrete) else space.shape

    def apply(params: Params, x: Array) -> Array:
        return network.apply(params, x).reshape(output_shape)

    if isinstance(space, Discrete):
        return categorical(network.init, apply)
    validation.validate_positive("std", std)
    if learn_std and np.ndim(std) == 0:
        std = std * np.ones(output_shape)  # type: ignore[assignment]
    return gaussian(network.init, apply, std, learn_std)


def _add_feature_extraction(vector_policy: Policy, obs_shapes: PyTree, normalize: bool) -> Policy:
    """Return `vector_policy` applied to `features(obs)`, which are standardised if `normalize`."""

    def standardize_features(statistics: Statistics, obs: PyTree) -> Array:
        return normalization.standardize_values(statistics, features(obs))

    def network(params: Params, obs: PyTree, *memory: PyTree) -> Any:
        inputs = features(validate_observation(obs, obs_shapes))
        return vector_policy.network(params, inputs, *memory)

    if normalize:
        return _add_statistics(vector_policy, obs_shapes, standardize_features)
    return dataclasses.replace(vector_policy, network=network)


def _add_statistics(policy: Policy, obs_shapes: PyTree, standardize: Callable) -> Policy:
    """Return `policy` applied to `standardize(statistics, obs)`, with statistics in its params."""

    def init(key: Key) -> Params:
        statistics = normalization.init_statistics((count_features(obs_shapes),))
        return {"policy": policy.init(key)} | statistics

    def network(params: Params, obs: PyTree, *memory: PyTree) -> Any:
        inputs = standardize(params, validate_observation(obs, obs_shapes))
        return policy.network(params["policy"], inputs, *memory)

    return Policy(init, network, normalizes=True, memory=policy.memory)


def _validate_output(output: Any) -> Array:
    """Return a network's `output` in at least float32, if it is one array."""
    if not isinstance(output, jax.Array | np.ndarray | float):
        raise TypeError(f"the network must return one array, not a {type(output).__name__}")
    return jnp.asarray(output, jnp.result_type(output, jnp.float32))
