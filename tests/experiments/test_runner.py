"""`run` and `sweep`: their curves, their options, and the agents that they return."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxpg
from tests.helpers import oracle
from tests.helpers.experiments import make_lqr_gpomdp, record_compilations


def make_svrpg(lr=0.05, slip=0.1, size=6):
    env = jaxpg.envs.make("Chain-exact", slip=slip)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), 0.9)
    return jaxpg.svrpg(problem, optax.adam(lr), 5 * size, size, 2)


@pytest.fixture(scope="module")
def algo():
    return make_svrpg()


@pytest.fixture(scope="module")
def runs(algo):
    return jaxpg.run(algo, 5, 600, 40, exact=True, progress=False)


def test_each_point_shows_the_last_iterate_within_its_budget(algo, runs):
    states = [algo.init(jax.random.key(3))]
    while states[-1].trajectories <= 600:
        states.append(algo.step(states[-1])[0])
    compute_objective = jax.jit(algo.problem.objective)
    curve = runs.curves[runs.curves.seed == 3]
    assert curve.trajectories.tolist() == list(range(0, 601, 15))
    for row in curve.itertuples():
        state = [state for state in states if state.trajectories <= row.trajectories][-1]
        expected_counts = state.trajectories, state.updates, int(state.live_steps)
        assert (row.sampled, row.updates, row.live_steps) == expected_counts
        assert row.objective == oracle.approx_relative(compute_objective(state.params), 1e-3)
    assert curve.wall_time.is_monotonic_increasing
    assert curve.train_return.isna().tolist() == (curve.updates == 0).tolist()
    evaluation_errors = runs.curves.discounted_return - runs.curves.objective
    assert oracle.compute_max_z_score(evaluation_errors, 0) < 4


def test_other_seeds_and_evaluations_change_no_run_and_compile_nothing(algo, runs):
    with record_compilations() as compilations:
        fewer_evaluations = jaxpg.run(algo, [9, 8, 7, 6, 3], 600, 7, exact=True, progress=False)
        no_evaluations = jaxpg.run(algo, 5, 600, evaluations=0, progress=False)
    assert not compilations
    for actual in (fewer_evaluations, no_evaluations):
        chex.assert_trees_all_equal(actual.state(seed=3), runs.state(seed=3))
    assert fewer_evaluations.curves["return"].iloc[-1] == runs.matrix().loc[3, 600]
    assert no_evaluations.curves.sampled.tolist() == [588] * 5
    assert "train_return" in repr(no_evaluations) and "<table" in runs._repr_html_()
    seed_difference = oracle.flatten_tree(runs.params(3)) - oracle.flatten_tree(runs.params(4))
    assert np.abs(seed_difference).max() > 0.1


def test_progress_bar_and_tensorboard_report_every_row(algo, tmp_path, capsys):
    jaxpg.run(algo, 5, 600, 40, exact=True, tensorboard=tmp_path)
    assert "100%" in capsys.readouterr().err
    log = next(tmp_path.iterdir()).read_bytes()
    assert [log.count(b"discounted_return/seed_%d" % seed) for seed in range(5)] == [41] * 5


def test_run_works_under_debug_nans(algo):
    with jax.debug_nans(True):
        assert jaxpg.run(algo, 1, 60, 2, progress=False).curves.train_return.isna().sum() == 1


def test_agent_of_a_run_saves_and_loads_only_with_its_policy(algo, runs, tmp_path):
    env, policy, directory = algo.problem.env, algo.problem.policy, tmp_path / "my agent é"
    agent, obs = runs.agent(seed=3), jnp.eye(4)[0]
    agent.save(directory)
    loaded = jaxpg.Agent.load(directory, env, policy)
    chex.assert_trees_all_equal(loaded.params, runs.params(3))
    actions = jax.vmap(loaded.act, (None, 0))(obs, oracle.make_keys(2000))
    probability = np.exp(policy.log_prob(agent.params, obs, 1))
    assert oracle.compute_max_z_score(actions, probability) < 4
    assert loaded.act(obs) == (probability > 0.5)

    sharper_policy = jaxpg.policies.categorical(
        policy.init, lambda params, obs: 2 * policy.distribution(params, obs).logits
    )
    with pytest.raises(ValueError, match="policy outputs differ"):
        jaxpg.Agent.load(directory, env, sharper_policy)
    with pytest.raises(ValueError, match="holds results already"):
        agent.save(directory)


@pytest.mark.slow
def test_sweep_compiles_once_per_group_and_equals_separate_runs(tmp_path):
    grid = {"lr": [0.0, 0.1, 3e38], "slip": np.array([0.1, 0.4]), "size": [6, 2]}
    with record_compilations() as compilations:
        runs = jaxpg.sweep(make_svrpg, grid, 3, 600, 6, out=tmp_path, progress=False)
    assert compilations.count("jit(_train)") == 2
    assert list(runs.curves)[:6] == ["lr", "slip", "size", "seed", "trajectories", "return"]
    assert len(runs.curves) == 12 * 3 * 7

    single_run = jaxpg.run(make_svrpg(0.1, 0.4, 2), [2], 600, 6, progress=False)
    cell = runs.select(lr=0.1, slip=0.4, size=2)
    chex.assert_trees_all_close(cell.params(2), single_run.params(), atol=1e-3)
    np.testing.assert_allclose(cell.matrix().loc[2], single_run.matrix().loc[2], 1e-5)

    final_rows = runs.curves[runs.curves.trajectories == 600]
    should_diverge = (final_rows.lr > 1).tolist()
    assert final_rows.diverged.tolist() == final_rows.diverged_at.notna().tolist() == should_diverge
    assert np.isfinite(runs.params(0, lr=3e38, slip=0.1, size=6)[0]["weight"]).all()
    assert jaxpg.table(runs).frame["diverged"].tolist() == [0] * 8 + [3] * 4

    trained, untrained = (runs.select(slip=0.1, size=2, lr=lr) for lr in (0.1, 0.0))
    assert trained.areas().mean() > untrained.areas().mean()
    expected_areas = runs.curves.groupby(["lr", "slip", "size"])["return"].apply(
        lambda returns: np.trapezoid(returns.to_numpy().reshape(3, 7)).mean()
    )
    with pytest.warns(UserWarning, match="best (slip|size).*edge"):
        assert tuple(runs.best().values()) == expected_areas.idxmax()

    loaded = jaxpg.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.curves, runs.curves)
    chex.assert_trees_all_equal(loaded.params(2, **cell.cells[0]), cell.params(2))
    ax = jaxpg.plot_sensitivity(loaded.select(size=2), "slip", Figure().subplots())
    assert ax.lines[1].get_ydata()[1] == pytest.approx(cell.areas().mean())
    with pytest.raises(ValueError, match="name one cell"):
        runs.params(0)


@pytest.mark.slow
def test_params_keep_params_and_eval_mode(tmp_path):
    algo = make_lqr_gpomdp()
    initial_params = jax.tree.map(lambda x: np.full(x.shape, -0.7), algo.problem.shapes.params)
    options = {"params": initial_params, "keep_params": [0, 14], "eval_mode": True}

    def run_with(**changes):
        return jaxpg.run(algo, 2, 40, 4, 2000, tmp_path, progress=False, **options | changes)

    runs = run_with()
    state, _ = jaxpg.train(algo, algo.init(jax.random.key(1), initial_params), 14)
    for actual in (runs, jaxpg.load(tmp_path)):
        chex.assert_trees_all_close(actual.at(0).params(1), initial_params)
        chex.assert_trees_all_close(actual.at(14).params(1), state.params, rtol=1e-5)
    chex.assert_trees_all_close(runs.at(14).agent(1).params, state.params, rtol=1e-5)
    with pytest.raises(ValueError, match=r"kept at \[0, 14\], not at 10"):
        runs.at(10)

    env = algo.problem.env
    sampled_return, mode_return = (
        jaxpg.Problem(env, jaxpg.policies.mlp(env, (), std), 1.0).objective(initial_params)
        for std in (1, 1e-6)
    )
    initial_means = runs.curves[runs.curves.trajectories == 0][["return", "mode_return"]].mean()
    np.testing.assert_allclose(initial_means, [sampled_return, mode_return], rtol=0.03)
    assert sampled_return < 1.1 * mode_return

    for message, changes in {
        "params was given": {"params": jax.tree.map(np.negative, initial_params)},
        "keep_params was": {"keep_params": [3]},
        "each of keep_params": {"keep_params": [41]},
        "the policy needs": {"params": np.zeros(3)},
    }.items():
        with pytest.raises(ValueError, match=message):
            run_with(**changes)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"slip": [0.1, 1.5]}, {}, "slip must be between"),
        ({"lr": 0.1}, {}, "must be a list"),
        ({"lr": [0.1, 0.1]}, {}, r"no duplicates, not \[0.1, 0.1\]"),
        ({"seed": [1]}, {}, "names a column"),
        ({"size": [2, 200]}, {}, "raise trajectories"),
        ({"lr": [0.1]}, {"seeds": [1, 1]}, r"none twice, not \[1, 1\]"),
        ({"lr": [0.1]}, {"eval_trajectories": 0}, "eval_trajectories must be"),
    ],
)
def test_invalid_sweep_is_rejected_before_anything_is_written(grid, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxpg.sweep(make_svrpg, grid, trajectories=100, out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()
