"""The fast `tanh`, and an MLP with it, against NumPy's and JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg
from jaxpg import layers
from tests.helpers import oracle
from tests.helpers.linear_task import assert_close


def test_tanh_is_accurate():
    x = np.float32(np.concatenate([np.linspace(-limit, limit, 100_001) for limit in (1e-3, 10)]))
    np.testing.assert_allclose(jax.jit(layers.tanh)(x), np.tanh(x.astype(float)), rtol=5e-7)
    assert jax.grad(layers.tanh)(9.0) == jax.grad(layers.tanh)(-1e5) == 0
    assert np.isnan(layers.tanh(jnp.float32(np.nan)))


@pytest.mark.parametrize("hidden", [(12,), (12, 12)])
def test_mlp_and_its_derivatives_equal_a_reference(hidden):
    policy, obs = jaxpg.policies.mlp(oracle.make_mdp(), hidden), jnp.array([0.3, -1.2])
    params = jax.tree.map(lambda x: x + 0.1, policy.init(jax.random.key(0)))

    def compute_reference_log_prob(params, x):
        for layer in params[:-1]:
            x = jnp.tanh(x @ layer["weight"] + layer["bias"])
        return jax.nn.log_softmax(x @ params[-1]["weight"] + params[-1]["bias"])[1]

    def compute_derivatives(function):
        value_and_grad = jax.value_and_grad(function, (0, 1))
        differentiate = jax.jit(lambda *args: jax.jvp(value_and_grad, args, args))
        return oracle.flatten_tree(differentiate(params, obs))

    actual = compute_derivatives(lambda params, obs: policy.log_prob(params, obs, 1))
    assert_close(actual, compute_derivatives(compute_reference_log_prob))
