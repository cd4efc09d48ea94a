"""Videos of the built-in and gymnax tasks, and their files."""

import dataclasses

import imageio_ffmpeg
import jax
import numpy as np
import optax
import pytest
from PIL import Image

import jaxpg
from jaxpg.cli.render import render_episode
from jaxpg.envs import registry
from tests.helpers.linear_policies import make_untrained_agent

KEY = jax.random.key(0)


@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")  # from gymnax
@pytest.mark.parametrize(
    "name",
    [
        *("Cartpole-rllab", "MountainCar-rllab", "LQR-exact", "Chain-exact", "CartPole-v1"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("Pendulum-v1", "Acrobot-v1", "Catch-bsuite", "Breakout-MinAtar")
        ),
    ],
)
@jax.numpy_rank_promotion("allow")  # gymnax relies on it.
def test_video_has_distinct_frames_and_saves_as_gif(name, tmp_path):
    if name not in registry.BUILT_IN:
        pytest.importorskip("gymnax")
    path = tmp_path / "new directory/a.GIF"
    video = make_untrained_agent(name).render(KEY, path)
    assert video.frames.shape[1:] == (304, 400, 3) and (video.frames != video.frames[:1]).any()
    with Image.open(path) as gif:
        assert gif.n_frames > 1
        assert np.abs(np.array(gif.convert("RGB"), float) - video.frames[0]).mean() < 2
    assert video._repr_html_().startswith('<img src="data:image/gif;base64,R0lG')


@pytest.mark.slow
def test_stored_run_renders_only_if_its_policy_can_be_rebuilt(tmp_path):
    env = jaxpg.envs.make("Chain-exact", slip=0.0)
    activations = {"tanh": jaxpg.layers.tanh, "custom": lambda x: jax.nn.relu(x) ** 2}
    for name, activation in activations.items():
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (5,), activation=activation))
        algo = jaxpg.gpomdp(problem, optax.sgd(0.1), 2)
        jaxpg.run(algo, 1, 2, 0, out=tmp_path / name, progress=False)
    render_episode(tmp_path / "tanh", tmp_path / "a.mp4")
    frame_count, _ = imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")
    assert frame_count == 11
    with pytest.raises(ValueError, match="none that jaxpg can rebuild"):
        render_episode(tmp_path / "custom")


def test_render_rejects_custom_task_without_draw():
    agent = make_untrained_agent("LQR-exact")
    agent = dataclasses.replace(agent, env=dataclasses.replace(agent.env, name="custom"))
    with pytest.raises(ValueError, match="custom has no renderer"):
        agent.render(KEY)


def test_render_rejects_gymnax_task_without_visualizer():
    pytest.importorskip("gymnax")
    with pytest.raises(ValueError, match="has no renderer"), jax.numpy_rank_promotion("allow"):
        make_untrained_agent("BernoulliBandit-misc").render(KEY)
