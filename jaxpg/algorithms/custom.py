"""Custom methods: a user's `init` and `update` on the driver."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxpg.algorithms.components.component import Component, declare_settings
from jaxpg.algorithms.components.lifting import Builder, Lifter, NotLiftableError
from jaxpg.algorithms.driver import Algorithm, Declaration, check_problem
from jaxpg.algorithms.phases import Method, Phase
from jaxpg.core import contract, validation
from jaxpg.core.types import Batch, Key, Params, PyTree
from jaxpg.execution.plan import ignore_plans
from jaxpg.problem import Problem


def method(
    problem: Problem, init: Callable, update: Callable, batch_size: int, name: str = "method"
) -> Algorithm:
    """Build a method that makes each update from one `Batch`, sampled at the current parameters.

    Args:
        problem: The objective to maximise.
        init: `init(key, params) -> memory`. The memory is any pytree of arrays.
        update: `update(key, params, memory, batch) -> (params, memory, scalars)`. The fields of
            `batch` are `[horizon, batch_size, ...]`. The params and the memory must keep their
            structure, shapes and dtypes. `scalars` is a dict of numbers, which appear in `info`,
            `history` and `runs.curves`. Its entry `"gradient"` may hold the estimate of ∇J, for
            `info.gradient` and `diagnostics.errors`.
        batch_size: The number of trajectories in a batch.
        name: The label of the results.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    check_problem(problem)
    _check_callable(init=init, update=update)
    batch_size = validation.validate_int("batch_size", batch_size)

    def collect(key: Key, params: Params, memory: PyTree) -> tuple[Batch, Batch]:
        batch = problem.sample(key, params, batch_size)
        return batch, batch

    def update_on_summaries(key: Key, params: Params, memory: PyTree, summaries: tuple) -> Any:
        return update(key, params, memory, *summaries)

    def lift_init(lifter: Lifter) -> Builder:
        return _lift_user_function(lifter, init, contract.get_key_shape(), problem.shapes.params)

    def lift_update(lifter: Lifter) -> Builder:
        inputs = contract.get_key_shape(), problem.shapes.params
        with ignore_plans(True):  # Shapes do not depend on the plan, and this emits no kernel.
            memory = jax.eval_shape(lambda *args: init(*args), *inputs)
            batch, _ = jax.eval_shape(collect, *inputs, memory)
        return _lift_user_function(lifter, update, *inputs, memory, batch)

    functions = Method(init, update_on_summaries, (Phase(batch_size, collect),), batch_size)
    components = declare_settings(batch_size=batch_size) | {
        "init": Component(init, lift=lift_init),
        "update": Component(update, lift=lift_update),
    }
    declaration = Declaration(problem, functions, components, build=method, is_built_in=False)
    return Algorithm.from_declaration(name, declaration)


def phased_method(
    problem: Problem,
    init: Callable,
    update: Callable,
    phases: Sequence[Phase],
    name: str = "method",
) -> Algorithm:
    """Build a method with several batch sizes, or one that never stores a whole batch.

    Each update samples the phases that are due. An update with none counts as diverged.

    Args:
        problem: The objective to maximise.
        init: `init(key, params) -> memory`, as for `method`.
        update: `update(key, params, memory, summaries) -> (params, memory, scalars)`, as for
            `method`. `summaries` is a tuple with the summary of each phase, which is zeros if the
            phase was not due.
        phases: A `Phase` for each batch of an update.
        name: The label of the results.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    check_problem(problem)
    _check_callable(init=init, update=update)
    if not (phases and all(isinstance(phase, Phase) for phase in phases)):
        raise TypeError(f"phases must be a list of at least one jaxpg.Phase, not {phases!r}")
    phases = tuple(map(_validate_phase, phases))
    sizes = [phase.size for phase in phases]
    min_trajectory_count = sum(phase.size for phase in phases if phase.due is None) or min(sizes)
    functions = Method(init, update, phases, min_trajectory_count)
    components = declare_settings(batch_size=sizes[0] if len(sizes) == 1 else sizes)
    declaration = Declaration(problem, functions, components, build=None, is_built_in=False)
    return Algorithm.from_declaration(name, declaration)


def _lift_user_function(lifter: Lifter, function: Callable, *shapes: PyTree) -> Builder:
    # The driver passes strongly typed arrays.
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    try:
        return lifter.lift_estimating_function(function, *shapes)
    except TypeError as error:  # The driver has a better message for a malformed result.
        raise NotLiftableError("the result is not a pytree of arrays") from error


def _validate_phase(phase: Phase) -> Phase:
    if phase.steps is not None:
        validation.validate_int("a phase's steps", phase.steps)
    return phase._replace(size=validation.validate_int("a phase's size", phase.size))


def _check_callable(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
