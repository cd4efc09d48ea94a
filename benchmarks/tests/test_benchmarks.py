"""The benchmarks at small sizes."""

import json
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import accelerator, launches, microbenchmarks, timing, training, workloads


def test_launches_are_counted_through_loops_and_branches():
    program = """
%yes (a) {
  %x = f32[] custom-call(%a), metadata={op_name="rollout/kernel"}
  %y = f32[] fusion(%x)
}
%no (a) {
  %x = f32[] copy(%a)
}
%test (a) {
  %x = pred[] fusion(%a)
}
%body (a) {
  %x = f32[] conditional(%a), true_computation=%yes, false_computation=%no
}
ENTRY %main (a) {
  %x = f32[] while(%a), condition=%test, body=%body
  %y = f32[] while(%x), condition=%test, body=%no, backend_config={"known_trip_count":{"n":"7"}}
}"""
    counts = launches.count_launches(program, lambda _: 4)
    assert counts == {"launches": 5 + 4 * 1.5 + 7, "loops": 5, "branches": 4}
    graph = "000: kCommandBuffer\n    001: kConditional\n      true:\n        002: kCopy\n"
    assert not launches.has_host_branch(graph)
    assert launches.has_host_branch(graph + "003: kConditional\n")


@pytest.mark.parametrize("failing_section", ["checks", "training"])
def test_a_kernel_crash_does_not_prevent_timing_xla(failing_section):
    def start_worker(job):
        def receive_reply(timeout, plan_names=None):
            if job.section == failing_section and "kernel" in job.arguments["plan_names"]:
                raise ChildProcessError("exit code -11")
            return plan_names is None or [{"passed": True} | dict.fromkeys(plan_names, 1)]

        return SimpleNamespace(receive_reply=receive_reply, close=lambda: None)

    saved = []
    assert not accelerator.run_benchmark(
        accelerator.list_jobs(False), start_worker, np.inf, saved.append
    )
    assert all("XLA" in row and "kernel" not in row for row in saved[-1]["training"])
    assert len(saved[-1]["training"]) == 6 and "-11" in saved[-1]["not measured"][0]["cause"]
    assert all(("kernel" in row) == (failing_section != "checks") for row in saved[-1]["ppo"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("timeout", "error", "message"),
    [(600, ChildProcessError, "exit code 1: KeyError"), (0.1, TimeoutError, "stopped after")],
)
def test_a_job_that_fails_or_hangs_is_reported(timeout, error, message, tmp_path):
    job = accelerator.Job("checks", "", {"name": "no such check", "plan_names": ["kernel"]})
    with (
        closing(accelerator.Worker(job, str(tmp_path))) as worker,
        pytest.raises(error, match=message),
    ):
        worker.receive_reply(timeout)


@pytest.mark.slow
def test_the_accelerator_benchmark_runs_on_a_cpu(tmp_path):
    options = (
        "--rehearse",
        "--only",
        "kernel: rollouts|SVRPG, 10 s|robots",
        "--minutes",
        30,
        "--out",
        tmp_path / "out",
    )
    subprocess.run([sys.executable, "-m", "benchmarks.accelerator", *map(str, options)], check=True)
    result = json.loads((tmp_path / "out.json").read_text())
    assert "not measured" not in result and all(row["passed"] for row in result["checks"])
    assert (
        result["robots"][0]["speed-up of kernel over MJX"]
        > 0
        < result["training"][0]["speed-up of XLA over plain JAX"]
    )


@pytest.mark.slow
def test_the_training_benchmark_counts_live_steps(tmp_path):
    pytest.importorskip("gymnax")
    workload = workloads.PENDULUM._replace(hidden=(4,), epochs=1, seeds=2)
    result = training.compare_jobs(list(workload), None, ["run", "plain"], 1)
    assert result["live steps"] == 2 * 55 * 200 and min(result["seconds"].values()) > 0
    timing.write_report(tmp_path / "out", {"training": [{"label": "tiny", **result["seconds"]}]})
    assert json.loads((tmp_path / "out.json").read_text())["machine"]["cores"] >= 1


@pytest.mark.slow
@pytest.mark.parametrize("section", ["interfaces", "methods"])
def test_microbenchmarks_return_finite_rows(section):
    pytest.importorskip("gymnax")
    rows = microbenchmarks.SECTIONS[section](1)
    assert len(rows) >= 4 and all(np.isfinite(list(row.values())[1:]).all() for row in rows)
