"""Runs give the same results on any number of threads, calls, devices and hosts."""

import socket

import chex
import jax
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.experiments import workers
from jaxpg.experiments.workers import Workers
from tests.helpers import job, oracle
from tests.helpers.samples import make_linear_problem


def run_job(budget, out=None):
    """Make the call that job.py makes, in this process."""
    return jaxpg.run(job.make_algorithm(), 5, budget, budget // 100, out=out, progress=False)


def assert_same_random_draws(actual, expected):
    """Compare only early returns: rounding depends on the layout, and chaos soon magnifies it."""
    np.testing.assert_array_equal(actual.curves.updates, expected.curves.updates)
    np.testing.assert_allclose(actual.matrix().iloc[:, :2], expected.matrix().iloc[:, :2], 1e-3)


def test_runs_in_threads_use_the_callers_prng_setting(monkeypatch):
    monkeypatch.setattr(workers, "count_cores", lambda: 2)
    algo = jaxpg.gpomdp(make_linear_problem(horizon=3), optax.sgd(0.01), 2)
    with jax.threefry_partitionable(False):
        expected = jaxpg.train(algo, jax.random.key(0), 4)[0].params
        actual = jaxpg.run(algo, 2, 4, 0, progress=False).params(0)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5)
    # The setting matters: the default draws other parameters.
    default_params = oracle.flatten_tree(algo.init(jax.random.key(0)).params)
    assert np.abs(default_params - oracle.flatten_tree(expected)).max() > 0.2


def test_threads_inherit_the_callers_jax_settings():
    def get_settings():
        return jax.default_matmul_precision.value, jax.debug_nans.value, jax.config.jax_disable_jit

    with jax.default_matmul_precision("bfloat16"), jax.debug_nans(True), jax.disable_jit():
        actual = workers.run_in_threads([get_settings] * 2, thread_count=2)
    assert actual == [("bfloat16", True, True)] * 2


@pytest.mark.slow
def test_runs_that_exceed_the_memory_are_split_into_several_calls(monkeypatch):
    def make_gpomdp(lr):
        return jaxpg.gpomdp(oracle.make_problem(plan=jaxpg.ACCELERATOR), optax.adam(lr), 8)

    def compute_returns():
        return jaxpg.sweep(make_gpomdp, {"lr": [0.1]}, 7, 200, 2, progress=False).matrix()

    expected, algo = compute_returns(), make_gpomdp(0.1)
    state_shapes = jax.eval_shape(algo.init, jax.random.key(0))
    monkeypatch.setattr(workers, "count_cores", lambda: 1)
    assert Workers.from_algorithm(algo, state_shapes, 7, 16).vmap_size == 7
    # Half of the device's memory is available, and that half holds 3.5 runs.
    device_bytes = 2 * 3.5 * (algo.working_bytes + 32 * 24)
    monkeypatch.setattr(workers, "get_device_memory_bytes", lambda: int(device_bytes))
    assert Workers.from_algorithm(algo, state_shapes, 7, 16).vmap_size == 3
    np.testing.assert_allclose(compute_returns(), expected, 1e-5)


@pytest.mark.slow
def test_run_on_four_devices_resumes_on_one(python, tmp_path):
    process = python(job.__file__, "devices", tmp_path, 300, JAX_NUM_CPU_DEVICES="4")
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and stdout.startswith("4 "), stderr
    resumed = run_job(400, tmp_path)
    assert [machine["devices"] for machine in resumed.settings["machines"]] == [4, 1]
    assert_same_random_draws(resumed, run_job(400))


@pytest.mark.slow
def test_two_hosts_return_the_same_results(python, tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
    processes = [python(job.__file__, "host", tmp_path, 300, address, index) for index in range(2)]
    outputs = [process.communicate(timeout=240) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    first_result, second_result = (stdout.splitlines()[-1] for stdout, _ in outputs)
    assert first_result == second_result and first_result.startswith("2 ")
    assert_same_random_draws(jaxpg.load(tmp_path), run_job(300))
