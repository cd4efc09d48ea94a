"""`python -m benchmarks.fidelity`: the robots' steps and returns against Gymnasium's."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import jaxpg
from benchmarks.timing import write_report
from jaxpg.envs.robots import TASKS
from tests.helpers.gymnasium_reference import (
    Recording,
    compute_replay_errors,
    make_agent_actor,
    make_random_actor,
    record_transitions,
)

TRANSITION_COUNT = 1000  # for each of the random and the trained policy


def main(
    names: tuple[str, ...] = tuple(TASKS), steps: int = 500_000, out: Path = Path("runs/fidelity")
) -> None:
    """Compare single steps of random and of trained episodes, and a trained policy's returns.

    Args:
        names: The tasks.
        steps: The number of environment steps for training each policy.
        out: The path of the table, which is written with the suffixes .md and .json.
    """
    rows = []
    for name in names:
        rows.append(measure_task(name, steps))
        write_report(out, {"fidelity": rows})


def measure_task(name: str, training_steps: int) -> dict[str, Any]:
    """Return the table's row for the task `name`. Errors are those of the observation."""
    env = jaxpg.envs.make(name)
    algo = jaxpg.default_algorithm(env)
    agent = jaxpg.run(algo, 1, steps=training_steps, evaluations=0, progress=False).agent()
    recordings = [
        record_transitions(name, act, TRANSITION_COUNT)
        for act in (make_random_actor(), make_agent_actor(agent))
    ]
    recording = Recording(*map(np.concatenate, zip(*recordings, strict=True)))
    with jax.enable_x64(True):
        max_float64_error = compute_replay_errors(env, recording).obs.max()
    row: dict[str, Any] = {
        "task": name,
        "float64 error, maximum": f"{max_float64_error:.0e}",
        "float32 error, median and 99%": _format_quantiles(env, recording),
        "float32 error against PGS": "",
    }
    if name.startswith("Humanoid"):  # Only these models ask for the PGS solver.
        act = make_agent_actor(agent)
        pgs_recording = record_transitions(name, act, TRANSITION_COUNT, use_newton=False)
        row["float32 error against PGS"] = _format_quantiles(env, pgs_recording)
    comparison = jaxpg.compare_with_gymnasium(env, agent)
    for simulator, returns in comparison._asdict().items():
        standard_error = returns.std(ddof=1) / len(returns) ** 0.5
        row[f"return in {simulator}"] = f"{returns.mean():.1f} ± {standard_error:.1f}"
    return row | {"returns agree": comparison.agree}


def _format_quantiles(env: jaxpg.Env, recording: Recording) -> str:
    """Return the median and the 99th percentile of the observation errors on `recording`."""
    errors = compute_replay_errors(env, recording).obs
    return ", ".join(f"{quantile:.0e}" for quantile in np.quantile(errors, [0.5, 0.99]))


if __name__ == "__main__":
    tyro.cli(main)
