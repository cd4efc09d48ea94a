"""The choice of a renderer for an environment, and of the states that become frames."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpg.core.types import Env, PyTree
from jaxpg.envs import gymnax_tasks, robots
from jaxpg.physics.mujoco_api import import_mujoco
from jaxpg.rendering import gymnax_renderer, matplotlib_renderer, mujoco_renderer
from jaxpg.rendering.drawings import DRAWINGS
from jaxpg.rendering.frames import NO_RENDERER_MESSAGE
from jaxpg.rendering.video import Video

MAX_FRAMES = 500
MAX_FPS = 34
DEFAULT_STEP_DURATION = 0.05  # in s, for a task that defines no time step


class Renderer(NamedTuple):
    """How the states of one environment are displayed."""

    render_frames: Callable[[list[PyTree]], Iterator[np.ndarray]]  # yields uint8 [height, width, 3]
    step_duration: float = DEFAULT_STEP_DURATION  # in s


def render_states(env: Env, states: PyTree, draw: Any = None) -> Video:
    """Render an episode in real time, or faster if it would have more than `MAX_FRAMES` frames.

    Args:
        env: The environment.
        states: Its states, with leaves `[T, ...]`. The first and the last are always rendered.
        draw: A function of matplotlib axes and one state, or a `mujoco.MjModel` for states that
            have a `qpos`. The default is the environment's renderer.
    """
    renderer = _select_renderer(env, draw)
    last_step = len(jax.tree.leaves(states)[0]) - 1
    real_time_stride = math.ceil(1 / (renderer.step_duration * MAX_FPS))
    stride = max(real_time_stride, math.ceil(last_step / (MAX_FRAMES - 1)))
    steps = [*range(0, last_step, stride), last_step]
    frame_states = [jax.tree.map(operator.itemgetter(step), states) for step in steps]
    frames = np.stack(list(renderer.render_frames(frame_states)))
    return Video(frames, fps=1 / (renderer.step_duration * real_time_stride))


def _select_renderer(env: Env, draw: Any) -> Renderer:
    if callable(draw):
        return Renderer(partial(matplotlib_renderer.render_frames, draw))
    if draw is not None:
        if not isinstance(draw, import_mujoco().MjModel):
            raise TypeError(
                "draw must be a function of (ax, state), or a mujoco.MjModel, "
                f"not a {type(draw).__name__}"
            )
        return Renderer(partial(mujoco_renderer.render_frames, draw))
    if env.name in DRAWINGS:
        draw_task, step_duration = DRAWINGS[env.name]
        draw = partial(draw_task, env.settings)
        return Renderer(partial(matplotlib_renderer.render_frames, draw), step_duration)
    if env.name in robots.TASKS:
        model = robots.read_model(env.settings["xml_file"])
        step_duration = model.opt.timestep * env.settings["frame_skip"]
        return Renderer(partial(mujoco_renderer.render_frames, model), step_duration)
    if env.name not in gymnax_tasks.get_registered_ids():
        raise ValueError(NO_RENDERER_MESSAGE.format(env.name))
    if gymnax_renderer.is_classic_control(env):
        return Renderer(partial(gymnax_renderer.render_with_gymnasium, env))
    return Renderer(partial(gymnax_renderer.render_with_visualizer, env), 3 * DEFAULT_STEP_DURATION)
