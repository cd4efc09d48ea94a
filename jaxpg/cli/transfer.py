"""`jaxpg transfer`."""

from typing import Annotated

from tyro.conf import Positional, UseAppendAction

import jaxpg
from jaxpg.cli import values
from jaxpg.experiments.transfer import check_comparable


def check_transfer(
    env: Positional[str],
    steps: int = 1_000_000,
    episodes: int = 100,
    seed: int = 0,
    env_param: Annotated[tuple[str, ...], UseAppendAction] = (),
    progress: bool = True,
) -> None:
    """Train a robot, then evaluate it in jaxpg and in Gymnasium. Fail if the returns differ.

    Args:
        env: A MuJoCo task from `jaxpg list`.
        steps: The training budget, in environment steps.
        episodes: The number of evaluation episodes in each simulator.
        seed: The random seed of the training and of the episodes.
        env_param: NAME=VALUE for the environment. Repeat it for each parameter.
        progress: Whether to show a progress bar.
    """
    parameters = {
        name: options[-1] for name, options in values.parse_assignments(env_param).items()
    }
    task = jaxpg.envs.make(env, **parameters)
    check_comparable(task, episodes)
    algo = jaxpg.default_algorithm(task)
    runs = jaxpg.run(algo, [seed], steps=steps, evaluations=0, progress=progress)
    comparison = jaxpg.compare_with_gymnasium(task, runs.agent(seed=seed), episodes, seed)
    print(comparison)
    if not comparison.agree:
        raise ValueError("the mean returns differ by more than their sampling error")
