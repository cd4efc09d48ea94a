"""All joint limits and contacts of a model at one state: `mj_makeConstraint`.

MuJoCo stacks all rows into one Jacobian on `qacc`. Here each kind of constraint acts on the fewest
coordinates: a limit on its joint, a contact with a plane on its body, and only a contact between
capsules on all of `qacc`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import map_sparse
from jaxpg.core.types import Array
from jaxpg.physics import collision_driver, spatial
from jaxpg.physics.collision_driver import CapsuleContact, ContactCandidates
from jaxpg.physics.collision_primitive import Contact
from jaxpg.physics.constraint_rows import (
    ConstraintRows,
    make_contact_cone,
    make_frictionless_cone,
    make_rows,
)
from jaxpg.physics.geom_pairs import GeomPairs
from jaxpg.physics.kinematics import BodyPoses, compute_body_accelerations
from jaxpg.physics.model import Model
from jaxpg.physics.solver_parameters import SolverParameters


class Constraints(NamedTuple):
    """The result of `make_constraint`."""

    model: Model
    poses: BodyPoses
    qvel: Array  # [nv]
    limit_rows: ConstraintRows  # with a leading axis over `model.joint_limits`
    plane_rows: ConstraintRows  # with a leading axis over `model.plane_pairs`
    candidates: ContactCandidates | None  # None if the model has no `capsule_pairs`

    @property
    def dof_limit_mask(self) -> np.ndarray:
        """`[nv, nlimit]`: 1 where the limit acts on the dof."""
        return np.eye(self.model.mj_model.nv)[:, self.model.joint_limits.dofadr]

    @property
    def body_plane_mask(self) -> np.ndarray:
        """`[nbody, nplane]`: 1 where the contact with a plane acts on the body."""
        m = self.model.mj_model
        return np.eye(m.nbody)[:, m.geom_bodyid[self.model.plane_pairs.geom2]]

    def gather_accelerations(self, qacc: Array) -> tuple[Array, Array]:
        """Return the accelerations of `limit_rows` `[nlimit, 1]` and `plane_rows` `[nplane, 6]`."""
        body_accelerations = compute_body_accelerations(self.model, self.poses, qacc)
        return (qacc @ self.dof_limit_mask)[:, None], self.body_plane_mask.T @ body_accelerations

    def make_capsule_rows(self, contact: CapsuleContact) -> ConstraintRows:
        """Return the rows of `contact`, which act on `qacc`."""
        model, m, cdof = self.model, self.model.mj_model, self.poses.cdof
        pairs, pair = model.capsule_pairs, contact.pair
        cone = make_contact_cone(model, pairs, pair)
        origin_shifts = jnp.cross(self.poses.origin_offset[m.dof_bodyid], cdof[:, :3])
        common_origin_cdof = jnp.concatenate([cdof[:, :3], cdof[:, 3:] + origin_shifts], 1)

        def compute_jacobian() -> Array:
            # A dof that moves both bodies or neither, in every pair, has a constant zero column.
            masks1, masks2 = model.body_dof_mask[m.geom_bodyid[[pairs.geom1, pairs.geom2]]]
            is_relevant = (masks1 != masks2).any(0)
            signs = _make_dof_mask(model, contact.body2) - _make_dof_mask(model, contact.body1)
            signs = jnp.where(is_relevant, signs, 0)
            return contact.geometry.jacobian[: cone.edges.shape[1]] @ common_origin_cdof.T * signs

        body_invweights = jnp.asarray(model.body_invweight0)
        depth = pair.margin - contact.geometry.dist
        invweight = body_invweights[contact.body1] + body_invweights[contact.body2]
        return make_rows(
            compute_jacobian, cone, depth, self.qvel, pair.solver_parameters, invweight
        )

    def compute_forces(self, qacc: Array) -> tuple[Array, Array]:
        """Return the constraint forces at `qacc` `[nv]`.

        Returns:
            The generalised force of the limits, `[nv]`, and the spatial force of the contacts on
            each body, `[nbody, 6]`, about its tree origin.
        """
        limit_accelerations, plane_accelerations = self.gather_accelerations(qacc)
        compute_row_forces = map_sparse(ConstraintRows.compute_force)
        limit_forces = compute_row_forces(self.limit_rows, limit_accelerations)
        plane_forces = compute_row_forces(self.plane_rows, plane_accelerations)
        body_forces = self.body_plane_mask @ plane_forces
        body_ids = np.arange(self.model.mj_model.nbody)

        def compute_body_forces(contact: CapsuleContact) -> Array:
            frame_force = self.make_capsule_rows(contact).compute_frame_force(qacc)
            force = frame_force @ contact.geometry.frame[: len(frame_force)]
            torques = (contact.geometry.pos - self.poses.origin_offset) @ spatial.skew(force)
            is_body2 = (body_ids == contact.body2).astype(float)
            signs = is_body2 - (body_ids == contact.body1).astype(float)
            return signs[:, None] * jnp.hstack([torques, jnp.broadcast_to(force, torques.shape)])

        if self.candidates is not None:
            body_forces = self.candidates.sum_over_contacts(compute_body_forces, body_forces)
        return self.dof_limit_mask @ limit_forces[:, 0], body_forces


def make_constraint(
    model: Model, poses: BodyPoses, qpos: Array, qvel: Array, body_velocities: Array
) -> Constraints:
    """Detect the collisions and build the constraints: `mj_collision` and `mj_makeConstraint`.

    `poses` and `body_velocities` `[nbody, 6]` must be those of `qpos` and `qvel`.
    """
    candidates = collision_driver.find_contact_candidates(model, poses)
    limit_rows = _make_limit_rows(model, qpos, qvel)
    plane_rows = _make_plane_rows(model, poses, body_velocities)
    return Constraints(model, poses, qvel, limit_rows, plane_rows, candidates)


def _make_limit_rows(model: Model, qpos: Array, qvel: Array) -> ConstraintRows:
    """Return a row for each of `model.joint_limits`, at the bound that is nearer to violation."""

    def make_limit_row(
        lower_depth: Array,
        upper_depth: Array,
        velocity: Array,
        parameters: SolverParameters,
        invweight: Array,
    ) -> ConstraintRows:
        sign = jnp.where(lower_depth > upper_depth, 1.0, -1.0)
        depth = jnp.where(lower_depth > upper_depth, lower_depth, upper_depth)
        cone = make_frictionless_cone()
        return make_rows(lambda: sign[None, None], cone, depth, velocity, parameters, invweight)

    limits = model.joint_limits
    positions = qpos[limits.qposadr]
    lower_depths, upper_depths = limits.lower - positions, positions - limits.upper
    invweights = model.dof_invweight0[limits.dofadr]
    return map_sparse(make_limit_row)(
        lower_depths, upper_depths, qvel[limits.dofadr, None], limits.solver_parameters, invweights
    )


def _make_plane_rows(model: Model, poses: BodyPoses, body_velocities: Array) -> ConstraintRows:
    """Return the rows of each of `model.plane_pairs`, on the spatial motion of `geom2`'s body."""

    def make_contact_rows(
        pair: GeomPairs, contact: Contact, velocity: Array, invweight: Array
    ) -> ConstraintRows:
        cone = make_contact_cone(model, model.plane_pairs, pair)

        def compute_jacobian() -> Array:
            return contact.jacobian[: cone.edges.shape[1]]

        depth = pair.margin - contact.dist
        return make_rows(compute_jacobian, cone, depth, velocity, pair.solver_parameters, invweight)

    body_ids = model.mj_model.geom_bodyid[model.plane_pairs.geom2]
    contacts = collision_driver.compute_plane_contacts(model, poses)
    return map_sparse(make_contact_rows)(
        model.plane_pairs, contacts, body_velocities[body_ids], model.body_invweight0[body_ids]
    )


def _make_dof_mask(model: Model, body_id: Array) -> Array:
    """Return `model.body_dof_mask[body_id]` `[nv]` for a traced `body_id`, without a gather."""
    # The bodies of a subtree have consecutive ids.
    first_ids = model.mj_model.dof_bodyid
    subtree_sizes = model.body_dof_mask.sum(0).astype(np.int32)
    return ((first_ids <= body_id) & (body_id < first_ids + subtree_sizes)).astype(float)
