"""Complete training runs against plain JAX. Each measurement runs in a new process."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.plain_jax import Workload
from benchmarks.timing import Row, measure_interleaved, measure_seconds


def measure_workload(name: str, repeat_count: int, also_on_one_core: bool) -> Row:
    """Return the times and peak memory of the workload `name`, in jaxpg and in plain JAX."""
    workload, weights = workloads.WORKLOADS[name], _get_initial_weights(name)
    # The first calls find this cache empty, and fill it for the later processes.
    with tempfile.TemporaryDirectory() as cache_directory:
        call = partial(_call_in_subprocess, cache_directory=cache_directory)
        baseline = call(measure_baseline_first_call, workload, weights)
        result = call(compare_jobs, workload, weights, ["run", "plain", "vmap"], repeat_count)
        seconds, live_steps = result["seconds"], result["live steps"]
        row = {
            "label": name,
            "plain JAX (s)": seconds["plain"],
            "run (s)": seconds["run"],
            "speed-up of run": seconds["plain"] / seconds["run"],
            "speed-up of vmap": seconds["plain"] / seconds["vmap"],
            "live steps (millions/s)": live_steps / seconds["run"] / 1e6,
            "mean episode length": live_steps / workload.trajectories / workload.seeds,
            "first call, plain JAX (s)": baseline["seconds"],
            "first call, run (s)": result["first call"]["seconds"],
            "new learning rate, run (s)": result["new learning rate"],
            "peak memory, plain JAX (MB)": baseline["megabytes"],
            "peak memory, run (MB)": result["first call"]["megabytes"],
        }
        if also_on_one_core:
            result = call(compare_jobs, workload, weights, ["run", "plain"], 1, on_one_core=True)
            row["speed-up on one core"] = result["seconds"]["plain"] / result["seconds"]["run"]
    print(row, file=sys.stderr, flush=True)
    return row


def compare_jobs(fields: list, weights: list | None, names: list[str], repeat_count: int) -> Row:
    """Time the jobs `names` of `Workload(*fields)`, and check how many trajectories jaxpg took."""
    workload = Workload(*fields)
    jobs = workloads.make_jobs(workload, weights)
    first_call = _measure_first_call(jobs["run"])
    edited = workload._replace(learning_rate=workload.learning_rate + 1e-6)
    edited_seconds = measure_seconds(lambda: workloads.make_run_job(edited, weights)())
    _, seconds = measure_interleaved({name: jobs[name] for name in names}, repeat_count)
    curves = jobs["run"]().curves
    if not (curves.sampled == workload.trajectories).all():
        raise RuntimeError(f"jaxpg sampled {curves.sampled.tolist()}, not {workload.trajectories}")
    return {
        "first call": first_call,
        "new learning rate": edited_seconds,
        "seconds": seconds,
        "live steps": int(curves.live_steps.sum()),
    }


def measure_baseline_first_call(fields: list, weights: list | None) -> Row:
    """Return the time and peak memory of plain JAX's first call on `Workload(*fields)`."""
    return _measure_first_call(workloads.make_jobs(Workload(*fields), weights)["plain"])


def get_peak_megabytes() -> int:
    """Return the peak memory so far: of the accelerator if there is one, else of this process."""
    device_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    process_bytes = unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return round((device_bytes or process_bytes) / 1e6)


def _measure_first_call(job: Callable) -> Row:
    return {"seconds": measure_seconds(job), "megabytes": get_peak_megabytes()}


@cache
def _get_initial_weights(name: str) -> list | None:
    if name not in workloads.LOGIT_SCALES:
        return None
    hidden, output = _call_in_subprocess(workloads.train_cartpole_weights)
    return [hidden, (workloads.LOGIT_SCALES[name] * np.array(output)).tolist()]


def _call_in_subprocess(
    function: Callable, *args: Any, cache_directory: str = "", on_one_core: bool = False
) -> Any:
    request = json.dumps([function.__name__, args, on_one_core])
    command = [sys.executable, "-m", "benchmarks.training", request]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache_directory}
    return json.loads(subprocess.check_output(command, env=environment))


if __name__ == "__main__":
    function_name, arguments, on_one_core = json.loads(sys.argv[1])
    if on_one_core:  # Before the back end starts, so that its threads inherit the affinity.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    functions = compare_jobs, measure_baseline_first_call, workloads.train_cartpole_weights
    print(json.dumps({f.__name__: f for f in functions}[function_name](*arguments)))
