"""The style that all plots share: figure sizes, line styles, legends and axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes

# Okabe and Ito's palette is safe for colour-blind readers. The line styles also work in greyscale.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LINE_STYLES = ("-", "--", "-.", ":")
SINGLE_FIGURE_SIZE = (5.5, 3.6)  # inches
PANEL_WIDTH, PANEL_HEIGHT = 4.2, 3.2  # inches
MAX_LEGEND_LENGTH = 28  # Positioning a longer legend takes minutes, and it is unreadable.
ZERO_WIDTH_SPACE = "\N{ZERO WIDTH SPACE}"


class Line(NamedTuple):
    """A labelled line through `x` and `y`, with an optional band from `low` to `high`."""

    label: str
    x: Any
    y: Any
    low: Any = None
    high: Any = None


def draw_lines(
    ax: Axes | None,
    lines: Sequence[Line],
    xlabel: str,
    ylabel: str,
    style_indices: Sequence[int] | None = None,
    **line_options: Any,
) -> Axes:
    """Draw `lines` with a legend, style the axes, and return them.

    Args:
        ax: The axes, or None for a new pyplot figure.
        lines: The lines. Labels are never parsed as mathtext.
        xlabel: The title of the x axis.
        ylabel: The title of the y axis.
        style_indices: The index of each line's colour and line style. By default they continue
            from the lines that `ax` already has.
        line_options: Keywords for `Axes.plot`.
    """
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=SINGLE_FIGURE_SIZE, layout="constrained")
    if style_indices is None:
        style_indices = range(len(ax.lines), len(ax.lines) + len(lines))
    for index, line in zip(style_indices, lines, strict=True):
        color, line_style = COLORS[index % len(COLORS)], LINE_STYLES[index % len(LINE_STYLES)]
        label = str(line.label)
        if label.startswith("_"):  # matplotlib would omit it from this and any later legend.
            label = ZERO_WIDTH_SPACE + label
        ax.plot(line.x, line.y, color=color, linestyle=line_style, label=label, **line_options)
        if line.low is not None:
            ax.fill_between(line.x, line.low, line.high, color=color, alpha=0.15, linewidth=0)

    handles, _ = ax.get_legend_handles_labels()
    if 0 < len(handles) <= MAX_LEGEND_LENGTH:
        for text in ax.legend(frameon=False, fontsize="small").get_texts():
            text.set(text=text.get_text().removeprefix(ZERO_WIDTH_SPACE), parse_math=False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(alpha=0.25, linewidth=0.5)
    return ax


def create_axes_grid(
    axes_count: int, max_columns: int = 4, create_figure: Callable | None = None
) -> list[Axes]:
    """Return `axes_count` axes in balanced rows, on a figure from `create_figure` or pyplot."""
    if create_figure is None:
        from matplotlib import pyplot

        create_figure = pyplot.figure
    row_count = math.ceil(axes_count / max_columns)
    column_count = math.ceil(axes_count / row_count)
    size = (PANEL_WIDTH * column_count, PANEL_HEIGHT * row_count)
    figure = create_figure(figsize=size, layout="constrained")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(axes_count)]
