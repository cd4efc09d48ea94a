"""Correctness checks that a plan must pass on a device before it is timed there."""

import dataclasses
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxpg
from benchmarks.timing import Row

# With these settings no episode ends early, and an observation is a suffix of [qpos, qvel].
NONTERMINATING_ROBOTS: dict[str, Row] = {
    "Hopper-v5": {"terminate_when_unhealthy": False},
    "Ant-v5": {"terminate_when_unhealthy": False, "include_cfrc_ext_in_observation": False},
    "Humanoid-v5": {"terminate_when_unhealthy": False}
    | {
        f"include_{name}_in_observation": False
        for name in ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")
    },
}


def check_rollout_kernel(problem: jaxpg.Problem) -> None:
    """Raise if `problem` has a plan for GPU kernels, but XLA would run its rollouts."""
    if problem.plan and problem.plan.grid and not problem.explain().startswith("kernel"):
        raise RuntimeError(problem.explain())


def build_with_plan(
    plan: jaxpg.Plan, env: jaxpg.Env, method: str, **settings: Any
) -> jaxpg.Algorithm:
    """Return `default_algorithm(env, method, **settings)`, on a problem with `plan`."""
    with mock.patch(
        "jaxpg.algorithms.actor_critic.presets.Problem", partial(jaxpg.Problem, plan=plan)
    ):
        return jaxpg.default_algorithm(env, method, **settings)


def compare_with_mujoco(problem: jaxpg.Problem, params: Any, model: Any) -> Row:
    """Compare a robot's steps with MuJoCo's. Its observation must be a suffix of [qpos, qvel]."""
    import mujoco

    batch, data = jax.device_get(problem.sample(jax.random.key(0), params, 8)), mujoco.MjData(model)
    errors, obs_size = [], batch.obs.shape[-1]
    for step, trajectory in np.argwhere(batch.alive[1:])[:256]:
        state = np.pad(batch.obs[step, trajectory], (model.nq + model.nv - obs_size, 0))
        data.qpos, data.qvel = np.split(state, [model.nq])
        data.ctrl = batch.action[step, trajectory]
        mujoco.mj_step(model, data, problem.env.settings["frame_skip"])
        expected = np.append(data.qpos, data.qvel)[-obs_size:]
        errors.append(_compute_relative_error(batch.obs[step + 1, trajectory], expected))
    return _make_row("steps against MuJoCo", float(np.median(errors)), 1e-4)


def _build_cartpole(plan: jaxpg.Plan, std: float = 1.0) -> jaxpg.Problem:
    env = jaxpg.envs.make("Cartpole-rllab")
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, std=std), plan=plan)


def _compute_relative_error(actual: Any, expected: Any) -> float:
    actual, expected = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def _make_row(label: str, error: float, tolerance: float) -> Row:
    return {"label": label, "error": error, "tolerance": tolerance, "passed": error <= tolerance}


def _check_rollouts(plan: jaxpg.Plan) -> Iterator[Row]:
    """Compare episodes and segments with those of `PLAIN`."""

    def sample_steps(problem: jaxpg.Problem, key: Any) -> tuple:
        params = problem.policy.init(key)
        segments, _ = problem.segments(key, params, problem.start_segments(key, 13), 15)
        return problem.sample(key, params, 13), segments.obs

    keys = jax.random.split(jax.random.key(0), 5)
    for name in ("Pendulum-v1", "CartPole-v1"):
        env = jaxpg.envs.make(name, 12)
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env), plan=plan)
        check_rollout_kernel(problem)
        reference = dataclasses.replace(problem, plan=jaxpg.PLAIN)
        actual, expected = (
            jax.jit(jax.vmap(partial(sample_steps, x)))(keys) for x in (problem, reference)
        )
        yield _make_row(f"{name} against PLAIN", _compute_relative_error(actual, expected), 1e-3)


def _check_estimates(plan: jaxpg.Plan) -> Iterator[Row]:
    """Compare a gradient and a Hessian product with those of a CPU in float64."""

    def compute_estimates(problem: jaxpg.Problem, params: Any, batch: jaxpg.Batch) -> tuple:
        scaled = optax.tree.scale(0.99, params)
        return problem.gradient(scaled, batch), problem.hvp(params, batch, scaled)

    problem, key = _build_cartpole(plan), jax.random.key(0)
    params = problem.policy.init(key)
    batch = problem.sample(key, params, 256)
    actual, inputs = jax.device_get((compute_estimates(problem, params, batch), (params, batch)))
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        inputs = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, inputs)
        reference = dataclasses.replace(problem, plan=jaxpg.CPU)
        expected = jax.device_get(compute_estimates(reference, *inputs))
    for name, *pair in zip(("gradient", "Hessian product"), actual, expected, strict=True):
        yield _make_row(f"{name} against float64", _compute_relative_error(*pair), 1e-4)


def _check_weights(plan: jaxpg.Plan) -> Iterator[Row]:
    """Check that on-policy importance weights are 1, also at a low precision of matrix products."""
    problem, key = _build_cartpole(plan, std=0.01), jax.random.key(0)
    params = problem.policy.init(key)
    compute_log_probs = jax.vmap(jax.vmap(partial(problem.policy.log_prob, params)))
    estimate_correction = jax.jit(partial(jaxpg.parts.importance().estimate, problem, key, 256))
    for precision in ("tensorfloat32", "bfloat16"):
        with jax.default_matmul_precision(precision):
            batch = problem.sample(key, params, 256)
            log_ratios = compute_log_probs(batch.obs, batch.action) - batch.log_prob
            log_weights = jnp.where(batch.alive, log_ratios, 0).sum(0)
            weights = np.exp([log_weights, estimate_correction(params, params).log_weights])
        error = _compute_relative_error(weights, np.ones_like(weights))
        yield _make_row(f"weights of 1 under {precision}", error, 1e-2)


def _check_learner(plan: jaxpg.Plan) -> Iterator[Row]:
    """Compare one PPO update with `PLAIN`'s, in one thread block for each network and in many."""
    env, keys = jaxpg.envs.make("Pendulum-v1"), jax.random.split(jax.random.key(0), 3)

    def compute_update(algo: jaxpg.Algorithm, key: Any) -> Any:
        state = algo.init(key)
        updated, _ = algo.step(state)
        difference = optax.tree.sub(
            (updated.params["policy"], updated.critic.weights),
            (state.params["policy"], state.critic.weights),
        )
        return ravel_pytree(difference)[0]

    for batch_size, minibatch_size in ((16, 128), (1000, 4000)):
        settings: Row = {
            "batch_size": batch_size,
            "segment_length": 16,
            "epochs": 2,
            "minibatch_size": minibatch_size,
            "baseline": jaxpg.Critic(minibatch_size=minibatch_size),
        }
        algos = (build_with_plan(x, env, "ppo", **settings) for x in (plan, jaxpg.PLAIN))
        with jax.default_matmul_precision("highest"):
            actual, expected = (jax.jit(jax.vmap(partial(compute_update, x)))(keys) for x in algos)
        error = float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected))
        yield _make_row(f"PPO with minibatches of {minibatch_size} against PLAIN", error, 1e-2)


def _check_determinism(plan: jaxpg.Plan) -> Iterator[Row]:
    """Check that repeated and resumed runs are bitwise equal."""
    problem = _build_cartpole(plan)
    svrpg = jaxpg.svrpg(problem, optax.adam(0.01), 25, 10, 3)
    for algo in (svrpg, build_with_plan(plan, problem.env, "default")):
        run = partial(jaxpg.run, algo, 4, evaluations=0, progress=False)
        expected, repeated = (run(steps=20_000).params(3) for _ in range(2))
        yield _make_row(f"{algo.name}, repeated", _compute_relative_error(repeated, expected), 0)
        with tempfile.TemporaryDirectory() as directory:
            run(steps=8000, out=directory)
            resumed = run(steps=20_000, out=directory).params(3)
        yield _make_row(f"{algo.name}, resumed", _compute_relative_error(resumed, expected), 0)


CHECKS = {
    "rollouts": _check_rollouts,
    "estimates": _check_estimates,
    "weights": _check_weights,
    "learner": _check_learner,
    "determinism": _check_determinism,
}
