"""Frames of the tasks in gymnax's registry."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from jaxpg.core.types import Env, PyTree
from jaxpg.envs.gymnax_tasks import make_gymnax_env
from jaxpg.rendering.frames import HEIGHT, NO_RENDERER_MESSAGE, WIDTH
from jaxpg.rendering.matplotlib_renderer import rasterize_figure


def is_classic_control(env: Env) -> bool:
    """Return whether gymnax renders `env` with Gymnasium's renderer."""
    from gymnax.visualize.vis_gym import SUPPORTED_GYM_ENVS

    return env.name in SUPPORTED_GYM_ENVS


def render_with_gymnasium(env: Env, states: list[PyTree]) -> Iterator[np.ndarray]:
    """Yield a frame for each of `states` as gymnax does, but start pygame only once."""
    from unittest import mock

    import gymnasium
    from gymnax.visualize import vis_gym
    from PIL import Image, ImageOps

    if not find_spec("pygame"):
        raise ImportError(f'{env.name} is drawn with pygame: pip install "jaxpg[video]"')
    _, params = make_gymnax_env(env)
    # Without these drivers, pygame prints warnings on a machine without a display or audio.
    headless = mock.patch.dict(os.environ, SDL_AUDIODRIVER="dummy", SDL_VIDEODRIVER="dummy")
    with headless, gymnasium.make(env.name, render_mode="rgb_array") as wrapped_env:
        gymnasium_env: Any = wrapped_env.unwrapped
        vis_gym.set_gym_params(gymnasium_env, env.name, params)
        for state in map(_unwrap_state, states):
            gymnasium_env.state = vis_gym.get_gym_state(state, env.name)
            gymnasium_env.last_u = getattr(state, "last_u", None)  # Pendulum's torque
            image = Image.fromarray(gymnasium_env.render())
            yield np.array(ImageOps.pad(image, (WIDTH, HEIGHT), color="white"))


def render_with_visualizer(env: Env, states: list[PyTree]) -> Iterator[np.ndarray]:
    """Yield a frame for each of `states`, from gymnax's `Visualizer`."""
    from gymnax.visualize import Visualizer
    from matplotlib import pyplot

    visualizer = Visualizer(*make_gymnax_env(env), list(map(_unwrap_state, states)))
    try:
        visualizer.init()
        if not hasattr(visualizer, "im"):  # `init` creates no image for an unsupported task.
            raise ValueError(NO_RENDERER_MESSAGE.format(env.name))
        for index in range(len(states)):
            visualizer.update(index)
            yield rasterize_figure(visualizer.fig)
    finally:
        pyplot.close(visualizer.fig)


def _unwrap_state(state: PyTree) -> PyTree:
    """Return the task's state from inside the states of gymnax's wrappers."""
    while hasattr(state, "env_state"):
        state = state.env_state
    return state
