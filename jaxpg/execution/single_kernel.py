"""A small computation as one kernel, where XLA would compile and launch many tiny ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend import core

from jaxpg.compiler import KernelBuilder
from jaxpg.execution.dispatch import dispatch
from jaxpg.execution.plan import Plan


def run_fused(plan: Plan, compute: Callable[[], Any], then: Callable | None = None) -> Any:
    """Return `compute()`, or `then(compute())`, from one kernel if possible.

    If no kernel can take `compute`, then `then` may still be one by itself.
    """
    finish = then or (lambda result: result)
    if not plan.kernels:
        return finish(compute())
    replay = trace_once(compute)

    def run_kernel(builder: KernelBuilder) -> Any:
        return builder.run_single_kernel(lambda: finish(replay()))

    def run_xla() -> Any:
        return run_fused(plan, partial(then, replay())) if then else replay()

    return dispatch(plan, None, run_kernel, run_xla)


def trace_once[T](compute: Callable[[], T]) -> Callable[[], T]:
    """Return a function that repeats the operations of `compute` without running its Python."""
    closed_jaxpr, shapes = jax.make_jaxpr(lambda: compute(), return_shape=True)()
    return lambda: jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(closed_jaxpr)())
