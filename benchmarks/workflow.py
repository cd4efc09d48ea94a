"""`python -m benchmarks.workflow`: the time of each stage of an experiment, small and large."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import optax
import tyro
from matplotlib.figure import Figure

import jaxpg
from benchmarks.timing import measure_seconds, write_report

KEY = jax.random.key(0)
Jobs = Iterator[tuple[str, Callable]]


def main(out: Path = Path("runs/workflow")) -> None:
    """Time each job once, including compilation.

    Args:
        out: Where to write the table, as .md and .json.
    """
    rows: dict[str, dict[str, Any]] = {}
    for column, run_count, horizon in (("small (s)", 10, 20), ("large (s)", 1000, 1000)):
        with tempfile.TemporaryDirectory() as temporary:
            sweep_jobs = generate_sweep_jobs(Path(temporary), run_count)
            for name, job in (*sweep_jobs, *generate_episode_jobs(Path(temporary), horizon)):
                rows.setdefault(name, {"label": name})[column] = round(measure_seconds(job), 2)
    write_report(out, {"10 runs or 20 steps, and 1,000 of each": list(rows.values())})


def generate_sweep_jobs(directory: Path, run_count: int) -> Jobs:
    """Yield the jobs on a sweep of `run_count` runs. Each needs the results of earlier ones."""
    env = jaxpg.envs.make("LQR-exact")
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env))
    rates = [1e-4 * (index + 1) for index in range(run_count // 2)]

    def run_sweep(rates: list[float], seeds: list[int], **options: Any) -> jaxpg.Runs:
        def make_algo(lr: float) -> jaxpg.Algorithm:
            return jaxpg.gpomdp(problem, optax.adam(lr), 10)

        out = directory / "shards" / str(seeds[0])
        return jaxpg.sweep(make_algo, {"lr": rates}, seeds, 500, out=out, progress=False, **options)

    def save_plot(source: Any) -> None:
        jaxpg.plot(source, Figure().subplots()).figure.savefig(directory / "curves.png")

    load = partial(jaxpg.load, directory / "shards")
    yield "sweep half of the runs", partial(run_sweep, rates[:-1], [0])
    yield "grow it by one value", partial(run_sweep, rates, [0])
    yield (
        "the other half, with TensorBoard",
        partial(run_sweep, rates, [1], tensorboard=directory / "log"),
    )
    yield "load and join the shards", lambda: len(load().curves)
    yield "table", lambda: str(jaxpg.table(load()))
    yield "plot", lambda: save_plot(load())
    yield (
        "table of a CSV of half the runs",
        lambda: str(jaxpg.table(directory / "shards/0/curves.csv")),
    )


def generate_episode_jobs(directory: Path, horizon: int) -> Jobs:
    """Yield the jobs on episodes of `horizon` steps."""

    def render_episode(name: str, filename: str) -> None:
        env = jaxpg.envs.make(name, horizon)
        policy = jaxpg.policies.mlp(env)
        jaxpg.Agent(policy, policy.init(KEY), jaxpg.check(env).obs, env).render(
            KEY, directory / filename
        )

    def train_policy(make_policy: Callable) -> None:
        env = jaxpg.envs.make("Pendulum-v1", horizon)
        algo = jaxpg.svrpg(jaxpg.Problem(env, make_policy(env)), optax.adam(1e-3), 25, 10, 3)
        jaxpg.run(algo, 2, 2500, 0, progress=False)

    yield "render HalfCheetah as an MP4", partial(render_episode, "HalfCheetah-v5", "a.mp4")
    yield "render Pendulum-v1 as a GIF", partial(render_episode, "Pendulum-v1", "a.gif")
    yield "render MountainCar-rllab as a GIF", partial(render_episode, "MountainCar-rllab", "b.gif")
    yield "SVRPG, 5,000 trajectories, an MLP of 64", partial(train_policy, jaxpg.policies.mlp)
    yield "the same with a GRU of 32", partial(train_policy, jaxpg.policies.recurrent)


if __name__ == "__main__":
    tyro.cli(main)
