"""The natural policy gradient."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.actor_critic.segments import (
    ActorCriticState,
    compute_advantages,
    create_segment_method,
    ensure_critic,
)
from jaxpg.algorithms.components.component import declare_settings
from jaxpg.algorithms.components.optimizer import declare_optimizer
from jaxpg.algorithms.driver import Algorithm, Declaration
from jaxpg.core import validation
from jaxpg.core.types import Array, Key, Params
from jaxpg.optimizers.maximizing import MaximizingOptimizer, Optimizer
from jaxpg.optimizers.natural import fisher_product, natural
from jaxpg.problem import Problem
from jaxpg.rollout.trajectories import Trajectories


def npg(
    problem: Problem,
    optimizer: Optimizer | None = None,
    batch_size: int = 16,
    segment_length: int = 128,
) -> Algorithm:
    """Build NPG (Kakade 2001), with steps of a fixed KL divergence (Rajeswaran et al. 2017).

        Δθ ∝ F⁻¹ E[A ∇log π]

    F is the policy's Fisher matrix. The advantage A comes from the problem's critic, and is
    standardised. An update reports `kl` and `value_error`.

    Args:
        problem: The objective to maximise. Any baseline but a critic is replaced by `Critic()`.
        optimizer: The default is `jaxpg.natural()`. Any other optax optimiser gives the plain
            actor-critic method.
        batch_size: The number N of parallel environments.
        segment_length: The number T of steps that each environment takes for an update.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    problem = ensure_critic(problem)
    optimizer = natural() if optimizer is None else optimizer
    maximizer = MaximizingOptimizer.from_optax("optimizer", optimizer, problem.shapes.params)
    batch_size = validation.validate_int("batch_size", batch_size)
    segment_length = validation.validate_int("segment_length", segment_length)

    def update(key: Key, params: Params, state: ActorCriticState, segments: Trajectories) -> tuple:
        actor_rows, critic_rows = compute_advantages(problem, state.critic, segments)
        step, opt_state = compute_natural_step(problem, maximizer, params, state, actor_rows)
        critic, value_error = problem.value_function.fit(key, state.critic, critic_rows)
        new_params = optax.apply_updates(params, step)
        _, kl = compute_improvement_and_kl(problem, params, new_params, actor_rows)
        scalars = {"value_error": value_error, "kl": kl}
        return new_params, state._replace(critic=critic, opt_state=opt_state), scalars

    init_optimizer = maximizer.optimizer.init
    method = create_segment_method(problem, init_optimizer, update, batch_size, segment_length)
    components = {
        "optimizer": declare_optimizer("optimizer", optimizer, problem.shapes.params),
        **declare_settings(batch_size=batch_size, segment_length=segment_length),
    }
    return Algorithm.from_declaration("npg", Declaration(problem, method, components, npg))


def compute_natural_step(
    problem: Problem,
    maximizer: MaximizingOptimizer,
    params: Params,
    state: ActorCriticState,
    rows: Trajectories,
) -> tuple[Params, optax.OptState]:
    """Return Δθ for the surrogate E[A π / π_old] over `rows`, and the optimiser's new state."""
    policy = problem.policy

    def compute_term(distribution: Any, step: Trajectories) -> Array:
        return jnp.exp(distribution.log_prob(step.action) - step.log_prob) * step.advantage

    def compute_surrogate(params: Params, row: Trajectories) -> tuple[Array, tuple]:
        distributions = policy.compute_distributions(params, row.obs)
        return policy.average_over_steps(compute_term)(distributions, row._replace(obs=None)), ()

    gradient, _ = problem.backend.compute_mean_gradient(compute_surrogate, params, rows)
    multiply_by_fisher = partial(fisher_product, problem, params, rows.obs)
    # An optimiser needs a finite loss, so partial returns are used until the first episode ends.
    has_ended = state.env_state.has_ended
    mean_return = state.env_state.last_return.mean(where=has_ended | ~has_ended.any())
    return maximizer.step(gradient, state.opt_state, params, mean_return, multiply_by_fisher)


def compute_improvement_and_kl(
    problem: Problem, old_params: Params, new_params: Params, rows: Trajectories
) -> tuple[Array, Array]:
    """Return the means over `rows` of the surrogate's increase and of KL(π_old ‖ π_new)."""
    policy = problem.policy

    def compare_step(old: Any, new: Any, step: Trajectories) -> tuple[Array, Array]:
        log_ratio = new.log_prob(step.action) - old.log_prob(step.action)
        return jnp.expm1(log_ratio) * step.advantage, old.kl(new)

    def compare_row(row: Trajectories) -> tuple[Array, Array]:
        old, new = (policy.compute_distributions(x, row.obs) for x in (old_params, new_params))
        return policy.average_over_steps(compare_step)(old, new, row._replace(obs=None))

    # `map_steps` takes `[T, N, ...]`, so the rows become one trajectory.
    steps, lengths = jax.tree.map(lambda x: x[:, None], rows), jnp.full(1, len(rows.advantage))
    return jax.tree.map(
        jnp.mean, problem.backend.map_steps(compare_row, old_params, steps, lengths)
    )
