"""A small experiment that tests run in a subprocess: `job.py MODE DIRECTORY BUDGET`.

The modes:
    save_always: Slow rounds, each followed by a checkpoint.
    save_on_signal: Slow rounds, with a checkpoint only on a signal or at the end.
    custom: `sweep_custom_method`, with slow rounds.
    devices: Also checks that a batch that is sharded over all devices equals an unsharded one.
    host: One of two JAX processes. It takes the coordinator's address and its index in addition.
"""

import dataclasses
import logging
import re
import signal
import sys
import time
from pathlib import Path

import chex
import jax
import optax

import jaxpg
from jaxpg.experiments.scheduler import TrainingScheduler

PLAN = dataclasses.replace(jaxpg.CPU, cpu_options=(("xla_backend_optimization_level", 0),))
SAVE_SECONDS = {"save_always": 0, "save_on_signal": 1e9, "devices": 3, "host": 3}
ROUND_DELAY_SECONDS = 0.15


def make_algorithm(
    learning_rate=0.02,
    gravity=10.0,
    activation=jaxpg.layers.tanh,
    batch_size=6,
    wrap_env=lambda env: env,
    **problem_options,
):
    """Return PAGE-PG on a short cart-pole. With the defaults, it made tests/data/format-1."""
    env = wrap_env(jaxpg.envs.make("Cartpole-rllab", horizon=20, gravity=gravity))
    policy = jaxpg.policies.mlp(env, (4,), activation=activation)
    problem = jaxpg.Problem(env, policy, plan=PLAN, **problem_options)
    return jaxpg.page_pg(problem, optax.adam(learning_rate), batch_size, 3, 0.3)


def sweep_custom_method(steps, out, edit=("", "")):
    """Sweep the first method in docs/extending.md, with `edit[0]` replaced by `edit[1]`."""
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text(encoding="utf-8")
    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1].replace(*edit), namespace)
    env = jaxpg.envs.make("Cartpole-rllab")
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (8,)), plan=PLAN)
    options = {"steps": steps, "out": out, "progress": False, "save_seconds": 0}
    return jaxpg.sweep(
        lambda rate: namespace["momentum_pg"](problem, rate), {"rate": [0.001, 0.01]}, 2, **options
    )


def check_sharded_batch_equals_unsharded():
    unsharded = make_algorithm().problem
    results = []
    for problem in (unsharded, dataclasses.replace(unsharded, devices=jax.devices())):
        correction = jaxpg.parts.importance(self_normalize=True)
        algo = jaxpg.svrpg(problem, optax.sgd(1e-4), 1001, 601, 2, correction=correction)
        runs = jaxpg.run(algo, 2, 2203, 0, progress=False)
        batch = problem.sample(jax.random.key(0), runs.params(1), 7)
        results.append((runs.params(1), runs.curves.live_steps.to_numpy(), batch.returns))
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-5)


def delay_rounds():
    """Sleep after each round, so that the job does not finish before its test kills it."""
    run_round = TrainingScheduler._run_round

    def run_round_and_sleep(*args):
        run_round(*args)
        time.sleep(ROUND_DELAY_SECONDS)

    TrainingScheduler._run_round = run_round_and_sleep


def main(mode, directory, budget, coordinator_address=None, process_index=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    budget = int(budget)
    if mode == "host":
        jax.distributed.initialize(
            coordinator_address,
            2,
            int(process_index),
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator_address,
        )
    if mode in ("save_always", "save_on_signal", "custom"):
        delay_rounds()
    if mode == "custom":
        sweep_custom_method(budget, directory)
        return
    algo = make_algorithm()
    runs = jaxpg.run(algo, 5, budget, budget // 100, out=directory, save_seconds=SAVE_SECONDS[mode])
    assert not logging.root.handlers
    print(jax.device_count(), runs.curves["return"].sum())
    if mode == "devices":
        check_sharded_batch_equals_unsharded()


if __name__ == "__main__":
    main(*sys.argv[1:])
