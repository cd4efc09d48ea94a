"""The kinds of kernel that every platform provides."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from jaxpg.core.types import Array, Params, PyTree


class KernelBuilder(Protocol):
    """Runs JAX functions as native kernels of one platform.

    Each method is called while tracing. It returns the results, or raises `UnsupportedError` if no
    kernel can compute them. The functions may close over traced arrays.

    `steps` is a pytree of arrays `[T, N, ...]`. The first `lengths[n]` steps of column `n` are
    live. Results at all other steps are arbitrary.

    Attributes:
        backends: The values of `jax.default_backend()` under which the kernels can be traced.
        has_loop_kernels: Whether `run_loops` makes a kernel. Otherwise it only calls the loops.
        max_loop_rows: The largest `sum_gradients` that a kernel of `run_loops` can contain, in
            rows. Each larger one is a separate launch.
        max_column_parameters: The most parameters for which `map_steps` beats XLA, if each column
            has its own.
    """

    backends: tuple[str, ...]
    has_loop_kernels: bool
    max_loop_rows: float
    max_column_parameters: float

    def describe_scan(self) -> str:
        """Return how `scan_items` distributes its items, such as "16 at a time"."""

    def describe_map(self) -> str:
        """Return how `map_steps` and `sum_gradients` distribute their steps."""

    def scan_items(
        self, init: Callable, step: Callable, items: PyTree, step_count: int
    ) -> tuple[PyTree, PyTree]:
        """Run one scan for each of N items, until it stops or has taken `step_count` steps.

        Args:
            init: `init(item)` returns the first carry.
            step: `step(item, time, carry)` returns whether to continue, a carry and a record.
            items: Arrays `[N, ...]`.
            step_count: The maximum length T of a scan.

        Returns:
            The final carries `[N, ...]`, and the records `[T, N, ...]`, which are arbitrary after
            the end of a scan.
        """

    def map_items(self, function: Callable, items: Sequence[Array]) -> PyTree:
        """Return `vmap(function)(*items)`, for `items` of shapes `[N, ...]`."""

    def map_steps(self, function: Callable, steps: PyTree, lengths: Array) -> PyTree:
        """Return `function(column, step)` at the live `steps`, as `[T, N, ...]`."""

    def map_live_steps(self, function: Callable, steps: PyTree, lengths: Array) -> PyTree:
        """Return `function(step)` at the live `steps`, which a kernel may group across columns."""

    def map_selected_steps(
        self, function: Callable, steps: PyTree, is_selected: Array, max_count: int | None = None
    ) -> PyTree:
        """Return `function(step)` where `is_selected`, `[T, N]`, at most `max_count` times."""

    def sum_gradients(
        self,
        term: Callable,
        params: Params,
        steps: PyTree,
        lengths: Array | None,
        scale: float = 1.0,
    ) -> tuple[Params, PyTree]:
        """Return `scale` times the sums of a term's gradient and metrics over the live `steps`.

        Args:
            term: `term(params, column, step)` returns a float and a pytree of float metrics.
            params: The point at which the gradient is taken.
            steps: Arrays `[T, N, ...]`.
            lengths: The number of live steps in each column, `[N]`, or None if all are live.
            scale: A factor for both sums.
        """

    def cumsum_steps(self, values: Array, lengths: Array, reverse: bool) -> Array:
        """Return the cumulative sums along T of the live steps of `values`, `[K, T, N]`."""

    def run_single_kernel[T](self, compute: Callable[[], T]) -> T:
        """Return `compute()` from one kernel, where XLA would make many small ones."""

    def run_loops(self, loops: Sequence[Callable[[], PyTree]]) -> list[PyTree]:
        """Return the results of independent `loops`, concurrently if `has_loop_kernels`."""

    def run_fused[T](self, compute: Callable[[], T]) -> T:
        """Return `compute()`, with the small operations between its kernels fused if that pays.

        It never raises `UnsupportedError` itself: XLA computes whatever cannot be fused.
        """

    def enable_sparse_kernels(self) -> AbstractContextManager:
        """Return a context in which sparse functions are traced as kernels of this platform."""
