"""Frames from a function that draws one state on matplotlib axes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxpg.core.types import PyTree
from jaxpg.rendering.frames import HEIGHT, WIDTH

DPI = 64


def render_frames(
    draw: Callable[[Any, PyTree], None], states: list[PyTree]
) -> Iterator[np.ndarray]:
    """Yield the image of `draw(ax, state)` for each of `states`."""
    from matplotlib.figure import Figure

    ax = Figure().add_axes((0, 0, 1, 1))
    ax.set_axis_off()
    for state in states:
        for artist in [*ax.lines, *ax.patches, *ax.texts, *ax.images, *ax.collections]:
            artist.remove()  # `ax.clear()` would take longer than the drawing.
        ax.set_prop_cycle(None)
        draw(ax, state)
        yield rasterize_figure(ax.figure)


def rasterize_figure(figure: Any) -> np.ndarray:
    """Resize `figure` to a frame, and return its pixels as uint8 `[HEIGHT, WIDTH, 3]`."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    figure.set(dpi=DPI, size_inches=(WIDTH / DPI, HEIGHT / DPI))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
