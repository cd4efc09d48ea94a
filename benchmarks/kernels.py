"""`python -m benchmarks.kernels`: launch counts and kernel resources on an H100.

It needs a CUDA extra but no GPU. The only times that it reports are CPU seconds of compilation.
"""

import itertools
import math
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import jax
import tyro
from jax.experimental import topologies

import jaxpg
from benchmarks import checks, launches, workloads
from benchmarks.accelerator_jobs import PLANS
from benchmarks.timing import write_report
from jaxpg.compiler.targets.cuda.launch import Launch
from jaxpg.envs.robots import TASKS
from jaxpg.execution.trajectory_scan import get_block_length
from tests.helpers.ptx import assemble_ptx, compile_rollout, count_instructions, record_ptx

Row = dict[str, Any]
H100_TARGET_CONFIG = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
  driver_version: "13.0.0" runtime_version: "13.0.0"
}"""
# The assumed number of updates, which is so large that one-off launches round to 0 per update.
UPDATE_COUNT = 1_000_000


class Training(NamedTuple):
    """The arguments of `default_algorithm`, and the number of seeds."""

    env: str
    method: str
    settings: dict[str, Any]
    seed_count: int


TRAININGS = {
    "ppo": Training("Pendulum-v1", "ppo", {}, 10),
    "default": Training("HalfCheetah-v5", "default", {}, 10),
    "default-4096": Training("HalfCheetah-v5", "default", {"batch_size": 4096}, 1),
}


def describe_kernel(ptx: str, launch: Launch) -> Row:
    """Return the size of a kernel, and its resources on an H100 and on an A100 (sm_80)."""
    on_h100, on_a100 = assemble_ptx(ptx, "sm_90"), assemble_ptx(ptx, "sm_80")
    return {
        "threads": launch.thread_count,
        "instructions": count_instructions(ptx),
        "shared bytes": launch.shared_bytes,
        "scratch bytes": launch.scratch_bytes // launch.block_count,
        "registers": on_h100.register_count,
        "spilled bytes": on_h100.spilled_bytes,
        "stack bytes": on_h100.stack_bytes,
        "ptxas seconds": on_h100.seconds,
        "sm_80 registers": on_a100.register_count,
        "sm_80 spilled bytes": on_a100.spilled_bytes,
    }


def describe_rollout(env_name: str, hidden: tuple[int, ...]) -> Row:
    """Describe the rollout kernel with a thread for each trajectory, or why there is none."""
    env, label = jaxpg.envs.make(env_name, 16), f"{env_name}, {' × '.join(map(str, hidden))}"
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, hidden), plan=jaxpg.CUDA)
    explanation = problem.explain().splitlines()[0]
    if not explanation.startswith("kernel"):
        return {"label": label, "cause": explanation}
    return {"label": label} | describe_kernel(*compile_rollout(problem))


def compile_for_h100(train: Callable, seed_count: int) -> tuple[str, str]:
    """Return the HLO and the thunk sequence of `vmap(train)`, without autotuning."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET_CONFIG, topology="1x1x1"
    )
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    jitted = jax.jit(jax.vmap(train), in_shardings=sharding, out_shardings=sharding)
    lowered = jitted.lower(jax.ShapeDtypeStruct((seed_count, 2), "uint32"))
    with tempfile.TemporaryDirectory() as directory:
        # Some of Triton's matrix products have no configuration without autotuning.
        options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
        compiled = lowered.compile(options | {"xla_dump_to": directory})
        return compiled.as_text(), max(Path(directory).glob("*thunk_sequence*")).read_text()


def build_algorithm(name: str, plan: jaxpg.Plan) -> tuple[jaxpg.Algorithm, int]:
    """Return the algorithm `name` of `TRAININGS` or `WORKLOADS`, and its number of seeds."""
    if name in workloads.WORKLOADS:
        workload = workloads.WORKLOADS[name]
        return workloads.build_algorithm(workload, plan=plan), workload.seeds
    env_name, method, settings, seed_count = TRAININGS[name]
    return checks.build_with_plan(plan, jaxpg.envs.make(env_name), method, **settings), seed_count


def describe_update(name: str, plan_name: str) -> tuple[Row, list[Row]]:
    """Count the launches of an update with full-length episodes, and describe its kernels."""
    algo, seed_count = build_algorithm(name, PLANS[plan_name])
    horizon, start = algo.problem.env.horizon, time.process_time()

    def get_trip_count(op_name: str) -> float:
        if "rollout" in op_name:
            return math.ceil(horizon / get_block_length(jaxpg.ACCELERATOR, horizon, 1))
        return UPDATE_COUNT if op_name.endswith("(train))/while") else 1

    with record_ptx() as kernels:
        hlo, thunks = compile_for_h100(partial(jaxpg.train, algo, steps=10**9), seed_count)
    compile_seconds = time.process_time() - start
    counts = launches.count_launches(hlo, get_trip_count)
    synchronization_count = counts["loops"] + counts["branches"] * launches.has_host_branch(thunks)
    update = {
        "label": f"{name}, {plan_name}",
        "launches": round(counts["launches"] / UPDATE_COUNT, 1),
        "host synchronisations": round(synchronization_count / UPDATE_COUNT, 1),
        "compile seconds": compile_seconds,
    }
    return update, [{"label": name} | describe_kernel(*kernel) for kernel in kernels.items()]


def main(
    trainings: tuple[str, ...] = ("pendulum-svrpg", "pendulum-hapg", *TRAININGS),
    plans: tuple[str, ...] = tuple(PLANS),
    robots: tuple[str, ...] = tuple(TASKS),
    out: Path = Path("runs/kernels"),
) -> None:
    """Count the launches of an update, and assemble its kernels and every task's rollout.

    Args:
        trainings: The workloads whose whole training is compiled.
        plans: The plans under which each is compiled.
        robots: The robots whose rollouts are assembled, with two layers of 64.
        out: The path of the tables, which are written as .md and .json.
    """
    tasks = [(workload.env, workload.hidden) for workload in workloads.WORKLOADS.values()]
    sections: dict[str, list[Row]] = defaultdict(list)
    for task in dict.fromkeys([*tasks, *((name, (64, 64)) for name in robots)]):
        row = describe_rollout(*task)
        sections["rollouts without a kernel" if "cause" in row else "rollout kernels"].append(row)
    # JAX makes that check, which needs a GPU, when it starts. So the rest runs in a new process.
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        for name, plan_name in itertools.product(trainings, plans):
            update, kernels = executor.submit(describe_update, name, plan_name).result()
            sections["kernels of an update"] += kernels
            sections["updates"].append(update)
            write_report(out, {title: rows for title, rows in sections.items() if rows})
    print(f"All tables are in {out}.md")


if __name__ == "__main__":
    tyro.cli(main)
