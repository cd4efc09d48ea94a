"""Rollouts alone, the cost of each method, scaling, each interface, and the cost of checkpoints."""

import tempfile
from collections.abc import Callable
from functools import partial

import jax
import optax

import jaxpg
from benchmarks import workloads
from benchmarks.timing import Row, measure_interleaved, measure_seconds
from benchmarks.training import get_peak_megabytes
from benchmarks.workloads import PENDULUM

HORIZON = 200  # of Pendulum-v1


def make_gymnax_rollouts(key: jax.Array, params: list, count: int) -> Callable:
    """Return a job that samples `count` episodes of Pendulum-v1 with gymnax's `RolloutWrapper`."""
    from gymnax.experimental import RolloutWrapper

    def sample_action(params: list, obs: jax.Array, key: jax.Array) -> jax.Array:
        first, last = params
        hidden = jax.numpy.tanh(obs @ first["weight"] + first["bias"])
        return hidden @ last["weight"] + last["bias"] + jax.random.normal(key, (1,))

    wrapper = RolloutWrapper(sample_action, PENDULUM.env)
    return partial(wrapper.batch_rollout, jax.random.split(key, count), params)


def measure_rollouts(repeat_count: int) -> list[Row]:
    """Time `problem.sample` against gymnax's `RolloutWrapper`, on Pendulum-v1 with 64 units."""
    problem, key = workloads.build_problem(PENDULUM), jax.random.key(0)
    params = problem.policy.init(key)
    rows = []
    for count in (10, 100, 1000, 10_000, 100_000):
        jobs = {
            "gymnax": make_gymnax_rollouts(key, params, count),
            "jaxpg": partial(problem.sample, key, params, count),
        }
        _, seconds = measure_interleaved(jobs, repeat_count if count < 100_000 else 1)
        speeds = {
            f"{name} (million steps/s)": HORIZON * count / seconds[name] / 1e6 for name in jobs
        }
        speed_up = seconds["gymnax"] / seconds["jaxpg"]
        rows.append({"label": f"{count:,}", **speeds, "speed-up": speed_up})
    return rows


def measure_methods(repeat_count: int) -> list[Row]:
    """Time one long run of each episodic method with batches of 25, nearly all inner ones."""
    problem, budget = workloads.build_problem(PENDULUM), 5000
    arguments = dict.fromkeys(("reinforce", "gpomdp", "n_harpg", "n_pg_igt"), ())
    arguments |= dict.fromkeys(("svrpg", "srvr_pg", "hapg"), (25, budget))
    arguments |= {"storm_pg": (25, 0.5), "page_pg": (25, 0.001), "def_pg": (25, 0.001)}

    def make_job(name: str) -> Callable:
        algo = getattr(jaxpg, name)(problem, optax.adam(1e-4), 25, *arguments[name])
        return partial(jaxpg.run, algo, 1, budget, 0, progress=False)

    _, seconds = measure_interleaved({name: make_job(name) for name in arguments}, repeat_count)
    return [
        {
            "label": name,
            "time per step (ns)": 1e9 * seconds[name] / budget / HORIZON,
            "time relative to gpomdp": seconds[name] / seconds["gpomdp"],
        }
        for name in arguments
    ]


def measure_scaling(repeat_count: int) -> list[Row]:
    """Time ten times the horizon, batch, seeds and budget, and a batch of a million."""

    def make_job(
        horizon: int = HORIZON, batch_scale: int = 1, seed_count: int = 4, epoch_count: int = 10
    ) -> Callable:
        env = jaxpg.envs.make("Pendulum-v1", max_steps_in_episode=horizon)
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env))
        algo = jaxpg.svrpg(problem, optax.adam(1e-3), 25 * batch_scale, 10 * batch_scale, 3)
        budget = 55 * batch_scale * epoch_count
        return partial(jaxpg.run, algo, seed_count, budget, 0, progress=False)

    million_row = _measure_million_trajectories()  # First, since peak memory never falls.
    jobs = {
        "base": make_job(),
        "horizon × 10": make_job(horizon=10 * HORIZON),
        "batch × 10": make_job(batch_scale=10),
        "seeds × 10": make_job(seed_count=40),
        "budget × 10": make_job(epoch_count=100),
    }
    rows = _measure_first_and_later_calls(jobs, repeat_count)
    for row in rows:
        row["time relative to base"] = row["later calls (s)"] / rows[0]["later calls (s)"]
    return [*rows, million_row]


def measure_interfaces(repeat_count: int) -> list[Row]:
    """Time 200 updates of SVRPG through a Python loop of `step`, through `train`, and `run`."""
    algo, key, budget = workloads.build_algorithm(PENDULUM), jax.random.key(0), 2750

    def run_step_loop() -> jaxpg.State:
        state = algo.init(key)
        for _ in range(200):
            state, _ = algo.step(state)
        return state

    jobs = {
        "step": run_step_loop,
        "train": partial(jaxpg.train, algo, key, budget),
        "run": partial(jaxpg.run, algo, 1, budget, 0, progress=False),
        "run, with evaluation": partial(jaxpg.run, algo, 1, budget, progress=False),
    }
    return _measure_first_and_later_calls(jobs, repeat_count)


def measure_checkpoints(_: int) -> list[Row]:
    """Time a run of about 30 s with a progress bar and checkpoints, and with neither."""
    run = partial(jaxpg.run, workloads.build_algorithm(PENDULUM), 10)
    _, short = measure_interleaved({"run": partial(run, 5500, evaluations=2, progress=False)}, 1)
    budget = int(5500 * 30 / short["run"])
    with tempfile.TemporaryDirectory() as directory:
        # This includes hashing and probing the settings, which every first save does.
        with_seconds = measure_seconds(partial(run, budget, out=directory))
    without_seconds = measure_seconds(partial(run, budget, progress=False))
    return [
        {
            "label": "progress and checkpoints",
            "with both (s)": with_seconds,
            "with neither (s)": without_seconds,
            "ratio of times": with_seconds / without_seconds,
        }
    ]


def _measure_million_trajectories() -> Row:
    env = jaxpg.envs.make("Cartpole-rllab")
    algo = jaxpg.svrpg(jaxpg.Problem(env, jaxpg.policies.mlp(env)), optax.adam(0.01), 10**6, 100, 1)
    seconds = measure_seconds(partial(jaxpg.run, algo, 1, 10**6 + 100, 0, progress=False))
    return {"label": f"N = 1,000,000: {get_peak_megabytes()} MB", "first call (s)": seconds}


def _measure_first_and_later_calls(jobs: dict[str, Callable], repeat_count: int) -> list[Row]:
    first_seconds, seconds = measure_interleaved(jobs, repeat_count)
    return [
        {"label": name, "first call (s)": first_seconds[name], "later calls (s)": seconds[name]}
        for name in jobs
    ]


SECTIONS = {
    "scaling": measure_scaling,
    "rollouts": measure_rollouts,
    "methods": measure_methods,
    "interfaces": measure_interfaces,
    "checkpoints": measure_checkpoints,
}
