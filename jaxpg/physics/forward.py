"""The state of a simulation, and its forward dynamics: `mj_forward`."""

from typing import NamedTuple

from jaxpg.core.types import Array
from jaxpg.physics import actuation, passive, smooth, solver
from jaxpg.physics.constraint import make_constraint
from jaxpg.physics.kinematics import compute_body_motion, kinematics
from jaxpg.physics.model import Model


class State(NamedTuple):
    """The state of one simulation, with the fields of `mjData` of the same names.

    Create one with `World.state`, and set a field with `state._replace(qpos=...)`.

    Attributes:
        qpos: `[nq]`, the joint positions, in m or rad. A free joint has a position in the world
            frame, followed by a quaternion `[w, x, y, z]`.
        qvel: `[nv]`, the joint velocities, in m/s or rad/s. A free joint has a linear velocity in
            the world frame, followed by an angular velocity in its body's frame.
        qacc: `[nv]`, the last solved acceleration, in m/s² or rad/s². It warm-starts the constraint
            solver, like `qacc_warmstart`, and does not affect the solution.
    """

    qpos: Array
    qvel: Array
    qacc: Array


def forward(model: Model, state: State, ctrl: Array) -> State:
    """Return `state` with the `qacc` that results from `ctrl` `[nu]`: `mj_forward`."""
    qpos, qvel, qacc_warmstart = state
    poses = kinematics(model, qpos)
    body_velocities, bias_accelerations = compute_body_motion(model, poses, qvel)
    constraints = make_constraint(model, poses, qpos, qvel, body_velocities)
    spring_damper_force = passive.compute_spring_damper_force(model, qpos, qvel)
    joint_force = spring_damper_force + actuation.compute_actuator_force(model, ctrl)
    body_systems = smooth.make_body_systems(model, poses, body_velocities, bias_accelerations)
    return State(qpos, qvel, solver.solve(constraints, body_systems, joint_force, qacc_warmstart))
