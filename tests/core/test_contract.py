"""An environment's state may be any pytree, also one with static fields and no usable `==`."""

import dataclasses
from functools import partial

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg

KEY = jax.random.key(0)
TABLE = np.array([1.0, 2.0, 4.0])


@partial(jax.tree_util.register_dataclass, data_fields=["time"], meta_fields=["table"])
@dataclasses.dataclass(frozen=True)
class TableState:
    time: jax.Array
    table: np.ndarray


@partial(jax.tree_util.register_dataclass, data_fields=["time"], meta_fields=["table"])
@dataclasses.dataclass(frozen=True, eq=False)
class StateWithoutEquality:
    time: jax.Array
    table: np.ndarray


class ModuleState(equinox.Module):
    time: jax.Array
    table: np.ndarray = equinox.field(static=True)


def make_table_env(state_class):
    """Return an environment that takes its rewards from a static table, and observes its state."""

    def step(key, state, action):
        next_state = state_class(state.time + 1, state.table)
        return next_state, next_state, jnp.asarray(state.table)[state.time], False

    return jaxpg.Env(lambda key: (state_class(0, TABLE),) * 2, step, len(TABLE), jaxpg.Discrete(2))


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
@pytest.mark.parametrize("state_class", [TableState, StateWithoutEquality, ModuleState])
def test_state_with_static_array_evaluates(state_class):
    env = make_table_env(state_class)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()))
    assert problem.evaluate(KEY, problem.policy.init(KEY), 2).returns.tolist() == [7, 7]


@pytest.mark.slow
def test_state_with_static_array_trains_and_resumes(tmp_path):
    def run_until(steps):
        env = make_table_env(TableState)
        algorithm = jaxpg.ppo(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.1), 2, 4)
        return jaxpg.run(algorithm, 1, steps=steps, evaluations=1, progress=False, out=tmp_path)

    run_until(8)
    assert run_until(16).curves.iloc[-1][["steps", "return"]].tolist() == [16, 7]
