"""`payoff`: the settings on LQR-exact at which SVRPG and HAPG beat GPOMDP at equal cost."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxpg.analysis.figures import Line, draw_lines
from jaxpg.analysis.report_files import create_figure, save_figure
from jaxpg.papers import exponents
from jaxpg.papers.measurements import Jobs, group_rows
from jaxpg.papers.reporting import save_frame_table
from jaxpg.papers.variances import measure_variances


class VariedSetting(NamedTuple):
    """The axis title and the values of a setting that one panel varies."""

    title: str
    values: list


TASK = "LQR-exact"
METHODS = ("SVRPG", "HAPG")
INNER_BATCH_SIZE, EPOCH_LENGTH = 16, 4
BASE_SETTINGS: dict[str, Any] = {"step": 0.03, "horizon": 10, "size": 256}
VARIED_SETTINGS = {
    "step": VariedSetting("Step length ‖Δθ‖", [0.003, 0.01, 0.03, 0.1, 0.2, 0.3]),
    "horizon": VariedSetting("Horizon", [3, 10, 30, 100]),
    "size": VariedSetting("N, with B = 16 and m = 4", [16, 32, 64, 256, 1024, 4096]),
}
HEADINGS = {"label": "varied setting and its value"} | {
    method: f"{method}'s squared error / GPOMDP's" for method in METHODS
}


def compute_error_ratio(method: str, step: float, horizon: int, size: int) -> float:
    """Return an epoch's mean squared error, divided by GPOMDP's at the same mean cost per update.

    Each estimate includes the variance σ²/N of the anchor's gradient. After j steps in a straight
    line, SVRPG adds the variance of one correction over j steps, and HAPG that of j corrections
    over one step each.

    Args:
        method: "SVRPG" or "HAPG".
        step: The length ‖Δθ‖ of each step.
        horizon: The steps per trajectory.
        size: N, the trajectories of the anchor's gradient.
    """
    measure_at = partial(measure_variances, TASK, horizon, method)
    correction_variance = sum(
        measure_at(j * step).correction if method == "SVRPG" else j * measure_at(step).correction
        for j in range(1, EPOCH_LENGTH + 1)
    )
    gradient_variance = measure_at(0.0).gradient
    update_count = EPOCH_LENGTH + 1
    error = gradient_variance / size + correction_variance / update_count / INNER_BATCH_SIZE
    gpomdp_error = gradient_variance * update_count / (size + EPOCH_LENGTH * INNER_BATCH_SIZE)
    return error / gpomdp_error


def list_jobs(directory: Path, seed_count: int) -> Jobs:
    """Return a job for each varied setting, and the jobs of `exponents` on the same task."""

    def vary_setting(name: str) -> pd.DataFrame:
        values = VARIED_SETTINGS[name].values
        ratios = {
            method: [compute_error_ratio(method, **BASE_SETTINGS | {name: x}) for x in values]
            for method in METHODS
        }
        return pd.DataFrame({"varied": name, "value": values} | ratios)

    jobs: Jobs = {
        setting.title: partial(vary_setting, name) for name, setting in VARIED_SETTINGS.items()
    }
    return jobs | exponents.list_jobs(directory, seed_count, [TASK])


def write_report(measurements: pd.DataFrame, directory: Path) -> None:
    """Write both methods' errors and trajectories needed, as ratios to GPOMDP's."""
    figure, axes = create_figure(len(VARIED_SETTINGS) + 1, max_columns=2)
    for ax, (name, rows) in zip(axes, group_rows(measurements, "varied").items(), strict=False):
        lines = [Line(method, rows["value"], rows[method]) for method in METHODS]
        draw_lines(ax, lines, VARIED_SETTINGS[name].title, "Squared error ÷ GPOMDP's", marker="o")

    rows_by_method = group_rows(measurements, "method")
    gpomdp_counts = rows_by_method.pop("GPOMDP")["needed"].to_numpy()
    lines = [
        Line(method, rows["precision"], rows["needed"] / gpomdp_counts)
        for method, rows in rows_by_method.items()
    ]
    draw_lines(axes[-1], lines, "Precision 1/ε", "Trajectories needed ÷ GPOMDP's", marker="o")
    for ax in axes:
        ax.set(xscale="log", yscale="log")
        ax.axhline(1, color="black", linewidth=1)
    figure.suptitle(f"{TASK}: variance reduction beats GPOMDP below the black line")

    ratios = measurements.dropna(subset="varied")
    ratios = ratios.assign(label=ratios["varied"] + ratios["value"].map(" {:g}".format))
    save_frame_table(ratios[list(HEADINGS)], directory / "payoff", HEADINGS)
    save_figure(figure, directory / "payoff")
