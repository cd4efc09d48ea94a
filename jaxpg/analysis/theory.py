"""The constants and guarantees of Xu, Gao and Gu (2019), for SVRPG as in their Algorithm 1.

The paper gives C_ω in two forms. Theorem 5.5, Lemma 6.1 and that lemma's proof have
H(2HG² + M)(W + 1), and the line after (6.6) has (2G² + M)(W + 1). jaxpg uses the first, which is
the one proved. Equation (6.7) also has L² where (6.5) and (6.8) have L_g². jaxpg follows the
theorem.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxpg.core import validation
from jaxpg.core.types import Array, Params
from jaxpg.envs.chain import ChainModel
from jaxpg.networks.distributions import Categorical
from jaxpg.problem import Problem

__all__ = ["Constants", "Prescription", "chain_constants", "gradient_variance", "weight_variance"]


class Prescription(NamedTuple):
    """SVRPG settings that guarantee E‖∇J(θ_out)‖² ≤ ε, as `Constants.prescribe` returns them.

    Attributes:
        step_size: The step size η of plain gradient ascent.
        batch_size: N, the trajectories of the gradient at an epoch's anchor.
        inner_batch_size: B, the trajectories of each inner update.
        epoch_length: m, the inner updates of each epoch.
        epochs: S, the number of epochs.
    """

    step_size: float
    batch_size: int
    inner_batch_size: int
    epoch_length: int
    epochs: int

    @property
    def trajectories(self) -> int:
        """The total budget in trajectories, S(N + mB)."""
        return self.epochs * (self.batch_size + self.epoch_length * self.inner_batch_size)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords for `svrpg(problem, **prescription.settings)`."""
        return {
            "optimizer": optax.sgd(self.step_size),
            "batch_size": self.batch_size,
            "inner_batch_size": self.inner_batch_size,
            "epoch_length": self.epoch_length,
            "snapshot_step": False,
        }


@dataclass(frozen=True)
class Constants:
    """The constants in the paper's assumptions, and the quantities that follow from them.

    Attributes:
        G: The bound on the score, ‖∇log π‖ ≤ G.
        M: The bound on its Jacobian, ‖∇²log π‖ ≤ M.
        R: The bound on the rewards, which lie in [0, R].
        sigma: The bound σ² on the variance of one trajectory's gradient, as σ.
        W: The bound on the variance of the importance weights.
        horizon: H, the maximum number of steps in a trajectory.
        discount: γ, in [0, 1).
        baseline: The constant baseline b.
    """

    G: float
    M: float
    R: float
    sigma: float
    W: float
    horizon: int
    discount: float
    baseline: float = 0.0

    def __post_init__(self) -> None:
        validation.validate_float(
            "discount", self.discount, lambda x: 0 <= x < 1, "in [0, 1) for the theory"
        )
        validation.validate_int("horizon", self.horizon)
        for name in ("G", "R"):
            validation.validate_positive(name, getattr(self, name))
        for name in ("M", "sigma", "W"):
            validation.validate_float(name, getattr(self, name), lambda x: x >= 0, "at least 0")

    @property
    def L(self) -> float:
        """The smoothness constant of J, HR(M + HG²)/(1 − γ), from Proposition 5.2."""
        return self.horizon * self.R * (self.M + self.horizon * self.G**2) / (1 - self.discount)

    @property
    def L_g(self) -> float:
        """The estimator's Lipschitz constant, HM(R + |b|)/(1 − γ), from Proposition 5.2."""
        return self.C_g * self.M / self.G

    @property
    def C_g(self) -> float:
        """The bound on the estimator's norm, HG(R + |b|)/(1 − γ), from Proposition 5.2."""
        return self.horizon * self.G * (self.R + abs(self.baseline)) / (1 - self.discount)

    @property
    def C_omega(self) -> float:
        """C_ω = H(2HG² + M)(W + 1), for which Lemma 6.1 gives Var(ω) ≤ C_ω ‖θ − θ̃‖²."""
        return self.horizon * (2 * self.horizon * self.G**2 + self.M) * (self.W + 1)

    @property
    def min_ratio(self) -> float:
        """c = 3(C_ω C_g² + L_g²)/(2L²), the minimum of B/m² that Theorem 5.5 allows."""
        return 3 * (self.C_omega * self.C_g**2 + self.L_g**2) / (2 * self.L**2)

    def condition(self, step_size: float, inner_batch_size: int, epoch_length: int) -> bool:
        """Return whether Theorem 5.5 applies: η ≤ 1/(4L) and B/m² ≥ c.

        Args:
            step_size: η.
            inner_batch_size: B, in trajectories.
            epoch_length: m, in inner updates.
        """
        min_inner_batch_size = self.min_ratio * epoch_length**2
        return step_size <= 1 / (4 * self.L) and inner_batch_size >= min_inner_batch_size

    def bound(self, gap: float, step_size: float, batch_size: int, updates: int) -> float:
        """Return the bound of Theorem 5.5 on E‖∇J(θ_out)‖², which is 8·gap/(ηSm) + 6σ²/N.

        Args:
            gap: J(θ*) − J(θ₀), the initial distance from the optimal objective.
            step_size: η.
            batch_size: N, in trajectories.
            updates: Sm, the total number of inner updates.
        """
        return 8 * gap / (step_size * updates) + 6 * self.sigma**2 / batch_size

    def prescribe(self, epsilon: float, gap: float | None = None) -> Prescription:
        """Return the settings of Corollary 5.7, which make each term of the bound at most ε/2.

        The corollary's m = √B omits the constant c. Here B = max(N^⅔, c) and m = ⌊√(B/c)⌋.

        Args:
            epsilon: The target ε for E‖∇J(θ_out)‖².
            gap: J(θ*) − J(θ₀). The default is the maximum possible J.
        """
        validation.validate_positive("epsilon", epsilon)
        if gap is None:
            gap = self.R * (1 - self.discount**self.horizon) / (1 - self.discount)
        step_size = 1 / (4 * self.L)
        batch_size = max(1, math.ceil(12 * self.sigma**2 / epsilon))
        inner_batch_size = math.ceil(max(batch_size ** (2 / 3), self.min_ratio))
        epoch_length = math.floor(math.sqrt(inner_batch_size / self.min_ratio))
        epoch_count = max(1, math.ceil(16 * gap / (step_size * epoch_length * epsilon)))
        return Prescription(step_size, batch_size, inner_batch_size, epoch_length, epoch_count)


def chain_constants(
    problem: Problem, iterates: Sequence[Params], anchors: Sequence[Params] | None = None
) -> Constants:
    """Return the constants of Chain-exact, for a linear softmax policy and GPOMDP with b = 0.

    G, M and R hold for all parameters. σ² and W are the maxima of the exact variances at the
    given parameters.

    Args:
        problem: A problem on Chain-exact, with the policy `policies.mlp(env, hidden=())`.
        iterates: The policy parameters at which σ² and W are evaluated.
        anchors: For each iterate, the target of its importance weights. The default is the
            previous iterate.

    Raises:
        ValueError: If the environment is not Chain-exact, a reward is negative, or the policy is
            not linear.
    """
    chain = _get_chain(problem)
    rewards = chain.left_reward, chain.right_reward
    if min(rewards) < 0:
        raise ValueError(f"the theory needs rewards in [0, R], but this chain has {rewards}")
    # For two actions and s = ∇(logit₁ − logit₀), ∇log π = ±(1 − π)·s and ∇²log π = −π(1 − π)·s·sᵀ.
    max_slope = _compute_max_logit_slope(problem, iterates[0])

    if anchors is None:
        anchors = [iterates[0], *iterates[:-1]]
    stacked_iterates, stacked_anchors = _stack_trees(iterates), _stack_trees(anchors)
    gradient_variances = jax.vmap(partial(gradient_variance, problem))(stacked_iterates)
    weight_variances = jax.vmap(partial(weight_variance, problem))(
        stacked_iterates, stacked_anchors
    )
    return Constants(
        G=max_slope,
        M=max_slope**2 / 4,
        R=float(max(rewards)),
        sigma=float(gradient_variances.max() ** 0.5),
        W=max(float(weight_variances.max()), 0.0),
        horizon=problem.env.horizon,
        discount=float(problem.discount),
    )


def _compute_max_logit_slope(problem: Problem, params: Params) -> float:
    """Return the maximum of ‖∇(logit₁ − logit₀)‖ over the states, or raise if it varies with θ."""
    flat_params, unravel = ravel_pytree(params)

    def compute_logit_difference(flat_params: Array, obs: Array) -> Array:
        distribution: Categorical = problem.policy.distribution(unravel(flat_params), obs)
        return distribution.logits[1] - distribution.logits[0]

    compute_slopes = jax.vmap(jax.grad(compute_logit_difference), (None, 0))
    observations = jnp.eye(_get_chain(problem).state_count)
    slopes = compute_slopes(flat_params, observations)
    perturbed_params = flat_params + jnp.cos(jnp.arange(flat_params.size))
    if not jnp.allclose(slopes, compute_slopes(perturbed_params, observations)):
        raise ValueError("G and M are known for linear policies only: use mlp(env, hidden=())")
    return float(jnp.linalg.norm(slopes, axis=1).max())


class _Moments(NamedTuple):
    """Moments of the return Q and the GPOMDP gradient g from a step on, for P parameters.

    The leading axes are `[states]`, or `[states, actions]` when conditioned on the action.
    """

    q: Array  # E[Q], [..., 1]
    q_squared: Array  # E[Q²], [..., 1]
    g: Array  # E[g], [..., P]
    q_times_g: Array  # E[Qg], [..., P]
    g_squared: Array  # E‖g‖², [..., 1]


def gradient_variance(problem: Problem, params: Params) -> Array:
    """Return the exact variance of one trajectory's GPOMDP gradient, without a baseline.

    Args:
        problem: A problem on Chain-exact.
        params: The policy parameters.

    Returns:
        The scalar E‖g − E[g]‖², computed by dynamic programming over the horizon.

    Raises:
        ValueError: If the environment is not Chain-exact.
    """
    chain, discount = _get_chain(problem), problem.discount
    transitions, rewards = chain.compute_tables()
    rewards = rewards[..., None]
    flat_params, unravel = ravel_pytree(params)
    action_probs = jnp.exp(chain.compute_log_probs(problem.policy, params))[..., None]
    score = jax.jacobian(lambda flat: chain.compute_log_probs(problem.policy, unravel(flat)))(
        flat_params
    )

    def prepend_step(successor: _Moments, _: None) -> tuple[_Moments, None]:
        """Apply Q = r + γQ′ and g = score·Q + γg′ to the moments of Q′ and g′."""
        future = _Moments(*(jnp.dot(transitions, x, precision="highest") for x in successor))
        q = rewards + discount * future.q
        q_squared = rewards**2 + 2 * rewards * discount * future.q + discount**2 * future.q_squared
        q_times_future_g = rewards * discount * future.g + discount**2 * future.q_times_g
        score_terms = jnp.sum(score * (score * q_squared + 2 * q_times_future_g), -1, keepdims=True)
        by_action = _Moments(
            q=q,
            q_squared=q_squared,
            g=score * q + discount * future.g,
            q_times_g=score * q_squared + q_times_future_g,
            g_squared=score_terms + discount**2 * future.g_squared,
        )
        return _Moments(*(jnp.sum(action_probs * x, axis=1) for x in by_action)), None

    scalars, vectors = (
        jnp.zeros((chain.state_count, 1)),
        jnp.zeros((chain.state_count, flat_params.size)),
    )
    terminal = _Moments(scalars, scalars, vectors, vectors, scalars)
    moments, _ = jax.lax.scan(prepend_step, terminal, length=problem.env.horizon)
    return moments.g_squared[0, 0] - jnp.sum(moments.g[0] ** 2)  # Episodes start in state 0.


def weight_variance(problem: Problem, params: Params, anchor: Params) -> Array:
    """Return the exact variance of the importance weight p(τ | anchor) / p(τ | params).

    Args:
        problem: A problem on Chain-exact.
        params: The parameters of the policy that samples the trajectory τ.
        anchor: The parameters of the target policy.

    Returns:
        A scalar, computed by dynamic programming over the horizon.

    Raises:
        ValueError: If the environment is not Chain-exact.
    """
    chain = _get_chain(problem)
    transitions, _ = chain.compute_tables()
    log_probs = chain.compute_log_probs(problem.policy, params)
    anchor_log_probs = chain.compute_log_probs(problem.policy, anchor)
    step_variance = jnp.sum(jnp.exp(log_probs) * jnp.expm1(anchor_log_probs - log_probs) ** 2, 1)
    squared_weight_mass = jnp.exp(2 * anchor_log_probs - log_probs)  # π(a | s) · w(a | s)²

    def prepend_step(variance: Array, _: None) -> tuple[Array, None]:
        future_variance = jnp.dot(transitions, variance, precision="highest")
        return step_variance + jnp.sum(squared_weight_mass * future_variance, axis=1), None

    variance, _ = jax.lax.scan(
        prepend_step, jnp.zeros(chain.state_count), length=problem.env.horizon
    )
    return variance[0]  # Episodes start in state 0.


def _stack_trees(trees: Sequence[Params]) -> Params:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _get_chain(problem: Problem) -> ChainModel:
    if not isinstance(problem.env.model, ChainModel):
        raise ValueError(f"problem.env must be Chain-exact, not {problem.env.name}")
    return problem.env.model
