"""`python -m benchmarks.accelerator`: checks, then speed, on the default device.

It needs no network. Each job has a separate process, so a kernel that crashes or hangs loses
only its own figures. The processes compile in parallel, and are then timed one at a time. On a
CPU, `--rehearse` runs the same jobs at small sizes.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from benchmarks.checks import CHECKS, NONTERMINATING_ROBOTS
from benchmarks.timing import Row, write_report
from jaxpg.core.resources import count_cores

PLAN_NAMES = ("kernel", "XLA")
COMPILE_FRACTION = 0.7  # of the remaining time, which the slowest job may take to compile


class Job(NamedTuple):
    """A function of `benchmarks.accelerator_jobs`, the label of its row, and its arguments."""

    section: str
    label: str
    arguments: Row


def list_jobs(rehearse: bool) -> list[Job]:
    """Return the checks, and then the timed jobs."""
    seed_count, batch_size = (16, 1000) if rehearse else (1024, 10**6)
    paper_epochs, all_plans = {"epochs": 1 if rehearse else 50}, {"plan_names": PLAN_NAMES}
    many_seeds = {"seeds": seed_count, "epochs": 1 if rehearse else 25}
    large_batch = {
        "seeds": 1,
        "epochs": 1,
        "batch_size": batch_size,
        "inner_batch_size": batch_size // 100,
    }
    usual_sizes = {"num_envs": 16, "num_steps": 128, "epochs": 10, "minibatch_size": 128}
    large_sizes = {"num_envs": 4096, "num_steps": 16, "epochs": 4, "minibatch_size": 4096}
    updates = {"num_updates": 1 if rehearse else 50}
    robots = ["InvertedPendulum-v5"] if rehearse else ["HalfCheetah-v5", *NONTERMINATING_ROBOTS]
    kernel_plan, peers = (
        {"plan_names": PLAN_NAMES[:1]},
        ["robots", *["warp"] * bool(find_spec("warp"))],
    )
    budgets = {"HalfCheetah-v5": 5 * 10**6, "Humanoid-v5": 10**7}
    budgets = {"InvertedPendulum-v5": 10**5} if rehearse else budgets
    return [
        *(
            Job("checks", f"{plan_name}: {name}", {"name": name, "plan_names": [plan_name]})
            for plan_name in PLAN_NAMES
            for name in CHECKS
        ),
        Job("training", "SVRPG, 10 seeds", paper_epochs | all_plans),
        Job("training", f"SVRPG, {seed_count:,} seeds", many_seeds | all_plans),
        Job("training", "HAPG, 10 seeds", paper_epochs | all_plans | {"algorithm": "hapg"}),
        Job(
            "training",
            f"HAPG, {seed_count:,} seeds",
            many_seeds | all_plans | {"algorithm": "hapg"},
        ),
        Job("training", "SVRPG, two layers of 64", paper_epochs | all_plans | {"hidden": (64, 64)}),
        Job("training", f"SVRPG, N = {batch_size:,}", large_batch | all_plans),
        Job("ppo", "10 seeds", usual_sizes | updates | all_plans | {"seeds": 10}),
        Job(
            "ppo",
            f"{seed_count // 4} seeds",
            usual_sizes | updates | all_plans | {"seeds": seed_count // 4},
        ),
        Job("ppo", "4,096 environments", large_sizes | updates | all_plans | {"seeds": 1}),
        Job("rollouts", "Pendulum-v1", all_plans | {"count": batch_size // 8}),
        *(
            Job(peer, name, kernel_plan | {"name": name, "count": 8 * seed_count})
            for peer in peers
            for name in robots
        ),
        *(
            Job("returns", name, kernel_plan | {"name": name, "steps": steps})
            for name, steps in budgets.items()
        ),
    ]


class Worker:
    """The process of one job. It compiles when it starts, and measures on request."""

    def __init__(self, job: Job, cache_directory: str) -> None:
        command = [
            sys.executable,
            "-m",
            "benchmarks.accelerator_jobs",
            job.section,
            json.dumps(job.arguments),
        ]
        settings = {
            "JAX_COMPILATION_CACHE_DIR": cache_directory,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self.log = Path(tempfile.mkdtemp(dir=cache_directory), "errors.log")
        with self.log.open("w") as errors:
            pipes: Row = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.process = subprocess.Popen(command, text=True, env=os.environ | settings, **pipes)

    def receive_reply(self, timeout: float, request: Any = None) -> Any:
        """Send a `request` if there is one, and return the next reply within `timeout` seconds."""
        assert self.process.stdin and self.process.stdout
        deadline, timer = time.monotonic() + timeout, threading.Timer(timeout, self.process.kill)
        timer.start()
        if request is not None:
            print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = self.process.stdout.readline()
        timer.cancel()
        if reply:
            return json.loads(reply)
        if time.monotonic() >= deadline:
            raise TimeoutError(f"stopped after {timeout:.0f} s")
        print(errors := self.log.read_text(encoding="utf-8"), file=sys.stderr)
        cause = "".join([line for line in errors.splitlines() if "Error" in line][-1:])
        raise ChildProcessError(f"exit code {self.process.wait()}: {cause[:200]}")

    def close(self) -> None:
        """End the process, which frees its memory on the device."""
        with self.process:
            self.process.kill()


def run_benchmark(
    jobs: Sequence[Job],
    start_worker: Callable[[Job], Worker],
    deadline: float,
    save_tables: Callable,
) -> bool:
    """Run the checks, time the plans that pass, and return whether nothing failed."""
    sections: dict[str, list[Row]] = {"not measured": []}
    failed_plans: set[str] = set()
    crashed: list[Job] = []

    def receive_rows(job: Job, worker: Worker, timeout: float, request: Any = None) -> Any:
        try:
            return worker.receive_reply(timeout, request)
        except (ChildProcessError, TimeoutError) as error:
            sections["not measured"].append(
                {"label": f"{job.section}, {job.label}", "cause": str(error)}
            )
            crashed.extend([job] * isinstance(error, ChildProcessError))
            return None

    def run_jobs(jobs: Sequence[Job]) -> None:
        compile_deadline = COMPILE_FRACTION * deadline + (1 - COMPILE_FRACTION) * time.monotonic()
        with ExitStack() as cleanup:

            def compile_job(job: Job) -> tuple[Worker, Any]:
                cleanup.callback((worker := start_worker(job)).close)
                return worker, receive_rows(job, worker, compile_deadline - time.monotonic())

            with ThreadPoolExecutor(2 * count_cores()) as pool:
                prepared = list(pool.map(compile_job, jobs))
            for job, (worker, is_ready) in zip(jobs, prepared, strict=True):
                plan_names = [
                    plan_name
                    for plan_name in job.arguments["plan_names"]
                    if plan_name not in failed_plans
                ]
                plan_names = job.arguments["plan_names"] if job.section == "checks" else plan_names
                rows = (
                    is_ready
                    and plan_names
                    and receive_rows(job, worker, deadline - time.monotonic(), plan_names)
                )
                worker.close()
                if job.section == "checks" and not (rows and all(row["passed"] for row in rows)):
                    failed_plans.update(plan_names)
                sections[job.section] = sections.pop(job.section, []) + [
                    {"label": job.label} | row for row in rows or ()
                ]
                save_tables({name: rows for name, rows in sections.items() if rows})

    run_jobs(jobs)
    timed = [
        job for job in crashed if job.section != "checks" and len(job.arguments["plan_names"]) > 1
    ]
    run_jobs(
        [job._replace(arguments=job.arguments | {"plan_names": PLAN_NAMES[1:]}) for job in timed]
    )
    return not (failed_plans or crashed)


def main(
    rehearse: bool = False,
    minutes: float = 7.5,
    only: str = "",
    out: Path = Path("runs/accelerator"),
) -> None:
    """Check the kernels and XLA's code, time them against plain JAX and MJX, and write tables.

    Args:
        rehearse: Use small sizes, for a CPU.
        minutes: When to stop. Jobs that did not finish are listed.
        only: A regular expression that selects jobs by "section, label".
        out: Where to write the tables, as .md and .json.
    """
    deadline = time.monotonic() + 60 * minutes
    jobs = [job for job in list_jobs(rehearse) if re.search(only, f"{job.section}, {job.label}")]
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor() as pool:
        hardware_worker = Worker(
            Job("hardware", "", {}), cache
        )  # This process leaves the device alone.
        hardware = pool.submit(
            lambda: (
                hardware_worker.receive_reply(60 * minutes)
                and hardware_worker.receive_reply(60, [])
            )
        )
        is_passed = run_benchmark(
            jobs,
            lambda job: Worker(job, cache),
            deadline,
            lambda tables: tables and write_report(out, tables, hardware.result()),
        )
        hardware_worker.close()
    if not is_passed:
        raise SystemExit(f"a check or a job failed: see {out}.md")


if __name__ == "__main__":
    tyro.cli(main)
