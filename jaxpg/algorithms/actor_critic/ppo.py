"""Proximal policy optimisation."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.actor_critic.reward_transforms import (
    RewardTransform,
    declare_reward_transform,
)
from jaxpg.algorithms.actor_critic.segments import (
    ActorCriticState,
    compute_advantages,
    create_segment_method,
    ensure_critic,
)
from jaxpg.algorithms.components.component import declare_settings
from jaxpg.algorithms.components.optimizer import declare_optimizer
from jaxpg.algorithms.driver import Algorithm, Declaration
from jaxpg.core import prng, validation
from jaxpg.core.types import Array, FloatLike, Key, Params, Policy
from jaxpg.estimators import minibatches
from jaxpg.networks import normalization
from jaxpg.optimizers.maximizing import MaximizingOptimizer, Optimizer
from jaxpg.problem import Problem
from jaxpg.rollout.trajectories import Trajectories

MAX_LOG_RATIO = 20.0  # A much larger ratio overflows, and 0 · ∞ makes the gradient NaN.


def ppo(
    problem: Problem,
    optimizer: Optimizer | None = None,
    batch_size: int = 16,
    segment_length: int = 128,
    *,
    epochs: int = 10,
    minibatch_size: int = 128,
    clip: FloatLike = 0.2,
    entropy_bonus: FloatLike = 0.0,
    reward_transform: RewardTransform | None = None,
) -> Algorithm:
    """Build PPO (Schulman et al. 2017).

        maximise E[min(ρA, clip(ρ, 1 − ε, 1 + ε) A) + c H(π)],   ρ = π / π_old

    The advantage A comes from the problem's critic, which is a separate network. Unlike in the
    paper, A is standardised, and is computed again for each epoch (Andrychowicz et al. 2021).
    An update reports `kl`, `clip_fraction`, `entropy` and `value_error`, from its last epoch.

    Args:
        problem: The objective to maximise. Any baseline but a critic is replaced by `Critic()`.
        optimizer: An optax optimiser for the policy. The default is Adam at 3·10⁻⁴.
        batch_size: The number N of parallel environments.
        segment_length: The number T of steps that each environment takes for an update.
        epochs: The passes over the T·N steps, of the policy and of the critic.
        minibatch_size: The environment steps for each step of `optimizer`. For a recurrent
            policy it is rounded down to whole segments, at least one.
        clip: The clipping range ε, above 0.
        entropy_bonus: The weight c of the entropy, at least 0.
        reward_transform: `(segments, memory) -> rewards` gives the rewards to learn from, `[T, N]`,
            such as `parts.novelty(1.5)`. `segments` has the fields of a `Batch`, and `memory` is
            `state.memory`. Reported returns are not transformed.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.

    Raises:
        ValueError: If `optimizer` needs the loss or the Fisher matrix.
    """
    problem = ensure_critic(problem)
    policy, backend, shapes = problem.policy, problem.backend, problem.shapes.params
    optimizer = optax.adam(3e-4) if optimizer is None else optimizer
    maximizer = MaximizingOptimizer.from_optax("optimizer", optimizer, shapes)
    if maximizer.uses_loss or maximizer.uses_fisher:
        raise ValueError("ppo's optimizer gets only a gradient: for a natural step use npg or trpo")
    batch_size = validation.validate_int("batch_size", batch_size)
    segment_length = validation.validate_int("segment_length", segment_length)
    epochs = validation.validate_int("epochs", epochs)
    minibatch_size = validation.validate_int("minibatch_size", minibatch_size)
    validation.validate_positive("clip", clip)
    validation.validate_float("entropy_bonus", entropy_bonus, lambda x: x >= 0, "at least 0")
    if not (reward_transform is None or callable(reward_transform)):
        raise TypeError(f"reward_transform must be a function or None, not {reward_transform!r}")
    # For a recurrent policy, a row is a whole segment.
    row_count = max(1, minibatch_size // segment_length) if policy.is_recurrent else minibatch_size
    objective = partial(compute_clipped_objective, policy, clip, entropy_bonus)

    def apply_gradient(gradient: Params, params: Params, opt_state: optax.OptState) -> tuple:
        step, opt_state = maximizer.step(gradient, opt_state, params, jnp.zeros(()))
        new_params = optax.apply_updates(params, step)
        return normalization.restore_statistics(policy, new_params, params), opt_state

    run_actor_epoch = partial(minibatches.run_epoch, backend, objective, apply_gradient)

    def update(key: Key, params: Params, state: ActorCriticState, segments: Trajectories) -> tuple:
        value_function = problem.value_function
        if reward_transform is not None:
            segments = segments._replace(reward=reward_transform(segments, state))

        def run_epoch(carry: tuple, key: Key) -> tuple[tuple, dict[str, Any]]:
            actor, critic = carry
            actor_rows, critic_rows = compute_advantages(problem, critic, segments)
            actor_key, critic_key = prng.derive_keys(key, jnp.arange(2), prng.AUXILIARY_COUNTER)
            (actor, scalars), (critic, value_error) = backend.run_minibatch_loops(
                partial(run_actor_epoch, actor_key, actor, actor_rows, row_count),
                partial(value_function.run_epoch, critic_key, critic, critic_rows),
            )
            return (actor, critic), scalars | {"value_error": value_error}

        _, critic_rows = compute_advantages(problem, state.critic, segments)
        initial_critic = value_function.update_statistics(state.critic, critic_rows)
        initial = (params, state.opt_state), initial_critic
        keys = prng.derive_keys(key, jnp.arange(epochs), prng.AUXILIARY_COUNTER)
        ((params, opt_state), critic), scalars = jax.lax.scan(run_epoch, initial, keys)
        last_scalars = {name: values[-1] for name, values in scalars.items()}
        return params, state._replace(critic=critic, opt_state=opt_state), last_scalars

    init_optimizer = maximizer.optimizer.init
    method = create_segment_method(problem, init_optimizer, update, batch_size, segment_length)
    components = {
        "optimizer": declare_optimizer("optimizer", optimizer, shapes),
        **declare_settings(batch_size=batch_size, segment_length=segment_length, epochs=epochs),
        **declare_settings(minibatch_size=minibatch_size, clip=clip, entropy_bonus=entropy_bonus),
        "reward_transform": declare_reward_transform(reward_transform, method, shapes),
    }
    return Algorithm.from_declaration("ppo", Declaration(problem, method, components, ppo))


def compute_clipped_objective(
    policy: Policy, clip: FloatLike, entropy_bonus: FloatLike, params: Params, row: Trajectories
) -> tuple[Array, dict[str, Array]]:
    """Return the objective of `ppo` on one `row` from `compute_advantages`, and its scalars."""

    def compute_term(distribution: Any, step: Trajectories) -> tuple[Array, dict[str, Array]]:
        log_ratio = jnp.minimum(distribution.log_prob(step.action) - step.log_prob, MAX_LOG_RATIO)
        ratio, entropy = jnp.exp(log_ratio), distribution.entropy()
        surrogate = jnp.minimum(
            ratio * step.advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * step.advantage
        )
        scalars = {
            "kl": ratio - 1 - log_ratio,
            "clip_fraction": (jnp.abs(ratio - 1) > clip).astype(float),
            "entropy": entropy,
        }
        return surrogate + entropy_bonus * entropy, scalars

    distributions = policy.compute_distributions(params, row.obs)
    return policy.average_over_steps(compute_term)(distributions, row._replace(obs=None))
