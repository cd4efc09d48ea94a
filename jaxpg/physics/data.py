"""The derived fields of `mjData` that tasks observe. Each is computed only if it is read."""

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp

from jaxpg.core.types import Array
from jaxpg.physics import actuation, smooth
from jaxpg.physics.constraint import make_constraint
from jaxpg.physics.forward import State, forward
from jaxpg.physics.kinematics import BodyPoses, compute_body_coms, compute_body_motion, kinematics
from jaxpg.physics.model import Model
from jaxpg.physics.mujoco_api import MINVAL


@dataclass(frozen=True, eq=False)
class Data:
    """The quantities that follow from a state and a control.

    As in MuJoCo, `cinert`, `cvel` and `cfrc_ext` are in the *com-based frame*, which has the
    world's axes and lies at the centre of mass of the body's kinematic tree.

    Attributes:
        model: The model.
        state: The state.
        ctrl: `[nu]`, the control.
        is_solved: Whether `state.qacc` is the result of `forward`, as after a step. If not, it is
            solved on demand, and `cfrc_ext` is 0, as it is after a reset and `mj_forward`.
    """

    model: Model
    state: State
    ctrl: Array
    is_solved: bool = True

    @cached_property
    def poses(self) -> BodyPoses:
        """The poses of the bodies, relative to their tree origins."""
        return kinematics(self.model, self.state.qpos)

    @cached_property
    def body_coms(self) -> Array:
        """`[nbody, 3]`: the bodies' centres of mass, relative to their tree origins, in m."""
        return compute_body_coms(self.model, self.poses)

    @property
    def xpos(self) -> Array:
        """`[nbody, 3]`: the positions of the bodies in the world frame, in m."""
        return self.poses.origin + self.poses.position

    @property
    def site_xpos(self) -> Array:
        """`[nsite, 3]`: the positions of the sites in the world frame, in m."""
        m = self.model.mj_model
        origins = self.poses.origin[m.site_bodyid]
        return origins + self.poses.transform_points(m.site_bodyid, m.site_pos)

    @property
    def cinert(self) -> Array:
        """`[nbody, 10]`: the inertia (xx, yy, zz, xy, xz, yz), first moment of mass, and mass."""
        coms = self.body_coms - self._tree_coms
        inertias = smooth.compute_spatial_inertias(self.model, self.poses, coms)
        rotational = inertias[:, [0, 1, 2, 1, 2, 2], [0, 1, 2, 0, 0, 1]]
        first_moments = inertias[:, [4, 5, 3], [2, 0, 1]]
        return jnp.hstack([rotational, first_moments, inertias[:, 3, 3:4]])

    @property
    def cvel(self) -> Array:
        """`[nbody, 6]`: the bodies' angular and linear velocities, in rad/s and m/s."""
        angular, linear = jnp.split(self._body_velocities, 2, 1)
        return jnp.concatenate([angular, linear + jnp.cross(angular, self._tree_coms)], 1)

    @property
    def cfrc_ext(self) -> Array:
        """`[nbody, 6]`: the contacts' torque and force, in N·m and N. It is 0 for static bodies."""
        if not self.is_solved:
            return jnp.zeros((self.model.mj_model.nbody, 6))
        _, contact_forces = self._constraint_forces
        is_movable = self.model.body_dof_mask.max(1)
        torque, force = jnp.split(contact_forces * is_movable[:, None], 2, 1)
        return jnp.concatenate([torque - jnp.cross(self._tree_coms, force), force], 1)

    @property
    def qfrc_actuator(self) -> Array:
        """`[nv]`: the generalised force of the actuators, in N or N·m."""
        return actuation.compute_actuator_force(self.model, self.ctrl)

    @property
    def qfrc_constraint(self) -> Array:
        """`[nv]`: the generalised force of the limits and contacts, in N or N·m."""
        limit_force, contact_forces = self._constraint_forces
        subtree_forces = self.model.body_dof_mask.T @ contact_forces
        return limit_force + jnp.vecdot(subtree_forces, self.poses.cdof)

    @cached_property
    def _tree_coms(self) -> Array:
        """`[nbody, 3]`: `subtree_com` of each body's root, relative to the body's tree origin."""
        root_ids, masses = self.model.mj_model.body_rootid, smooth.compute_body_masses(self.model)
        weights = (root_ids[:, None] == root_ids) * masses
        weights /= jnp.maximum(weights.sum(1, keepdims=True), MINVAL)
        return weights @ (self.body_coms + self.poses.origin_offset) - self.poses.origin_offset

    @cached_property
    def _body_velocities(self) -> Array:
        """`[nbody, 6]`: the spatial velocities about the tree origins."""
        body_velocities, _ = compute_body_motion(self.model, self.poses, self.state.qvel)
        return body_velocities

    @cached_property
    def _constraint_forces(self) -> tuple[Array, Array]:
        """The result of `Constraints.compute_forces` at the solved `qacc`."""
        state = self.state if self.is_solved else forward(self.model, self.state, self.ctrl)
        constraints = make_constraint(
            self.model, self.poses, state.qpos, state.qvel, self._body_velocities
        )
        return constraints.compute_forces(state.qacc)
