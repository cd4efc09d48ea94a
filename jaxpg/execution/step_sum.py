"""The second primitive: a map over stored steps, and a sum of gradients over them.

A kernel visits only the live steps. XLA gets them packed into blocks, or, for a network with
memory, as a scan through time. See `steps` for the shapes.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax

from jaxpg.compiler import KernelBuilder, UnsupportedError
from jaxpg.compiler.references import map_compacted
from jaxpg.core.types import Array, Params, PyTree
from jaxpg.execution.dispatch import FORWARD_PASSES, GRADIENTS, MINIBATCH_GRADIENTS, dispatch
from jaxpg.execution.plan import Plan
from jaxpg.execution.steps import DenseLayout, StepLayout, StepNetwork, count_steps
from jaxpg.execution.xla import packing, recurrent, rewrite

MAX_PARAMETERS = 2**15  # Beyond this, XLA's matrix products are faster than a kernel's.

# From a layout `[A, B]` and a network's values at K points, `[K, A, B]`, to their coefficients,
# `[K, A, B]`, and to optional outputs, `[A, B]`, of which each trajectory's last is kept.
CoefficientFunction = Callable[[StepLayout, Array], tuple[Array, Array | None]]


def sum_weighted_gradients(
    plan: Plan,
    network: StepNetwork,
    points: tuple[Params, ...],
    steps: PyTree,
    lengths: Array,
    compute_coefficients: CoefficientFunction,
    first_values: Array | None = None,
) -> tuple[tuple[Params, ...], Array]:
    """Return Σ cₖ(step) ∇network(pointsₖ, step) over the live steps, for each of K points.

    The result is differentiable in forward mode, also through the coefficients cₖ.

    Args:
        plan: Decides the implementation.
        network: The function to differentiate.
        points: The K parameter trees at which it is differentiated.
        steps: Its inputs, `[T, N, ...]`.
        lengths: The number of live steps in each trajectory, `[N]`.
        compute_coefficients: Returns c from the network's values on whole trajectories.
        first_values: The values at the first point, `[T, N]`, if known. A kernel then saves a
            forward pass. XLA needs that pass for its backward pass anyway.

    Returns:
        The K sums, and the output of `compute_coefficients` at each trajectory's last step, `[N]`,
        or zeros if it gives none.
    """

    def accumulate(totals: tuple, layout: StepLayout, values: Array, pull_back: Callable) -> tuple:
        gradients, last_outputs = totals
        coefficients, outputs = compute_coefficients(layout, values)
        if outputs is not None:
            last_outputs = layout.add_last_steps(last_outputs, outputs)
        new_gradients = pull_back(coefficients.astype(values.dtype))
        return optax.tree.add(gradients, new_gradients), last_outputs

    def run_kernel(builder: KernelBuilder) -> tuple:
        _check_kernel_supports(builder, network, points[0])

        def apply_forward_rule(point: Params, trajectory: Array, step: PyTree) -> Array:
            # As in XLA, a JVP of the result then differentiates the forward rule of a custom VJP.
            return jax.vjp(lambda x: network.apply_stateless(x, trajectory, step), point)[0]

        def evaluate(point: Params) -> Array:
            return builder.map_steps(partial(apply_forward_rule, point), steps, lengths)

        def compute_term(point: Params, trajectory: Array, inputs: tuple) -> tuple[Array, tuple]:
            step, coefficient = inputs
            return coefficient * network.apply_stateless(point, trajectory, step), ()

        def pull_back(coefficients: Array) -> tuple[Params, ...]:
            return tuple(
                builder.sum_gradients(compute_term, point, (steps, row), lengths)[0]
                for point, row in zip(points, coefficients, strict=True)
            )

        first = evaluate(points[0]) if first_values is None else first_values
        values = jnp.stack([first, *map(evaluate, points[1:])])
        layout = DenseLayout(plan, lengths, count_steps(steps), builder)
        return accumulate(zeros, layout, values, pull_back)

    def accumulate_in_xla(totals: tuple, layout: StepLayout, evaluate: Callable) -> tuple:
        values, pull_back = jax.vjp(evaluate, *points)
        if plan.rewrites and network.reads_trajectory:
            pull_back = rewrite.rewrite_function(pull_back, rewrite.TILE_RULES)
        return accumulate(totals, layout, values, pull_back)

    zeros = optax.tree.zeros_like(points), jnp.zeros(len(lengths))
    run_xla = partial(_fold_in_xla, plan, network, steps, lengths, accumulate_in_xla, zeros)
    return dispatch(plan, GRADIENTS, run_kernel, run_xla)


def evaluate_network(
    plan: Plan, network: StepNetwork, points: tuple[Params, ...], steps: PyTree, lengths: Array
) -> Array:
    """Return `network` at K `points` as `[K, T, N]`, with zeros at the steps that are not live."""
    zeros = jnp.zeros((len(points), count_steps(steps), len(lengths)))

    def run_kernel(builder: KernelBuilder) -> Array:
        _check_kernel_supports(builder, network, points[0])
        functions = (partial(network.apply_stateless, point) for point in points)
        values = jnp.stack([builder.map_steps(function, steps, lengths) for function in functions])
        return jax.vmap(DenseLayout(plan, lengths, count_steps(steps)).add_steps)(zeros, values)

    def accumulate_in_xla(totals: Array, layout: StepLayout, evaluate: Callable) -> Array:
        return jax.vmap(layout.add_steps)(totals, evaluate(*points))

    run_xla = partial(_fold_in_xla, plan, network, steps, lengths, accumulate_in_xla, zeros)
    return dispatch(plan, FORWARD_PASSES, run_kernel, run_xla)


def map_steps(
    plan: Plan, function: Callable, params: Params, steps: PyTree, lengths: Array
) -> PyTree:
    """Return `function(step)` at the live `steps`, as `[T, N, ...]`. The rest is arbitrary.

    `params` are those that `function` closes over. Only their number is read.
    """

    def run_kernel(builder: KernelBuilder) -> PyTree:
        _check_parameter_count(params)
        return builder.map_live_steps(function, steps, lengths)

    return dispatch(plan, FORWARD_PASSES, run_kernel, partial(_map_all_steps, function, steps))


def map_selected_steps(
    plan: Plan,
    function: Callable,
    params: Params,
    steps: PyTree,
    is_selected: Array,
    max_count: int | None = None,
) -> PyTree:
    """Return what `map_steps` does, at the steps, at most `max_count`, where `is_selected`."""

    def run_kernel(builder: KernelBuilder) -> PyTree:
        _check_parameter_count(params)
        return builder.map_selected_steps(function, steps, is_selected, max_count)

    def run_xla() -> PyTree:
        return map_compacted(
            lambda column, _: _map_all_steps(function, column), steps, is_selected, max_count
        )

    return dispatch(plan, FORWARD_PASSES, run_kernel, run_xla)


def compute_mean_gradient(
    plan: Plan, term: Callable, params: Params, rows: PyTree
) -> tuple[Params, PyTree]:
    """Return the means over `rows`, `[B, ...]`, of the gradient of `term` and of its metrics.

    `term(params, row)` returns a float and a pytree of float metrics.
    """

    def run_kernel(builder: KernelBuilder) -> tuple[Params, PyTree]:
        _check_parameter_count(params)
        column = jax.tree.map(lambda x: x[:, None], rows)
        scale = 1 / count_steps(rows)
        return builder.sum_gradients(lambda x, _, row: term(x, row), params, column, None, scale)

    def compute_mean(params: Params) -> tuple[Array, PyTree]:
        return jax.tree.map(jnp.mean, jax.vmap(partial(term, params))(rows))

    run_xla = partial(jax.grad(compute_mean, has_aux=True), params)
    return dispatch(plan, MINIBATCH_GRADIENTS, run_kernel, run_xla)


def _fold_in_xla[T](
    plan: Plan,
    network: StepNetwork,
    steps: PyTree,
    lengths: Array,
    accumulate: Callable[[T, StepLayout, Callable], T],
    initial: T,
) -> T:
    """Fold `accumulate(totals, layout, evaluate)` over layouts that hold each live step once.

    `evaluate(*points)` returns the differentiable values of `network` as `[K, A, B]`.
    """

    def accumulate_layout(totals: T, layout: StepLayout, apply: Callable[[Params], Array]) -> T:
        return accumulate(totals, layout, lambda *points: jnp.stack([apply(x) for x in points]))

    def accumulate_block(totals: T, block: packing.PackedLayout) -> T:
        apply = partial(packing.apply_network, plan, block, network, steps)
        return accumulate_layout(totals, block, apply)

    if network.initial_memory is None:
        return packing.fold_blocks(plan, accumulate_block, initial, count_steps(steps), lengths)
    layout = DenseLayout(plan, lengths, count_steps(steps))
    return accumulate_layout(
        initial, layout, partial(recurrent.apply_network, network, steps, lengths)
    )


def _map_all_steps(function: Callable, steps: PyTree) -> PyTree:
    return jax.vmap(jax.vmap(function))(steps)


def _check_kernel_supports(builder: KernelBuilder, network: StepNetwork, params: Params) -> None:
    """Raise `UnsupportedError` if `network` has a memory, or too many `params` for a kernel."""
    if network.initial_memory is not None:
        raise UnsupportedError("a policy with memory")
    if network.reads_trajectory:
        _check_parameter_count(params, min(MAX_PARAMETERS, builder.max_column_parameters))
    _check_parameter_count(params)


def _check_parameter_count(params: Params, max_count: float = MAX_PARAMETERS) -> None:
    if (count := optax.tree.size(params)) > max_count:
        raise UnsupportedError(f"a network of size {count:,}, above {max_count:,}")
