"""MuJoCo's rigid-body dynamics in pure JAX, specialised to one model at trace time.

`load` turns a `mujoco.MjModel` into a `World`, whose `step` advances a `State` as `mj_step` does.
Array names and sizes (`qpos`, `nq`, `nv`, `nu`, `nbody`) are MuJoCo's. Units are the model's, which
the docstrings assume to be SI, with angles in radians.
"""

# To read the engine, start at `forward.forward`. As in MuJoCo's source, `m` is an `MjModel`.
#
#   Stage of mj_step                    Module
#   mj_kinematics, mj_comVel            kinematics
#   mj_makeM, mj_rne                    smooth
#   mj_collision                        collision_driver, collision_primitive
#   mj_makeConstraint                   constraint, constraint_rows, solver_parameters
#   mj_passive                          passive
#   mj_fwdActuation                     actuation
#   mj_fwdConstraint                    solver, linear_system
#   mj_Euler, mj_RungeKutta             integrators
#   mj_comPos, mj_rnePostConstraint     data

from jaxpg.physics.forward import State
from jaxpg.physics.loading import load
from jaxpg.physics.world import World

__all__ = ["State", "World", "load"]
