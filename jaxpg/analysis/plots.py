"""The public plots. Each draws on the matplotlib Axes `ax`, or on a new figure, and returns it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxpg.algorithms.diagnostics import Errors, WeightVariance
from jaxpg.analysis.cell_curves import CellCurves
from jaxpg.analysis.figures import COLORS, Line, create_axes_grid, draw_lines
from jaxpg.analysis.intervals import interval
from jaxpg.analysis.labeled_cells import (
    Experiments,
    LabeledCell,
    choose_shared_axis,
    collect_cells,
)
from jaxpg.analysis.runs import Runs
from jaxpg.analysis.scores import Scores
from jaxpg.storage.grid import is_number

AXIS_TITLES = {"trajectories": "Trajectories", "steps": "Environment steps", "wall_time": "Seconds"}
MIN_DOWNSAMPLED_POINTS = 200
PROFILE_POINT_COUNT = 60


def plot(
    runs: Experiments,
    ax: Any = None,
    statistic: str = "mean",
    band: str = "ci",
    metric: str = "return",
    x: str | None = None,
    *,
    by: str | None = None,
) -> Any:
    """Plot a learning curve with its band for each cell of each experiment.

    The legend gives the number of seeds that diverged or have non-finite values. A legend of more
    than 28 lines is omitted.

    Args:
        runs: `Runs`, a DataFrame, the path of a CSV file or the result of `read_curves`, or a dict
            of these by name.
        ax: The matplotlib Axes, or with `by` a sequence of them. The default is a new figure.
        statistic: `"mean"`, `"median"` or `"iqm"`. See `interval`.
        band: `"ci"` or `"std"`. See `interval`.
        metric: A column of `runs.curves`.
        x: `"trajectories"`, `"steps"` or `"wall_time"`. The default is the unit of the budgets, or
            steps if their units differ.
        by: A setting, such as `"task"`. Each of its values is drawn on separate Axes.

    Returns:
        The Axes, or with `by` a list of them.

    Raises:
        ValueError: If an experiment lacks the setting `by`, or `ax` has too few Axes.
    """
    cells = collect_cells(runs, metric, [by] if by else [])
    axis = choose_shared_axis((cell.curves for cell in cells), x)
    all_labels = list(dict.fromkeys(cell.format_label(by) for cell in cells))

    def draw_panel(ax: Axes | None, panel_cells: list[LabeledCell]) -> Axes:
        labels = [cell.format_label(by) for cell in panel_cells]
        lines = [
            _make_curve_line(label, cell.curves, statistic, band, metric, axis)
            for label, cell in zip(labels, panel_cells, strict=True)
        ]
        # A label has the same style in every panel.
        style_indices = [all_labels.index(label) for label in labels] if by else None
        ax = draw_lines(ax, lines, AXIS_TITLES[axis], _format_metric(metric), style_indices)
        ax.margins(x=0)
        return ax

    if by is None:
        return draw_panel(ax, cells)
    cells_by_title: dict[str, list[LabeledCell]] = {}
    for cell in cells:
        if by not in cell.settings:
            raise ValueError(
                f"{cell.name} has no setting {by!r}: by must be one of {list(cell.settings)}"
            )
        cells_by_title.setdefault(str(cell.settings[by]), []).append(cell)
    panel_count = len(cells_by_title)
    axes = create_axes_grid(panel_count) if ax is None else list(np.ravel(ax))
    if len(axes) < panel_count:
        raise ValueError(
            f"{by} has {panel_count} values, so ax needs as many Axes, not {len(axes)}"
        )
    for panel, (title, panel_cells) in zip(axes, cells_by_title.items(), strict=False):
        draw_panel(panel, panel_cells).set_title(title, parse_math=False)
    return axes


def _make_curve_line(
    label: str, curves: CellCurves, statistic: str, band: str, metric: str, axis: str
) -> Line:
    """Return the line of `metric` over `axis`, with the failure counts appended to `label`."""
    values = curves.resample_metric(metric, axis, _downsample_grid(curves, axis))
    failures = [f"{count} {kind}" for kind, count in curves.count_failures(metric).items() if count]
    if failures:
        label = f"{label} ({', '.join(failures)})"
    return Line(label, values.columns, *interval(values, statistic, band))


def _downsample_grid(curves: CellCurves, axis: str) -> np.ndarray:
    """Return the positions to draw. The grid of external curves has the points of all seeds."""
    grid = curves.compute_grid(axis)
    point_count = max(MIN_DOWNSAMPLED_POINTS, len(curves.points))
    if len(grid) <= point_count:
        return grid
    return grid[np.linspace(0, len(grid) - 1, point_count).astype(int)]


def plot_sensitivity(
    runs: Runs | Mapping[str, Runs],
    setting: str,
    ax: Axes | None = None,
    statistic: str = "mean",
    band: str = "ci",
    metric: str = "return",
) -> Axes:
    """Plot the area under the learning curve against a swept setting.

    Each combination of the other settings is one line. The x axis is logarithmic if the values are
    positive and span a factor of 10. An unfinished sweep is compared up to the last evaluation
    point that all of its cells have reached.

    Args:
        runs: The result of a sweep, or a dict of them by name.
        setting: The name of a setting in the grid.
        ax: The matplotlib Axes. The default is a new figure.
        statistic: `"mean"`, `"median"` or `"iqm"`. See `interval`.
        band: `"ci"` or `"std"`. See `interval`.
        metric: A column of `runs.curves`.

    Returns:
        The Axes.

    Raises:
        ValueError: If `setting` is not in the grid.
    """
    lines = []
    for name, sweep in ({"": runs} if isinstance(runs, Runs) else runs).items():
        if setting not in sweep.cells[0]:
            raise ValueError(
                f"setting={setting!r} was not swept: use one of {list(sweep.cells[0])}"
            )
        last_point = sweep.get_last_shared_point()
        other_settings = [key for key in sweep.cells[0] if key != setting]
        for other_values, group in sweep.groups(other_settings).items():
            pairs = map("{}={}".format, other_settings, other_values)
            label = ", ".join(filter(None, [str(name), *pairs]))
            values, areas = _compute_sensitivity(group, setting, metric, last_point)
            lines.append(Line(label, values, *interval(areas, statistic, band)))
    ylabel = f"{_format_metric(metric)}, averaged over training"
    ax = draw_lines(ax, lines, setting, ylabel, marker="o")
    values = lines[-1].x
    if all(map(is_number, values)) and 0 < 10 * min(values) <= max(values):
        ax.set_xscale("log")
    return ax


def _compute_sensitivity(
    runs: Runs, setting: str, metric: str, last_point: int
) -> tuple[list, np.ndarray]:
    """Return the values of `setting`, and the areas up to `last_point` as `[seeds, values]`."""
    cells = runs.split()
    is_numeric = all(is_number(cell.cells[0][setting]) for cell in cells)
    if is_numeric:
        cells.sort(key=lambda cell: cell.cells[0][setting])
    values = [cell.cells[0][setting] for cell in cells]
    if not is_numeric:  # Tick labels are parsed as mathtext.
        values = [str(value).replace("$", r"\$") for value in values]
    areas = [cell.get_cell_curves().truncate_at(last_point).compute_areas(metric) for cell in cells]
    return values, np.stack(areas, axis=1)


def plot_scores(scores: Scores, ax: Axes | None = None, statistic: str = "iqm") -> Axes:
    """Plot each method's aggregate score with its 95% confidence interval, the best at the top.

    Args:
        scores: The result of `jaxpg.scores`.
        ax: The matplotlib Axes. The default is a new figure.
        statistic: `"iqm"`, `"mean"` or `"median"`. See `Scores.interval`.

    Returns:
        The Axes.
    """
    methods = scores.ranking(statistic)[::-1]
    value, low, high = np.transpose([scores.interval(method, statistic) for method in methods])
    positions = np.arange(len(methods))
    ax = draw_lines(ax, [], f"Normalised score ({statistic})", "")
    ax.hlines(positions, low, high, color=COLORS[0], linewidth=6, alpha=0.4)
    ax.scatter(value, positions, color=COLORS[0], marker="|")
    ax.set_yticks(positions, methods, parse_math=False)
    return ax


def plot_profiles(scores: Scores, ax: Axes | None = None) -> Axes:
    """Plot each method's performance profile: the fraction of its runs above each score.

    Args:
        scores: The result of `jaxpg.scores`.
        ax: The matplotlib Axes. The default is a new figure.

    Returns:
        The Axes.
    """
    low, high = np.quantile(np.concatenate(list(scores.values.values())), [0.01, 0.99])
    thresholds = np.linspace(low, high, PROFILE_POINT_COUNT)
    lines = [Line(name, thresholds, *scores.profile(name, thresholds)) for name in scores.values]
    return draw_lines(ax, lines, "Normalised score", "Fraction of runs above the score")


def plot_errors(errors: Errors | Mapping[str, Errors], ax: Axes | None = None) -> Axes:
    """Plot a gradient estimate's variance and squared bias, beside GPOMDP's at the same cost.

    Args:
        errors: The result of `diagnostics.errors`, or a dict of them by name.
        ax: The matplotlib Axes. The default is a new figure.

    Returns:
        The Axes.
    """
    errors_by_name = {"": errors} if isinstance(errors, Errors) else errors
    positions = np.arange(len(errors_by_name))
    ax = draw_lines(ax, [], "", "Mean squared error")
    for field, label, offset, color in (
        ("method", "The method", -0.2, COLORS[0]),
        ("gpomdp", "GPOMDP, equal cost", 0.2, COLORS[1]),
    ):
        estimates = [getattr(result, field) for result in errors_by_name.values()]
        variances = [float(estimate.variance) for estimate in estimates]
        # The unbiased estimate of a squared bias may be negative.
        biases = [max(float(estimate.squared_bias), 0) for estimate in estimates]
        style: dict[str, Any] = {"x": positions + offset, "width": 0.38, "color": color}
        ax.bar(height=variances, label=f"{label}: variance", **style)
        ax.bar(height=biases, bottom=variances, alpha=0.4, label=f"{label}: squared bias", **style)
    ax.use_sticky_edges = False
    ax.margins(y=0.35)  # Leaves space for the legend.
    ax.set_ylim(bottom=0)
    ax.set_xticks(positions, list(map(str, errors_by_name)), parse_math=False)
    ax.legend(frameon=False, fontsize="small")
    return ax


def plot_weight_variance(
    variances: WeightVariance | Mapping[str, WeightVariance], ax: Axes | None = None
) -> Axes:
    """Plot the importance weights' variance against the distance, on logarithmic axes.

    A line of slope 2 through the first point shows quadratic growth.

    Args:
        variances: The result of `diagnostics.weight_variance`, or a dict of them by name.
        ax: The matplotlib Axes. The default is a new figure.

    Returns:
        The Axes.
    """
    by_name = {"Measured": variances} if isinstance(variances, WeightVariance) else variances
    lines = [Line(name, result.distance, result.variance) for name, result in by_name.items()]
    distances, first_variance = np.asarray(lines[0].x), np.asarray(lines[0].y)[0]
    quadratic = first_variance * (distances / distances[0]) ** 2
    lines.append(Line("Quadratic growth", distances, quadratic))
    ax = draw_lines(ax, lines, "Distance from the anchor", "Variance of the weights")
    ax.set(xscale="log", yscale="log")
    return ax


def _format_metric(metric: str) -> str:
    return metric.replace("_", " ").capitalize()
