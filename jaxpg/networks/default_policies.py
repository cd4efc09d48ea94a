"""The networks of `default_algorithm`, which passes their tuned settings.

Saved agents and checkpoints rely on the defaults in these signatures, so they must not change. To
retune a policy, change the caller's argument. To change anything else, append a parameter.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpg.core import contract, symbolic
from jaxpg.core.observations import count_features, features, validate_observation
from jaxpg.core.spaces import count_continuous_dimensions
from jaxpg.core.types import Array, Env, FloatLike, Key, Params, Policy, PyTree
from jaxpg.networks import normalization, policies, specs
from jaxpg.networks.distributions import scale_to_action_range
from jaxpg.networks.layers import tanh


@specs.record_spec("default_algorithm.policy")
@symbolic.declare_factory("default_algorithm.policy")
def build_actor_critic_policy(
    env: Env,
    hidden: Sequence[int],
    std: FloatLike,
    std_rate: FloatLike,
    output_scale: FloatLike = 0.01,
) -> Policy:
    """Return an MLP with running observation statistics, whose outputs ±1 are the action's bounds.

    Args:
        env: The environment.
        hidden: The sizes of the hidden layers.
        std: The initial standard deviation, in half-widths of the action's bounds.
        std_rate: The factor on `log_std`, which sets its learning rate relative to the weights'.
        output_scale: The factor on the initial weights of the last layer.
    """
    mlp = policies.mlp(env, hidden, learn_std=True, output_scale=output_scale, normalize=True)
    action_space = env.action_space
    if not count_continuous_dimensions(action_space):
        return mlp

    def network(params: Params, obs: PyTree) -> Any:
        action_std: Array = std * jnp.exp(std_rate * params["policy"]["log_std"])
        return scale_to_action_range(action_space, mlp.network(params, obs), action_std)

    return Policy(mlp.init, network, normalizes=True)


@specs.record_spec("default_algorithm.episodic_policy")
def build_episodic_policy(
    env: Env,
    hidden: Sequence[int],
    *,
    std: FloatLike = 1.15,
    input_gain: FloatLike = 1.8,
    linear_limit: FloatLike = 2.0,
) -> Policy:
    """Return an MLP whose observation statistics are set once, by calibration.

    Its last layer starts at zero, and its outputs ±1 are the action's bounds.

    Args:
        env: The environment.
        hidden: The sizes of the hidden layers.
        std: The initial standard deviation, in half-widths of the action's bounds. It is trained.
        input_gain: The factor on the standardised features, if there are at most four.
        linear_limit: The z-score above which features are compressed.
    """
    obs_shapes, action_space = contract.infer_env_shapes(env).obs, env.action_space
    feature_count = count_features(obs_shapes)
    mlp = policies.perceptron(feature_count, action_space, hidden, std, True, tanh, 0.0)
    # An update changes all input weights of a unit, so each of many inputs must have less effect.
    input_scale = input_gain * min(1, 2 / math.sqrt(feature_count))

    def init(key: Key) -> Params:
        statistics = normalization.init_statistics((feature_count,), is_running=False)
        return {"mlp": mlp.init(key)} | statistics

    def network(params: Params, obs: PyTree) -> Any:
        mean, scale = jax.lax.stop_gradient((params["mean"], params["scale"]))
        z_scores = (features(validate_observation(obs, obs_shapes)) - mean) * scale
        # A third of the slope remains above the limit: a clip would make large values identical.
        compressed = (z_scores + 2 * jnp.clip(z_scores, -linear_limit, linear_limit)) / 3
        distribution = mlp.network(params["mlp"], input_scale * compressed)
        return scale_to_action_range(action_space, distribution)

    # Stored hashes have these arguments by name, where `declare_factory` would use their indices.
    arguments = {
        "env": env,
        "hidden": hidden,
        "std": std,
        "input_gain": input_gain,
        "linear_limit": linear_limit,
    }
    defaults = inspect.unwrap(build_episodic_policy).__kwdefaults__
    policy = Policy(init, network, normalizes=True)
    return symbolic.declare(policy, "default_algorithm.episodic_policy", arguments, defaults)
