"""Videos of robots. MuJoCo reads `MUJOCO_GL` on import, so real rendering needs a subprocess."""

import ctypes.util
from types import SimpleNamespace
from unittest.mock import MagicMock

import mujoco
import numpy as np
import pytest

from jaxpg.rendering import mujoco_renderer

# A red sphere on a large floor, with an offscreen buffer that is smaller than a frame.
LARGE_FLOOR_XML = """
<mujoco>
  <visual><global offwidth="84" offheight="84"/></visual>
  <worldbody>
    <geom type="box" size="300 300 .1" pos="0 0 -.1"/>
    <body pos="2 1 .2"><joint type="slide" axis="1 0 0"/><geom size=".1" rgba="1 0 0 1"/></body>
  </worldbody>
</mujoco>"""
JOINT_POSITIONS = (0.0, 0.4)


@pytest.mark.parametrize("backend", ["glfw", "osmesa"])
def test_robot_renders_or_error_names_package_to_install(python, tmp_path, backend):
    if backend == "osmesa" and not ctypes.util.find_library("OSMesa"):
        pytest.skip("needs OSMesa")
    script = """
import jax
from tests.helpers.linear_policies import make_untrained_agent
frames = make_untrained_agent("InvertedPendulum-v5").render(jax.random.key(0)).frames
if (frames[0] != frames[-1]).any():
    print("frames differ")
"""
    no_display = dict.fromkeys(["DISPLAY", "WAYLAND_DISPLAY"], "")
    process = python("-c", script, cwd=tmp_path, MUJOCO_GL=backend, **no_display)
    stdout, stderr = process.communicate()
    assert "frames differ" in stdout or (backend == "glfw" and "apt install libosmesa6" in stderr)


def test_camera_fits_robot_despite_large_floor_and_small_buffer(monkeypatch):
    model, renderer_class = mujoco.MjModel.from_xml_string(LARGE_FLOOR_XML), MagicMock()
    monkeypatch.setattr(mujoco, "Renderer", renderer_class, raising=False)
    states = [SimpleNamespace(qpos=np.array([position])) for position in JOINT_POSITIONS]
    assert len(list(mujoco_renderer.render_frames(model, states))) == 2
    rendered_model, height, width = renderer_class.call_args.args
    _, camera = renderer_class.return_value.update_scene.call_args.args
    np.testing.assert_allclose(camera.lookat, [2.2, 1, 0.2])
    assert rendered_model.vis.map.znear * rendered_model.stat.extent < 0.1
    assert 0.5 < camera.distance < 1.5
    assert rendered_model.vis.global_.offwidth >= width
    assert rendered_model.vis.global_.offheight >= height
    assert model.vis.global_.offwidth == 84


@pytest.mark.slow
@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs OSMesa")
def test_robot_on_large_floor_is_visible(python, tmp_path):
    script = f"""
from types import SimpleNamespace
import mujoco, numpy as np
from jaxpg.rendering import mujoco_renderer
model = mujoco.MjModel.from_xml_string({LARGE_FLOOR_XML!r})
states = [SimpleNamespace(qpos=np.array([position])) for position in {JOINT_POSITIONS}]
frames = np.array(list(mujoco_renderer.render_frames(model, states)), int)
is_red = frames[..., 0] > frames[..., 1] + 50
print(is_red.mean((1, 2)).min())
"""
    stdout, _ = python("-c", script, cwd=tmp_path, MUJOCO_GL="osmesa").communicate()
    assert float(stdout) > 0.02
