"""The contest's `reuse` method: a gradient from several batches, with importance weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxpg
from jaxpg.core.types import Array, Key, Params
from jaxpg.estimators.critic import CriticState
from jaxpg.optimizers.maximizing import MaximizingOptimizer, Optimizer
from jaxpg.optimizers.natural import fisher_product
from jaxpg.problem import bind_critic


class ReuseState(NamedTuple):
    """The memory of the method, for K batches of N trajectories. Checkpoints store the names."""

    opt_state: optax.OptState
    critic: CriticState
    batches: jaxpg.Batch  # [H, K·N, ...], from the oldest to the newest
    policies: Params  # [K, ...], the parameters that sampled each batch
    empty: Array  # Whether there has been no update yet.


def make_reuse_algorithm(
    problem: jaxpg.Problem, optimizer: Optimizer, batch_size: int, batch_count: int = 4
) -> jaxpg.Algorithm:
    """Return GPOMDP on the last K = `batch_count` batches of `batch_size` trajectories each.

    Step h has the weight wₕ = p_θ(τ₀:ₕ) / meanₖ p_θₖ(τ₀:ₕ) ≤ K, which is the balance heuristic of
    Veach and Guibas. The estimate is biased, since θ and the critic depend on the old batches.
    """
    maximizer = MaximizingOptimizer.from_optax("optimizer", optimizer, problem.shapes.params)

    def init(key: Key, params: Params) -> ReuseState:
        shapes = jax.eval_shape(lambda: problem.sample(key, params, batch_count * batch_size))
        policies = jax.tree.map(lambda leaf: jnp.stack([leaf] * batch_count), params)
        batches, critic = optax.tree.zeros_like(shapes), problem.init_critic(key)
        opt_state = maximizer.optimizer.init(params)
        return ReuseState(opt_state, critic, batches, policies, empty=jnp.bool(True))

    def update(key: Key, params: Params, memory: ReuseState, batch: jaxpg.Batch) -> tuple:
        def push_newest(axis: int, queue: Array, newest: Array) -> Array:
            # The first update fills the queue with copies of the newest element.
            queue = jnp.where(memory.empty, jnp.concatenate([newest] * batch_count, axis), queue)
            _, remainder = jnp.split(queue, [newest.shape[axis]], axis)
            return jnp.concatenate([remainder, newest], axis)

        batches = jax.tree.map(partial(push_newest, 1), memory.batches, batch)
        policies = jax.tree.map(
            lambda queue, leaf: push_newest(0, queue, leaf[None]), memory.policies, params
        )
        mixture = batches._replace(log_prob=compute_mixture_log_probs(problem, policies, batches))
        gradient = problem.gradient(params, mixture, critic=memory.critic)

        rows = bind_critic(problem, memory.critic).batch_estimator.subsample_steps(batch)
        apply_fisher = partial(fisher_product, problem, params, rows.obs, weights=rows.weight)
        updates, opt_state = maximizer.step(
            gradient, memory.opt_state, params, batch.returns.mean(), apply_fisher
        )
        critic, _ = problem.value_function.fit(key, memory.critic, rows)
        memory = ReuseState(opt_state, critic, batches, policies, empty=jnp.bool(False))
        return optax.apply_updates(params, updates), memory, {"gradient": gradient}

    return jaxpg.method(problem, init, update, batch_size, "reuse")


def compute_mixture_log_probs(
    problem: jaxpg.Problem, policies: Params, batch: jaxpg.Batch
) -> Array:
    """Return log q(aₕ | τ₀:ₕ₋₁) as `[H, N]`, for the uniform mixture q of `policies`, `[K, ...]`.

    The mixture draws one policy, and follows it for the entire trajectory.
    """

    def compute_log_probs(params: Params) -> Array:
        def compute_step_log_prob(step: tuple) -> Array:
            return problem.policy.log_prob(params, *step)

        steps = batch.obs, batch.action
        log_probs = problem.backend.map_steps(compute_step_log_prob, params, steps, batch.lengths)
        return jnp.where(batch.alive, log_probs, 0)

    log_probs = jax.lax.map(compute_log_probs, policies)  # [K, H, N]
    # Summing differences from the newest policy preserves precision over a long episode.
    log_ratios = jnp.cumsum(log_probs - log_probs[-1:], axis=1)
    mixture_log_ratio = jax.nn.logsumexp(log_ratios, axis=0) - jnp.log(len(log_probs))
    return log_probs[-1] + jnp.diff(mixture_log_ratio, axis=0, prepend=0.0)
