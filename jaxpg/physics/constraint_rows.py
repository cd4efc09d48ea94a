"""The rows of one joint limit or contact, which MuJoCo stores in its `efc_*` arrays.

A row is a soft inequality with the force `efc_D * max(0, efc_aref - efc_J @ acceleration)`. It is
*active* if that force is positive. A limit has one row, and a contact one for each edge of its
friction pyramid. Shapes are in terms of E rows, the D axes of the constraint's frame (`condim`),
and the N coordinates that it acts on: 1 for a joint, 6 for a body, or `nv`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import compute_if
from jaxpg.core.types import Array, FloatLike
from jaxpg.physics import spatial
from jaxpg.physics.geom_pairs import GeomPairs
from jaxpg.physics.linear_system import LinearSystem
from jaxpg.physics.model import Model
from jaxpg.physics.mujoco_api import MINMU, MINVAL
from jaxpg.physics.solver_parameters import SolverParameters

# The edges of the friction pyramid in the contact frame, for a friction coefficient of 1.
PYRAMID_EDGES = (1, 1, 0), (1, -1, 0), (1, 0, 1), (1, 0, -1)
# A pyramid's `efc_D` grows without bound as its friction vanishes, and the mass matrix would be
# lost in the rounding error of their sum. This bounds that error, relative to the body's mass.
MAX_RELATIVE_ROUNDING_ERROR = 2e-4


class FrictionCone(NamedTuple):
    """The directions in which a constraint can exert force."""

    edges: Array  # [E, D], in the constraint's frame
    regularizer_scale: FloatLike  # a factor on each row's `efc_R`, which is 1 / `efc_D`


class ConstraintRows(NamedTuple):
    """The E rows of one constraint. MuJoCo's `efc_J` is `edges @ jacobian`."""

    edges: Array  # [E, D]
    jacobian: Array  # [D, N]
    efc_D: Array  # the constraint mass of every row; 0 if the constraint is outside its margin
    efc_aref: Array  # [E], the reference acceleration

    def find_active_rows(self, acceleration: Array) -> Array:
        """Return a bitmask of the rows that are active at `acceleration` `[N]`."""
        return compute_if(
            self.efc_D > 0, lambda: (self._compute_residual(acceleration) > 0) @ self._bits
        )

    def compute_frame_force(self, acceleration: Array) -> Array:
        """Return the force `[D]` at `acceleration`, in the contact frame: `mj_contactForce`."""
        efc_force = self.efc_D * jnp.maximum(self._compute_residual(acceleration), 0)
        return efc_force @ self.edges

    def compute_force(self, acceleration: Array) -> Array:
        """Return the generalised force `[N]` at `acceleration` `[N]`."""
        return self.compute_frame_force(acceleration) @ self.jacobian

    def make_system(self, active_rows: Array) -> LinearSystem:
        """Return `JᵀDJ` `[N, N]` and `JᵀD aref` `[N]` of the rows in the bitmask `active_rows`."""
        jacobian, edges = self.jacobian, self.edges

        def compute_system() -> LinearSystem:
            row_masses = jnp.where(active_rows & self._bits, self.efc_D, 0)
            frame_matrix = jnp.tensordot(row_masses, edges[:, :, None] * edges[:, None], 1)
            matrix = spatial.mirror_lower_triangle(jacobian.T @ (frame_matrix @ jacobian))
            return LinearSystem(matrix, (row_masses * self.efc_aref) @ edges @ jacobian)

        return compute_if(active_rows != 0, compute_system)

    @property
    def _bits(self) -> np.ndarray:
        """`[E]`: the value of each row's bit in a bitmask."""
        return 1 << np.arange(len(self.efc_aref), dtype=np.int32)

    def _compute_residual(self, acceleration: Array) -> Array:
        """Return `efc_aref - efc_J @ acceleration` `[E]`, the negative of MuJoCo's `Jaref`."""
        return self.efc_aref - self.edges @ (self.jacobian @ acceleration)


def make_rows(
    compute_jacobian: Callable[[], Array],
    cone: FrictionCone,
    depth: Array,
    velocity: Array,
    parameters: SolverParameters,
    invweight: Array,
) -> ConstraintRows:
    """Return the rows of one constraint: `mj_makeImpedance` and `mj_referenceConstraint`.

    Args:
        compute_jacobian: Returns the Jacobian `[D, N]`. A kernel skips it unless `depth` > 0.
        cone: The edges of the constraint.
        depth: The margin minus the distance, in m or rad. Unless it is positive, the rows are 0.
        velocity: `[N]`, of the coordinates that the constraint acts on.
        parameters: The constraint's `solref` and `solimp`.
        invweight: The approximate inverse inertia along the constraint, from `*_invweight0`.
    """

    def compute_fields() -> tuple[Array, Array, Array]:
        jacobian, impedance = compute_jacobian(), parameters.compute_impedance(depth)
        mass_ratio = impedance / ((1 - impedance) * cone.regularizer_scale)
        max_mass_ratio = MAX_RELATIVE_ROUNDING_ERROR / jnp.finfo(depth.dtype).eps
        efc_D = jnp.minimum(mass_ratio, max_mass_ratio) * (1 / jnp.maximum(invweight, MINVAL))
        damping = cone.edges @ (parameters.damping * (jacobian @ velocity))
        return jacobian, efc_D, parameters.stiffness * impedance * depth - damping

    return ConstraintRows(cone.edges, *compute_if(depth > 0, compute_fields))


def make_frictionless_cone() -> FrictionCone:
    """Return the single edge of a joint limit, or of a contact with `condim` 1."""
    return FrictionCone(jnp.ones((1, 1)), 1.0)


def make_contact_cone(model: Model, all_pairs: GeomPairs, pair: GeomPairs) -> FrictionCone:
    """Return the pyramidal cone of `pair`, with the shape that all of `all_pairs` share."""
    if not all_pairs.has_friction.any():
        return make_frictionless_cone()
    friction = jnp.maximum(pair.friction * model.friction_scale, MINMU)
    axis_scales = jnp.where(np.arange(3) == 0, 1, jnp.where(pair.has_friction, friction, 0))
    pyramid_scale = 2 * friction**2 * (1 + friction**2) / model.mj_model.opt.impratio
    edges = np.array(PYRAMID_EDGES, float) * axis_scales
    # Without friction all edges equal the normal, and each has a quarter of its constraint mass.
    return FrictionCone(edges, jnp.where(pair.has_friction, pyramid_scale, len(PYRAMID_EDGES)))
