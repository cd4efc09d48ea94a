"""The sample of each stored format loads, resumes, and rejects an edited experiment."""

import dataclasses
import json
import re
import shutil
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxpg
from jaxpg.storage import directories
from jaxpg.storage.migrations import migrate_record, migrate_state_paths
from jaxpg.storage.record import Record
from tests.helpers import job, samples
from tests.helpers.experiments import assert_curves_equal
from tests.helpers.samples import DATA_DIRECTORY

# These versions of JAX trace the samples of formats 5 and 6 to the same operations, so with them
# only jaxpg could change a hash, and it must not.
TRUST_PROBES = jax.__version_info__[:2] not in ((0, 11), (0, 12))
PENDULUM_OBS = [[1, 0, 0], [0, -1, 3]]


@pytest.fixture
def copy_sample(tmp_path):
    return lambda name: shutil.copytree(DATA_DIRECTORY / name, tmp_path / name)


def assert_matches_csv(runs, name, **tolerance):
    expected = pd.read_csv(DATA_DIRECTORY / f"{name}.csv")
    actual = runs.curves[list(expected)]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, **tolerance)


def assert_uses_current_names(directory):
    """Check that a resumed copy of a sample has every probe of the sample, and no stale array.

    A stored probe whose key matched no current one would check nothing.
    """
    sample, resumed = map(directories.read_record, (DATA_DIRECTORY / directory.name, directory))
    assert len(directories.list_checkpoints(directory)) == 2
    for index, group in enumerate(resumed.groups):
        assert set() < sample.get_probes(index).keys() <= resumed.get_probes(index).keys()
        assert resumed.get_state(index).keys() == set(group["state_paths"])


def run_page_pg(out, **edits):
    return jaxpg.run(job.make_algorithm(**edits), 2, 400, 4, out=out, progress=False)


def run_gpomdp_default(out, **edits):
    env = jaxpg.envs.make("Pendulum-v1", horizon=15)
    algo = jaxpg.default_algorithm(env, "gpomdp", batch_size=6, hidden=(4,), **edits)
    return jaxpg.run(algo, 2, 80, 4, out=out, progress=False)


def sweep_with_narrower_bounds(out):
    def narrow_bounds(env):
        return dataclasses.replace(env, action_space=jaxpg.Continuous((1,), low=-1, high=1))

    make_algorithm = partial(samples.make_practical_svrpg, wrap_env=narrow_bounds)
    return samples.sweep_practical_svrpg(out, make_algorithm)


@pytest.mark.parametrize(
    "name",
    [
        path.name
        for path in sorted(DATA_DIRECTORY.glob("format-*"))
        if path.is_dir() and not path.name.endswith("-agent")
    ],
)
def test_sample_loads_with_its_curves(name):
    assert_matches_csv(jaxpg.load(DATA_DIRECTORY / name), name)


run_edited_ppo = partial(samples.run_ppo, critic_rate=0.02)


@pytest.mark.matrix("format-5")
@pytest.mark.parametrize(
    ("name", "run_edited", "message"),
    [
        ("format-1", partial(run_page_pg, learning_rate=0.0201), "the optimizer .* changed"),
        ("format-1", partial(run_page_pg, activation=jax.nn.relu), "the network .* changed"),
        ("format-1-sweep", sweep_with_narrower_bounds, "rewards changed.*did not clip"),
        ("format-2", partial(samples.sweep_momentum_method, momentum=0.9), "the method changed"),
        (
            "format-2-default",
            partial(run_gpomdp_default, learning_rate=0.05),
            'the optimizer .* changed.*"gpomdp", batch_size=6',
        ),
        ("format-3", run_edited_ppo, "the critic's optimizer changed"),
        (
            "format-4",
            partial(samples.sweep_gpomdp, make_optimizer=optax.sgd),
            "the optimizer .* changed",
        ),
        (
            "format-5",
            partial(samples.sweep_entropy_method, bonus=100.0),
            "the environment's rewards changed",
        ),
        ("format-5-ppo", partial(run_edited_ppo, keep_params=[100]), "the baseline changed"),
        ("format-6", partial(run_edited_ppo, keep_params=[100]), "the baseline changed"),
    ],
)
def test_sample_rejects_an_edited_experiment(copy_sample, name, run_edited, message):
    directory = copy_sample(name)
    with pytest.raises(ValueError, match=message):
        run_edited(directory)
    assert len(directories.list_checkpoints(directory)) == 1


def test_format_1_resumes(copy_sample):
    directory = copy_sample("format-1")
    stored = jaxpg.load(directory)
    assert stored.params(1)[0]["weight"].shape == (4, 4)
    resumed = run_page_pg(directory)
    pd.testing.assert_frame_equal(resumed.matrix().loc[:, :200], stored.matrix())
    assert resumed.curves.sampled.max() > 390
    assert_uses_current_names(directory)


def test_format_1_sweep_resumes_in_mid_epoch_to_the_results_of_that_release(copy_sample):
    directory = copy_sample("format-1-sweep")
    resumed = samples.sweep_practical_svrpg(directory)
    assert_matches_csv(resumed, "format-1-sweep-finished", rtol=1e-3)
    pd.testing.assert_frame_equal(jaxpg.load(directory).curves, resumed.curves)
    assert resumed.state(0, rate=0.01, length=2).inner_updates >= 0
    assert_uses_current_names(directory)

    problem = samples.make_practical_svrpg(0.03, 3).problem
    stored_agent = jaxpg.Agent.load(DATA_DIRECTORY / "format-1-agent", problem.env, problem.policy)
    for agent in (stored_agent, resumed.agent(1, rate=0.03, length=3)):
        np.testing.assert_allclose(agent.act(PENDULUM_OBS), [[-0.70796], [0.03297]], atol=1e-3)


def test_format_1_default_explains_why_it_cannot_resume(copy_sample):
    env = jaxpg.envs.make("CartPole-v1")
    algo = jaxpg.default_algorithm(env, hidden=(4,))
    with pytest.raises(ValueError, match=r"no longer exists.*clipped its observations"):
        jaxpg.run(algo, 2, 60, 3, out=copy_sample("format-1-default"), progress=False)
    with pytest.raises(ValueError, match=r"docs/format\.md shows how"):
        jaxpg.Agent.load(DATA_DIRECTORY / "format-1-default-agent", env, algo.problem.policy)


@pytest.fixture(scope="module")
def old_default():
    """The function of that name in docs/format.md."""
    page = (DATA_DIRECTORY.parents[1] / "docs/format.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    return namespace["old_default"]


def test_format_1_default_agent_loads_with_the_documented_policy(old_default):
    env = jaxpg.envs.make("CartPole-v1")
    agent = jaxpg.Agent.load(DATA_DIRECTORY / "format-1-default-agent", env, old_default(env, (4,)))
    params = jaxpg.load(DATA_DIRECTORY / "format-1-default").params(1)
    chex.assert_trees_all_equal(agent.params, params)
    logits = agent.policy.distribution(params, jnp.array([2, 3, -0.2, -3])).logits
    np.testing.assert_allclose(logits, [0.388362, -0.388362], 1e-5)


def test_format_2_resumes(copy_sample):
    directory = copy_sample("format-2")
    resumed = samples.sweep_momentum_method(directory, 500)
    assert_curves_equal(resumed, samples.sweep_momentum_method(None, 500), rtol=1e-3)
    assert_uses_current_names(directory)


def test_format_2_agent_loads():
    problem = samples.make_linear_problem(horizon=5)
    agent = jaxpg.Agent.load(DATA_DIRECTORY / "format-2-agent", problem.env, problem.policy)
    expected = jaxpg.load(DATA_DIRECTORY / "format-2").params(1, rate=0.02)
    chex.assert_trees_all_equal(agent.params, expected)


def test_format_2_default_resumes_as_gpomdp(copy_sample):
    directory = copy_sample("format-2-default")
    assert_curves_equal(run_gpomdp_default(directory), run_gpomdp_default(None), rtol=1e-3)
    assert_uses_current_names(directory)


def test_format_2_default_agent_loads_with_the_policy_of_gpomdp():
    directory = DATA_DIRECTORY / "format-2-default-agent"
    env = jaxpg.envs.make("Pendulum-v1", horizon=15)
    with pytest.raises(ValueError, match='"gpomdp", batch_size=6'):
        jaxpg.Agent.load(directory, env, jaxpg.default_algorithm(env, hidden=(4,)).problem.policy)

    algo = jaxpg.default_algorithm(env, "gpomdp", batch_size=6, hidden=(4,))
    agent = jaxpg.Agent.load(directory, env, algo.problem.policy)
    np.testing.assert_allclose(agent.act(PENDULUM_OBS), [[0.060335], [0.174126]], 1e-4)
    expected = jaxpg.load(DATA_DIRECTORY / "format-2-default").params(1)
    chex.assert_trees_all_equal(agent.params, expected)


def test_format_2_loads_if_it_was_killed_during_an_extension(copy_sample):
    directory = copy_sample("format-2")
    path = directories.list_checkpoints(directory)[-1] / "meta.json"
    meta = json.loads(path.read_bytes())
    path.write_text(json.dumps(meta | {"marks": [*meta["marks"], 2 * meta["marks"][-1]]}))
    actual, expected = jaxpg.load(directory), jaxpg.load(DATA_DIRECTORY / "format-2")
    assert_curves_equal(actual, expected)
    assert actual.split()[0].matrix().equals(expected.split()[0].matrix())


def test_format_3_resumes(copy_sample):
    directory = copy_sample("format-3")
    stored = jaxpg.load(directory)
    resumed = samples.run_ppo(directory, 300)
    assert stored.params(1)["count"] == 200 and resumed.params(1)["count"] == 296
    assert (resumed.matrix()[200] == stored.matrix()[200]).all()
    assert (resumed.matrix()[300] != stored.matrix()[200]).all()
    assert_uses_current_names(directory)


def test_format_4_loads_the_progress_and_snapshots_of_an_interrupted_growth():
    runs = jaxpg.load(DATA_DIRECTORY / "format-4")
    assert runs.progress.tolist() == [[0.25, 0.25], [1, 0.25]]
    assert runs.at(10).params(1, lr=0.01)[0]["weight"].shape == (2, 1)


@pytest.mark.slow
def test_format_4_resumes(copy_sample):
    directory = copy_sample("format-4")
    resumed, uninterrupted = samples.sweep_gpomdp(directory), samples.sweep_gpomdp(None)
    assert_curves_equal(resumed, uninterrupted, rtol=1e-3)
    snapshots = (runs.at(10).params(1, lr=0.1) for runs in (resumed, uninterrupted))
    chex.assert_trees_all_close(*snapshots, rtol=1e-3)
    assert_uses_current_names(directory)


def test_format_5_resumes(copy_sample):
    directory = copy_sample("format-5")
    resumed = samples.sweep_entropy_method(directory, 12, trust_probes=TRUST_PROBES)
    expected = pd.read_csv(DATA_DIRECTORY / "format-5-finished.csv")
    np.testing.assert_allclose(resumed.curves["return"], expected["return"], rtol=1e-3)
    assert_uses_current_names(directory)


@pytest.mark.parametrize("name", ["format-5-ppo", "format-6"])
def test_actor_critic_sample_resumes_to_the_results_of_its_release(copy_sample, name):
    directory = copy_sample(name)
    stored = jaxpg.load(directory)
    resumed = samples.run_ppo(directory, 300, keep_params=[100], trust_probes=TRUST_PROBES)
    assert_matches_csv(resumed, f"{name}-finished", rtol=1e-3)
    chex.assert_trees_all_equal(resumed.at(100).params(1), stored.at(100).params(1))
    assert_uses_current_names(directory)

    agent = resumed.agent(1)
    stored_agent = jaxpg.Agent.load(DATA_DIRECTORY / f"{name}-agent", agent.env, agent.policy)
    chex.assert_trees_all_equal(stored_agent.params, stored.params(1))


def test_shards_of_formats_5_and_6_join(copy_sample, tmp_path):
    copy_sample("format-6")
    path = directories.list_checkpoints(copy_sample("format-5-ppo"))[-1] / "meta.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"seeds": [2, 3]}))
    joined = jaxpg.load(tmp_path)
    assert joined.seeds == [0, 1, 2, 3]
    expected = jaxpg.load(DATA_DIRECTORY / "format-5-ppo").at(100).params(1)
    chex.assert_trees_all_equal(joined.at(100).params(3), expected)


def migrate_paths(stored_paths, current_paths, version=5):
    """Return the stored path that each path of a migrated state came from."""
    arrays = {f"0/state/{path}": np.array([path]) for path in stored_paths}
    meta = {"kind": "runs", "families": [{"settings": {"algorithm": "ppo"}}]}
    record = migrate_record(Record(meta, arrays), version)
    migrate_state_paths(record, 0, current_paths)
    return {path: array.item() for path, array in record.get_state(0).items()}


def test_state_migration_renames_built_in_fields_at_any_depth():
    stored_by_current = {
        ".memory.env_state.last_return": ".memory.streams.returns",
        ".memory.critic.return_statistics['mean']": ".memory.critic.returns['mean']",
        ".memory.env_state.rollout_state.state.observed_angle": (
            ".memory.streams.cursors.state.seen_angle"
        ),
        # A user's fields, with a name of either format, that hold jaxpg's `RolloutState`.
        ".memory.cursors[0].episode_step": ".memory.cursors[0].age",
        ".memory.rollout_state.is_active": ".memory.rollout_state.running",
    }
    actual = migrate_paths(stored_by_current.values(), list(stored_by_current))
    assert actual == stored_by_current


def test_state_migration_keeps_a_custom_memory_with_the_built_in_field_names():
    fields = ["cursors.obs", "cursors.age", "cursors.running", "earned", "returns", "ended"]
    paths = [f".memory.streams.{field}" for field in fields]
    paths += [".memory.critic.returns", ".memory.critic.return_statistics", ".memory['age']"]
    assert migrate_paths(paths, paths) == {path: path for path in paths}


def test_state_migration_leaves_the_current_format_unchanged():
    actual = migrate_paths([".memory.age"], [".memory.episode_step"], version=6)
    assert actual == {".memory.age": ".memory.age"}
