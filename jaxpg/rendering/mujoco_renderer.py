"""Frames from MuJoCo's OpenGL renderer."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxpg.physics.mujoco_api import import_mujoco
from jaxpg.rendering.frames import HEIGHT, WIDTH

if TYPE_CHECKING:
    from mujoco import MjModel

TRACKING_CAMERA = "track"  # the name, in Gymnasium's models, of the camera that follows the robot


def render_frames(model: "MjModel", states: list[Any]) -> Iterator[np.ndarray]:
    """Yield a frame of `model` at the `qpos` of each of `states`."""
    mujoco = import_mujoco()
    model = copy.copy(model)
    lower, upper = _compute_bounding_boxes(model, states)
    # The model's offscreen buffer may be smaller than a frame.
    model.vis.global_.offwidth, model.vis.global_.offheight = WIDTH, HEIGHT
    # The near plane scales with the scene's extent, so with a large floor it would clip the robot.
    robot_size = np.nanmax(upper - lower)
    model.vis.map.znear *= min(1, robot_size / model.stat.extent)
    data, camera = mujoco.MjData(model), _make_camera(model, lower, upper)
    try:
        renderer = mujoco.Renderer(model, HEIGHT, WIDTH)
    except Exception as error:  # Each OpenGL back end raises a different type.
        raise OSError(
            "MuJoCo could not create an OpenGL context. Without a display, install OSMesa (apt "
            "install libosmesa6) and set MUJOCO_GL=osmesa before Python starts, or with a GPU set "
            f"MUJOCO_GL=egl ({error})"
        ) from error
    with renderer:
        for state in states:
            data.qpos = state.qpos
            mujoco.mj_forward(model, data)
            renderer.update_scene(data, camera)
            yield renderer.render()


def _compute_bounding_boxes(model: "MjModel", states: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper corners `[T, 3]` of a box around the movable geoms, in m."""
    mujoco = import_mujoco()
    data, corners = mujoco.MjData(model), []
    is_movable = model.body_dofnum[model.body_weldid] > 0
    is_enclosed = is_movable[model.geom_bodyid] & (model.geom_rbound > 0)  # A plane's rbound is 0.
    for state in states:
        data.qpos = state.qpos
        mujoco.mj_kinematics(model, data)
        centers, radii = data.geom_xpos[is_enclosed], model.geom_rbound[is_enclosed, None]
        if not is_enclosed.any():
            centers, radii = model.stat.center[None], model.stat.extent / 2
        corners.append([(centers - radii).min(0), (centers + radii).max(0)])
    lower, upper = np.swapaxes(corners, 0, 1)
    return lower, upper


def _make_camera(model: "MjModel", lower: np.ndarray, upper: np.ndarray) -> Any:
    """Return the model's tracking camera, or else a fixed one that sees every bounding box."""
    if TRACKING_CAMERA in [model.camera(camera_id).name for camera_id in range(model.ncam)]:
        return TRACKING_CAMERA
    lower, upper = np.nanmin(lower, 0), np.nanmax(upper, 0)
    radius, half_fovy = np.linalg.norm(upper - lower) / 2, np.radians(model.vis.global_.fovy) / 2
    camera = import_mujoco().MjvCamera()
    camera.lookat, camera.distance = (lower + upper) / 2, radius / np.sin(half_fovy)
    camera.azimuth, camera.elevation = 90, -35
    return camera
