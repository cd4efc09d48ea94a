"""The one object through which the higher layers compile and run computations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Concatenate

import jax

from jaxpg.compiler import sparse
from jaxpg.core.tracing import is_outside_trace
from jaxpg.core.types import Array, PyTree
from jaxpg.execution import (
    chunks,
    control_flow,
    dispatch,
    minibatch_scan,
    single_kernel,
    step_sum,
    steps,
    trajectory_scan,
)
from jaxpg.execution.plan import (
    PLAIN,
    CompilerOptions,
    Plan,
    get_builder,
    get_default_plan,
    ignore_plans,
)
from jaxpg.execution.xla import packing

Block = packing.PackedLayout  # what `Backend.fold_blocks` passes to its callback


def _bind_plan[**P, R](
    function: Callable[Concatenate[Plan, P], R],
) -> Callable[Concatenate["Backend", P], R]:
    """Return `function` as a method of `Backend`, which supplies its first argument."""

    def call_with_plan(self: "Backend", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(self.plan, *args, **kwargs)

    call_with_plan.__doc__ = function.__doc__
    return call_with_plan


@dataclass(frozen=True)
class Backend:
    """A plan and its devices. No method's result depends on them, except by rounding.

    Attributes:
        plan: The sizes and switches.
        devices: The devices over which each batch is sharded. Empty for JAX's default device.
    """

    plan: Plan
    devices: tuple[jax.Device, ...] = ()

    @classmethod
    def from_plan(
        cls,
        plan: Plan | None = None,
        devices: Sequence[jax.Device] | None = None,
        activation_bytes: int = 0,
    ) -> "Backend":
        """Return the backend for `plan`, or else for the default plan.

        `activation_bytes`, the network's at one step, limits the steps in a backward pass.
        """
        if ignore_plans.value:
            plan, devices = PLAIN, None
        plan = plan or get_default_plan()
        gradient_steps = min(plan.gradient_steps, plan.gradient_bytes // max(activation_bytes, 1))
        return cls(replace(plan, gradient_steps=gradient_steps), tuple(devices or ()))

    # The scan for each trajectory.
    scan_trajectories = _bind_plan(trajectory_scan.scan_trajectories)

    # The map and sum over steps.
    sum_weighted_gradients = _bind_plan(step_sum.sum_weighted_gradients)
    compute_mean_gradient = _bind_plan(step_sum.compute_mean_gradient)
    evaluate_network = _bind_plan(step_sum.evaluate_network)
    map_steps = _bind_plan(step_sum.map_steps)
    map_selected_steps = _bind_plan(step_sum.map_selected_steps)
    discounted_cumsum = _bind_plan(steps.discounted_cumsum)
    fold_blocks = _bind_plan(packing.fold_blocks)
    get_block_shape = _bind_plan(packing.get_block_shape)

    # The scan over minibatches.
    scan_minibatches = _bind_plan(minibatch_scan.scan_minibatches)
    run_minibatch_loops = _bind_plan(minibatch_scan.run_minibatch_loops)

    # Whole programs.
    run_fused = _bind_plan(single_kernel.run_fused)

    def jit(self, function: Callable, **settings: Any) -> Callable:
        """Return `jax.jit(function, **settings)`, with the plan's compiler options.

        JAX allows options only on an outermost `jit`, so they are left out within another trace.
        """

        @cache
        def jit_with(options: CompilerOptions) -> Callable:
            return jax.jit(function, compiler_options=dict(options), **settings)

        def call(*args: Any, **kwargs: Any) -> Any:
            return jit_with(self._compiler_options if is_outside_trace() else ())(*args, **kwargs)

        return call

    def trace(self, function: Callable, *args: Any, **settings: Any) -> jax.stages.Traced:
        """Return what `jit` would trace for `args`, to be lowered and compiled later."""
        options = dict(self._compiler_options)
        return jax.jit(function, compiler_options=options, **settings).trace(*args)

    def run_program[T](self, compute: Callable[[], T]) -> T:
        """Return `compute()`, which is the whole program of one run.

        On a CPU, the runs of an enclosing `vmap` execute sequentially. On a GPU, the small
        operations between the program's kernels are fused.
        """
        if self.plan.kernels:
            compute = partial(get_builder(self.plan).run_fused, compute)
        return control_flow.map_sequentially(compute) if self.plan.sequential_vmap else compute()

    def wrap_environment(self, function: Callable) -> Callable:
        """Return `function`, whose sparse functions are kernels only if the plan has any."""

        def call(*args: Any) -> Any:
            enable_kernels = get_builder(self.plan).enable_sparse_kernels
            with enable_kernels() if self.plan.kernels else sparse.marking_disabled(True):
                return function(*args)

        return call

    # Chunks and sizes.

    def reduce_chunks(
        self,
        process_chunk: Callable[[Array, Array], tuple[PyTree, PyTree]],
        key_data: Array,
        count: int,
        chunk_size: int,
        *,
        in_log_space: bool = False,
    ) -> tuple[PyTree, PyTree]:
        """Process a batch in chunks, on the devices. See `chunks.reduce_chunks`."""
        return chunks.reduce_chunks(
            self.devices, process_chunk, key_data, count, chunk_size, in_log_space=in_log_space
        )

    def get_chunk_size(self, count: int, trajectory_bytes: int, group_size: int) -> int:
        """Return how many of `count` trajectories form a chunk: a multiple of `group_size`."""
        return chunks.get_chunk_size(self.plan, self.devices, count, trajectory_bytes, group_size)

    def get_vmap_size(
        self, run_count: int, available_bytes: int, stored_bytes: int, working_bytes: int
    ) -> int:
        """Return how many of a worker's `run_count` runs one `vmap` should take.

        Args:
            run_count: The number of runs.
            available_bytes: The memory for one `vmap`.
            stored_bytes: The memory that one run keeps between updates.
            working_bytes: The memory that one run needs during an update.
        """
        run_bytes = stored_bytes + (0 if self.plan.sequential_vmap else working_bytes)
        max_size = max(1, min(self.plan.vmap_size, available_bytes // run_bytes))
        if self.plan.sequential_vmap:  # It saves only the cost of a call, so two sizes suffice.
            return max_size if run_count >= 4 * max_size else 1
        return math.ceil(run_count / math.ceil(run_count / max_size))

    # Explanations.

    def record_missing_gradient_kernel(self, reason: str) -> None:
        """Record for `explain()` that `reason` keeps a gradient from using any primitive."""
        dispatch.record_choice(dispatch.GRADIENTS, reason)

    def explain_rollouts_and_gradients(self, compute: Callable[[], Any]) -> str:
        """Trace `compute`, and return a line on its rollouts and one on its gradients."""
        builder = get_builder(self.plan)
        describe_kernel = {
            dispatch.ROLLOUTS: builder.describe_scan,
            dispatch.GRADIENTS: builder.describe_map,
        }
        return "\n".join(
            f"{choice}" if choice.xla_reason else f"{choice}, {describe_kernel[choice.name]()}"
            for choice in dispatch.trace_choices(compute)
            if choice.name in describe_kernel
        )

    @property
    def _compiler_options(self) -> CompilerOptions:
        return self.plan.cpu_options if jax.default_backend() == "cpu" else ()
