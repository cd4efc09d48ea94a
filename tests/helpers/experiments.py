"""Small experiments and assertions for the tests of `run`, `sweep` and stored directories."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxpg
from jaxpg import parts

SHORT_EVALUATIONS = {"evaluations": 4, "eval_trajectories": 5, "progress": False}
# The environment of `make_editable_svrpg` reads this while it is traced.
REWARD_CONFIG = {"scale": 1.0}


def make_lqr_gpomdp(discount=0.9, batch_size=2, learning_rate=0.05):
    env = jaxpg.envs.make("LQR-exact", horizon=3)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()), discount)
    return jaxpg.gpomdp(problem, optax.adam(learning_rate), batch_size)


def make_counting_schedule(limit):
    """Return a custom schedule that refreshes when its counter reaches `limit`."""

    def decide(update, count):
        return count >= limit, jnp.where(count >= limit, 0, count + 1)

    return parts.Schedule(decide)


def make_identity_with_slope(slope):
    """Return the identity function, with a custom derivative of `slope`."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return identity


def make_halving_schedule(boundary):
    return optax.piecewise_constant_schedule(0.1, {boundary: 0.5})


def make_editable_svrpg(
    late_reward=1.0,
    unreachable_reward=0.0,
    optimizer=None,
    env_settings=None,
    action_bound=np.inf,
    slope=1.0,
    baseline=lambda reward, alive: 0.5,
    plan=None,
    **method_options,
):
    """Return SVRPG on user code, in which each argument edits one component."""
    reward_table = np.zeros(2000, np.float32)
    reward_table[1500] = unreachable_reward

    @jax.jit
    def step(key, t, action):
        reward = jnp.where(t > 20, late_reward, -REWARD_CONFIG["scale"] * (action - 1) ** 2)
        return t + 1, 1.0, reward + jnp.asarray(reward_table)[t], False

    def compute_mean(params, obs):
        return make_identity_with_slope(slope)(params)

    space = jaxpg.Continuous((), high=action_bound)
    settings = env_settings or {"cost": {"a": 1}}
    env = jaxpg.Env(lambda key: (0, 1.0), step, 24, space, settings=settings)
    policy = jaxpg.policies.gaussian(lambda key: jnp.zeros(()), compute_mean)
    problem = jaxpg.Problem(env, policy, baseline=baseline, plan=plan)
    optimizer = optimizer or optax.adam(make_halving_schedule(300))
    method_options.setdefault("schedule", make_counting_schedule(2))
    return jaxpg.svrpg(problem, optimizer, 4, 2, 2, **method_options)


def run_one_seed(algo, out, trajectories=20, **options):
    return jaxpg.run(algo, 1, trajectories, 1, 4, out, progress=False, **options)


def assert_curves_equal(actual, expected, **options):
    """Compare the curves of two `Runs` apart from `wall_time`, exactly unless `rtol` is given."""
    frames = (runs.curves.drop(columns="wall_time") for runs in (actual, expected))
    pd.testing.assert_frame_equal(*frames, check_exact="rtol" not in options, **options)


@contextmanager
def record_compilations():
    """Yield a list that receives the name of each program that is compiled."""
    names = []

    def record_event(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
