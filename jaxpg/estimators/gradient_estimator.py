"""The weighted sum over steps behind every gradient and Hessian product.

    g = Σₕ wₕ Sₕ (γʰ rₕ − bₕ) = Σₜ cₜ ∇log π(aₜ|sₜ),   cₜ = Σ_{h≥t} wₕ (γʰ rₕ − bₕ)

wₕ is the importance weight and Sₕ the score of the steps up to h. REINFORCE is the same sum with
all terms γʰ rₕ − bₕ moved to the episode's last step. With a critic the term is γʰ δₕ, and
GPOMDP's cₜ weighs it by λʰ⁻ᵗ.

This module defines the coefficients cₜ. `Backend.sum_weighted_gradients` computes the sum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core.types import Array, FloatLike, Params, Policy, PyTree
from jaxpg.estimators import baselines, peters
from jaxpg.estimators.critic import CriticState, ValueFunction
from jaxpg.estimators.weights import Reweight, compute_log_ratios, weigh_by_ratio
from jaxpg.execution.backend import Backend
from jaxpg.execution.steps import StepLayout, StepNetwork
from jaxpg.execution.trajectory_scan import PerTrajectory
from jaxpg.networks.normalization import zero_statistics_gradient
from jaxpg.rollout.trajectories import Trajectories


class GradientEstimator(NamedTuple):
    """Sums, not means, over episodes that have been sampled already.

    Attributes:
        policy: The policy that is differentiated.
        discount: γ.
        is_reinforce: Whether the estimator is REINFORCE instead of GPOMDP.
        baseline: As `Problem.baseline`. It is ignored if there is a `value_function`.
        horizon: The number of steps that a user's baseline function gets.
        backend: Computes the sums.
        value_function: The critic, if the baseline is one.
        critic_state: Its state.
        group_size: The number of consecutive episodes that share a baseline. It divides N.
    """

    policy: Policy
    discount: FloatLike
    is_reinforce: bool
    baseline: baselines.Baseline
    horizon: int
    backend: Backend
    value_function: ValueFunction | None = None
    critic_state: CriticState | None = None
    group_size: int = 1

    def compute_gradients(
        self,
        episodes: Trajectories,
        points: tuple[Params, ...],
        reweight: Reweight | None = None,
        *,
        origin: PerTrajectory | None = None,
        scale: Array | None = None,
        is_sampled_at_first: bool = False,
    ) -> tuple[tuple[Params, ...], Array]:
        """Return g at each of K `points`, and each episode's final log wₕ at the last, `[N]`.

        Args:
            episodes: Sampled from q, which is their `log_prob` if they have one, and otherwise the
                policy at the first point.
            points: The parameters at which to differentiate.
            reweight: Maps log p(τ₀:ₕ | point) / q(τ₀:ₕ), `[K, ...]`, to log wₕ. None means wₕ = 1.
            origin: Parameters of each episode, from which the `points` are offsets.
            scale: A further factor of the weights, `[T, N]`.
            is_sampled_at_first: Whether `episodes.log_prob` is that of the first point, which may
                save a pass through the network.
        """
        first_log_probs = episodes.log_prob if is_sampled_at_first else None
        if is_sampled_at_first:
            episodes = episodes._replace(log_prob=None)
        log_prob, terms = self._build_log_prob(origin), self._compute_terms(episodes)
        if self._has_peters_baseline:
            self.backend.record_missing_gradient_kernel("Peters' baseline")
            gradients, log_weights = peters.compute_gradients(
                log_prob,
                episodes,
                points,
                terms,
                reweight,
                scale=scale,
                is_reinforce=self.is_reinforce,
                group_size=self.group_size,
            )
            return self._zero_statistics(gradients), log_weights

        terms = terms if scale is None else terms * scale
        # w and S stay constant after an episode's end, so its last step takes all later terms.
        is_last_or_later = jnp.arange(len(terms))[:, None] >= episodes.lengths[None] - 1
        last_terms = jnp.where(is_last_or_later | self.is_reinforce, terms, 0).sum(0)
        has_trace_decay = self.value_function is not None and not self.is_reinforce
        decay = self.value_function.critic.gae_lambda if has_trace_decay else None  # type: ignore[union-attr]

        def compute_coefficients(layout: StepLayout, log_probs: Array) -> tuple:
            earlier_terms = 0 if self.is_reinforce else layout.take(terms)
            step_terms = jnp.where(layout.is_last, layout.broadcast(last_terms), earlier_terms)
            step_terms = jnp.broadcast_to(step_terms, log_probs.shape)
            if reweight is None:
                return layout.cumsum(step_terms, reverse=True, decay=decay), None
            log_weights = reweight(_sum_log_ratios(layout, log_probs, episodes))
            # A term of 0 stays 0 even if its weight overflows.
            weighted_terms = jnp.where(step_terms == 0, 0, step_terms * jnp.exp(log_weights))
            return layout.cumsum(weighted_terms, reverse=True, decay=decay), log_weights[-1]

        steps = episodes.obs, episodes.action
        gradients, log_weights = self.backend.sum_weighted_gradients(
            log_prob, points, steps, episodes.lengths, compute_coefficients, first_log_probs
        )
        return self._zero_statistics(gradients), log_weights

    def compute_gradient_from_advantages(
        self, episodes: Trajectories, params: Params, advantages: Array
    ) -> Params:
        """Return Σₜ wₜ Aₜ ∇log π(aₜ|sₜ), for the `advantages` A, `[T, N]`."""

        def compute_coefficients(layout: StepLayout, log_probs: Array) -> tuple:
            weights = jnp.exp(_sum_log_ratios(layout, log_probs, episodes))
            return layout.take(advantages)[None] * weights, None

        steps = episodes.obs, episodes.action
        gradients, _ = self.backend.sum_weighted_gradients(
            self._build_log_prob(), (params,), steps, episodes.lengths, compute_coefficients
        )
        return self._zero_statistics(gradients)[0]

    def compute_hvp(
        self, episodes: Trajectories, params: Params | PerTrajectory, direction: Params
    ) -> Params:
        """Return the derivative of g at `params` along `direction`: forward mode over reverse."""
        origin = params if isinstance(params, PerTrajectory) else None
        point = params if origin is None else optax.tree.zeros_like(direction)

        def compute_gradient(point: Params) -> Params:
            gradients, _ = self.compute_gradients(episodes, (point,), weigh_by_ratio, origin=origin)
            return gradients[0]

        return jax.jvp(compute_gradient, (point,), (direction,))[1]

    def compute_log_weights(
        self, episodes: Trajectories, target_params: Params, sampling_params: Params
    ) -> Array:
        """Return log wₕ of `target_params` as `[T, N]`. It is constant after an episode's end."""
        target_log_probs, sampling_log_probs = self.backend.evaluate_network(
            self._build_log_prob(),
            (target_params, sampling_params),
            (episodes.obs, episodes.action),
            episodes.lengths,
        )
        log_ratios = target_log_probs - sampling_log_probs
        if self.is_reinforce:
            return jnp.broadcast_to(log_ratios.sum(0), log_ratios.shape)
        return jnp.cumsum(log_ratios, 0)

    @property
    def _has_peters_baseline(self) -> bool:
        return isinstance(self.baseline, str) and self.baseline == "peters"

    def _build_log_prob(self, origin: PerTrajectory | None = None) -> StepNetwork:
        """Return log π of an `(obs, action)`, whose parameters are offsets from any `origin`."""
        policy = self.policy.with_differentiable_statistics()

        def apply(point: Params, trajectory: Array | None, step: PyTree, memory: PyTree) -> tuple:
            if origin is not None:
                assert trajectory is not None
                point = optax.tree.add(origin.get_params(trajectory), point)
            obs, action = step
            distribution, memory = policy.step(point, memory, obs)
            return distribution.log_prob(action), memory

        return StepNetwork(apply, policy.memory, reads_trajectory=origin is not None)

    def _zero_statistics(self, gradients: tuple[Params, ...]) -> tuple[Params, ...]:
        """Zero the gradient of a policy's statistics.

        This comes last, so that a Hessian product along a change of the statistics includes it.
        """
        return tuple(zero_statistics_gradient(self.policy, gradient) for gradient in gradients)

    def _compute_terms(self, episodes: Trajectories) -> Array:
        """Return γʰ rₕ − bₕ as `[T, N]`: with a critic γʰ δₕ, and for Peters' baseline γʰ rₕ."""
        if self.value_function is None:
            baseline = None if self._has_peters_baseline else self.baseline
            return baselines.subtract_baseline(
                self.backend, episodes, self.discount, baseline, self.group_size, self.horizon
            )
        if self.critic_state is None:
            raise ValueError(
                "this problem's baseline is a critic, so pass its state as critic=: keep "
                "problem.init_critic(key) in your memory, and update it with problem.fit_critic"
            )
        td_errors, _ = self.value_function.compute_td_errors(self.critic_state, episodes)
        factors = baselines.compute_discount_factors(self.backend, self.discount, len(td_errors))
        return factors * td_errors


def _sum_log_ratios(layout: StepLayout, log_probs: Array, episodes: Trajectories) -> Array:
    """Return log p(τ₀:ₕ) / q(τ₀:ₕ) at each step h of `layout`, for K policies' `log_probs`."""
    return layout.cumsum(compute_log_ratios(log_probs, layout.take(episodes.log_prob)))
