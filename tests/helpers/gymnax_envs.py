"""A configurable gymnax environment. Importing this skips the test module without gymnax."""

import jax.numpy as jnp
import numpy as np
import pytest

environment = pytest.importorskip("gymnax.environments.environment")
spaces = pytest.importorskip("gymnax.environments.spaces")


class EchoEnv(environment.Environment):
    """Observes the action that it receives, and rewards actions near `optimum`."""

    def __init__(self, low=-1.0, high=1.0, optimum=0.0, dtype=jnp.float32):
        self.low, self.high, self.optimum = map(np.atleast_1d, (low, high, optimum))
        self.dtype = dtype

    def reset_env(self, key, params):
        return jnp.zeros(self.low.shape), environment.EnvState(0)

    def step_env(self, key, state, action, params):
        assert action.dtype == self.dtype
        reward = -jnp.sum(((action - self.optimum) / (self.high - self.low)) ** 2)
        return action.astype(float), environment.EnvState(state.time + 1), reward, False, {}

    def action_space(self, params):
        return spaces.Box(self.low, self.high, self.low.shape, self.dtype)
