"""`from_gymnax` accepts classes that copy gymnax's interface without inheriting from it."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest

import jaxpg

KEY = jax.random.key(0)


def make_space(class_name, **attributes):
    """Return an instance of a class that shares only its name with gymnax's."""
    return type(class_name, (types.SimpleNamespace,), {})(**attributes)


@dataclasses.dataclass(frozen=True)
class CraftaxParams:
    max_timesteps: int = 4


@dataclasses.dataclass
class CraftaxLikeEnv:
    """Has Craftax's interface: no gymnax base class, five values and `max_timesteps`."""

    space: object
    default_params = CraftaxParams()

    def reset(self, key, params):
        return jnp.zeros(1), 0

    def step(self, key, time, action, params):
        reward = sum(jnp.sum(x) for x in jax.tree.leaves(action))
        return jnp.ones(1), time + 1, reward, time + 1 >= params.max_timesteps, {}

    def action_space(self, params):
        return self.space


def test_from_gymnax_accepts_duck_typed_env_and_spaces():
    discrete = make_space("Discrete", n=17)
    box = make_space("Box", low=-1.0, high=2.0, shape=(3,), dtype=jnp.float32)
    nested = make_space("Dict", spaces={"a": discrete, "b": make_space("Tuple", spaces=[box])})
    env = jaxpg.envs.from_gymnax(CraftaxLikeEnv(nested))
    assert env.action_space == {"a": jaxpg.Discrete(17), "b": (jaxpg.Continuous((3,)),)}
    assert env.step(KEY, 0, {"a": 5, "b": (jnp.full(3, 9.0),)})[2] == 5 + 3 * 2
    assert (env.horizon, env.name) == (4, "CraftaxLikeEnv")
    extended_env = jaxpg.envs.from_gymnax(CraftaxLikeEnv(discrete), horizon=6)
    problem = jaxpg.Problem(extended_env, jaxpg.policies.mlp(extended_env, ()))
    assert problem.evaluate(KEY, problem.policy.init(KEY), 2).lengths.tolist() == [6, 6]
    with pytest.raises(TypeError, match="no max_steps_in_episode or max_timesteps, so pass a hor"):
        jaxpg.envs.from_gymnax(CraftaxLikeEnv(discrete), params=object())
    with pytest.raises(TypeError, match="Discrete, Box, Dict or Tuple, not Graph"):
        jaxpg.envs.from_gymnax(CraftaxLikeEnv(make_space("Graph")))
