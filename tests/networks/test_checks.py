"""Flax collections that are not weights, such as batch statistics, are rejected as params."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import jaxpg
from tests.helpers import tasks


@pytest.fixture
def env():
    with jax.numpy_rank_promotion("allow"):  # Flax's BatchNorm relies on it.
        yield tasks.make_constant_env(jnp.ones(5), jaxpg.Discrete(5))


def test_linen_batch_statistics_are_rejected_as_params(env):
    network = linen.BatchNorm(use_running_average=True)
    variables = network.init(jax.random.key(0), jnp.ones(5))

    def init_variables(key):
        return network.init(key, jnp.ones(5))

    with pytest.raises(ValueError, match="batch_stats beside its params"):
        jaxpg.Problem(env, jaxpg.policies.categorical(init_variables, network.apply))
    weights_only_policy = jaxpg.policies.categorical(
        lambda key: init_variables(key)["params"],
        lambda params, obs: network.apply(variables | {"params": params}, obs),
    )
    assert set(jaxpg.Problem(env, weights_only_policy).shapes.params) == {"bias", "scale"}


def test_nnx_batch_statistics_are_rejected_as_params(env):
    def make_module():
        return nnx.BatchNorm(5, use_running_average=True, rngs=nnx.Rngs(0))

    graph = nnx.graphdef(make_module())
    policy = jaxpg.policies.categorical(
        lambda key: nnx.state(make_module()), lambda state, obs: nnx.merge(graph, state)(obs)
    )
    with pytest.raises(ValueError, match="BatchStat beside its params"):
        jaxpg.Problem(env, policy)
