"""`World.step` against `mj_step` in edge cases, and the validation of its arguments."""

import jax
import mujoco
import numpy as np
import pytest

from jaxpg import physics
from jaxpg.physics import mujoco_api
from jaxpg.physics.supported_features import SUPPORTED_DISABLE_FLAGS
from tests.helpers.mujoco_reference import (
    compute_relative_errors,
    compute_step_errors,
    evaluate_in_mujoco,
    make_body_xml,
    make_model,
    step_in_jaxpg,
    step_in_mujoco,
    use_converged_solver,
)
from tests.helpers.random_models import States, make_random_model, make_random_states


def test_parallel_vertical_capsules_match_mujoco():
    capsule = '<body pos="{} 0 {}"><freejoint/><geom type="capsule" size=".1 {}"/></body>'
    m = make_model(capsule.format(0, 0.39, 0.3) + capsule.format(0.19, 0.5, 0.2))
    states = make_random_states(m, 40, qpos_std=0)
    states.qpos[:, 9] = np.linspace(0.21, 1, 40)  # the height of the second capsule
    assert evaluate_in_mujoco(m, states, lambda data: {"ncon": data.ncon})["ncon"].max() == 4
    assert compute_step_errors(m, states).max() < 1e-4


@pytest.mark.parametrize(
    ("options", "slide", "hinge", "geom"),
    [
        ('density="-100" viscosity="2"', 'damping="-30"', "", 'solref="-1000"'),
        ("", 'damping="-30"', 'damping="1" range="-.1 .1" solreflimit=".1 -2"', 'margin="-.005"'),
        *[
            pytest.param('density="100" viscosity="-2"', "", "", geom, marks=pytest.mark.slow)
            for geom in ('solref=".05 -.5"', 'solref=".05 0" priority="1"', 'solref="0 1"')
        ],
    ],
)
def test_negative_parameters_match_mujoco(options, slide, hinge, geom):
    joints = f'<joint type="slide" axis="0 0 1" {slide}/><joint axis="0 1 0" {hinge}/>'
    body = f'<body pos="0 0 .09">{joints}<geom size=".1" {geom}/></body>'
    m = use_converged_solver(make_model(body, f"<option {options}/>"))
    states = make_random_states(m, 30, qpos_std=0.02, qvel_std=1.0)
    with mujoco_api.suppress_warnings():  # MuJoCo logs each solref of mixed signs.
        assert compute_step_errors(m, states).max() < 1e-4


def test_fast_rotation_far_from_origin_matches_mujoco():
    option = '<option integrator="RK4" timestep="0.02"/>'
    m = make_model(make_body_xml(geom='type="capsule"'), option, floor="")
    states = make_random_states(m, 20, qvel_std=20)
    states.qpos[:, 0] += 500
    actual_qpos, _ = step_in_jaxpg(physics.load(m), states)
    expected_qpos, _ = step_in_mujoco(m, states)
    assert compute_relative_errors(actual_qpos[:, 3:], expected_qpos[:, 3:]).max() < 2e-6


@pytest.mark.matrix("contact")
@pytest.mark.parametrize("flag", sorted(SUPPORTED_DISABLE_FLAGS))
def test_disabled_flag_matches_mujoco(flag):
    m = make_random_model(6, body_count=3)
    m.opt.disableflags = getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}")
    assert np.quantile(compute_step_errors(m, make_random_states(m, 50)), 0.9) < 1e-3


def test_jvp_matches_mujoco_finite_differences():
    m = make_model(make_body_xml(), '<option tolerance="0"/>')
    world, tangent = physics.load(m), np.random.default_rng(0).normal(size=6)
    _, actual = jax.jvp(
        lambda qvel: world.step(world.state(qvel=qvel)).qvel, (np.zeros(6),), (tangent,)
    )
    epsilon = 1e-6
    qvel = epsilon * np.stack([tangent, -tangent])
    _, next_qvel = step_in_mujoco(m, States(np.tile(m.qpos0, (2, 1)), qvel, np.zeros((2, 0))))
    np.testing.assert_allclose(actual, (next_qvel[0] - next_qvel[1]) / (2 * epsilon), atol=1e-4)


def test_world_rejects_invalid_state_and_ctrl():
    world = physics.load(make_model(make_body_xml()))
    with pytest.raises(ValueError, match=r"qpos has shape \(6,\), but this model needs \(7,\)"):
        world.state(np.zeros(6))
    with pytest.raises(ValueError, match="ctrl has shape"):
        world.step(world.state(), np.zeros(1))
    with pytest.raises(TypeError, match=r"state must be a physics\.State, not a tuple"):
        world.step(tuple(world.state()))
