"""An optax optimiser as a component."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpg.algorithms.components.component import Component
from jaxpg.algorithms.components.lifting import Builder, Lifter
from jaxpg.algorithms.components.probing import create_pattern, summarize_tree
from jaxpg.core import symbolic
from jaxpg.core.symbolic import make_symbolic_inputs
from jaxpg.core.types import Array, Params, PyTree
from jaxpg.optimizers.maximizing import MaximizingOptimizer, Optimizer
from jaxpg.optimizers.natural import natural
from jaxpg.optimizers.soap import SoapState

FIRST_LATE_COUNT = 16  # The probe steps on large and small gradients before this count.


def declare_optimizer(name: str, optimizer: Optimizer | None, shapes: Params) -> Component:
    """Return the component of the argument `name`, an `optimizer` of parameters with `shapes`."""
    if optimizer is None:
        return Component(None, settings={name: None})
    return Component(
        optimizer,
        settings={name: "given"},
        trace=lambda: {name: trace_optimizer(name, optimizer, shapes)},
        probe=lambda inputs: {name: probe_optimizer(name, optimizer, inputs.params)},
        lift=partial(lift_optimizer, name, optimizer, shapes),
    )


def trace_optimizer(name: str, optimizer: Optimizer, shapes: Params) -> PyTree:
    """Return the symbols of a declared `optimizer`, or else its results on symbolic inputs."""
    summaries = [symbolic.summarize_function(x) for x in (optimizer.init, optimizer.update)]
    if all(summary is not None for summary in summaries):
        return summaries
    with symbolic.use_resolver(None):
        maximizer = MaximizingOptimizer.from_optax(name, optimizer, shapes)
    params, curvature, gradient = make_symbolic_inputs("point", [shapes] * 3)
    initial_state = maximizer.optimizer.init(params)
    state, loss = make_symbolic_inputs("state", initial_state), make_symbolic_inputs("loss", 0.0)
    fisher = partial(jax.tree.map, jnp.multiply, curvature)
    return initial_state, maximizer.compute_descent_step(gradient, state, params, loss, fisher)


def probe_optimizer(name: str, optimizer: Optimizer, params: Params) -> Array:
    """Summarise steps on gradients of many scales, then at late counts, where schedules differ."""
    maximizer = MaximizingOptimizer.from_optax(name, optimizer, params)
    initial_state = maximizer.optimizer.init(params)
    # These gradients leave most of SOAP's eigenvectors to rounding, so it takes only first steps.
    nodes = jax.tree.leaves(initial_state, lambda node: isinstance(node, SoapState))
    is_soap = any(isinstance(node, SoapState) for node in nodes)

    def step(state: optax.OptState, inputs: tuple[Array, Array]) -> tuple[optax.OptState, Array]:
        scale, count = inputs

        def set_count(path: Any, x: Array) -> Array:
            return count.astype(x.dtype) if jax.tree_util.keystr(path).endswith(".count") else x

        # The moments of the large gradients would dominate the late steps.
        state = jax.tree.map(partial(jnp.where, count == FIRST_LATE_COUNT), initial_state, state)
        state = jax.tree.map_with_path(set_count, state)
        gradient = optax.tree.scale(scale, create_pattern(params, count % 7))
        gradient = optax.tree.cast_like(gradient, params)
        updates, state = maximizer.compute_descent_step(gradient, state, params, scale)
        state = initial_state if is_soap else optax.tree.cast_like(state, initial_state)
        return state, summarize_tree(updates)

    scales = np.concatenate([np.geomspace(1e-6, 1e6, 13), np.ones(50)])
    counts = np.concatenate([np.arange(13), np.geomspace(FIRST_LATE_COUNT, 1e8, 50)])
    inputs = jnp.asarray(scales), jnp.asarray(counts.astype(np.int32))
    return jax.lax.scan(step, initial_state, inputs)[1]


def lift_optimizer(
    name: str, optimizer: Optimizer, shapes: Params, lifter: Lifter
) -> Builder | None:
    """Lift the floats of `optimizer`, as `Component.lift` does."""
    maximizer = MaximizingOptimizer.from_optax(name, optimizer, shapes)
    init = maximizer.optimizer.init
    if maximizer.uses_fisher:  # The product with F is a function, which no jaxpr takes as input.
        if (build_update := lifter.lift_arguments(optimizer.update, "natural", natural)) is None:
            return None
    else:
        state = jax.eval_shape(lambda params: init(params), shapes)
        build_step = lifter.lift_function(
            maximizer.compute_descent_step, shapes, state, shapes, 0.0
        )

        def build_update(floats: Array) -> Any:
            def update(gradient: Params, state: PyTree, params: Params, **extras: Any) -> Any:
                loss = extras["value"] if maximizer.uses_loss else 0.0
                return build_step(floats)(gradient, state, params, loss)

            return update

    build_init = lifter.lift_function(init, shapes)
    return lambda floats: optax.GradientTransformationExtraArgs(
        build_init(floats), build_update(floats)
    )
