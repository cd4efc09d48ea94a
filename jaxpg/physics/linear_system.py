"""Symmetric positive-definite systems, solved as by `mj_factorM` and `mj_solveM`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.types import Array

MAX_UNROLLED_DOFS = 64  # The size of unrolled code grows with the cube of the number of dofs.


class LinearSystem(NamedTuple):
    """The equation `matrix @ acceleration = force`, in joint space or for each body."""

    matrix: Array  # [nv, nv] in joint space, or [nbody, 6, 6]
    force: Array  # [nv], or [nbody, 6]

    def add(self, system: "LinearSystem") -> "LinearSystem":
        """Return the sum of both matrices and of both forces."""
        return LinearSystem(self.matrix + system.matrix, self.force + system.force)

    def solve(self) -> Array:
        """Return the acceleration `[nv]`. Only the lower triangle of `matrix` is read."""
        if len(self.force) > MAX_UNROLLED_DOFS:
            return _solve_in_loop(self.matrix, self.force)
        return _solve_unrolled(self.matrix, self.force)


def _solve_unrolled(matrix: Array, force: Array) -> Array:
    """Solve by Gaussian elimination from the last dof, so that a tree's matrix has no fill-in."""
    # Column 0 is the force, so row `dof` ends with its diagonal element in column `dof + 1`.
    augmented = jnp.concatenate([force[:, None], matrix], 1)
    # The rows that have been eliminated, and the same rows divided by their diagonal elements.
    eliminated, normalized = augmented[:0], augmented[:0]
    triangular_rows = []
    for dof in reversed(range(len(augmented))):
        width = dof + 2
        eliminated, normalized = eliminated[:, :width], normalized[:, :width]
        # One product subtracts all later rows. By symmetry, their last column holds the factors.
        row = augmented[dof, :width] - normalized[:, -1] @ eliminated
        normalized_row = row * (1 / row[-1])
        triangular_rows.append(normalized_row)
        eliminated = jnp.vstack([eliminated, row])
        normalized = jnp.vstack([normalized, normalized_row])
    solution = force[:0]
    for row in reversed(triangular_rows):  # forward substitution
        solution = jnp.append(solution, row[0] - row[1:-1] @ solution)
    return solution


def _solve_in_loop(matrix: Array, force: Array) -> Array:
    """Solve by Gauss-Jordan elimination. jaxlib's batched Cholesky can hang in concurrent runs."""

    def eliminate_column(dof: Array, augmented: Array) -> Array:
        pivot_row = augmented[dof] / augmented[dof, dof]
        return (augmented - jnp.outer(augmented[:, dof], pivot_row)).at[dof].set(pivot_row)

    symmetric = jnp.tril(matrix) + jnp.tril(matrix, -1).T
    return jax.lax.fori_loop(0, len(force), eliminate_column, jnp.c_[symmetric, force])[:, -1]
