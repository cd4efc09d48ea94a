"""Time steps by the semi-implicit Euler method or by RK4: `mj_step`.

A *displacement* `[nv]` is the time integral of `qvel`. Steps report it because, far from the
world's origin, a difference of two `qpos` loses digits in float32.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core.types import Array
from jaxpg.physics import smooth, spatial
from jaxpg.physics.forward import State, forward
from jaxpg.physics.kinematics import kinematics
from jaxpg.physics.linear_system import LinearSystem
from jaxpg.physics.model import Model
from jaxpg.physics.mujoco_api import INT_EULER, JNT_FREE, get_disabled_flags

# RK4's Butcher tableau, in fractions of a time step. Each stage uses only the previous one's slope.
RK4_NODES = np.array([0, 1 / 2, 1 / 2, 1])
RK4_WEIGHTS = np.array([1, 2, 2, 1]) / 6
MAX_SERIES_HALF_ANGLE = 0.05  # in rad; see `_correct_angular_velocity`


class IntegrationResult(NamedTuple):
    """The result of one or more time steps.

    Attributes:
        state: The final state.
        displacement: `[nv]`, from the initial state to `state`.
        forward_state: The state of the last call of `forward`. After `mj_step`, the derived fields
            of `mjData`, such as `xpos`, describe this state and not the final one.
        forward_displacement: `[nv]`, from the initial state to `forward_state`.
    """

    state: State
    displacement: Array
    forward_state: State
    forward_displacement: Array


class _RungeKuttaCarry(NamedTuple):
    """The last stage of RK4, and the weighted sums over the stages so far."""

    stage_state: State
    stage_displacement: Array
    stage_velocity: Array  # the time derivative of the displacement
    displacement: Array
    qvel_change: Array


def simulate_steps(model: Model, state: State, ctrl: Array, step_count: int) -> IntegrationResult:
    """Advance `state` by `step_count` time steps with a constant `ctrl` `[nu]`: `mj_step`."""
    integrate = _step_euler if model.mj_model.opt.integrator == INT_EULER else _step_rk4

    def step(total: IntegrationResult, _: None) -> tuple[IntegrationResult, None]:
        result = integrate(model, total.state, ctrl)
        return result._replace(
            displacement=total.displacement + result.displacement,
            forward_displacement=total.displacement + result.forward_displacement,
        ), None

    zero = jnp.zeros_like(state.qvel)
    result, _ = jax.lax.scan(step, IntegrationResult(state, zero, state, zero), length=step_count)
    return result


def compute_origin_shifts(model: Model, displacement: Array) -> Array:
    """Return the translation `[nbody, 3]` of each body's tree origin under `displacement`, in m.

    It does not depend on the initial `qpos`, so it is evaluated at `qpos0` for accuracy.
    """
    qpos0 = jnp.asarray(model.mj_model.qpos0)
    moved_poses = kinematics(model, _integrate_pos(model, qpos0, displacement))
    return moved_poses.origin - kinematics(model, qpos0).origin


def undo_euler_step(model: Model, state: State) -> tuple[Array, Array]:
    """Return the `qpos` from which an Euler step led to `state`, and that step's displacement."""
    displacement = model.mj_model.opt.timestep * state.qvel
    return _integrate_pos(model, state.qpos, -displacement), displacement


def _step_euler(model: Model, state: State, ctrl: Array) -> IntegrationResult:
    """Advance `state` by one time step h: `mj_forward` and `mj_Euler`."""
    m, timestep = model.mj_model, model.mj_model.opt.timestep
    forward_state = forward(model, state, ctrl)
    qacc, scaled_damping = forward_state.qacc, timestep * m.dof_damping
    # As in MuJoCo, one positive coefficient makes all damping D implicit: (M + hD) a = M qacc.
    if (scaled_damping > 0).any() and "eulerdamp" not in get_disabled_flags(m):
        mass_matrix = smooth.compute_mass_matrix(model, kinematics(model, state.qpos))
        qacc -= LinearSystem(mass_matrix + np.diag(scaled_damping), scaled_damping * qacc).solve()
    qvel = state.qvel + timestep * qacc
    displacement = timestep * qvel
    next_state = State(_integrate_pos(model, state.qpos, displacement), qvel, forward_state.qacc)
    return IntegrationResult(next_state, displacement, forward_state, jnp.zeros_like(displacement))


def _step_rk4(model: Model, state: State, ctrl: Array) -> IntegrationResult:
    """Advance `state` by one time step: `mj_forward` and `mj_RungeKutta`."""

    def run_stage(
        carry: _RungeKuttaCarry, coefficients: tuple[Array, Array]
    ) -> tuple[_RungeKuttaCarry, None]:
        time, weight = coefficients  # in s
        previous_qacc = carry.stage_state.qacc
        displacement = time * carry.stage_velocity
        # In the first stage `previous_qacc` is the warm start, which may be NaN.
        qvel = state.qvel + jnp.where(time > 0, time * previous_qacc, 0)
        qpos = _integrate_pos(model, state.qpos, displacement)
        stage_state = forward(model, State(qpos, qvel, previous_qacc), ctrl)
        velocity = _correct_angular_velocity(model, displacement, qvel)
        return _RungeKuttaCarry(
            stage_state=stage_state,
            stage_displacement=displacement,
            stage_velocity=velocity,
            displacement=carry.displacement + weight * velocity,
            qvel_change=carry.qvel_change + weight * stage_state.qacc,
        ), None

    zero, timestep = jnp.zeros_like(state.qvel), model.mj_model.opt.timestep
    carry = _RungeKuttaCarry(state, zero, zero, zero, zero)
    carry, _ = jax.lax.scan(run_stage, carry, (timestep * RK4_NODES, timestep * RK4_WEIGHTS))
    qpos = _integrate_pos(model, state.qpos, carry.displacement)
    next_state = State(qpos, state.qvel + carry.qvel_change, carry.stage_state.qacc)
    return IntegrationResult(
        next_state, carry.displacement, carry.stage_state, carry.stage_displacement
    )


def _correct_angular_velocity(model: Model, displacement: Array, qvel: Array) -> Array:
    """Return the time derivative of `displacement` at `qvel`, as MJX's `_rk_correct_vel` does.

    Rotations do not commute, so each free joint needs the correction of Munthe-Kaas's method.
    """
    m = model.mj_model
    for dofadr in m.jnt_dofadr[m.jnt_type == JNT_FREE]:
        rotation_dofs = slice(dofadr + 3, dofadr + 6)
        cross_rotation, omega = spatial.skew(displacement[rotation_dofs]), qvel[rotation_dofs]
        half_angle = spatial.norm(displacement[rotation_dofs]) / 2
        # The closed form of the coefficient cancels at small angles, so these use its series.
        series = 1 / 12 + half_angle**2 / 180 + half_angle**4 / 1890
        clamped = jnp.maximum(half_angle, MAX_SERIES_HALF_ANGLE)
        is_small = half_angle < MAX_SERIES_HALF_ANGLE
        closed_form = (1 - clamped * jnp.cos(clamped) / jnp.sin(clamped)) / (4 * clamped**2)
        coefficient = jnp.where(is_small, series, closed_form)
        correction = cross_rotation @ (omega / 2 + coefficient * (cross_rotation @ omega))
        qvel = qvel.at[rotation_dofs].add(correction)
    return qvel


def _integrate_pos(model: Model, qpos: Array, displacement: Array) -> Array:
    """Return `qpos` `[nq]` moved by `displacement` `[nv]`: `mj_integratePos` for a unit of time."""
    m = model.mj_model
    # Between two quaternions, `qpos` and `displacement` correspond element by element.
    segments, qpos_start, dof_start = [], 0, 0
    for joint_id in np.flatnonzero(m.jnt_type == JNT_FREE):
        quat_start, rotation_start = m.jnt_qposadr[joint_id] + 3, m.jnt_dofadr[joint_id] + 3
        rotation_dofs = slice(rotation_start, rotation_start + 3)
        half_angle = spatial.norm(displacement[rotation_dofs]) / 2
        rotation = jnp.append(
            jnp.cos(half_angle),
            jnp.sin(half_angle) / (2 * half_angle) * displacement[rotation_dofs],
        )
        segments.append(qpos[qpos_start:quat_start] + displacement[dof_start:rotation_start])
        quat = spatial.normalize(qpos[quat_start : quat_start + 4])
        segments.append(spatial.quat_mul(quat, rotation))
        qpos_start, dof_start = quat_start + 4, rotation_start + 3
    return jnp.concatenate([*segments, qpos[qpos_start:] + displacement[dof_start:]])
