"""Complete configurations on segments: the default, and PPO, TRPO and NPG with standard settings.

`default_algorithm` documents their keywords, and docs/methods.md their values.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.actor_critic.npg import npg
from jaxpg.algorithms.actor_critic.ppo import ppo
from jaxpg.algorithms.actor_critic.reward_transforms import novelty
from jaxpg.algorithms.actor_critic.trpo import trpo
from jaxpg.algorithms.driver import Algorithm
from jaxpg.core import spaces, symbolic, validation
from jaxpg.core.types import Array, Env, FloatLike, Params, PyTree
from jaxpg.estimators.critic import Critic
from jaxpg.networks.default_policies import build_actor_critic_policy
from jaxpg.optimizers.natural import natural
from jaxpg.optimizers.soap import soap
from jaxpg.problem import Problem

HIDDEN_SIZES = (64, 64)
# A shorter horizon is part of the task. From this length on, it only truncates the task.
MIN_TRUNCATING_HORIZON = 100
LARGE_BATCH_SIZE = 512
STD_RATE = 0.25  # The learning rate of the default's log std, relative to that of its weights.


def create_default(
    env: Env,
    *,
    learning_rate: FloatLike = 3e-3,
    batch_size: int = 16,
    segment_length: int | None = None,
    epochs: int | None = None,
    minibatch_size: int | None = None,
    clip: FloatLike = 0.2,
    novelty_bonus: FloatLike | None = 1.5,
    gae_lambda: FloatLike | None = None,
    hidden: Sequence[int] = HIDDEN_SIZES,
    discount: FloatLike | None = None,
    baseline: Critic | None = None,
) -> Algorithm:
    """Return PPO with a decaying learning rate and a bonus for novelty.

    A small `batch_size` gets SOAP and a slowly changing std, which save environment steps. From
    `LARGE_BATCH_SIZE` on, environment steps are cheap and sequential optimiser steps are not: so
    segments are shorter, and Adam makes 16 steps for each update. The policy is the same for both.
    """
    is_large_batch = validation.validate_int("batch_size", batch_size) >= LARGE_BATCH_SIZE
    if segment_length is None:
        segment_length = min(16 if is_large_batch else 64, 2 * env.horizon)
    segment_length = validation.validate_int("segment_length", segment_length)
    if minibatch_size is None:
        quarter_batch = math.ceil(batch_size * segment_length / 4)
        minibatch_size = quarter_batch if is_large_batch else min(256, quarter_batch)
    minibatch_size = validation.validate_int("minibatch_size", minibatch_size)
    if epochs is None:
        epochs = 4 if is_large_batch else 8
    epochs = validation.validate_int("epochs", epochs)
    if gae_lambda is None:
        gae_lambda = 0.9 if is_large_batch else 0.8
    if discount is None:
        clipped_horizon = min(max(env.horizon, MIN_TRUNCATING_HORIZON), 1000)
        discount = 1 - clipped_horizon ** (-2 / 3) / (1 if is_large_batch else 2)

    steps_per_count = minibatch_size / epochs
    critic = baseline or Critic(
        gae_lambda,
        bootstrap=env.horizon >= MIN_TRUNCATING_HORIZON,
        target_lambda=0.92,
        hidden=hidden or HIDDEN_SIZES,  # The value of a linear policy is not linear.
        activation=jax.nn.relu,
        optimizer=_create_default_optimizer(3e-3, 0.1, steps_per_count, is_large_batch),
        minibatch_size=minibatch_size,
    )
    # The noise of all action dimensions adds up, so each gets less.
    std = 1.15 / math.sqrt(max(spaces.count_continuous_dimensions(env.action_space), 1))
    policy = build_actor_critic_policy(env, hidden, std, STD_RATE)
    return ppo(
        Problem(env, policy, discount, baseline=critic),
        _create_default_optimizer(learning_rate, 0.05, steps_per_count, is_large_batch),
        batch_size,
        segment_length,
        epochs=epochs,
        minibatch_size=minibatch_size,
        clip=clip,
        reward_transform=None if novelty_bonus is None else novelty(novelty_bonus),
    )


def _create_default_optimizer(
    rate: FloatLike, weight_decay: float, steps_per_count: float, is_large_batch: bool
) -> optax.GradientTransformation:
    """Return SOAP, or Adam without `weight_decay` if `is_large_batch`, with a decaying `rate`.

    The rate decays with environment steps: `steps_per_count` of them for each optimiser step.
    """
    decay_steps = 2_000_000 if is_large_batch else 30_000

    def schedule(count: Array) -> Array:
        return rate / jnp.sqrt(1 + count * (steps_per_count / decay_steps))

    arguments = {"rate": rate, "steps": steps_per_count}
    if is_large_batch:
        restore_std_rate = optax.masked(optax.scale(1 / STD_RATE), create_log_std_mask)
        optimizer = optax.chain(optax.adam(schedule, b2=0.99), restore_std_rate)
        return symbolic.declare(optimizer, "default_algorithm.large_batch_optimizer", arguments)
    arguments["weight_decay"] = weight_decay
    decaying_soap = soap(schedule, weight_decay=weight_decay)
    return symbolic.declare(decaying_soap, "default_algorithm.optimizer", arguments)


def create_log_std_mask(params: Params) -> PyTree:
    """Return for each array in a policy's `params` whether it is the logarithm of a std."""
    return jax.tree.map_with_path(lambda path, _: "log_std" in str(path), params)


def create_standard_ppo(
    env: Env,
    *,
    learning_rate: FloatLike = 3e-4,
    batch_size: int = 16,
    segment_length: int = 128,
    epochs: int = 10,
    minibatch_size: int = 128,
    clip: FloatLike = 0.2,
    entropy_bonus: FloatLike = 0.0,
    **problem_settings: Any,
) -> Algorithm:
    """Return PPO with Adam, on `create_standard_problem(env, **problem_settings)`."""
    return ppo(
        create_standard_problem(env, **problem_settings),
        optax.adam(learning_rate),
        batch_size,
        segment_length,
        epochs=epochs,
        minibatch_size=minibatch_size,
        clip=clip,
        entropy_bonus=entropy_bonus,
    )


def create_standard_trpo(
    env: Env,
    *,
    max_kl: FloatLike = 0.01,
    batch_size: int = 16,
    segment_length: int = 128,
    **problem_settings: Any,
) -> Algorithm:
    """Return TRPO on `create_standard_problem(env, **problem_settings)`."""
    problem = create_standard_problem(env, **problem_settings)
    return trpo(problem, max_kl, batch_size, segment_length)


def create_standard_npg(
    env: Env,
    *,
    step_kl: FloatLike = 0.01,
    batch_size: int = 16,
    segment_length: int = 128,
    **problem_settings: Any,
) -> Algorithm:
    """Return NPG on `create_standard_problem(env, **problem_settings)`."""
    problem = create_standard_problem(env, **problem_settings)
    return npg(problem, natural(step_kl), batch_size, segment_length)


def create_standard_problem(
    env: Env,
    *,
    gae_lambda: FloatLike = 0.95,
    hidden: Sequence[int] = HIDDEN_SIZES,
    discount: FloatLike = 0.99,
    baseline: Critic | None = None,
) -> Problem:
    """Return the problem that the baseline algorithms PPO, TRPO and NPG share."""
    critic = baseline or Critic(gae_lambda, hidden=hidden or HIDDEN_SIZES)
    policy = build_actor_critic_policy(env, hidden, math.exp(-0.5), 1.0)
    return Problem(env, policy, discount, baseline=critic)
