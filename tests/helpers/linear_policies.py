"""Untrained linear policies, for tests of environments and of their videos."""

import jax

import jaxpg


def sample_batch(env, trajectory_count=4):
    """Return a `Batch` from a policy that ignores its observations, with a fixed key."""
    key, policy = jax.random.PRNGKey(0), jaxpg.policies.mlp(env, (), output_scale=0.0)
    return jaxpg.Problem(env, policy).sample(key, policy.init(key), trajectory_count)


def make_untrained_agent(name, horizon=6):
    """Return an agent with a randomly initialised linear policy, for the environment `name`."""
    env = jaxpg.envs.make(name, horizon)
    policy = jaxpg.policies.mlp(env, ())
    return jaxpg.Agent(policy, policy.init(jax.random.key(0)), jaxpg.check(env).obs, env)
