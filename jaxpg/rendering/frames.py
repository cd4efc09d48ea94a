"""What all renderers share: the size of a frame, and the error for a task that has no renderer."""

WIDTH, HEIGHT = 400, 304  # in pixels
NO_RENDERER_MESSAGE = (
    "{} has no renderer: pass draw=, a function of (ax, state) or a mujoco.MjModel"
)
