"""The unconstrained equations of motion: the mass matrix (`mj_makeM`) and the bias (`mj_rne`).

Each body first has a 6×6 system with its inertia and its force. `project_to_joint_space` then sums
the systems over subtrees, which does the work of `mj_crb` and of the backward pass of `mj_rne`.
"""

import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import map_sparse
from jaxpg.core.types import Array
from jaxpg.physics import passive, spatial
from jaxpg.physics.kinematics import BodyPoses, compute_body_coms, kinematics
from jaxpg.physics.linear_system import LinearSystem
from jaxpg.physics.model import Model

ONLY_SLIDE_JOINTS = 2  # a value of `MjModel.body_simple`


def compute_body_masses(model: Model) -> Array:
    """Return `body_mass` `[nbody]` times `model.mass_scale`, in kg."""
    return jnp.asarray(model.mj_model.body_mass * model.mass_scale)


def compute_spatial_inertias(model: Model, poses: BodyPoses, coms: Array) -> Array:
    """Return the spatial inertias `[nbody, 6, 6]` in the world's axes: `cinert` of `mj_comPos`.

    `coms` `[nbody, 3]` are the centres of mass, relative to the point that the result is about.
    """
    m = model.mj_model
    principal_axes = spatial.make_constant_rotations(m.body_iquat)
    tensors = spatial.snap_to_integers(principal_axes * m.body_inertia[:, None] @ principal_axes.mT)

    def compute_inertia(mass: Array, tensor: Array, xmat: Array, com: Array) -> Array:
        com_jacobian, rotation = spatial.make_point_jacobian(com), np.eye(6, 3) @ xmat
        translational = mass * com_jacobian.T @ com_jacobian
        rotational = rotation @ tensor @ rotation.T
        return spatial.mirror_lower_triangle(translational + rotational)

    scaled_tensors = tensors * model.mass_scale[:, None, None]
    return map_sparse(compute_inertia)(compute_body_masses(model), scaled_tensors, poses.xmat, coms)


def make_body_systems(
    model: Model, poses: BodyPoses, body_velocities: Array, bias_accelerations: Array
) -> LinearSystem:
    """Return each body's inertia, and the gravitational, bias and fluid force on it.

    The forces are those of `mj_rne` with the opposite sign, plus the fluid force of `mj_passive`.
    `body_velocities` and `bias_accelerations` are the results of `compute_body_motion`.
    """
    options = model.mj_model.opt
    coms = compute_body_coms(model, poses)
    inertias = compute_spatial_inertias(model, poses, coms)
    gravity = jnp.array([0, 0, 0, *model.gravity])
    momenta = jnp.matvec(inertias, body_velocities)
    gyroscopic_forces = map_sparse(spatial.motion_cross_force)(body_velocities, momenta)
    forces = jnp.matvec(inertias, gravity - bias_accelerations) - gyroscopic_forces
    if options.density > 0 or options.viscosity > 0:
        forces += passive.compute_fluid_forces(model, poses, coms, body_velocities)
    return LinearSystem(inertias, forces)


def project_to_joint_space(
    model: Model, poses: BodyPoses, body_systems: LinearSystem
) -> LinearSystem:
    """Return the joint-space system of `body_systems`, by the composite rigid body algorithm."""
    m, cdof = model.mj_model, poses.cdof
    # In leaf-to-root order, the sum over a subtree starts with the sum over a child's subtree,
    # which the compiler then reuses.
    subtree_mask = model.body_dof_mask.T[:, ::-1]
    composite_inertias = jnp.tensordot(subtree_mask, body_systems.matrix[::-1], 1)
    subtree_forces = jnp.tensordot(subtree_mask, body_systems.force[::-1], 1)
    is_coupled = model.body_dof_mask[m.dof_bodyid] > 0
    matrix = jnp.where(is_coupled, jnp.matvec(composite_inertias, cdof) @ cdof.T, 0)
    matrix = spatial.mirror_lower_triangle(matrix) + np.diag(m.dof_armature)
    return LinearSystem(matrix, jnp.vecdot(subtree_forces, cdof))


def compute_mass_matrix(model: Model, poses: BodyPoses) -> Array:
    """Return the dense mass matrix `[nv, nv]`, with armature: `mj_makeM`."""
    inertias = compute_spatial_inertias(model, poses, compute_body_coms(model, poses))
    body_systems = LinearSystem(inertias, jnp.zeros((model.mj_model.nbody, 6)))
    return project_to_joint_space(model, poses, body_systems).matrix


def compute_invweight0(model: Model) -> tuple[Array, Array]:
    """Return `body_invweight0[:, 0]` `[nbody]` and `dof_invweight0` `[nv]`, as `mj_setConst` does.

    The dofs of a free joint are not averaged as in MuJoCo, since only joint limits read the result.
    """
    m = model.mj_model
    poses = kinematics(model, jnp.asarray(m.qpos0))
    mass_matrix = compute_mass_matrix(model, poses)
    inverse = map_sparse(lambda force: LinearSystem(mass_matrix, force).solve())(np.eye(m.nv))
    com_jacobians = map_sparse(spatial.make_point_jacobian)(compute_body_coms(model, poses))
    jacobians = com_jacobians @ poses.cdof.T * model.body_dof_mask[:, None]  # [nbody, 3, nv]
    mean_diagonal = jnp.sum(jacobians @ inverse * jacobians, (1, 2)) / 3
    has_only_slides = m.body_simple == ONLY_SLIDE_JOINTS
    body_invweight0 = jnp.where(has_only_slides, 1 / compute_body_masses(model), mean_diagonal)
    return body_invweight0, jnp.diagonal(inverse)
