"""The solver's safeguards. Where one can be disabled, the test shows that it is needed."""

import jax
import numpy as np
import pytest

from jaxpg import physics
from jaxpg.envs.robots import read_model
from jaxpg.physics import constraint_rows, solver
from tests.helpers.mujoco_reference import compute_step_errors, make_model, use_converged_solver
from tests.helpers.random_models import make_random_model, make_random_states


def make_chain_model(link_count):
    """Return a free chain on the floor. Its condition number grows with `link_count`."""
    root = '<body pos="0 0 .049"><freejoint/><geom contype="0" size=".05"/>'
    link = (
        '<body pos=".2 0 0"><joint axis="0 1 1" range="-10 10" armature=".01"/>'
        '<geom contype="0" type="capsule" fromto="0 0 0 .15 0 0" size=".05"/>'
    )
    return use_converged_solver(make_model(root + link * link_count + "</body>" * (link_count + 1)))


@pytest.mark.slow
def test_backtracking_converges_where_full_newton_steps_cycle(monkeypatch):
    m = make_random_model(0)
    states = make_random_states(m, 5000, qpos_std=1.0, qvel_std=10)
    assert compute_step_errors(m, states).max() < 1e-2
    monkeypatch.setattr(solver, "FULL_STEP_COUNT", solver.MAX_ITERATIONS)
    assert compute_step_errors(m, states).max() > 0.1


@pytest.mark.slow
def test_model_too_large_to_unroll_matches_mujoco():
    m = make_chain_model(70)
    states = make_random_states(m, 8, qpos_std=0.001, qvel_std=0.3)
    with pytest.raises(ValueError, match=r"condition number .* for float32"):
        compute_step_errors(m, states)
    with jax.enable_x64(True):
        assert compute_step_errors(m, states).max() < 1e-7


@pytest.mark.slow
def test_iterative_refinement_keeps_long_chain_accurate(monkeypatch):
    m = make_chain_model(10)
    states = make_random_states(m, 64, qpos_std=0.001, qvel_std=0.3)
    refined_error = np.median(compute_step_errors(m, states))
    monkeypatch.setattr(solver, "REFINEMENT_STEP_COUNT", 0)
    assert refined_error < 2e-6 and 5 * refined_error < np.median(compute_step_errors(m, states))


def test_bounded_constraint_mass_keeps_zero_friction_accurate(monkeypatch):
    frictionless_world = physics.load(read_model("half_cheetah.xml"), friction_scale=0)
    m = use_converged_solver(frictionless_world.model.mj_model)
    states = make_random_states(m, 300, qpos_std=0.1, qvel_std=1)
    states.qpos[:, 1] -= 0.1  # into the floor
    assert np.quantile(compute_step_errors(m, states), 0.98) < 1e-2
    monkeypatch.setattr(constraint_rows, "MAX_RELATIVE_ROUNDING_ERROR", np.inf)
    assert not np.quantile(compute_step_errors(m, states), 0.9) < 0.1  # It may be NaN.
