"""The workloads of `plain_jax` and further ones, as jobs for plain JAX and for jaxpg."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax

import jaxpg
from benchmarks import plain_jax
from benchmarks.plain_jax import Workload

WORKLOADS = plain_jax.WORKLOADS | {
    "acrobot-odd": Workload("Acrobot-v1", (48,), "svrpg", 37, 7, 5, 2, 7),
    "reacher-hapg": Workload("Reacher-misc", (32,), "hapg", 50, 13, 4, 8, 6),
    "cartpole-trained": Workload("CartPole-v1", (64,), "svrpg", 25, 10, 3, 4, 10, 0.0),
    "cartpole-uneven": Workload("CartPole-v1", (64,), "hapg", 25, 10, 3, 4, 10, 0.0),
}
PENDULUM = WORKLOADS["pendulum-svrpg"]
# These start from a trained policy. With smaller logits, its episodes vary widely in length.
LOGIT_SCALES = {"cartpole-trained": 1.0, "cartpole-uneven": 0.25}


def train_cartpole_weights() -> list[list]:
    """Return the weight matrices of a 4-64-2 network without biases, trained on CartPole-v1."""
    env = jaxpg.envs.make("CartPole-v1")
    freeze_biases = optax.masked(optax.set_to_zero(), [{"weight": False, "bias": True}] * 2)
    optimizer = optax.chain(optax.adam(0.005), freeze_biases)
    algo = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env)), optimizer, 16)
    state, _ = jaxpg.train(algo, jax.random.key(0), 3000)
    return [layer["weight"].tolist() for layer in state.params]


def build_problem(workload: Workload, weights: list | None = None, **options: Any) -> jaxpg.Problem:
    """Return the problem that `plain_jax` solves, optionally with initial `weights`."""
    env = jaxpg.envs.make(workload.env)
    policy = jaxpg.policies.mlp(env, workload.hidden)
    if weights is not None:
        layers = [{"weight": jnp.array(w), "bias": jnp.zeros(len(w[0]))} for w in weights]
        policy = jaxpg.Policy(lambda _: layers, policy.network)
    return jaxpg.Problem(env, policy, plain_jax.DISCOUNT, baseline=None, **options)


def build_algorithm(
    workload: Workload, weights: list | None = None, **options: Any
) -> jaxpg.Algorithm:
    """Return the method of `workload`. `options` go to its `Problem`."""
    inner_sizes = workload.inner_batch_size, workload.epoch_length
    return getattr(jaxpg, workload.algorithm)(
        build_problem(workload, weights, **options),
        optax.adam(workload.learning_rate),
        workload.batch_size,
        *(inner_sizes if workload.epoch_length else ()),
    )


def make_run_job(workload: Workload, weights: list | None = None, **options: Any) -> Callable:
    """Return `workload` as a call of `jaxpg.run` without evaluation."""
    algo = build_algorithm(workload, weights, **options)
    return partial(jaxpg.run, algo, workload.seeds, workload.trajectories, 0, progress=False)


def make_jobs(workload: Workload, weights: list | None = None) -> dict[str, Callable]:
    """Return the same training in plain JAX, with `jaxpg.run`, and as `jit(vmap(train))`."""
    import gymnax

    gymnax.make(workload.env)  # Keeps gymnax's import out of the baseline's first call.
    algo, plain_job = build_algorithm(workload, weights), plain_jax.make_job(workload)
    train = jax.jit(jax.vmap(lambda key: jaxpg.train(algo, key, workload.trajectories)))

    def run_baseline() -> Any:
        with _patch_initial_weights(weights):
            return plain_job()

    return {
        "plain": run_baseline,
        "run": make_run_job(workload, weights),
        "vmap": partial(train, jax.random.split(jax.random.key(0), workload.seeds)),
    }


def _patch_initial_weights(weights: list | None) -> AbstractContextManager:
    """Make the baseline start from `weights`, without changing its code."""
    if weights is None:
        return nullcontext()
    by_shape = {(len(w), len(w[0])): w for w in weights}
    return mock.patch(
        "jax.nn.initializers.glorot_uniform", lambda: lambda _, shape: jnp.array(by_shape[shape])
    )
