"""The constrained acceleration, by Newton's method on the active set: `mj_fwdConstraint`.

The cost is convex and piecewise quadratic, so a Newton step that leaves the active set unchanged
ends at the exact minimum. There is no line search as in MuJoCo. Full steps can cycle, so after
`FULL_STEP_COUNT` of them, a step that overshoots the minimum along its line is halved.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.compiler.sparse import map_sparse
from jaxpg.core.types import Array
from jaxpg.physics import smooth, spatial
from jaxpg.physics.collision_driver import CapsuleContact
from jaxpg.physics.constraint import Constraints
from jaxpg.physics.constraint_rows import ConstraintRows
from jaxpg.physics.kinematics import compute_body_accelerations
from jaxpg.physics.linear_system import LinearSystem

FULL_STEP_COUNT = 6
MAX_ITERATIONS = 100
# The mass matrix of a long chain loses too many digits in float32. Above this condition number,
# the solver adds steps of iterative refinement.
MAX_CONDITION_WITHOUT_REFINEMENT = 5e3
REFINEMENT_STEP_COUNT = 3
MAX_CONDITION_IN_FLOAT32 = 1e6


class ActiveSet(NamedTuple):
    """The constraint rows that exert force at some `qacc`."""

    limit_bitmasks: Array  # [nlimit], from `ConstraintRows.find_active_rows`
    plane_bitmasks: Array  # [nplane]
    # The number of contacts between capsules varies, so the sum of their systems represents them.
    capsule_system: LinearSystem | None


class SolverState(NamedTuple):
    """The carry of the solver's loop."""

    iteration: Array
    stable_count: Array  # the number of consecutive full steps that left the active set unchanged
    line_start: Array  # [nv], the `qacc` from which the last full step started
    qacc: Array  # [nv]
    active_set: ActiveSet  # at `qacc`


def solve(
    constraints: Constraints, body_systems: LinearSystem, joint_force: Array, qacc_warmstart: Array
) -> Array:
    """Return `qacc` `[nv]`.

    Args:
        constraints: The limits and contacts.
        body_systems: Each body's inertia and unconstrained force, from `make_body_systems`.
        joint_force: `[nv]`, the force of springs, dampers and actuators.
        qacc_warmstart: `[nv]`, the initial iterate, which does not affect the solution.

    Raises:
        ValueError: If the mass matrix is too ill-conditioned for float32.
    """
    condition_number = constraints.model.condition_number
    if condition_number > MAX_CONDITION_IN_FLOAT32 and qacc_warmstart.dtype == jnp.float32:
        raise ValueError(
            f"this model's mass matrix has the condition number {condition_number:.0e}, above the "
            f"limit of {MAX_CONDITION_IN_FLOAT32:.0e} for float32: add armature to its joints, or "
            "turn on jax_enable_x64"
        )
    is_ill_conditioned = condition_number > MAX_CONDITION_WITHOUT_REFINEMENT
    refinement_count = REFINEMENT_STEP_COUNT if is_ill_conditioned else 0

    def run_iteration(state: SolverState) -> SolverState:
        system = _assemble_system(constraints, body_systems, joint_force, state.active_set)
        # The residual force is the negative gradient of the cost.
        if refinement_count:
            residual = _compute_residual_force(constraints, body_systems, joint_force, state.qacc)
            newton_qacc = state.qacc + LinearSystem(system.matrix, residual).solve()
        else:
            residual = system.force - spatial.mirror_lower_triangle(system.matrix) @ state.qacc
            newton_qacc = system.solve()
        has_overshot = residual @ (state.qacc - state.line_start) < 0
        is_backtracking = has_overshot & (state.iteration >= FULL_STEP_COUNT)
        is_backtracking &= state.stable_count == 0
        qacc = jnp.where(is_backtracking, (state.line_start + state.qacc) / 2, newton_qacc)

        active_set, has_changed = _find_active_set(constraints, qacc, state.qacc)
        has_changed |= (active_set.limit_bitmasks != state.active_set.limit_bitmasks).any()
        has_changed |= (active_set.plane_bitmasks != state.active_set.plane_bitmasks).any()
        stable_count = jnp.where(has_changed | is_backtracking, 0, state.stable_count + 1)
        iteration = state.iteration + 1
        line_start = jnp.where(is_backtracking, state.line_start, state.qacc)
        return SolverState(iteration, stable_count, line_start, qacc, active_set)

    def is_unfinished(state: SolverState) -> Array:
        return (state.stable_count <= refinement_count) & (state.iteration < MAX_ITERATIONS)

    if refinement_count:  # Refinement adds to the iterate, so a NaN in it would persist.
        qacc_warmstart = jnp.where(jnp.isfinite(qacc_warmstart), qacc_warmstart, 0)
    zero = jnp.int32(0)
    active_set, _ = _find_active_set(constraints, qacc_warmstart, qacc_warmstart)
    initial_state = SolverState(zero, zero, qacc_warmstart, qacc_warmstart, active_set)
    return jax.lax.while_loop(is_unfinished, run_iteration, initial_state).qacc


def _find_active_set(
    constraints: Constraints, qacc: Array, previous_qacc: Array
) -> tuple[ActiveSet, Array]:
    """Return the active set at `qacc`, and whether its capsule rows differ at `previous_qacc`."""

    def evaluate_contact(contact: CapsuleContact) -> tuple[LinearSystem, Array]:
        rows = constraints.make_capsule_rows(contact)
        bitmask = rows.find_active_rows(qacc)
        return rows.make_system(bitmask), (bitmask != rows.find_active_rows(previous_qacc)).any()

    limit_accelerations, plane_accelerations = constraints.gather_accelerations(qacc)
    find_active_rows = map_sparse(ConstraintRows.find_active_rows)
    limit_bitmasks = find_active_rows(constraints.limit_rows, limit_accelerations)
    plane_bitmasks = find_active_rows(constraints.plane_rows, plane_accelerations)
    capsule_system, has_changed = None, jnp.bool(False)
    if constraints.candidates is not None:
        zero_system = LinearSystem(jnp.zeros((len(qacc), len(qacc))), jnp.zeros_like(qacc))
        capsule_system, has_changed = constraints.candidates.sum_over_contacts(
            evaluate_contact, (zero_system, has_changed)
        )
    return ActiveSet(limit_bitmasks, plane_bitmasks, capsule_system), has_changed


def _assemble_system(
    constraints: Constraints, body_systems: LinearSystem, joint_force: Array, active_set: ActiveSet
) -> LinearSystem:
    """Return `(M + JᵀDJ) qacc = qfrc_smooth + JᵀD aref`, for the rows in `active_set`."""
    make_systems = map_sparse(ConstraintRows.make_system)
    # A contact with a plane is added to its body's inertia, which preserves the tree's sparsity.
    plane_systems = make_systems(constraints.plane_rows, active_set.plane_bitmasks)
    contact_inertias = jnp.tensordot(constraints.body_plane_mask, plane_systems.matrix, 1)
    contact_forces = jnp.tensordot(constraints.body_plane_mask, plane_systems.force, 1)
    body_systems = body_systems.add(LinearSystem(contact_inertias, contact_forces))

    limit_systems = make_systems(constraints.limit_rows, active_set.limit_bitmasks)
    limit_diagonal = constraints.dof_limit_mask @ limit_systems.matrix.ravel()
    limit_force = constraints.dof_limit_mask @ limit_systems.force.ravel()

    system = smooth.project_to_joint_space(constraints.model, constraints.poses, body_systems)
    system = system.add(LinearSystem(jnp.diag(limit_diagonal), limit_force + joint_force))
    return system if active_set.capsule_system is None else system.add(active_set.capsule_system)


def _compute_residual_force(
    constraints: Constraints, body_systems: LinearSystem, joint_force: Array, qacc: Array
) -> Array:
    """Return `qfrc_smooth + qfrc_constraint - M @ qacc` `[nv]`, without the rounding error of M."""
    model, poses = constraints.model, constraints.poses
    limit_force, contact_forces = constraints.compute_forces(qacc)
    body_accelerations = compute_body_accelerations(model, poses, qacc)
    inertial_forces = jnp.matvec(body_systems.matrix, body_accelerations)
    subtree_forces = model.body_dof_mask.T @ (body_systems.force + contact_forces - inertial_forces)
    joint_residual = joint_force + limit_force - model.mj_model.dof_armature * qacc
    return joint_residual + jnp.vecdot(subtree_forces, poses.cdof)
