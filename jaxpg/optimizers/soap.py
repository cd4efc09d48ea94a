"""SOAP (Vyas et al. 2024): Adam in the eigenbases of each weight matrix's gradient covariances."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core import symbolic, validation
from jaxpg.core.resources import limit_lapack_threads
from jaxpg.core.types import Array, FloatLike, Params, PyTree
from jaxpg.execution import control_flow

MAX_ROTATED_SIZE = 256  # A longer axis is not rotated, since an eigendecomposition costs O(n³).
EPSILON = 1e-8


class Preconditioner(NamedTuple):
    """The rotation of one axis, of size n, of a weight matrix with the gradient G.

    Attributes:
        covariance: The running mean of G Gᵀ for the rows, or of Gᵀ G for the columns, `[n, n]`.
        basis: Its eigenvectors at the last refresh, as columns, `[n, n]`.
        inverse: The transpose of `basis`. It is stored because XLA multiplies by a transposed
            matrix six times more slowly.
    """

    covariance: Array
    basis: Array
    inverse: Array


class AdamMoments(NamedTuple):
    """Adam's moments of one parameter array, in the rotated coordinates.

    Attributes:
        first: The running mean of the rotated gradient.
        second: The running mean of its square.
        rows: The rotation of axis 0, or None if it is not rotated.
        columns: The rotation of axis 1, or None if it is not rotated.
    """

    first: Array
    second: Array
    rows: Preconditioner | None
    columns: Preconditioner | None


class SoapState(NamedTuple):
    """The state of SOAP.

    Attributes:
        count: The number of steps so far.
        moments: The parameters' tree, with `AdamMoments` for each leaf.
    """

    count: Array  # type: ignore[assignment]
    moments: PyTree


@symbolic.declare_factory("soap")
def soap(
    learning_rate: FloatLike | optax.Schedule,
    b1: FloatLike = 0.9,
    b2: FloatLike = 0.99,
    period: int = 40,
    weight_decay: FloatLike | None = None,
) -> optax.GradientTransformation:
    """Return the SOAP optimiser of Vyas et al. (2024).

    A matrix with the gradient `G` steps by `Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ`, where `Q_L` and `Q_R` are
    the eigenvectors of the running means of `G Gᵀ` and `Gᵀ G`. An axis longer than 256 is not
    rotated, and arrays that are not matrices step by Adam.

    Unlike in the paper, the eigenvectors are exact, and the second moment is transformed into each
    new basis as if its coordinates were uncorrelated.

    Args:
        learning_rate: The step size, or an optax schedule of the update count.
        b1: The decay rate of the first moment, in `[0, 1)`.
        b2: The decay rate of the second moment and of the two covariances, in `[0, 1)`.
        period: The number of steps between eigendecompositions. The first follows the first step.
        weight_decay: The decoupled weight decay of AdamW, which is applied only to matrices.

    Returns:
        An optax optimiser. Like any other, it minimises.

    Raises:
        ValueError: `b1` or `b2` is outside `[0, 1)`, or `period` is not positive.
    """
    for name, decay in (("b1", b1), ("b2", b2)):
        validation.validate_float(
            name, decay, lambda x: (x >= 0) & (x < 1), "at least 0 and below 1"
        )
    period = validation.validate_int("period", period)

    def init(params: Params) -> SoapState:
        return SoapState(jnp.int32(0), jax.tree.map(_init_moments, params))

    def update(gradient: Params, state: SoapState, _: Params = None) -> tuple[Params, SoapState]:
        count, is_refresh_due = optax.safe_increment(state.count), state.count % period == 0
        # Without the barrier, XLA would compute these powers again for each element.
        bias_corrections = jax.lax.optimization_barrier((1 / (1 - b1**count), 1 / (1 - b2**count)))

        def refresh_if_due(moments: PyTree) -> PyTree:
            refreshed = jax.tree.map(_refresh_bases, moments, is_leaf=_is_moments)
            return control_flow.select_tree(is_refresh_due, refreshed, moments)

        moments = jax.tree.map(partial(_accumulate_moments, b1, b2), gradient, state.moments)
        compute_direction = partial(_compute_direction, *bias_corrections)
        directions = jax.tree.map(compute_direction, moments, is_leaf=_is_moments)
        is_any_due = control_flow.any_across_batch(is_refresh_due)
        moments = jax.lax.cond(is_any_due, refresh_if_due, lambda moments: moments, moments)
        return directions, SoapState(count, moments)

    transformations = [optax.GradientTransformation(init, update)]  # type: ignore[arg-type]
    if weight_decay is not None:
        transformations.append(optax.add_decayed_weights(weight_decay, _mask_matrices))
    return optax.chain(*transformations, optax.scale_by_learning_rate(learning_rate))


def _is_moments(node: PyTree) -> bool:
    return isinstance(node, AdamMoments)


def _mask_matrices(params: Params) -> PyTree:
    return jax.tree.map(lambda array: jnp.ndim(array) == 2, params)


def _init_moments(array: Array) -> AdamMoments:
    def init_preconditioner(axis: int) -> Preconditioner | None:
        if not (jnp.ndim(array) == 2 and 1 < array.shape[axis] <= MAX_ROTATED_SIZE):
            return None
        identity = jnp.eye(array.shape[axis], dtype=array.dtype)
        return Preconditioner(0 * identity, identity, identity)

    first, second = jnp.zeros_like(array), jnp.zeros_like(array)
    return AdamMoments(first, second, init_preconditioner(0), init_preconditioner(1))


def _accumulate_moments(
    b1: FloatLike, b2: FloatLike, gradient: Array, moments: AdamMoments
) -> AdamMoments:
    """Add one array's `gradient` to its running moments and covariances."""

    def update_mean(decay: FloatLike, mean: Array, value: Array) -> Array:
        return (decay * mean + (1 - decay) * value).astype(mean.dtype)

    rows, columns = moments.rows, moments.columns
    transposed = jax.lax.optimization_barrier(gradient.T)
    rotated = _multiply_sides(rows and rows.inverse, gradient, columns and columns.basis)
    first, second = (
        update_mean(b1, moments.first, rotated),
        update_mean(b2, moments.second, rotated**2),
    )
    if rows:
        rows = rows._replace(covariance=update_mean(b2, rows.covariance, gradient @ transposed))
    if columns:
        covariance = update_mean(b2, columns.covariance, transposed @ gradient)
        columns = columns._replace(covariance=covariance)
    return AdamMoments(first, second, rows, columns)


def _compute_direction(
    first_correction: Array, second_correction: Array, moments: AdamMoments
) -> Array:
    """Return Adam's direction with these bias corrections, in the parameters' coordinates."""
    first, second, rows, columns = moments
    rotated = first_correction * first / (jnp.sqrt(second_correction * second) + EPSILON)
    left, right = rows and rows.basis, columns and columns.inverse
    return _multiply_sides(left, rotated.astype(first.dtype), right)


def _refresh_bases(moments: AdamMoments) -> AdamMoments:
    """Recompute both eigenbases, and transform the moments into the new coordinates."""
    rows, row_change = _refresh_basis(moments.rows)
    columns, right = _refresh_basis(moments.columns)
    left = None if row_change is None else row_change.T
    squared_left, squared_right = jax.tree.map(jnp.square, (left, right))
    first = _multiply_sides(left, moments.first, right)
    second = _multiply_sides(squared_left, moments.second, squared_right)
    return AdamMoments(first, second, rows, columns)


def _refresh_basis(old: Preconditioner | None) -> tuple[Preconditioner | None, Array | None]:
    """Return `old` with the current eigenvectors, and the change-of-basis matrix."""
    if old is None:
        return None, None
    limit_lapack_threads()
    covariance = old.covariance.astype(jnp.result_type(old.covariance, jnp.float32))
    basis = jnp.linalg.eigh(covariance).eigenvectors.astype(old.basis.dtype)
    return Preconditioner(old.covariance, basis, basis.T), old.inverse @ basis


def _multiply_sides(left: Array | None, matrix: Array, right: Array | None) -> Array:
    """Return `left @ matrix @ right`, where None is the identity."""
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right
