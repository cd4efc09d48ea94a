"""An `MjModel` with derived constant tables, whose zeros give the compiler the model's sparsity."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxpg.physics.geom_pairs import GeomPairs, find_geom_pairs
from jaxpg.physics.mujoco_api import (
    GEOM_CAPSULE,
    GEOM_PLANE,
    JNT_FREE,
    get_disabled_flags,
    import_mujoco,
)
from jaxpg.physics.solver_parameters import SolverParameters
from jaxpg.physics.supported_features import check_supported

if TYPE_CHECKING:
    from mujoco import MjModel


class JointLimits(NamedTuple):
    """The limits of hinge and slide joints, as arrays `[nlimit]`.

    At most one bound of a limit is violated at a time, so a limit is one constraint row. A joint
    whose two margins overlap has a separate limit for each bound.
    """

    qposadr: np.ndarray
    dofadr: np.ndarray
    lower: np.ndarray  # `jnt_range`, narrowed by `jnt_margin`, in m or rad
    upper: np.ndarray
    solver_parameters: SolverParameters

    @classmethod
    def from_mj_model(cls, m: "MjModel") -> "JointLimits":
        """Return the limits of `m`, or no limits if its flags disable them."""
        is_enabled = not get_disabled_flags(m) & {"limit", "constraint"}
        rows = []
        for joint_id in np.flatnonzero(m.jnt_limited & is_enabled):
            lower, upper = m.jnt_range[joint_id] + m.jnt_margin[joint_id] * np.array([1, -1])
            if lower <= upper:
                rows.append((joint_id, lower, upper))
            else:
                rows += [(joint_id, lower, np.inf), (joint_id, -np.inf, upper)]
        joint_ids, lower, upper = np.array(rows).reshape(-1, 3).T
        joint_ids = joint_ids.astype(int)
        parameters = SolverParameters.from_solref_and_solimp(
            m.jnt_solref[joint_ids], m.jnt_solimp[joint_ids], m.opt.timestep
        )
        return cls(m.jnt_qposadr[joint_ids], m.jnt_dofadr[joint_ids], lower, upper, parameters)


class Model(NamedTuple):
    """Everything constant that the stages read. The fields from `gravity` on may be traced.

    Attributes:
        mj_model: MuJoCo's model, which supplies every field that is not listed here.
        body_dof_mask: `[nbody, nv]`, 1 where the dof moves the body, and otherwise 0.
        dof_ancestor_mask: `[nv, nv]`, 1 where the column's dof moves the axis of the row's dof.
        joint_limits: The limits of the joints.
        plane_pairs: The pairs of a plane and a sphere, or of a plane and one end of a capsule.
        plane_pair_ends: For each of those, the capsule's end (1 or −1), or 0 for a sphere.
        capsule_pairs: The pairs in which each geom is a capsule or a sphere.
        condition_number: That of the mass matrix at `qpos0`, scaled to a unit diagonal.
        gravity: Three numbers, in m/s² and the world's axes.
        mass_scale: `[nbody]`, a factor on the masses and inertias of `mj_model`.
        friction_scale: A factor on the sliding friction of `mj_model`.
        body_invweight0: `[nbody]`, the translational inverse inertia at `qpos0`, in 1/kg. It
            scales the regulariser of a contact.
        dof_invweight0: `[nv]`, the same for the limit of a joint.
    """

    mj_model: "MjModel"
    body_dof_mask: np.ndarray
    dof_ancestor_mask: np.ndarray
    joint_limits: JointLimits
    plane_pairs: GeomPairs
    plane_pair_ends: np.ndarray
    capsule_pairs: GeomPairs
    condition_number: float
    gravity: Any
    mass_scale: Any
    friction_scale: Any
    body_invweight0: Any
    dof_invweight0: Any

    @classmethod
    def from_mj_model(cls, m: "MjModel") -> "Model":
        """Derive the tables of `m`, or raise a `ValueError` if it has an unsupported feature."""
        geom_ids = find_geom_pairs(m)
        check_supported(m, geom_ids)

        # A plane and a capsule are listed twice, once for each end of the capsule.
        has_plane = m.geom_type[geom_ids[:, 0]] == GEOM_PLANE
        plane_ids = geom_ids[has_plane]
        has_capsule = m.geom_type[plane_ids[:, 1]] == GEOM_CAPSULE
        plane_ids = np.concatenate([plane_ids, plane_ids[has_capsule]])
        plane_pair_ends = np.concatenate([has_capsule, -np.ones(has_capsule.sum())])

        dof_ancestor_mask = _make_ancestor_mask(m.dof_parentid) - np.eye(m.nv)
        for dofadr in m.jnt_dofadr[m.jnt_type == JNT_FREE]:
            # The three rotation axes of a free joint rotate together, not one after another.
            rotation_dofs = slice(dofadr + 3, dofadr + 6)
            dof_ancestor_mask[rotation_dofs, rotation_dofs] = 0

        return cls(
            mj_model=m,
            body_dof_mask=_make_ancestor_mask(m.body_parentid)[:, m.dof_bodyid],
            dof_ancestor_mask=dof_ancestor_mask,
            joint_limits=JointLimits.from_mj_model(m),
            plane_pairs=GeomPairs.from_geom_ids(m, plane_ids),
            plane_pair_ends=plane_pair_ends,
            capsule_pairs=GeomPairs.from_geom_ids(m, geom_ids[~has_plane]),
            condition_number=_compute_condition_number(m),
            gravity=m.opt.gravity * ("gravity" not in get_disabled_flags(m)),
            mass_scale=np.ones(m.nbody),
            friction_scale=1.0,
            body_invweight0=m.body_invweight0[:, 0],
            dof_invweight0=m.dof_invweight0,
        )


def _compute_condition_number(m: "MjModel") -> float:
    """Return the condition number of the mass matrix at `qpos0`, scaled to a unit diagonal."""
    mujoco = import_mujoco()
    data, mass_matrix = mujoco.MjData(m), np.zeros((m.nv, m.nv))
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_makeM):
        stage(m, data)
    for row, basis_vector in zip(mass_matrix, np.eye(m.nv), strict=True):
        mujoco.mj_mulM(m, data, row, basis_vector)
    scale = np.sqrt(mass_matrix.diagonal())
    return np.linalg.cond(mass_matrix / np.outer(scale, scale))


def _make_ancestor_mask(parent_ids: np.ndarray) -> np.ndarray:
    """Return `[N, N]` with 1 where the column's node is the row's node, or an ancestor of it."""
    mask = np.eye(len(parent_ids))
    for node_id, parent_id in enumerate(parent_ids):
        if 0 <= parent_id < node_id:
            mask[node_id] += mask[parent_id]
    return mask
