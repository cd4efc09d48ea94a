"""Each stage of the engine against the same stage of MuJoCo."""

from functools import partial

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from jaxpg import physics
from jaxpg.envs.robots import TASKS, read_model
from jaxpg.physics import collision_driver, integrators, passive, smooth
from jaxpg.physics.data import Data
from jaxpg.physics.forward import forward
from jaxpg.physics.kinematics import compute_body_motion
from jaxpg.physics.mujoco_api import JNT_FREE
from jaxpg.physics.world import jit_stages
from tests.helpers.mujoco_reference import (
    compute_relative_errors,
    evaluate_in_mujoco,
    use_converged_solver,
)
from tests.helpers.random_models import make_random_model, make_random_states

DATA_FIELDS = ("xpos", "cinert", "cvel", "qfrc_actuator", "qfrc_constraint", "cfrc_ext")
STAGE_OUTPUTS = {
    "kinematics": ("xpos", "cvel"),
    "inertia": ("mass_matrix", "cinert", "body_invweight0", "dof_invweight0"),
    "bias": ("passive_minus_bias", "qfrc_actuator"),
    "contacts": ("contact_checksum",),
    "constraint forces": ("qacc", "qfrc_constraint", "cfrc_ext"),
    "integration": ("qpos", "qvel"),
}
SLOW_MODELS = (0, *range(2, 9), *(spec.xml_file for spec in TASKS.values()))  # seeds and files


def compute_checksum_terms(numpy, dist, pos, normal):
    """Return 11 numbers whose sum over contacts identifies a set of contacts, in any order."""
    return numpy.hstack([1, dist, pos, normal, dist * pos])


def compute_contact_checksum(model, poses):
    def compute_terms(pair, contact, origin):
        terms = compute_checksum_terms(jnp, contact.dist, origin + contact.pos, contact.normal)
        return terms * (contact.dist < pair.margin)

    origins = poses.origin[model.mj_model.geom_bodyid[model.plane_pairs.geom2]]
    plane_contacts = collision_driver.compute_plane_contacts(model, poses)
    checksum = jax.vmap(compute_terms)(model.plane_pairs, plane_contacts, origins).sum(0)
    candidates = collision_driver.find_contact_candidates(model, poses)
    if candidates is None:
        return checksum
    return candidates.sum_over_contacts(
        lambda contact: compute_terms(contact.pair, contact.geometry, poses.origin[-1]), checksum
    )


def mask_free_joints(m, dof_invweight0):
    """Zero the dofs of free joints. They have no limits, which alone read `dof_invweight0`."""
    return dof_invweight0 * (m.jnt_type[m.dof_jntid] != JNT_FREE)


def run_jaxpg_stages(world, qpos, qvel, ctrl):
    model = world.model
    state = forward(model, world.state(qpos, qvel), ctrl)
    data, next_state = (
        Data(model, state, ctrl),
        integrators.simulate_steps(model, state, ctrl, 1).state,
    )
    poses = data.poses
    body_systems = smooth.make_body_systems(model, poses, *compute_body_motion(model, poses, qvel))
    body_force = smooth.project_to_joint_space(model, poses, body_systems).force
    body_invweight0, dof_invweight0 = smooth.compute_invweight0(model)
    return {name: getattr(data, name) for name in DATA_FIELDS} | {
        "mass_matrix": smooth.compute_mass_matrix(model, poses),
        "body_invweight0": body_invweight0,
        "dof_invweight0": mask_free_joints(model.mj_model, dof_invweight0),
        "passive_minus_bias": body_force + passive.compute_spring_damper_force(model, qpos, qvel),
        "contact_checksum": compute_contact_checksum(model, poses),
        "qacc": state.qacc,
        "qpos": next_state.qpos,
        "qvel": next_state.qvel,
    }


def run_mujoco_stages(data):
    m = data.model
    outputs = {name: getattr(data, name).copy() for name in (*DATA_FIELDS, "qacc")}
    outputs["cfrc_ext"][m.body_weldid == 0] = 0  # jaxpg computes no force on static bodies.
    outputs["mass_matrix"] = np.zeros((m.nv, m.nv))
    for row, basis_vector in zip(outputs["mass_matrix"], np.eye(m.nv), strict=True):
        mujoco.mj_mulM(m, data, row, basis_vector)
    checksum_terms = [
        compute_checksum_terms(np, contact.dist, contact.pos, contact.frame[:3])
        for contact in data.contact
        if contact.efc_address >= 0
    ]
    outputs["contact_checksum"] = sum(checksum_terms, np.zeros(11))
    outputs["passive_minus_bias"] = data.qfrc_passive - data.qfrc_bias
    outputs["body_invweight0"] = m.body_invweight0[:, 0]
    outputs["dof_invweight0"] = mask_free_joints(m, m.dof_invweight0)
    mujoco.mj_step(m, data)
    return outputs | {"qpos": data.qpos, "qvel": data.qvel}


def compute_stage_errors(m, states):
    """Return the relative errors `[N]` of each output in `STAGE_OUTPUTS`."""
    world = physics.load(m)
    actual = jax.vmap(jit_stages(world.model, partial(run_jaxpg_stages, world)))(*states)
    expected = evaluate_in_mujoco(m, states, run_mujoco_stages)
    assert expected["qfrc_constraint"].any()
    return {name: compute_relative_errors(actual[name], expected[name]) for name in expected}


@pytest.fixture(
    scope="module",
    params=[1, *(pytest.param(source, marks=pytest.mark.slow) for source in SLOW_MODELS)],
)
def float64_errors(request):
    if isinstance(request.param, str):
        m, qpos_std = read_model(request.param), 1.0
    else:
        m, qpos_std = make_random_model(request.param), 0.2
    with jax.enable_x64(True):
        return compute_stage_errors(use_converged_solver(m), make_random_states(m, 64, qpos_std))


@pytest.mark.parametrize("stage", STAGE_OUTPUTS)
def test_stage_matches_mujoco_in_float64(float64_errors, stage):
    for name in STAGE_OUTPUTS[stage]:
        assert float64_errors[name].max() < 1e-8, name


@pytest.mark.slow
@pytest.mark.parametrize("seed", [3, 4, *range(10, 30)])
def test_kernel_matches_mujoco_on_random_models(seed):
    m = make_random_model(seed)
    for name, errors in compute_stage_errors(m, make_random_states(m, 200)).items():
        assert np.median(errors) < 1e-4 and np.quantile(errors, 0.99) < 1e-2, name
