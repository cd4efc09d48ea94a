"""The faster forms of a network's operations equal the originals."""

import jax
import jax.numpy as jnp
import pytest

from jaxpg.execution.xla import rewrite
from tests.helpers.linear_task import assert_close
from tests.helpers.oracle import flatten_tree


@pytest.mark.parametrize("input_count", [2, 9])
def test_rewritten_layers_and_their_derivatives_equal_the_originals(input_count):
    def apply_network(weights, x):
        x = jnp.tanh(x @ weights[: x.size])
        x = jnp.tanh(weights @ x)[: x.size] + weights[:, :3].T @ x @ weights[:3]
        return jnp.sum(jax.nn.relu(weights[:2] @ x) + x @ weights[:, :2])

    def compute_derivatives(function):
        value_and_grad = jax.value_and_grad(function, (0, 1))
        return flatten_tree(jax.jit(lambda *args: jax.jvp(value_and_grad, args, args))(*inputs))

    inputs = jax.random.normal(jax.random.key(0), (12, 12)) / 3, jnp.linspace(-1, 1, input_count)
    rewritten = rewrite.rewrite_function(apply_network, rewrite.LAYER_RULES)
    assert "= tanh " not in str(jax.make_jaxpr(rewritten)(*inputs))
    assert_close(compute_derivatives(rewritten), compute_derivatives(apply_network))
