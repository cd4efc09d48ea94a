"""Gymnasium's implementation of a robot, for comparison with jaxpg's."""

from typing import Any

from jaxpg.core.types import Env
from jaxpg.envs.robots.environment import PHYSICS_SETTINGS, load_world
from jaxpg.envs.robots.xml_files import resolve_xml_path
from jaxpg.physics import mujoco_api


def make_gymnasium_env(env: Env) -> Any:
    """Return Gymnasium's environment with the settings, physics and action clipping of `env`."""
    import gymnasium

    model = load_world(env.settings).model.mj_model
    keywords = {name: value for name, value in env.settings.items() if name not in PHYSICS_SETTINGS}
    keywords["xml_file"] = str(resolve_xml_path(keywords["xml_file"]))
    with mujoco_api.suppress_warnings():  # about the deprecated `settotalmass`; see `read_model`
        reference: Any = gymnasium.make(env.name, env.horizon, disable_env_checker=True, **keywords)
    reference.unwrapped.model = model
    reference.unwrapped.data = mujoco_api.import_mujoco().MjData(model)
    return gymnasium.wrappers.ClipAction(reference) if env.action_space.clip else reference
