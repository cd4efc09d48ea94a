"""The poses and velocities of the bodies: `mj_kinematics` and `mj_comVel`.

Each kinematic tree has a *tree origin*, a point that moves with its root body. Positions and
spatial vectors are relative to it, in the world's axes, so that float32 is as accurate far from the
world's origin as near it. MuJoCo takes spatial vectors about the tree's centre of mass instead.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import map_sparse
from jaxpg.core.types import Array
from jaxpg.physics import spatial
from jaxpg.physics.model import Model
from jaxpg.physics.mujoco_api import JNT_FREE, JNT_SLIDE
from jaxpg.physics.spatial import skew, snap_to_integers


class BodyPoses(NamedTuple):
    """The result of `kinematics`. MuJoCo's `xpos` is `origin + position`."""

    origin: Array  # [nbody, 3], each body's tree origin in the world frame, in m
    position: Array  # [nbody, 3], relative to `origin`, in m
    xmat: Array  # [nbody, 3, 3], from the body's axes to the world's
    cdof: Array  # [nv, 6], the spatial velocity about the tree origin for a unit of each `qvel`

    def transform_points(self, body_ids: Any, local_points: np.ndarray) -> Array:
        """Map `local_points` `[N, 3]` from the frames of `body_ids` to their tree origins."""
        position, xmat = self.position[body_ids], self.xmat[body_ids]
        return position + jnp.matvec(xmat, snap_to_integers(local_points))

    @property
    def origin_offset(self) -> Array:
        """`[nbody, 3]`: each tree origin relative to the *common origin*, that of the last body.

        Quantities that involve two trees are expressed about the common origin.
        """
        return self.origin - self.origin[-1]


def kinematics(model: Model, qpos: Array) -> BodyPoses:
    """Return the poses at `qpos` `[nq]`: `mj_kinematics`, and the `cdof` of `mj_comPos`."""
    m = model.mj_model
    displacement = qpos - m.qpos0
    cosines, sines = jnp.cos(displacement), jnp.sin(displacement)
    body_rotations = spatial.make_constant_rotations(m.body_quat)
    poses: list[Any] = [(np.zeros(3), np.zeros(3), np.eye(3))]  # the world body
    cdof_blocks: list[Any] = []
    for body_id, parent_id in enumerate(m.body_parentid[1:], 1):
        origin, position, xmat = poses[parent_id]
        position = position + xmat @ snap_to_integers(m.body_pos[body_id])
        xmat = xmat @ body_rotations[body_id]
        # The tree origin follows a root body's joints up to the anchor of its first hinge.
        origin_follows_body = m.body_weldid[parent_id] == 0
        for joint_id in np.flatnonzero(m.jnt_bodyid == body_id):
            qposadr, axis = m.jnt_qposadr[joint_id], snap_to_integers(m.jnt_axis[joint_id])
            if m.jnt_type[joint_id] == JNT_FREE:
                origin, position = qpos[qposadr : qposadr + 3], np.zeros(3)
                xmat = spatial.quat_to_mat(spatial.normalize(qpos[qposadr + 3 : qposadr + 7]))
                # Three translations along the world's axes, then three rotations about the body's.
                cdof_blocks += [np.eye(6)[3:], jnp.concatenate([xmat.T, np.zeros((3, 3))], 1)]
            elif m.jnt_type[joint_id] == JNT_SLIDE:
                position = position + xmat @ axis * displacement[qposadr]
                cdof_blocks.append(jnp.concatenate([np.zeros(3), xmat @ axis])[None])
            else:  # a hinge
                local_anchor = snap_to_integers(m.jnt_pos[joint_id])
                anchor = position + xmat @ local_anchor
                if origin_follows_body:
                    origin, anchor, origin_follows_body = origin + anchor, np.zeros(3), False
                cdof = jnp.concatenate([xmat @ axis, skew(anchor) @ (xmat @ axis)])
                cdof_blocks.append(cdof[None])
                # Rodrigues' rotation formula
                projection = np.outer(axis, axis)
                rotation = projection + cosines[qposadr] * (np.eye(3) - projection)
                xmat = xmat @ (rotation + sines[qposadr] * skew(axis))
                position = anchor - xmat @ local_anchor
        if origin_follows_body:
            origin, position = origin + position, np.zeros(3)
        poses.append((origin, position, xmat))
    origin, position, xmat = map(jnp.stack, zip(*poses, strict=True))
    return BodyPoses(origin, position, xmat, jnp.concatenate(cdof_blocks))


def compute_body_motion(model: Model, poses: BodyPoses, qvel: Array) -> tuple[Array, Array]:
    """Return the bodies' spatial velocities (`mj_comVel`) and bias accelerations at `qvel` `[nv]`.

    Both are `[nbody, 6]`, about the tree origins. The bias acceleration is the one at `qacc = 0`:
    the sum of `cdof_dot * qvel` in the forward pass of `mj_rne`.
    """
    dof_velocities = poses.cdof * qvel[:, None]
    axis_velocities = model.dof_ancestor_mask @ dof_velocities
    dof_accelerations = map_sparse(spatial.motion_cross)(axis_velocities, dof_velocities)
    return model.body_dof_mask @ dof_velocities, model.body_dof_mask @ dof_accelerations


def compute_body_accelerations(model: Model, poses: BodyPoses, qacc: Array) -> Array:
    """Return the spatial accelerations `[nbody, 6]` that `qacc` `[nv]` adds to the bias."""
    return model.body_dof_mask @ (poses.cdof * qacc[:, None])


def compute_body_coms(model: Model, poses: BodyPoses) -> Array:
    """Return the centres of mass `[nbody, 3]`: MuJoCo's `xipos`, relative to the tree origins."""
    return poses.transform_points(slice(None), model.mj_model.body_ipos)
