"""MuJoCo's C engine as the reference for `jaxpg.physics`."""

import jax
import mujoco
import numpy as np

from jaxpg import physics

PLANE = '<geom type="plane" size="1 1 1"/>'


def make_model(bodies, option="", sections="", floor=PLANE):
    """Compile the XML of `bodies` and `floor`, with an `option` element and further `sections`."""
    return mujoco.MjModel.from_xml_string(
        f"<mujoco>{option}<worldbody>{floor}{bodies}</worldbody>{sections}</mujoco>"
    )


def make_body_xml(joint='type="free"', geom=""):
    """Return a body that touches the floor, with the attributes `joint` and `geom`."""
    return (
        f'<body name="a" pos="0 0 .09"><joint name="j" {joint}/>'
        f'<geom name="g" size=".1 .1 .1" {geom}/></body>'
    )


def use_converged_solver(m):
    """Make MuJoCo solve the constraints of `m` to convergence, as jaxpg does, and return `m`."""
    m.opt.solver, m.opt.tolerance, m.opt.iterations = mujoco.mjtSolver.mjSOL_NEWTON, 0, 100
    return m


def evaluate_in_mujoco(m, states, read_fields):
    """Return the dict `read_fields(data)` after `mj_forward` at each of `states`, stacked."""
    results, data = [], mujoco.MjData(m)
    for state in zip(*states, strict=True):
        mujoco.mj_resetData(m, data)
        data.qpos, data.qvel, data.ctrl = state
        mujoco.mj_forward(m, data)
        mujoco.mj_rnePostConstraint(m, data)
        results.append({name: np.array(value) for name, value in read_fields(data).items()})
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def step_in_mujoco(m, states):
    """Return `qpos` `[N, nq]` and `qvel` `[N, nv]` after `mj_step` from each of `states`."""

    def step(data):
        mujoco.mj_step(m, data)
        return {"qpos": data.qpos, "qvel": data.qvel}

    return tuple(evaluate_in_mujoco(m, states, step).values())


def step_in_jaxpg(world, states):
    """Return `qpos` `[N, nq]` and `qvel` `[N, nv]` after `world.step` from each of `states`."""
    result = jax.vmap(lambda qpos, qvel, ctrl: world.step(world.state(qpos, qvel), ctrl))(*states)
    return result.qpos, result.qvel


def compute_step_errors(m, states, world=None):
    """Return the relative errors `[N]` against `mj_step` of `world`, by default `m`'s."""
    actual = step_in_jaxpg(world or physics.load(m), states)
    return compute_relative_errors(np.hstack(actual), np.hstack(step_in_mujoco(m, states)))


def compute_relative_errors(actual, expected):
    """Return, for each row, max|actual − expected| / max(max|expected|, 1)."""
    actual, expected = (np.asarray(x, float).reshape(len(expected), -1) for x in (actual, expected))
    return np.abs(actual - expected).max(1, initial=0) / np.abs(expected).max(1, initial=1)
