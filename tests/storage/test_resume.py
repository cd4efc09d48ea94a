"""Resuming from checkpoints: after a finished call, a killed process or a failed save."""

import dataclasses
import functools
import json
import os
import shutil
import signal

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxpg
from jaxpg.storage import directories
from tests.helpers import job
from tests.helpers.experiments import assert_curves_equal
from tests.helpers.processes import wait_until

get_algorithm = functools.cache(job.make_algorithm)


def run_job(budget, out=None, algo=None, **options):
    """Make the call that job.py makes, in this process."""
    options = {"seeds": 5, "evaluations": budget // 100, "progress": False} | options
    return jaxpg.run(algo or get_algorithm(), trajectories=budget, out=out, **options)


def assert_runs_equal(actual, expected):
    assert_curves_equal(actual, expected)
    for seed in actual.seeds:
        chex.assert_trees_all_equal(actual.params(seed), expected.params(seed))


def read_files(directory):
    """Return the contents and the modification time of each file below `directory`."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "my run [1] #2 50% é*?"
    run_job(300, directory)
    return directory


@pytest.fixture
def directory(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / finished_directory.name)


def test_repeated_call_writes_nothing_and_larger_budget_extends(directory):
    original_files = read_files(directory)
    assert_runs_equal(run_job(300, directory), run_job(300))
    assert read_files(directory) == original_files
    assert_runs_equal(run_job(700, directory), run_job(700))
    assert_runs_equal(jaxpg.load(directory), run_job(700))
    assert jaxpg.load(directory).settings["machines"][0]["versions"]["jax"] == jax.__version__


def test_killed_job_keeps_its_checkpoints_and_releases_the_lock(python, tmp_path):
    budget, out = 20_000, tmp_path / "out"

    def read_min_completed():
        return directories.read_record(out).get_completed(0).min()

    # A second writer is rejected, and SIGKILL arrives in the middle of a save.
    process = python(job.__file__, "save_always", out, budget)
    wait_until(lambda: directories.list_checkpoints(out), process)
    with pytest.raises(ValueError, match="another process"):
        run_job(budget, out)
    wait_until(lambda: list(out.glob("*tmp*")), process)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    completed = [read_min_completed()]

    # These jobs do not save periodically, so any new progress was saved because of the signal.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        process, progress_bar = python(job.__file__, "save_on_signal", out, budget), ""
        while "return " not in progress_bar:
            assert process.poll() is None, progress_bar
            progress_bar += process.stderr.read(1)
        process.send_signal(signal_number)
        process.communicate()
        assert process.returncode == -signal_number
        completed.append(read_min_completed())

    assert 0 < completed[0] < completed[1] < completed[2] < budget
    assert jaxpg.load(out).curves.trajectories.max() <= completed[2]
    assert_runs_equal(run_job(budget, out), run_job(budget))


def scale_rewards(env):
    def step(*args):
        state, obs, reward, terminated = env.step(*args)
        return state, obs, 1.001 * reward, terminated

    return dataclasses.replace(env, step=step)


def halve_rate_late(count):
    return jnp.where(count < 5000, 0.02, 0.01)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("edits", "options", "message"),
    [
        ({"learning_rate": 0.0201}, {}, "the optimizer .* changed"),
        ({"learning_rate": halve_rate_late}, {}, "the optimizer .* changed"),
        ({"activation": jax.nn.relu}, {}, "the network .* changed"),
        ({"wrap_env": scale_rewards}, {}, "the environment's rewards changed"),
        ({"gravity": 9.0}, {}, "env.gravity was 10.0 and is now 9.0"),
        ({"batch_size": 7}, {}, "batch_size was 6 and is now 7"),
        ({"baseline": None}, {}, "baseline was mean and is now None"),
        ({}, {"seeds": 4}, "seeds was"),
        ({}, {"evaluations": 2}, "evaluations was 3"),
    ],
)
def test_resume_rejects_changed_settings(directory, edits, options, message):
    original_files = read_files(directory)
    with pytest.raises(ValueError, match=message):
        run_job(300, directory, job.make_algorithm(**edits), **options)
    assert read_files(directory) == original_files


def test_resume_rejects_a_state_that_lacks_a_leaf(directory):
    path = directories.list_checkpoints(directory)[-1] / "meta.json"
    meta = json.loads(path.read_text())
    del meta["dtypes"]["0/state/.memory.refresh"]
    path.write_text(json.dumps(meta))
    with pytest.raises(ValueError, match=r"the state has a new \.memory\.refresh"):
        run_job(300, directory)


def test_unusable_directories_are_rejected(directory, tmp_path):
    with pytest.raises(ValueError, match="started with trajectories=300"):
        run_job(200, directory)
    (tmp_path / "thesis.tex").write_text("unrelated")
    with pytest.raises(ValueError, match="holds other files"):
        run_job(300, tmp_path)
    with pytest.raises(ValueError, match="cannot write to the directory"):
        run_job(300, tmp_path / "thesis.tex" / "inside")
    with pytest.raises(ValueError, match="not a directory of jaxpg results"):
        jaxpg.load(directory / "checkpoint-000000000")
    assert {path.name for path in tmp_path.iterdir()} == {"thesis.tex", directory.name}


def test_truncated_checkpoint_is_reported_and_the_previous_one_resumes(directory):
    run_job(400, directory)
    newest = directories.list_checkpoints(directory)[-1]
    os.truncate(newest / "arrays.npz", (newest / "arrays.npz").stat().st_size // 2)
    with pytest.raises(ValueError, match=f"{newest.name} is damaged.*remove it"):
        run_job(400, directory)
    shutil.rmtree(newest)
    assert_runs_equal(run_job(400, directory), run_job(400))


def test_failed_save_preserves_the_last_checkpoint(directory, python):
    # A limit on the size of files simulates a full disk.
    script = """
import resource, signal, sys
from jaxpg.storage import directories
directory = directories.resolve_directory(sys.argv[1])
record = directories.read_record(directory)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
directories.write_record(directory, record)
"""
    assert "Earlier checkpoints are intact" in python("-c", script, directory).communicate()[1]
    assert_runs_equal(jaxpg.load(directory), run_job(300))
    assert_runs_equal(run_job(400, directory), run_job(400))


@pytest.mark.slow
def test_nested_optimizer_state_with_a_key_resumes(tmp_path):
    noisy_adamw = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.add_noise(0.01, 0.5, key=0),
        optax.inject_hyperparams(optax.adamw)(optax.cosine_decay_schedule(0.02, 100)),
    )
    optimizer = optax.chain(optax.MultiSteps(noisy_adamw, 2), optax.contrib.reduce_on_plateau())
    algo = jaxpg.gpomdp(get_algorithm().problem, optimizer, 4)
    run_job(100, tmp_path, algo, evaluations=0)
    resumed, uninterrupted = (run_job(200, out, algo, evaluations=0) for out in (tmp_path, None))
    chex.assert_trees_all_equal(resumed.params(4), uninterrupted.params(4))
    assert not resumed.state(4).diverged
