"""The choice between a kernel and XLA for each computation, and the record of those choices."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxpg.compiler import KernelBuilder, UnsupportedError
from jaxpg.execution.plan import Plan, get_builder

# The names of the computations, as `explain()` prints them.
ROLLOUTS = "rollouts"
GRADIENTS = "gradients"
FORWARD_PASSES = "forward passes"
MINIBATCH_GRADIENTS = "gradients of minibatches"
MINIBATCH_LOOPS = "loops over minibatches"


class Choice(NamedTuple):
    """What runs the computation `name`: a kernel, or XLA if there is an `xla_reason`."""

    name: str
    xla_reason: str | None = None

    def __str__(self) -> str:
        if self.xla_reason is None:
            return f"kernel runs the {self.name}"
        return f"XLA runs the {self.name}, because of {self.xla_reason}"


@dataclass(frozen=True, eq=False)
class _Log:
    """The choices made during one trace. It is hashed by identity."""

    choices: list[Choice] = field(default_factory=list)


# JAX's trace caches are keyed by this value, so no cached trace hides a choice from a new log.
_current_log: Any = jax.make_user_context(None)


def dispatch[T](
    plan: Plan,
    name: str | None,
    run_kernel: Callable[[KernelBuilder], T],
    run_xla: Callable[[], T],
) -> T:
    """Return `run_kernel(builder)`, or `run_xla()` if no kernel can compute it under `plan`.

    The choice is recorded under `name`, unless that is None.
    """
    try:
        result = run_kernel(_get_usable_builder(plan))
    except UnsupportedError as error:
        record_choice(name, str(error))
    else:
        record_choice(name)
        return result
    return run_xla()


def record_choice(name: str | None, xla_reason: str | None = None) -> None:
    """Add a `Choice` to the result of the enclosing `trace_choices`, if there is one."""
    if name is not None and _current_log.value is not None:
        _current_log.value.choices.append(Choice(name, xla_reason))


def trace_choices(compute: Callable[[], Any]) -> list[Choice]:
    """Trace `compute` without running it, and return the distinct choices within it, in order."""
    with _current_log(log := _Log()):
        jax.eval_shape(lambda: compute())  # A new function, for which JAX has no cached trace.
    return list(dict.fromkeys(log.choices))


def explain_choices(compute: Callable[[], Any]) -> str:
    """Return a line for each of `trace_choices(compute)`."""
    return "\n".join(map(str, trace_choices(compute)))


def _get_usable_builder(plan: Plan) -> KernelBuilder:
    """Return the builder of `plan`, or raise if its kernels are disabled or cannot run here."""
    if not plan.kernels:
        raise UnsupportedError("a plan without kernels")
    builder = get_builder(plan)
    if jax.default_backend() not in builder.backends:
        raise UnsupportedError(f"the back end {jax.default_backend()}")
    if sys.platform == "win32":
        raise UnsupportedError("Windows, which has no POSIX threads")
    return builder
