"""Vector, quaternion and spatial algebra, with the names of MJX's `math` module.

A quaternion is `[w, x, y, z]`. A spatial vector is `[angular, linear]`, in the world's axes.
A parameter of type `Any` takes a NumPy constant too, and the result is then a constant.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array

# Added under the square root, so that a norm of 0 has a derivative and an inverse.
SQUARED_NORM_EPSILON = 1e-30
ROUNDING_TOLERANCE = 1e-14


def skew(vector: Any) -> Any:
    """Return the `[3, 3]` matrix for which `skew(vector) @ x == cross(vector, x)`."""
    levi_civita = np.cross(np.eye(3)[:, None], np.eye(3))
    return levi_civita.transpose(2, 1, 0) @ vector


def norm(vector: Array) -> Array:
    """Return the Euclidean norm of `vector`, which is at least 1e-15."""
    return jnp.sqrt(vector @ vector + SQUARED_NORM_EPSILON)


def normalize(vector: Array) -> Array:
    """Return `vector` divided by its norm."""
    return vector * (1 / norm(vector))


def quat_to_mat(quat: Any) -> Any:
    """Return the `[3, 3]` rotation matrix of the unit quaternion `quat`."""
    cross_matrix = skew(quat[1:])
    return np.eye(3) + 2 * (quat[0] * cross_matrix + cross_matrix @ cross_matrix)


def quat_mul(u: Array, v: Array) -> Array:
    """Return the quaternion that rotates by `v`, and then by `u`."""
    scalar = (u[0] * v[0] - u[1:] @ v[1:])[None]
    vector = u[0] * v[1:] + v[0] * u[1:] + skew(u[1:]) @ v[1:]
    return jnp.concatenate([scalar, vector])


def make_point_jacobian(point: Array) -> Array:
    """Return the `[3, 6]` map from a spatial motion to the linear motion of `point`."""
    return jnp.concatenate([-skew(point), np.eye(3)], 1)


def motion_cross(velocity: Array, motion: Array) -> Array:
    """Return the time derivative of a spatial `motion` that is fixed in a body with `velocity`."""
    angular, linear = skew(velocity[:3]), skew(velocity[3:])
    return jnp.concatenate([angular @ motion[:3], angular @ motion[3:] + linear @ motion[:3]])


def motion_cross_force(velocity: Array, force: Array) -> Array:
    """Return the time derivative of a `force` or momentum fixed in a body with `velocity`."""
    angular, linear = skew(velocity[:3]), skew(velocity[3:])
    return jnp.concatenate([angular @ force[:3] + linear @ force[3:], angular @ force[3:]])


def mirror_lower_triangle(matrix: Array) -> Array:
    """Return the symmetric matrix with the lower triangle of `matrix`.

    The upper triangle of `matrix` becomes dead code, so a kernel does not compute it.
    """
    return jnp.where(np.tri(len(matrix), dtype=bool), matrix, matrix.T)


def snap_to_integers(constants: np.ndarray) -> np.ndarray:
    """Round the `constants` that differ from an integer only by float64 rounding error.

    That error hides the zeros and ones of right angles, which the compiler would fold.
    """
    integers = np.round(constants)
    return np.where(np.abs(constants - integers) < ROUNDING_TOLERANCE, integers, constants)


def make_constant_rotations(quats: np.ndarray) -> np.ndarray:
    """Return the `[N, 3, 3]` matrices of the constant `quats` `[N, 4]`, with exact zeros."""
    return snap_to_integers(np.reshape([quat_to_mat(quat) for quat in quats], (-1, 3, 3)))
