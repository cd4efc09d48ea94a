"""Trust region policy optimisation."""

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.actor_critic.npg import compute_improvement_and_kl, compute_natural_step
from jaxpg.algorithms.actor_critic.segments import (
    ActorCriticState,
    compute_advantages,
    create_segment_method,
    ensure_critic,
)
from jaxpg.algorithms.components.component import declare_settings
from jaxpg.algorithms.driver import Algorithm, Declaration
from jaxpg.core import validation
from jaxpg.core.types import Array, FloatLike, Key, Params
from jaxpg.optimizers.maximizing import MaximizingOptimizer
from jaxpg.optimizers.natural import natural
from jaxpg.problem import Problem
from jaxpg.rollout.trajectories import Trajectories

BACKTRACK_FACTOR = 0.8
MAX_LINE_SEARCH_TRIALS = 10


def trpo(
    problem: Problem,
    max_kl: FloatLike = 0.01,
    batch_size: int = 16,
    segment_length: int = 128,
    *,
    damping: FloatLike = 0.1,
    iterations: int = 10,
) -> Algorithm:
    """Build TRPO (Schulman et al. 2015).

        maximise E[A π / π_old]   subject to   E[KL(π_old ‖ π)] ≤ δ

    A line search shortens the step of `npg` by factors of 0.8, until the objective rises and the
    constraint holds. If ten trials fail, the policy stays unchanged. An update reports `kl`,
    `value_error`, and the accepted fraction of the step as `step_share`.

    Args:
        problem: The objective to maximise. Any baseline but a critic is replaced by `Critic()`.
        max_kl: The bound δ, in nats.
        batch_size: The number N of parallel environments.
        segment_length: The number T of steps that each environment takes for an update.
        damping: Is added to the diagonal of the Fisher matrix, as in `jaxpg.natural`.
        iterations: The iterations of conjugate gradients, as in `jaxpg.natural`.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    problem = ensure_critic(problem)
    validation.validate_positive("max_kl", max_kl)
    optimizer = natural(max_kl, damping, iterations)
    maximizer = MaximizingOptimizer.from_optax("max_kl", optimizer, problem.shapes.params)
    batch_size = validation.validate_int("batch_size", batch_size)
    segment_length = validation.validate_int("segment_length", segment_length)

    def update(key: Key, params: Params, state: ActorCriticState, segments: Trajectories) -> tuple:
        actor_rows, critic_rows = compute_advantages(problem, state.critic, segments)
        step, opt_state = compute_natural_step(problem, maximizer, params, state, actor_rows)
        critic, value_error = problem.value_function.fit(key, state.critic, critic_rows)
        step_share, kl = _search_line(problem, params, step, actor_rows, max_kl)
        scalars = {"value_error": value_error, "kl": kl, "step_share": step_share}
        new_params = optax.tree.add_scale(params, step_share, step)
        return new_params, state._replace(critic=critic, opt_state=opt_state), scalars

    init_optimizer = maximizer.optimizer.init
    method = create_segment_method(problem, init_optimizer, update, batch_size, segment_length)
    components = declare_settings(
        max_kl=max_kl,
        batch_size=batch_size,
        segment_length=segment_length,
        damping=damping,
        iterations=iterations,
    )
    return Algorithm.from_declaration("trpo", Declaration(problem, method, components, trpo))


def _search_line(
    problem: Problem, params: Params, step: Params, rows: Trajectories, max_kl: FloatLike
) -> tuple[Array, Array]:
    """Return the first acceptable fraction of `step` and its KL on `rows`, or zeros if none."""

    def is_searching(carry: tuple) -> Array:
        trial_count, is_accepted, _ = carry
        return (trial_count < MAX_LINE_SEARCH_TRIALS) & ~is_accepted

    def try_step(carry: tuple) -> tuple:
        trial_count, _, _ = carry
        candidate = optax.tree.add_scale(params, BACKTRACK_FACTOR**trial_count, step)
        improvement, kl = compute_improvement_and_kl(problem, params, candidate, rows)
        return trial_count + 1, (improvement > 0) & (kl <= max_kl), kl.astype(float)

    initial = 0, False, jnp.zeros(())
    trial_count, is_accepted, kl = jax.lax.while_loop(is_searching, try_step, initial)
    fraction = BACKTRACK_FACTOR ** (trial_count - 1)
    return jnp.where(is_accepted, fraction, 0), jnp.where(is_accepted, kl, 0)
