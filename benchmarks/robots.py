"""`python -m benchmarks.robots`: the robots' speed against MuJoCo, envpool and MJX, on one core.

A linear policy is trained for each task, and every simulator is timed on that policy's episodes.
"""

import copy
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import tyro

import jaxpg
from benchmarks.timing import measure_interleaved, measure_seconds, write_report
from jaxpg.envs.robots import TASKS, read_model
from jaxpg.physics import State

BATCH_SIZE = 64
RECORDED_STEP_COUNT = 4096
ROUND_COUNT = 5
ENVPOOL_ENV_COUNT = 16


class Job(NamedTuple):
    """A function to time, and the number of environment steps in one call."""

    run: Callable[[], Any]
    step_count: int


def main(
    names: tuple[str, ...] = tuple(TASKS),
    steps: int = 1_000_000,
    with_mjx: tuple[str, ...] = tuple(TASKS),
    out: Path = Path("runs/robots"),
) -> None:
    """Run the benchmark. The machine should otherwise be idle.

    Args:
        names: The tasks.
        steps: The number of environment steps for training each policy.
        with_mjx: The tasks to time in MJX too, which takes up to a minute to compile each.
        out: The path of the table, which is written with the suffixes .md and .json.
    """
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rows = []
    for name in names:
        with ProcessPoolExecutor(1, get_context("spawn")) as new_process:
            startup_seconds = new_process.submit(time_first_result, name).result()
        step_times = time_simulators(name, steps, include_mjx=name in with_mjx)
        rows.append({"task": name, "first result, s": startup_seconds} | step_times)
        write_report(out, {"robots": rows})


def time_first_result(name: str) -> float:
    """Return the seconds from `envs.make(name)` to the first returns. Call it in a new process."""

    def evaluate_policy() -> Any:
        env, key = jaxpg.envs.make(name), jax.random.key(0)
        policy = jaxpg.policies.mlp(env, (), output_scale=0.0)
        return jaxpg.Problem(env, policy).evaluate(key, policy.init(key), BATCH_SIZE)

    return round(measure_seconds(evaluate_policy), 1)


def time_simulators(name: str, training_steps: int, include_mjx: bool) -> dict[str, Any]:
    """Return the table's columns with each simulator's µs for one environment step of `name`."""
    env, key = jaxpg.envs.make(name), jax.random.key(0)
    algo = jaxpg.default_algorithm(env, hidden=())
    agent = jaxpg.run(algo, 1, steps=training_steps, evaluations=0, progress=False).agent()
    evaluate = partial(algo.problem.evaluate, key, agent.params, BATCH_SIZE)
    episodes, (states, actions) = evaluate(), _record_steps(env, agent)
    # Shuffling puts unrelated states into the lanes of one vector, as in training.
    indices = np.random.default_rng(0).permutation(RECORDED_STEP_COUNT).reshape(-1, BATCH_SIZE)
    batches = jax.tree.map(lambda leaf: jnp.asarray(leaf[indices]), (states, actions))
    step_batch = jax.vmap(partial(env.step, key))
    step_batches = jax.jit(partial(jax.lax.map, lambda batch: step_batch(*batch)))
    m, frame_skip = read_model(env.settings["xml_file"]), env.settings["frame_skip"]
    jobs = {
        "evaluate": Job(evaluate, int(episodes.lengths.sum())),
        "vmap(step)": Job(partial(step_batches, batches), RECORDED_STEP_COUNT),
        "MuJoCo": _make_mujoco_job(m, frame_skip, states, actions),
    }
    if find_spec("envpool"):
        jobs["envpool"] = _make_envpool_job(name, agent)
    if include_mjx:
        jobs["MJX"] = _make_mjx_job(m, frame_skip, *jax.tree.map(lambda leaf: leaf[0], batches))
    _, job_seconds = measure_interleaved(
        {label: job.run for label, job in jobs.items()}, ROUND_COUNT
    )
    microseconds = {label: job_seconds[label] / job.step_count * 1e6 for label, job in jobs.items()}
    return {
        "return": round(float(episodes.returns.mean())),
        "length": round(float(episodes.lengths.mean())),
        **{f"{label}, µs": float(f"{value:.3g}") for label, value in microseconds.items()},
        "MuJoCo ÷ evaluate": round(microseconds["MuJoCo"] / microseconds["evaluate"], 1),
        "MuJoCo ÷ vmap(step)": round(microseconds["MuJoCo"] / microseconds["vmap(step)"], 1),
    }


def make_mjx_rollouts(problem: jaxpg.Problem, model: Any, count: int, impl: str) -> Callable:
    """Return `rollouts(key, params)`, which runs `count` full-length episodes of `model` in MJX.

    `impl` is MJX's implementation, "jax" or "warp".
    """
    env, policy = problem.env, problem.policy
    # Warp has one pool of contacts for all worlds, and a limit on the constraints of each.
    capacities = {"naconmax": 32 * count, "njmax": 160} if impl == "warp" else {}
    initial_data, step_mjx = _make_mjx_step(model, env.settings["frame_skip"], impl, **capacities)

    def run_episode(params: Any, key: jax.Array) -> jax.Array:
        def step(data: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            obs = jnp.append(data.qpos, data.qvel)[-problem.shapes.obs.size :]
            data = step_mjx(data.replace(ctrl=policy.act(params, obs, key)))
            # The reward reads the state, so that the physics is not dead code.
            return data, data.qvel[0]

        (state, _), keys = env.reset(key), jax.random.split(key, env.horizon)
        data = initial_data.replace(qpos=state.qpos, qvel=state.qvel)
        _, rewards = jax.lax.scan(step, data, keys)
        return rewards.sum()

    run_episodes = jax.vmap(run_episode, (None, 0))
    return jax.jit(lambda key, params: run_episodes(params, jax.random.split(key, count)))


def _record_steps(env: jaxpg.Env, agent: jaxpg.Agent) -> tuple[State, np.ndarray]:
    """Return `RECORDED_STEP_COUNT` states and clipped actions, from consecutive episodes."""
    steps: list[tuple[State, jax.Array]] = []
    keys = iter(jax.random.split(jax.random.key(1), 3 * RECORDED_STEP_COUNT))
    while len(steps) < RECORDED_STEP_COUNT:
        state, obs = env.reset(next(keys))
        for _ in range(min(env.horizon, RECORDED_STEP_COUNT - len(steps))):
            action = agent.act(obs, next(keys))
            steps.append((state, env.action_space.clip_action(action)))
            state, obs, _, terminated = env.step(None, state, action)
            if terminated:
                break
    return jax.tree.map(lambda *leaves: np.stack(leaves), *steps)


def _make_mujoco_job(m: Any, frame_skip: int, states: State, actions: np.ndarray) -> Job:
    data, inputs = mujoco.MjData(m), list(zip(*map(np.float64, (*states, actions)), strict=True))

    def replay_steps() -> None:
        for step_inputs in inputs:
            data.qpos, data.qvel, data.qacc_warmstart, data.ctrl = step_inputs
            mujoco.mj_step(m, data, frame_skip)

    return Job(replay_steps, len(inputs))


def _make_envpool_job(name: str, agent: jaxpg.Agent) -> Job:
    """Return a job that replays the actions of `agent`, so that the policy is not timed."""
    import envpool

    def create_pool() -> tuple[Any, np.ndarray]:
        pool = envpool.make(name, "gymnasium", num_envs=ENVPOOL_ENV_COUNT, num_threads=1, seed=0)
        return pool, pool.reset()[0]

    (pool, obs), actions = create_pool(), []
    for key in jax.random.split(jax.random.key(2), RECORDED_STEP_COUNT // ENVPOOL_ENV_COUNT):
        action = np.asarray(agent.act(np.float32(obs), key), float)
        actions.append(action.clip(pool.action_space.low, pool.action_space.high))
        obs = pool.step(actions[-1])[0]
    unused_pools = [create_pool()[0] for _ in range(ROUND_COUNT + 1)]
    used_pools: list[Any] = []  # These stay referenced, so that their destructors are not timed.

    def replay_actions() -> None:
        used_pools.append(unused_pools.pop())
        for action in actions:
            used_pools[-1].step(action)

    return Job(replay_actions, ENVPOOL_ENV_COUNT * len(actions))


def _make_mjx_job(m: Any, frame_skip: int, states: State, actions: jax.Array) -> Job:
    initial_data, step_mjx = _make_mjx_step(m, frame_skip)

    def step(state: State, ctrl: jax.Array) -> jax.Array:
        fields = {"qpos": state.qpos, "qvel": state.qvel, "qacc_warmstart": state.qacc}
        return step_mjx(initial_data.replace(**fields, ctrl=ctrl)).qvel

    return Job(partial(jax.jit(jax.vmap(step)), states, actions), len(actions))


def _make_mjx_step(
    m: Any, frame_skip: int, impl: str = "jax", **capacities: int
) -> tuple[Any, Callable]:
    """Return an initial `mjx.Data`, and a function that advances one by `frame_skip` time steps."""
    from mujoco import mjx

    m = copy.copy(m)
    m.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # MJX has no PGS solver.
    model = mjx.put_model(m, impl=impl)
    step = partial(jax.lax.fori_loop, 0, frame_skip, lambda _, data: mjx.step(model, data))
    return mjx.make_data(m, impl=impl, **capacities), step


if __name__ == "__main__":
    tyro.cli(main)
