"""The forces of joint springs, joint dampers and a surrounding fluid: `mj_passive`."""

import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import map_sparse
from jaxpg.core.types import Array
from jaxpg.physics import spatial
from jaxpg.physics.kinematics import BodyPoses
from jaxpg.physics.model import Model
from jaxpg.physics.mujoco_api import JNT_FREE, MINVAL


def compute_spring_damper_force(model: Model, qpos: Array, qvel: Array) -> Array:
    """Return `qfrc_spring + qfrc_damper` `[nv]`, in N or N·m."""
    m = model.mj_model
    index_in_joint = np.arange(m.nv) - m.jnt_dofadr[m.dof_jntid]
    deflection = (qpos - m.qpos_spring)[m.jnt_qposadr[m.dof_jntid] + index_in_joint]
    # The rotational deflection of a free joint is the rotation vector between two quaternions.
    for joint_id in np.flatnonzero((m.jnt_type == JNT_FREE) & (m.jnt_stiffness != 0)):
        qposadr, dofadr = m.jnt_qposadr[joint_id], m.jnt_dofadr[joint_id]
        quat_slice = slice(qposadr + 3, qposadr + 7)
        inverse_reference = m.qpos_spring[quat_slice] * [1, -1, -1, -1]
        quat = spatial.quat_mul(inverse_reference, qpos[quat_slice])
        quat = jnp.where(quat[0] < 0, -quat, quat)  # the equivalent rotation by at most π
        angle = 2 * jnp.arctan2(spatial.norm(quat[1:]), quat[0])
        rotation_vector = angle * spatial.normalize(quat[1:])
        deflection = deflection.at[dofadr + 3 : dofadr + 6].set(rotation_vector)
    return -m.jnt_stiffness[m.dof_jntid] * deflection - m.dof_damping * qvel


def compute_fluid_forces(
    model: Model, poses: BodyPoses, coms: Array, body_velocities: Array
) -> Array:
    """Return the spatial drag forces `[nbody, 6]` of MuJoCo's inertia-box fluid model.

    The model replaces each body by a box of equal mass and inertia. The result, `coms` `[nbody, 3]`
    and `body_velocities` `[nbody, 6]` are relative to the tree origins.
    """
    m = model.mj_model
    density, viscosity = max(m.opt.density, 0), max(m.opt.viscosity, 0)
    mass = m.body_mass[:, None]
    second_moments = np.maximum(m.body_inertia.sum(1, keepdims=True) - 2 * m.body_inertia, MINVAL)
    box = np.sqrt(6 * second_moments / np.maximum(mass, MINVAL))  # [nbody, 3] edge lengths, in m

    # The coefficients are [nbody, 6]: rotation about the box's axes, then translation along them.
    diameter = np.broadcast_to(box.mean(1, keepdims=True), box.shape)
    viscous_drag = np.pi * viscosity * np.c_[diameter**3, 3 * diameter]
    transverse_fourth_powers = (box**4).sum(1, keepdims=True) - box**4
    face_areas = box.prod(1, keepdims=True) / box
    quadratic_drag = density * np.c_[box * transverse_fourth_powers / 64, face_areas / 2]

    world_to_box = (poses.xmat @ spatial.make_constant_rotations(m.body_iquat)).mT
    angular_jacobians = world_to_box @ np.eye(3, 6)
    linear_jacobians = world_to_box @ map_sparse(spatial.make_point_jacobian)(coms)
    jacobians = jnp.concatenate([angular_jacobians, linear_jacobians], 1)
    local_velocities = jnp.matvec(jacobians, body_velocities)
    drag = (viscous_drag + quadratic_drag * jnp.abs(local_velocities)) * (mass >= MINVAL)
    return -jnp.vecmat(drag * local_velocities, jacobians)
