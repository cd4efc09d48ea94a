"""PPO's objective against a closed form, and its update on each plan."""

from functools import partial

import chex
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxpg
from jaxpg.algorithms.actor_critic.ppo import compute_clipped_objective
from jaxpg.rollout.trajectories import Trajectories
from tests.helpers import oracle, tasks
from tests.helpers.actor_critic import LINEAR_STD, make_linear_problem, make_small_problem

KEY = jax.random.key(0)


@pytest.mark.parametrize("plan", [jaxpg.CPU, jaxpg.PLAIN])
def test_clipped_objective_and_its_gradient_match_closed_form(plan):
    problem, params = make_linear_problem(jaxpg.Continuous((2,)), plan)
    generator, (layer,), std = np.random.default_rng(0), params["network"], LINEAR_STD
    obs, noise = generator.normal(size=(20, 3)).astype(np.float32), generator.normal(size=(20, 2))
    ratio, advantage = np.tile([0.5, 0.9, 1.1, 1.5, 1e30], 4), np.tile([2.0, -1.0], 10)
    advantage[ratio > 2] = 1.0
    log_prob = np.sum(-0.5 * noise**2 - np.log(std * np.sqrt(2 * np.pi)), 1) - np.log(ratio)
    action = obs @ np.asarray(layer["weight"]) + std * noise
    rows = Trajectories(obs=obs, action=action, log_prob=log_prob, advantage=advantage)
    objective = partial(compute_clipped_objective, problem.policy, 0.2, 0.1)

    entropy = np.log(2 * np.pi * np.e * std**2).sum() / 2
    clipped_ratio = np.where(advantage > 0, np.minimum(ratio, 1.2), np.maximum(ratio, 0.8))
    values, _ = jax.jit(jax.vmap(partial(objective, params)))(rows)
    np.testing.assert_allclose(values, clipped_ratio * advantage + 0.1 * entropy, atol=1e-4)

    gradient, scalars = jax.jit(partial(problem.backend.compute_mean_gradient, objective))(
        params, rows
    )
    weight = np.where(clipped_ratio == ratio, ratio * advantage, 0)[:, None] / 20
    mean_cotangent = weight * noise / std
    network = [{"weight": obs.T @ mean_cotangent, "bias": mean_cotangent.sum(0)}]
    expected = {"network": network, "log_std": np.sum(weight * (noise**2 - 1), 0) + 0.1}
    chex.assert_trees_all_close(gradient, expected, atol=1e-4)
    assert scalars["clip_fraction"] == pytest.approx(0.6)


def test_update_is_equal_on_cpu_and_plain_plans():
    env = tasks.make_cartpole()

    def run_update(plan):
        critic = jaxpg.Critic(hidden=(4,), optimizer=optax.sgd(0.1))
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (4,)), baseline=critic, plan=plan)
        algo = jaxpg.ppo(problem, optax.sgd(0.1), 3, 30, epochs=2, minibatch_size=40)
        state, _ = algo.step(algo.init(KEY))
        return oracle.flatten_tree((state.params, state.critic))

    np.testing.assert_allclose(run_update(jaxpg.CPU), run_update(jaxpg.PLAIN), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_sweep_resumes_within_episode_and_rejects_changed_critic(tmp_path):
    env = tasks.make_pendulum(horizon=11)

    def make_algo(rate, critic_rate=0.01):
        critic = jaxpg.Critic(hidden=(4,), optimizer=jaxpg.soap(critic_rate))
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (4,), normalize=True), baseline=critic)
        return jaxpg.ppo(problem, jaxpg.soap(rate), 3, 8, epochs=2, minibatch_size=12)

    def run_sweep(make_algo, steps, out):
        options = {"steps": steps, "evaluations": steps // 200, "out": out, "progress": False}
        return jaxpg.sweep(make_algo, {"rate": [0.01, 1e38]}, 1, **options)

    run_sweep(make_algo, 200, tmp_path)
    resumed, expected = (
        run_sweep(make_algo, 400, out).curves.drop(columns="wall_time") for out in (tmp_path, None)
    )
    pd.testing.assert_frame_equal(resumed, expected)
    assert expected[expected.steps == 400].diverged.tolist() == [False, True]
    with pytest.raises(ValueError, match="changed"):
        run_sweep(partial(make_algo, critic_rate=0.02), 400, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip": 0.0}, "clip must be positive"),
        ({"segment_length": 0}, "segment_length must be at least 1"),
        ({"optimizer": 3e-4}, "must be an optax optimiser"),
        ({"optimizer": jaxpg.natural()}, "use npg or trpo"),
        ({"batch_size": 2**16, "segment_length": 2**16}, "or segment_length"),
        ({"reward_transform": 1.5}, "reward_transform must be a function"),
    ],
)
def test_invalid_argument_is_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxpg.ppo(make_small_problem(oracle.make_mdp()), **settings)
