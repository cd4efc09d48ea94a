"""The experiments whose checkpoints are stored in tests/data, on public names only.

A sample is written once, by the release that introduces its format, and is never edited.
`python -m tests.helpers.samples` writes the samples of the current format.
"""

import dataclasses
import shutil
from pathlib import Path

import jax
import optax

import jaxpg

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def make_practical_svrpg(rate, length, wrap_env=lambda env: env):
    env = wrap_env(jaxpg.envs.make("Pendulum-v1", horizon=15))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (4,)))
    return jaxpg.practical_svrpg(problem, rate, 6, 3, length)


def sweep_practical_svrpg(out, make_algorithm=make_practical_svrpg):
    """Run format-1-sweep: three compilation groups, of which the sample finished only some."""
    grid = {"rate": [0.01, 0.03], "length": [2, 3, 4]}
    return jaxpg.sweep(make_algorithm, grid, 2, 120, 6, out=out, progress=False)


def make_linear_problem(horizon):
    env = jaxpg.envs.make("LQR-exact", horizon=horizon)
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, ()))


def sweep_momentum_method(out, steps=300, momentum=0.5):
    """Run format-2: a custom method in a sweep, under a budget of steps."""
    problem = make_linear_problem(horizon=5)

    def make_algorithm(rate):
        def init(key, params):
            return {"velocity": optax.tree.zeros_like(params)}

        def update(key, params, memory, batch):
            gradient = problem.gradient(params, batch)
            velocity = optax.tree.add_scale(gradient, momentum, memory["velocity"])
            scalars = {"speed": optax.tree.norm(velocity)}
            return optax.tree.add_scale(params, rate, velocity), {"velocity": velocity}, scalars

        return jaxpg.method(problem, init, update, 4, "sample")

    options = {"steps": steps, "evaluations": steps // 100, "out": out, "progress": False}
    return jaxpg.sweep(make_algorithm, {"rate": [0.01, 0.02]}, 2, **options)


def run_ppo(out, steps=200, critic_rate=0.01, **options):
    """Run format-3, format-5-ppo and format-6: segments, a critic, SOAP and running statistics."""
    env = jaxpg.envs.make("LQR-exact", horizon=7)
    critic = jaxpg.Critic(hidden=(3,), optimizer=jaxpg.soap(critic_rate))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (), normalize=True), baseline=critic)
    algo = jaxpg.ppo(problem, optax.sgd(0.01), 3, 8, epochs=1)
    options |= {"steps": steps, "evaluations": steps // 100, "out": out, "progress": False}
    return jaxpg.run(algo, 2, **options)


def sweep_gpomdp(out, make_optimizer=optax.adam):
    """Run format-4, whose sample was killed after a seed and a cell had been added."""
    problem = make_linear_problem(horizon=3)

    def make_algorithm(lr):
        return jaxpg.gpomdp(problem, make_optimizer(lr), 2)

    options = {"eval_mode": True, "keep_params": [10], "out": out, "progress": False}
    return jaxpg.sweep(make_algorithm, {"lr": [0.01, 0.1]}, 2, 40, 4, 5, **options)


def sweep_entropy_method(out, trajectories=8, bonus=1.0, **options):
    """Run format-5: user code that calls jaxpg's environment, policy and estimator."""
    base_env = jaxpg.envs.make("LQR-exact", horizon=3)

    def step(key, state, action):
        state, obs, reward, terminated = base_env.step(key, state, action)
        # No reward is positive, so only a hash can detect a change of `bonus`.
        return state, obs, reward + bonus * (reward > 1), terminated

    env = dataclasses.replace(base_env, step=step)
    policy = jaxpg.policies.mlp(env, (2,), activation=lambda x: 2 * jaxpg.layers.tanh(x))
    problem = jaxpg.Problem(env, policy)

    def make_algorithm(rate):
        def update(key, params, memory, batch):
            def compute_entropy(params):
                return policy.distribution(params, batch.obs[0, 0]).entropy()

            gradients = problem.gradient(params, batch), jax.grad(compute_entropy)(params)
            return jax.tree.map(lambda x, a, b: x + rate * (a + b), params, *gradients), memory, {}

        return jaxpg.method(problem, lambda key, params: (), update, 4)

    options |= {"eval_trajectories": 2, "out": out, "progress": False}
    grid = {"rate": [0.01, 0.02]}
    return jaxpg.sweep(make_algorithm, grid, 2, trajectories, trajectories // 4, **options)


def write_ppo_samples(name):
    """Write the directories `name` and `name-agent`, and the curves at 200 and at 300 steps."""
    directory, agent_directory = DATA_DIRECTORY / name, DATA_DIRECTORY / f"{name}-agent"
    for path in (directory, agent_directory):
        shutil.rmtree(path, ignore_errors=True)
    runs = run_ppo(directory, keep_params=[100], save_seconds=1e9)
    (directory / "curves.csv").rename(DATA_DIRECTORY / f"{name}.csv")
    runs.agent(seed=1).save(agent_directory)
    finished = run_ppo(None, 300, keep_params=[100]).curves.drop(columns="wall_time")
    finished.to_csv(DATA_DIRECTORY / f"{name}-finished.csv", index=False)


if __name__ == "__main__":
    write_ppo_samples("format-6")
