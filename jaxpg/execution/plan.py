"""The sizes and switches that depend on the device."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxpg.compiler import KernelBuilder, get_kernel_builder, sparse
from jaxpg.core import validation

CompilerOptions = tuple[tuple[str, Any], ...]

# Within `with ignore_plans(True)`, every problem is traced under `PLAIN` and on one device.
ignore_plans = jax.make_user_context(False)
sparse.set_gpu_default(os.environ.get("JAXPG_PLAN", "").lower() == "cuda")


@dataclass(frozen=True)
class Plan:
    """How a `Problem` uses its device. It changes speed, memory and rounding, but no random draw.

    Pass one of `jaxpg.CPU`, `jaxpg.ACCELERATOR`, `jaxpg.CUDA` and `jaxpg.PLAIN` as
    `Problem(..., plan=)`, or a variant such as `dataclasses.replace(jaxpg.CPU, kernels=False)`.

    Attributes:
        chunk_size: The maximum number of trajectories in a chunk, which is the part of a batch
            that is sampled at once.
        chunk_bytes: The maximum memory for the stored steps of one chunk.
        block: The maximum number of steps that XLA makes between two tests for the end of all
            episodes.
        block_bytes: A block has fewer steps if they would store more than this.
        unroll: The number of steps in each iteration of XLA's rollout loop.
        short_bytes: If the stored steps of a chunk take more than this, and all its episodes end
            within a sixteenth of the horizon, only that prefix is processed.
        tile: The maximum number of consecutive steps that XLA packs as a unit for a gradient, or
            the square root of the horizon if that is larger.
        gradient_steps: The number of steps in one of XLA's backward passes, or one trajectory if
            that is longer.
        gradient_bytes: A backward pass has fewer steps if their activations would exceed this.
        kernels: Whether to generate native kernels.
        sequential_vmap: Whether the runs of a `vmap` execute one after another, so that each
            stays in the cache.
        vmap_size: The maximum number of runs in one `vmap` on one device.
        cpu_options: Options for XLA's CPU compiler. They do not apply under a user's own `jit`.
        rewrites: Whether XLA gets faster forms of loops and layers than plain `vmap` and `scan`.
        grid: Whether the kernels are generated for an NVIDIA GPU instead of a CPU.
        cumsum_unroll: The number of steps in each iteration of a discounted cumulative sum, which
            XLA then fuses into one launch.
    """

    chunk_size: int
    chunk_bytes: int
    block: int
    block_bytes: int
    unroll: int
    short_bytes: int
    tile: int
    gradient_steps: int
    gradient_bytes: int
    kernels: bool
    sequential_vmap: bool
    vmap_size: int
    cpu_options: CompilerOptions
    rewrites: bool = True
    grid: bool = False
    cumsum_unroll: int = 1


CPU = Plan(
    chunk_size=1024,
    chunk_bytes=2**28,
    block=16,
    block_bytes=2**16,
    unroll=1,
    short_bytes=2**22,
    tile=32,
    gradient_steps=512,
    gradient_bytes=2**19,
    kernels=True,
    sequential_vmap=True,
    vmap_size=8,
    cpu_options=(
        ("xla_backend_optimization_level", 1),  # The code is as fast, and compiles sooner.
        # Operations of microseconds take longer to schedule on another core than to run.
        ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"),
        ("xla_cpu_prefer_vector_width", 512),
        ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),
    ),
)
"""The default plan on a CPU: native kernels, and sizes that fit the cache."""

ACCELERATOR = Plan(
    chunk_size=2**17,
    chunk_bytes=2**31,
    block=40,
    block_bytes=2**31,
    unroll=5,
    short_bytes=2**28,
    tile=32,
    gradient_steps=2**20,
    gradient_bytes=2**31,
    kernels=False,
    sequential_vmap=False,
    vmap_size=4096,
    cpu_options=(),
)
"""The default plan on GPUs and TPUs: XLA's code, with large chunks and unrolled loops."""

CUDA = replace(ACCELERATOR, kernels=True, grid=True, cumsum_unroll=16)
"""Generated kernels for NVIDIA GPUs. They have not run on a GPU, so this plan is opt-in."""

PLAIN = replace(
    ACCELERATOR,
    chunk_bytes=2**28,
    block=2**31,
    block_bytes=2**62,
    unroll=1,
    short_bytes=2**62,
    gradient_bytes=2**28,
    rewrites=False,
)
"""Plain `vmap` and `scan` of the user's own operations: the reference for all other plans."""


def get_default_plan() -> Plan:
    """Return the plan that `JAXPG_PLAN` names, or else the one for JAX's default back end."""
    if name := os.environ.get("JAXPG_PLAN"):
        plans = {"cpu": CPU, "accelerator": ACCELERATOR, "cuda": CUDA, "plain": PLAIN}
        return plans[validation.validate_choice("JAXPG_PLAN", name, plans)]
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def get_builder(plan: Plan) -> KernelBuilder:
    """Return the builder for the target of `plan`, whether or not `plan.kernels` is set."""
    return get_kernel_builder("cuda" if plan.grid else "cpu")


def split_evenly(count: int, max_size: int) -> int:
    """Return the size, at most `max_size`, of nearly equal parts of `count`.

    A divisor of `count` is preferred if it less than doubles the number of parts.
    """
    part_count = math.ceil(count / max_size)
    sizes = range(math.ceil(count / part_count), count // (2 * part_count), -1)
    return next((size for size in sizes if size > 1 and count % size == 0), sizes[0])


def minimize_padding(total: int, max_size: int) -> int:
    """Return the size in (`max_size` / 2, `max_size`] whose multiples exceed `total` the least."""
    max_size = min(max_size, total)
    return min(range(max_size, max_size // 2, -1), key=lambda size: -total % size)
