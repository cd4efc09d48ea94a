"""`jaxpg.method`: a user's `init` and `update`."""

import signal

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxpg
from jaxpg.storage import directories
from tests.helpers import job, oracle
from tests.helpers.processes import wait_until

KEY = jax.random.key(3)


@pytest.mark.slow
def test_custom_gpomdp_equals_built_in_and_reports_its_scalars(tmp_path):
    problem = oracle.make_problem()

    def update(key, params, count, batch):
        gradient = problem.gradient(params, batch)
        # "count" is also the name of a tuple's method.
        scalars = {"total": count + 1, "count": count + 1, "draw": jax.random.uniform(key)}
        params = optax.tree.add_scale(params, 0.1, gradient)
        return params, count + 1, scalars | {"gradient": gradient}

    algo = jaxpg.method(problem, lambda key, params: 0, update, 8, name="custom")
    state, history = jaxpg.train(algo, KEY, 80, records=10)
    expected, _ = jaxpg.train(jaxpg.gpomdp(problem, optax.sgd(0.1), 8), KEY, 80)
    chex.assert_trees_all_close(state._replace(memory=0), expected._replace(memory=0), atol=1e-5)
    assert history.count.tolist() == history.scalars["total"].tolist() == list(range(1, 11))
    assert len(set(history.draw.tolist())) == 10
    assert algo.step(state)[1].total == 11
    states, _ = jax.jit(jax.vmap(lambda key: jaxpg.train(algo, key, 80)))(jnp.stack([KEY, KEY]))
    chex.assert_trees_all_close(jax.tree.map(lambda x: x[1], states), state, atol=1e-5)
    assert jaxpg.diagnostics.errors(algo, state, KEY, 64, 4096).method.variance > 0

    runs = jaxpg.run(algo, [3, 4], 80, 20, tensorboard=tmp_path, progress=False)
    np.testing.assert_array_equal(runs.curves.total, runs.curves.updates.replace(0, np.nan))
    np.testing.assert_array_equal(runs.matrix("draw").loc[3, 8::2], history.draw)
    assert jaxpg.plot(runs, Figure().subplots(), metric="total").lines[0].get_ydata()[-1] == 10
    assert b"draw" in next(tmp_path.iterdir()).read_bytes()


@pytest.mark.parametrize(
    ("make_result", "message"),
    [
        (lambda params: (params, 0), r"must return \(params, memory, scalars\)"),
        (lambda params: (params, 0.5, {}), "initialise a float with 0.0"),
        (lambda params: (params, jnp.zeros(2, int), {}), r"returned int32\[2\]"),
        (lambda params: ([], 0, {}), "was given the params"),
        (lambda params: (params, 0, {"kl": jnp.zeros(2)}), "'kl' is not"),
        (lambda params: (params, 0, {"label": "text"}), "'label' is not"),
        (lambda params: (params, 0, {"return": 1}), "'return' names another column"),
    ],
)
def test_malformed_update_result_is_named(make_result, message):
    def update(key, params, memory, batch):
        return make_result(params)

    algo = jaxpg.method(oracle.make_problem(), lambda *_: 0, update, 2)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxpg.run(algo, 1, 4, 0, progress=False)


@pytest.mark.slow
def test_sweep_of_documented_method_resumes_after_sigkill(python, tmp_path):
    process = python(job.__file__, "custom", tmp_path, 300_000)
    wait_until(lambda: directories.list_checkpoints(tmp_path), process)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert jaxpg.load(tmp_path).curves.steps.max() < 300_000

    resumed, expected = (job.sweep_custom_method(300_000, out) for out in (tmp_path, None))
    frames = (runs.curves.drop(columns="wall_time") for runs in (resumed, expected))
    pd.testing.assert_frame_equal(*frames, check_exact=True)
    chex.assert_trees_all_equal(resumed.state(1, rate=0.01), expected.state(1, rate=0.01))
    final_returns = expected.select(rate=0.01).matrix().iloc[:, -1]
    assert (final_returns > 3 * expected.curves["return"][0]).all()
    with pytest.raises(ValueError, match="the method's update changed"):
        job.sweep_custom_method(300_000, tmp_path, edit=("0.9", "0.90001"))
    with pytest.raises(ValueError, match="started with steps=300000"):
        jaxpg.run(job.make_algorithm(), trajectories=300_000, out=tmp_path)
