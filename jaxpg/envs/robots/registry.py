"""The names of the robots, with what Gymnasium registers for each."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpg.envs.robots import gymnasium_tasks as tasks
from jaxpg.envs.robots.task import Task


class TaskSpec(NamedTuple):
    """A task's factory, and the defaults that do not belong to the factory."""

    make_task: Callable[..., Task]  # takes an `MjModel`, and the task's keywords
    xml_file: str
    frame_skip: int  # the number of time steps for each action
    horizon: int = 1000


TASKS: dict[str, TaskSpec] = {
    "InvertedPendulum-v5": TaskSpec(tasks.make_inverted_pendulum, "inverted_pendulum.xml", 2),
    "InvertedDoublePendulum-v5": TaskSpec(
        tasks.make_inverted_double_pendulum, "inverted_double_pendulum.xml", 5
    ),
    "Reacher-v5": TaskSpec(tasks.make_reacher, "reacher.xml", 2, horizon=50),
    "Swimmer-v5": TaskSpec(tasks.make_swimmer, "swimmer.xml", 4),
    "HalfCheetah-v5": TaskSpec(tasks.make_half_cheetah, "half_cheetah.xml", 5),
    "Hopper-v5": TaskSpec(tasks.make_hopper, "hopper.xml", 4),
    "Walker2d-v5": TaskSpec(tasks.make_walker2d, "walker2d_v5.xml", 4),
    "Ant-v5": TaskSpec(tasks.make_ant, "ant.xml", 5),
    "Humanoid-v5": TaskSpec(tasks.make_humanoid, "humanoid.xml", 5),
    "HumanoidStandup-v5": TaskSpec(tasks.make_humanoid_standup, "humanoidstandup.xml", 5),
}


def check_version(name: Any) -> None:
    """Raise a `ValueError` if `name` is Pusher, or one of `TASKS` without the version v5."""
    lowercase_name = str(name).lower()
    base_name = re.sub(r"[^a-z0-9]|v\d+\W*$", "", lowercase_name)  # without separators and version
    if base_name == "pusher":
        raise ValueError(f"{name} has cylinders, which jaxpg does not simulate: see docs/robots.md")
    is_version_5 = re.search(r"v5\W*$", lowercase_name)
    for task_name in TASKS:
        if task_name.lower() == f"{base_name}-v5" and not is_version_5:
            raise ValueError(f"jaxpg has only version 5 of {name!r}: use {task_name}")
