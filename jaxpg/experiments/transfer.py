"""The comparison of a policy's returns on a jaxpg robot and on Gymnasium's implementation."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxpg.agent import Agent
from jaxpg.core import validation
from jaxpg.core.types import Env, Key
from jaxpg.envs import robots
from jaxpg.problem import Problem

MAX_PARALLEL_ENVS = 50  # the number of Gymnasium environments that share each call of the policy
SIGNIFICANCE_LEVEL = 0.001


class ReturnComparison(NamedTuple):
    """The result of `compare_with_gymnasium`. Printing it gives both means and the verdict.

    Attributes:
        jaxpg: `[episodes]`, the undiscounted returns of independent episodes in jaxpg.
        gymnasium: `[episodes]`, the same in Gymnasium.
    """

    jaxpg: np.ndarray
    gymnasium: np.ndarray

    @property
    def p_value(self) -> float:
        """The two-sided p-value of Welch's t-test for equal mean returns."""
        from scipy import stats

        jaxpg_summary, gymnasium_summary = (
            (returns.mean(), returns.std(ddof=1), len(returns)) for returns in self
        )
        result = stats.ttest_ind_from_stats(*jaxpg_summary, *gymnasium_summary, equal_var=False)
        return float(result.pvalue)

    @property
    def agree(self) -> bool:
        """Whether the mean returns are equal, or `p_value` exceeds 0.001."""
        return self.jaxpg.mean() == self.gymnasium.mean() or self.p_value > SIGNIFICANCE_LEVEL

    def __str__(self) -> str:
        lines = []
        for simulator, returns in (("jaxpg", self.jaxpg), ("Gymnasium", self.gymnasium)):
            standard_error = returns.std(ddof=1) / len(returns) ** 0.5
            lines.append(f"{simulator:<10}{returns.mean():>12.2f} ± {standard_error:.2f}")
        verdict = "They agree" if self.agree else "They differ"
        lines.append(f"{verdict}: means ± standard errors of {len(self.jaxpg)} episodes")
        return "\n".join(lines)


def compare_with_gymnasium(
    env: Env, agent: Agent, episodes: int = 100, seed: int = 0
) -> ReturnComparison:
    """Evaluate an agent on a robot, and on Gymnasium's environment with the same settings.

    Actions are sampled from the policy, and both simulators clip them as `env` does.

    Args:
        env: A robot from `envs.make`.
        agent: The agent to evaluate.
        episodes: The number of episodes in each simulator, at least 2.
        seed: The seed of the resets and actions.

    Returns:
        The returns `[episodes]` in the fields `jaxpg` and `gymnasium`. Its `p_value` is that of
        Welch's t-test for equal means, and `agree` is false if the test rejects at the 0.1% level.

    Raises:
        ValueError: If `env` is not one of Gymnasium's MuJoCo tasks, or `episodes` is below 2.
    """
    check_comparable(env, episodes)
    key = jax.random.key(validation.validate_int("seed", seed, minimum=0))
    jaxpg_key, gymnasium_key = jax.random.split(key)
    jaxpg_returns = Problem(env, agent.policy).evaluate(jaxpg_key, agent.params, episodes).returns
    agent = dataclasses.replace(agent, env=env)  # so that `agent.step` clips actions as `env` does
    gymnasium_returns = _evaluate_in_gymnasium(env, agent, episodes, gymnasium_key)
    return ReturnComparison(np.asarray(jaxpg_returns, float), gymnasium_returns)


def check_comparable(env: Env, episodes: int) -> None:
    """Raise unless `env` is a robot, and there are enough `episodes` for a standard error."""
    validation.validate_int("episodes", episodes, minimum=2)
    if env.name not in robots.TASKS:
        raise ValueError(f"{env.name} is not one of Gymnasium's robots: {', '.join(robots.TASKS)}")


def _evaluate_in_gymnasium(env: Env, agent: Agent, episode_count: int, key: Key) -> np.ndarray:
    """Return the returns `[episode_count]` of `agent` in Gymnasium's version of `env`."""
    env_count = min(episode_count, MAX_PARALLEL_ENVS)
    gymnasium_envs = [robots.make_gymnasium_env(env) for _ in range(env_count)]
    rng = np.random.default_rng(jax.random.key_data(key).tolist())

    def draw_seed() -> int:
        return int(rng.integers(2**31))

    returns = np.zeros(episode_count)
    for first_episode in range(0, episode_count, env_count):
        obs = np.array([instance.reset(seed=draw_seed())[0] for instance in gymnasium_envs])
        is_active, memory = first_episode + np.arange(env_count) < episode_count, None
        while is_active.any():
            outputs = agent.step(
                memory, obs.astype(agent.obs_shapes.dtype), jax.random.key(draw_seed())
            )
            actions, memory = jax.device_get(outputs)
            for index in np.flatnonzero(is_active):
                obs[index], reward, terminated, truncated, _ = gymnasium_envs[index].step(
                    actions[index]
                )
                returns[first_episode + index] += reward
                is_active[index] = not (terminated or truncated)
    return returns
