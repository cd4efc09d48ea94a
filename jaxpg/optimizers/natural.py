"""The natural gradient step, as an optimiser that any method can take."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpg.core import symbolic, validation
from jaxpg.core.types import Array, FloatLike, ObservationSequence, Params, PyTree
from jaxpg.optimizers.maximizing import FisherProduct
from jaxpg.problem import Problem

# A squared residual below this fraction of the initial one is rounding error, which a further
# iteration of conjugate gradients would magnify.
RESIDUAL_TOLERANCE = 1e-10


@symbolic.declare_factory("natural")
def natural(
    kl: FloatLike | optax.Schedule = 0.01, damping: FloatLike = 0.1, iterations: int = 10
) -> optax.GradientTransformationExtraArgs:
    """Return an optimiser that takes natural gradient steps of a fixed KL divergence.

    For a gradient estimate `v`, the step `Δθ` is along `(F + damping · I)⁻¹ v`, and its length
    satisfies `½ Δθᵀ (F + damping · I) Δθ = kl`. `F` is the policy's Fisher matrix on the
    observations of the update. The linear system is solved by conjugate gradients.

    Args:
        kl: The KL divergence of each step in that quadratic model, in nats, or an optax schedule
            of the update count.
        damping: The non-negative multiple of the identity that is added to `F`.
        iterations: The number of iterations of conjugate gradients.

    Returns:
        An optax optimiser, whose `update` needs the keyword `fisher`: a function from a vector to
        its product with `F`. The episodic methods and `npg` pass it. In a custom method, build it
        from `jaxpg.parts.fisher_product`.

    Raises:
        ValueError: `kl` or `iterations` is not positive, or `damping` is negative.
    """
    if not callable(kl):
        validation.validate_positive("kl", kl)
    validation.validate_float("damping", damping, lambda x: x >= 0, "at least 0")
    iterations = validation.validate_int("iterations", iterations)

    def init(_: Params) -> optax.EmptyState:
        return optax.EmptyState()

    def compute_unit_kl_step(
        gradient: Params, state: Any, params: Params = None, *, fisher: FisherProduct, **_: Any
    ) -> tuple[Params, Any]:
        def multiply_damped(vector: Params) -> Params:
            return optax.tree.add_scale(fisher(vector), damping, vector)

        # The step does not depend on the gradient's norm, whose square may overflow or underflow.
        max_norm = optax.tree.norm(gradient, ord="inf")
        gradient = optax.tree.scale(_divide_or_zero(1.0, max_norm), gradient)
        direction = solve_conjugate_gradients(multiply_damped, gradient, iterations)
        # This equals directionᵀ (F + damping · I) direction after any number of iterations.
        curvature = optax.tree.vdot(direction, gradient)
        return optax.tree.scale(jnp.sqrt(_divide_or_zero(2.0, curvature)), direction), state

    unit_kl_step = optax.GradientTransformationExtraArgs(init, compute_unit_kl_step)  # type: ignore[arg-type]
    step_size = (lambda count: kl(count) ** 0.5) if callable(kl) else kl**0.5
    return optax.chain(unit_kl_step, optax.scale_by_learning_rate(step_size))


@symbolic.declare_function("parts.fisher_product")
def fisher_product(
    problem: Problem, params: Params, obs: PyTree, vector: Params, weights: Array | None = None
) -> Params:
    """Return the product of the policy's Fisher matrix with `vector`.

    The matrix is `F = E[∇log π(a | s) ∇log π(a | s)ᵀ]`. The expectation is exact over the actions
    `a`, and is a weighted mean over the observations `s`.

    Args:
        problem: The problem whose policy defines `π`.
        params: The parameters at which `F` is evaluated.
        obs: A batch of observations, `[B, ...]`.
        vector: A pytree with the structure and shapes of `params`.
        weights: The relative weight of each observation, `[B]`. By default all are equal.

    Returns:
        `F · vector`, with the structure and shapes of `params`.

    Raises:
        ValueError: The policy is recurrent, so that single observations do not determine `π`.
    """
    policy = problem.policy
    if policy.is_recurrent and not isinstance(obs, ObservationSequence):
        raise ValueError("for a policy with memory, the natural step needs npg or trpo")

    # F = JᵀMJ, where J is the network's Jacobian, and M is the Hessian of the KL divergence in the
    # network's outputs. So F · vector is the gradient of outputs · (M J vector), with the second
    # factor held constant.
    def compute_surrogate(params: Params, row: tuple[PyTree, Array]) -> tuple[Array, tuple]:
        row_obs, weight = row
        outputs, tangent = jax.jvp(
            lambda point: policy.compute_distributions(point, row_obs), (params,), (vector,)
        )
        reference, tangent = jax.lax.stop_gradient((outputs, tangent))
        compute_kl = partial(policy.average_over_steps(type(reference).kl), reference)
        _, cotangent = jax.jvp(jax.grad(compute_kl), (reference,), (tangent,))
        inner_products = jax.tree.map(lambda x, y: jnp.sum(x * y), cotangent, outputs)
        return weight * sum(jax.tree.leaves(inner_products)), ()

    if weights is None:
        weights = jnp.ones(len(jax.tree.leaves(obs)[0]))
    rows = obs, weights / weights.mean()
    product, _ = problem.backend.compute_mean_gradient(compute_surrogate, params, rows)
    return product


def solve_conjugate_gradients(multiply: FisherProduct, target: Params, iterations: int) -> Params:
    """Return an approximate solution x of `multiply(x) = target`, starting from zero.

    On a singular matrix the solution stops changing, where `jax.scipy.sparse.linalg.cg` gives NaN.
    """
    add_scale, vdot = optax.tree.add_scale, optax.tree.vdot
    initial_squared_norm = vdot(target, target)

    def run_iteration(_: Array, carry: tuple) -> tuple:
        solution, residual, direction, squared_norm = carry
        product = multiply(direction)
        is_unconverged = squared_norm > RESIDUAL_TOLERANCE * initial_squared_norm
        curvature = vdot(direction, product)
        step_size = jnp.where(is_unconverged, _divide_or_zero(squared_norm, curvature), 0)
        residual = add_scale(residual, -step_size, product)
        next_squared_norm = vdot(residual, residual)
        ratio = _divide_or_zero(next_squared_norm, squared_norm)
        next_direction = add_scale(residual, ratio, direction)
        solution = add_scale(solution, step_size, direction)
        return solution, residual, next_direction, next_squared_norm

    initial_carry = optax.tree.zeros_like(target), target, target, initial_squared_norm
    return jax.lax.fori_loop(0, iterations, run_iteration, initial_carry)[0]


def _divide_or_zero(numerator: FloatLike, denominator: Array) -> Array:
    """Return the quotient, or 0 if `denominator` is zero or negative. NaN propagates."""
    return jnp.where(denominator <= 0, 0, numerator / jnp.where(denominator <= 0, 1, denominator))
