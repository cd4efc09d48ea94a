"""The jobs of `benchmarks.accelerator`.

Each compiles for the named plans, and returns a function that times some of them. The process
prints a line of JSON when it has compiled, reads which plans to time, and prints its rows.
"""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import jax

import jaxpg
from benchmarks import checks, microbenchmarks, plain_jax, plain_ppo, workloads
from benchmarks.timing import Row, describe_hardware, measure_interleaved
from jaxpg.cli.batch_size import GPU_BATCH_SIZE

PLANS = {"kernel": jaxpg.CUDA, "XLA": jaxpg.ACCELERATOR}
ROBOT_HORIZON, ROBOT_NETWORK, TARGET_RETURN = 50, (64, 64), 6000
Measure = Callable[[list[str]], Any]


def prepare_checks(plan_names: list[str], name: str) -> Measure:
    """Run one group of checks under one plan."""
    (plan_name,) = plan_names
    rows = [
        row | {"label": f"{plan_name}: {row['label']}"}
        for row in checks.CHECKS[name](PLANS[plan_name])
    ]
    return lambda _: rows


def prepare_training(plan_names: list[str], **changes: Any) -> Measure:
    """Compile complete training runs on Pendulum-v1, whose steps are all alive."""
    workload = workloads.PENDULUM._replace(**changes)
    steps = workload.seeds * workload.trajectories * workloads.build_problem(workload).env.horizon
    jobs = {name: workloads.make_run_job(workload, plan=PLANS[name]) for name in plan_names}
    return _prepare_comparison(jobs, "plain JAX", plain_jax.make_job(workload), lambda _: steps)


def prepare_ppo(plan_names: list[str], seeds: int, **sizes: int) -> Measure:
    """Compile PPO on Pendulum-v1, with the same sizes and networks as `plain_ppo`."""
    env, config = jaxpg.envs.make("Pendulum-v1"), plain_ppo.Config(**sizes)  # type: ignore[arg-type]
    steps = config.num_envs * config.num_steps * config.num_updates

    def make_job(plan_name: str) -> Callable:
        algo = checks.build_with_plan(
            PLANS[plan_name],
            env,
            "ppo",
            batch_size=config.num_envs,
            segment_length=config.num_steps,
            epochs=config.epochs,
            minibatch_size=config.minibatch_size,
            baseline=jaxpg.Critic(minibatch_size=config.minibatch_size),
        )
        # The budget includes the episodes from which the first statistics come.
        budget = steps + int(algo.init(jax.random.key(0)).live_steps)
        return partial(jaxpg.run, algo, seeds, steps=budget, evaluations=0, progress=False)

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple:
        state, obs, reward, *_ = env.step(key, state, action)
        return state, obs, reward, False

    train = plain_ppo.make_train(*plain_ppo.add_time_limit(env.reset, step, env.horizon), 1, config)
    baseline = partial(jax.jit(jax.vmap(train)), jax.random.split(jax.random.key(0), seeds))
    jobs = {plan_name: make_job(plan_name) for plan_name in plan_names}
    return _prepare_comparison(jobs, "plain JAX", baseline, lambda _: seeds * steps)


def prepare_rollouts(plan_names: list[str], count: int) -> Measure:
    """Compile `problem.sample` and gymnax's rollouts, which store their steps too."""
    key = jax.random.key(0)
    build_problem = partial(workloads.build_problem, workloads.PENDULUM)
    params, horizon = build_problem().policy.init(key), microbenchmarks.HORIZON
    baseline = microbenchmarks.make_gymnax_rollouts(key, params, count)
    jobs = {
        name: partial(build_problem(plan=PLANS[name]).sample, key, params, count)
        for name in plan_names
    }
    return _prepare_comparison(jobs, "plain JAX", baseline, lambda _: count * horizon)


def prepare_robots(impl: str, plan_names: list[str], name: str, count: int) -> Measure:
    """Check a robot against MuJoCo, and compile `evaluate` and the same policy in MJX or Warp."""
    from benchmarks.robots import make_mjx_rollouts
    from jaxpg.envs.robots import read_model

    env = jaxpg.envs.make(name, ROBOT_HORIZON, **checks.NONTERMINATING_ROBOTS.get(name, {}))
    policy, model = jaxpg.policies.mlp(env, ROBOT_NETWORK), read_model(env.settings["xml_file"])
    key, jobs = jax.random.key(0), {}
    params = policy.init(key)
    for plan_name in plan_names:
        problem = jaxpg.Problem(env, policy, plan=PLANS[plan_name])
        checks.check_rollout_kernel(problem)
        if not (check := checks.compare_with_mujoco(problem, params, model))["passed"]:
            raise RuntimeError(f"{plan_name}: {check}")
        jobs[plan_name] = partial(problem.evaluate, key, params, count)
    peer = partial(make_mjx_rollouts(problem, model, count, impl), key, params)

    def count_steps(result: Any) -> int:
        return int(result.lengths.sum()) if isinstance(result, tuple) else count * env.horizon

    return _prepare_comparison(jobs, {"jax": "MJX", "warp": "Warp"}[impl], peer, count_steps)


def prepare_returns(plan_names: list[str], name: str, steps: int) -> Measure:
    """Compile the default for large batches. The result is one seed's time to a return."""
    env, (plan_name,) = jaxpg.envs.make(name), plan_names
    algo = checks.build_with_plan(PLANS[plan_name], env, "default", batch_size=GPU_BATCH_SIZE)
    run = partial(jaxpg.run, algo, [100], evaluations=20, progress=False)
    run(steps=20 * GPU_BATCH_SIZE * algo.parts["segment_length"], evaluations=1)

    def measure_rows(_: list[str]) -> list[Row]:
        curves = run(steps=steps).curves
        is_reached = curves["return"] >= TARGET_RETURN
        first = curves[is_reached][["wall_time", "steps"]].min()
        row = {
            f"time to {TARGET_RETURN} (s)": first.wall_time,
            "steps (millions)": first.steps / 1e6,
            "final return": curves["return"].iloc[-1],
            "total time (s)": curves.wall_time.iloc[-1],
        }
        return [{column: float(value) for column, value in row.items()}]

    return measure_rows


def _prepare_comparison(
    jobs: dict[str, Callable], peer: str, peer_job: Callable, count_steps: Callable[[Any], int]
) -> Measure:
    """Call each job once. The results are live steps per second, and speed-ups over `peer`."""
    jobs = jobs | {peer: peer_job}
    steps = {name: count_steps(jax.block_until_ready(job())) for name, job in jobs.items()}

    def measure_rows(plan_names: list[str]) -> list[Row]:
        selected = {name: jobs[name] for name in (*plan_names, peer)}
        _, seconds = measure_interleaved(selected, 3, is_warm=True)
        speeds = {name: steps[name] / seconds[name] / 1e6 for name in selected}
        row = {f"{name} (million steps/s)": speed for name, speed in speeds.items()}
        for name in plan_names:
            row[f"speed-up of {name} over {peer}"] = speeds[name] / speeds[peer]
        return [row]

    return measure_rows


JOBS: dict[str, Callable[..., Measure]] = {
    "hardware": lambda: lambda _: describe_hardware(),
    "checks": prepare_checks,
    "training": prepare_training,
    "ppo": prepare_ppo,
    "rollouts": prepare_rollouts,
    "robots": partial(prepare_robots, "jax"),
    "warp": partial(prepare_robots, "warp"),
    "returns": prepare_returns,
}

if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        measure = JOBS[sys.argv[1]](**json.loads(sys.argv[2]))
    print(json.dumps(True), flush=True)
    print(json.dumps(measure(json.loads(input()))), flush=True)
