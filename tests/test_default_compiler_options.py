"""Each entry point once with the compiler's default options, which the quick suite lowers."""

import os

import chex
import jax
import optax

import jaxpg
from tests.helpers import tasks


def make_algorithm(**options):
    env = tasks.make_pendulum(horizon=20)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (16,)), **options)
    return jaxpg.svrpg(problem, optax.sgd(1e-4), 6, 3, 2)


def assert_entry_points_equal_the_plain_plan():
    assert ("xla_backend_optimization_level", 1) in jaxpg.CPU.cpu_options
    assert not (os.environ["XLA_FLAGS"] or jax.config.values["jax_disable_most_optimizations"])
    key, algo = jax.random.key(0), make_algorithm()
    expected = jaxpg.train(make_algorithm(plan=jaxpg.PLAIN), key, 9)[0].params
    batched = jax.jit(jax.vmap(lambda key: jaxpg.train(algo, key, 9)[0].params))(key[None])
    actual = [
        algo.step(algo.step(algo.init(key))[0])[0].params,
        jaxpg.train(algo, key, 9)[0].params,
        jaxpg.run(algo, 3, 9, 1, progress=False).params(0),
        jax.tree.map(lambda x: x[0], batched),
    ]
    chex.assert_trees_all_close(expected, *actual, atol=1e-4)
    assert optax.tree.norm(optax.tree.sub(expected, algo.init(key).params)) > 0.01


def test_step_train_run_and_vmap_equal_the_plain_plan(python):
    process = python(__file__, XLA_FLAGS="")
    assert process.wait() == 0, process.communicate()[1]


if __name__ == "__main__":
    assert_entry_points_equal_the_plain_plan()
