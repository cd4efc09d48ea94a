"""Hessian products through a network's own derivative rules equal those of `PLAIN`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpg

straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvp(lambda primals, tangents: (jnp.round(primals[0]), tangents[0]))
halve_gradient = jax.custom_vjp(lambda x: jnp.tanh(x))
halve_gradient.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (0.5 * g / jnp.cosh(x) ** 2,))


@pytest.mark.parametrize("per_trajectory", [False, True])
@pytest.mark.parametrize("activation", [straight_through, halve_gradient], ids=["jvp", "vjp"])
def test_hvp_equals_that_of_the_plain_plan(activation, per_trajectory):
    env, keys = jaxpg.envs.make("LQR-exact", horizon=3), jax.random.split(jax.random.key(0), 3)
    policy = jaxpg.policies.gaussian(
        lambda key: jax.random.normal(key, (2, 2, 2)),
        lambda params, obs: (activation(obs @ params[0]) @ params[1])[:1],
        1.0,
    )
    params, direction = policy.init(keys[0]), policy.init(keys[1])
    plain = jaxpg.Problem(env, policy, plan=jaxpg.PLAIN)
    batch = plain.sample(keys[2], params, 8)
    if per_trajectory:
        params = jnp.stack([params + 0.01 * index for index in range(8)])
    expected = plain.hvp(params, batch, direction, per_trajectory)
    assert np.abs(expected).max() > 0.1
    for plan in (jaxpg.CPU, jaxpg.ACCELERATOR):
        actual = jaxpg.Problem(env, policy, plan=plan).hvp(params, batch, direction, per_trajectory)
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-4)
