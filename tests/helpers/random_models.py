"""Seeded random MuJoCo models and states."""

from typing import NamedTuple

import mujoco
import numpy as np


class States(NamedTuple):
    """A batch of inputs to a simulation."""

    qpos: np.ndarray  # [N, nq]
    qvel: np.ndarray  # [N, nv]
    ctrl: np.ndarray  # [N, nu]


def make_random_model(seed, body_count=5):
    """Return a random forest of bodies above a tilted plane, with every supported feature.

    `seed` also selects the integrator (modulo 2), free or planar roots (modulo 3), and a fluid
    (modulo 4).
    """
    rng = np.random.default_rng(seed)
    parent_ids = np.array([rng.integers(-1, body_id) for body_id in range(body_count)])
    motors = []

    def draw_floats(low, high, count=1):
        return " ".join(map(str, rng.uniform(low, high, count)))

    def draw_solver_attributes(suffix=""):
        standard_solref = f"{draw_floats(0.002, 0.05)} {draw_floats(0.5, 1.5)}"
        solref = rng.choice([standard_solref, "-3000 -80"], p=[0.8, 0.2])
        solimp = f"{draw_floats(0, 0.9)} {draw_floats(0.9, 0.99)} {rng.choice([0, 0.01, 0.1])} "
        solimp += f"{draw_floats(0.2, 0.8)} {rng.choice([1, 2, 2.5])}"
        return f'solref{suffix}="{solref}" solimp{suffix}="{solimp}"'

    def draw_contact_attributes():
        return (
            f'condim="{rng.choice([1, 3])}" friction="{draw_floats(0.2, 1.5)}" '
            f'{draw_solver_attributes()} margin="{draw_floats(0, 0.01)}" gap="0.01" '
            f'priority="{rng.choice([0, 0, 1])}"'
        )

    def draw_geom():
        return (
            f'<geom type="{rng.choice(["sphere", "capsule"])}" size="{draw_floats(0.05, 0.15, 2)}" '
            f'pos="{draw_floats(-0.1, 0.1, 3)}" quat="{draw_floats(-1, 1, 4)}" '
            f"{draw_contact_attributes()}/>"
        )

    def draw_joint(joint_type):
        """Return the XML of a joint, and append its actuator to `motors`."""
        name, stiffness, gear = f"joint{len(motors)}", draw_floats(0, 20), draw_floats(-30, 30, 6)
        motor_range = rng.choice(["", 'ctrlrange="-0.5 1"', 'forcerange="-0.3 0.2"'])
        motors.append(f'<motor joint="{name}" gear="{gear}" {motor_range}/>')
        attributes = (
            f'name="{name}" type="{joint_type}" damping="{draw_floats(0, 2)}" '
            f'stiffness="{stiffness}" armature="{draw_floats(0.01, 0.1)}"'
        )
        if joint_type == "free":
            return f"<joint {attributes}/>"
        limited = rng.choice(["true", "false"])
        return (
            f'<joint {attributes} axis="{draw_floats(-1, 1, 3)}" pos="{draw_floats(-0.1, 0.1, 3)}" '
            f'range="{draw_floats(-0.3, -0.05)} {draw_floats(0.05, 0.3)}" limited="{limited}" '
            f'margin="{rng.choice([0, 0.02, 0.4])}" ref="{draw_floats(-0.1, 0.1)}" '
            f'springref="{draw_floats(-0.1, 0.1)}" {draw_solver_attributes("limit")}/>'
        )

    def draw_body(body_id):
        joint_types = rng.choice(["hinge", "hinge", "slide"], rng.choice([0, 1, 1, 2]))
        if parent_ids[body_id] < 0 and (body_id == 0 or rng.random() < 0.5):
            joint_types = ["free"] if seed % 3 else ["slide", "hinge", "slide"]
        child_ids = np.flatnonzero(parent_ids == body_id)
        elements = [*map(draw_joint, joint_types), draw_geom(), *map(draw_body, child_ids)]
        pose = f'pos="{draw_floats(-0.2, 0.2, 3)}" quat="{draw_floats(-1, 1, 4)}"'
        return f'<body name="body{body_id}" {pose}>{"".join(elements)}</body>'

    trees = "".join(map(draw_body, np.flatnonzero(parent_ids < 0)))
    fluid = 'density="50" viscosity="0.3"' if seed % 4 < 2 else ""
    return mujoco.MjModel.from_xml_string(f"""
    <mujoco>
      <compiler angle="radian"/>
      <option integrator="{["Euler", "RK4"][seed % 2]}" timestep="0.004" tolerance="0"
        gravity="{draw_floats(-1, 1, 2)} -9" impratio="{draw_floats(1, 3)}" {fluid}/>
      <worldbody>
        <geom type="plane" size="1 1 1" pos="0 0 -0.15" euler="{draw_floats(-0.7, 0.7, 3)}"
          {draw_contact_attributes()}/>
        {draw_geom()}{trees}
      </worldbody>
      <contact><exclude body1="body0" body2="body{body_count - 1}"/></contact>
      <actuator>{"".join(motors)}</actuator>
    </mujoco>""")


def make_random_states(m, count, qpos_std=0.2, qvel_std=2.0):
    """Return `count` normally distributed `States` around `m.qpos0`, with a fixed seed."""
    rng = np.random.default_rng(0)
    qpos, qvel, ctrl = (rng.normal(size=(count, size)) for size in (m.nq, m.nv, m.nu))
    return States(m.qpos0 + qpos_std * qpos, qvel_std * qvel, ctrl)
