"""`env.step` is never called on a terminal state, on which it might not return."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg

KEY = jax.random.key(0)


def make_recording_env(recorded_states):
    """Return an environment that counts down to 0 from at most 5, and records its input states."""

    def step(key, remaining, action):
        jax.debug.callback(lambda x: recorded_states.append(int(x)), remaining)
        return remaining - 1, 0.0, 1.0, remaining == 1

    def reset(key):
        return jax.random.randint(key, (), 1, 6), 0.0

    return jaxpg.Env(reset, step, 7, jaxpg.Discrete(2))


@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.ACCELERATOR])
def test_rejection_sampling_loop_terminates_with_key_in_state(plan):
    """Each step occupies one of 3 cells. A fourth would never find a free one."""

    def step(key, state, action):
        def draw_cell(carry):
            key, subkey = jax.random.split(carry[0])
            return key, jax.random.randint(subkey, (), 0, 3)

        key, cell = jax.lax.while_loop(lambda x: state[1][x[1]], draw_cell, draw_cell(state))
        occupied = state[1].at[cell].set(True)
        return (key, occupied), 0.0, 1.0, occupied.all()

    env = jaxpg.Env(lambda key: ((key, jnp.zeros(3, bool)), 0.0), step, 7, jaxpg.Discrete(2))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), plan=plan)
    assert problem.evaluate(KEY, problem.policy.init(KEY), 4).lengths.tolist() == [3] * 4


@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.ACCELERATOR, jaxpg.PLAIN])
def test_step_never_receives_terminal_state(plan):
    env = make_recording_env(states := [])
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), plan=plan)
    episodes = problem.evaluate(KEY, problem.policy.init(KEY), 32)
    np.testing.assert_array_equal(episodes.returns, episodes.lengths)
    jax.effects_barrier()
    assert set(states) == set(episodes.lengths.tolist()) == {1, 2, 3, 4, 5}


def test_probes_and_agents_never_step_terminal_state(tmp_path):
    env = make_recording_env(states := [])
    algorithm = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.1), 2)
    episode = jaxpg.run(algorithm, 1, 2, 0, progress=False, out=tmp_path).agent().episode(KEY)
    jax.effects_barrier()
    assert min(states) == 1 and episode.states[-1] == 0
