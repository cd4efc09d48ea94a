"""The robots: Gymnasium's MuJoCo tasks, version 5, simulated by `jaxpg.physics`.

`task` defines what a task supplies, `gymnasium_tasks` the ten tasks, and `registry` their names.
`environment` combines a task and a model into an `Env`.
"""

from jaxpg.envs.robots.environment import make_env
from jaxpg.envs.robots.gymnasium_reference import make_gymnasium_env
from jaxpg.envs.robots.registry import TASKS, check_version
from jaxpg.envs.robots.xml_files import read_model

__all__ = ["TASKS", "check_version", "make_env", "make_gymnasium_env", "read_model"]
