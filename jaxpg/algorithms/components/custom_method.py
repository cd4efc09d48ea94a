"""A method's own functions as a component, where they are user code."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.components import probing
from jaxpg.algorithms.components.problem import select_numbers
from jaxpg.algorithms.phases import Method
from jaxpg.core import contract
from jaxpg.core.symbolic import make_symbolic_inputs
from jaxpg.core.types import Array, Batch, Params, PyTree

PROBE_UPDATE_COUNT = 4
PROBE_EPISODE_LENGTH = 3


def trace_method(method: Method, shapes: Params) -> dict[str, PyTree]:
    """Call all functions of `method` on symbolic inputs, for parameters with these `shapes`."""
    key, params = make_symbolic_inputs("method", (contract.get_key_shape(), shapes))
    initial_memory = method.init(key, params)
    memory = make_symbolic_inputs("memory", initial_memory)
    samples = [phase.collect(key, params, memory) for phase in method.phases]
    summaries, episodes = zip(*samples, strict=True)
    result = method.update(key, params, memory, make_symbolic_inputs("summary", summaries))
    due_flags = [phase.due and phase.due(memory) for phase in method.phases]
    # Malformed results must not raise here, since the driver has better messages for them.
    # The `returns` and `lengths` of a `Batch` are jaxpg's own operations, so they do not count.
    counts = [
        [getattr(phase_episodes, name, None) for name in ("returns", "lengths")]
        for phase_episodes in episodes
        if not isinstance(phase_episodes, Batch)
    ]
    has_scalars = isinstance(result, tuple | list) and isinstance(result[-1], Mapping)
    return {
        "method.init": initial_memory,
        "method.sampling": (select_numbers(summaries), counts, due_flags),
        "method.update": result,
    } | {f"method.scalar.{name}": 0 for name in (result[-1] if has_scalars else ())}


def probe_method(method: Method, params: Params) -> dict[str, Array]:
    """Summarise a few updates from `params` on synthetic batches. Real ones would be chaotic."""

    def fill_synthetic(node: PyTree) -> PyTree:
        if isinstance(node, Batch):
            batch = jax.tree.map(fill_synthetic, node)
            return batch._replace(alive=batch.alive.at[PROBE_EPISODE_LENGTH:].set(False))
        filled = jnp.full_like(node, node.dtype == bool)
        return (
            probing.create_pattern(filled) if jnp.issubdtype(node.dtype, jnp.floating) else filled
        )

    def update(carry: tuple, index: Array) -> tuple[tuple, Array]:
        params, memory = carry
        result = tuple(method.update(probing.create_key(index), params, memory, summaries)[:2])
        result = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), result, carry)
        return result, probing.summarize_tree(optax.tree.sub(result[0], params))

    key = probing.create_key(0)
    memory = jax.tree.map(jnp.asarray, method.init(key, params))
    shapes = tuple(jax.eval_shape(x.collect, key, params, memory)[0] for x in method.phases)
    summaries = jax.tree.map(fill_synthetic, shapes, is_leaf=lambda node: isinstance(node, Batch))
    return {"method": jax.lax.scan(update, (params, memory), jnp.arange(PROBE_UPDATE_COUNT))[1]}
