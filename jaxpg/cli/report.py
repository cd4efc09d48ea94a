"""`jaxpg report`."""

import sys
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

import jaxpg
from jaxpg.analysis.loading import find_unsaved_jobs, load_experiments
from jaxpg.analysis.runs import choose_return_metric
from jaxpg.storage.directories import resolve_directory


def print_report(
    directories: Positional[tuple[Path, ...]],
    format: Literal["text", "markdown", "latex", "csv"] = "text",
    threshold: float | None = None,
    statistic: Literal["mean", "median", "iqm"] = "mean",
    band: Literal["ci", "std"] = "ci",
    x: Literal["trajectories", "steps", "wall_time"] | None = None,
    figure: Path | None = None,
    by: str | None = None,
) -> None:
    """Print a table of stored runs, finished or not.

    Args:
        directories: Result directories, or their parents. Directories of one experiment with
            different seeds are joined.
        format: The table's format.
        threshold: A return. The table then has the budget needed to reach it.
        statistic: The statistic over seeds; iqm is the interquartile mean.
        band: A 95% confidence interval (ci), or one standard deviation (std).
        x: The axis of the table and the figure; by default the unit of the budgets.
        figure: The path at which to save the learning curves, as PNG and PDF.
        by: A swept setting, such as env. The figure has one panel for each of its values.
    """
    if not directories:
        raise ValueError("pass at least one result directory, as in: jaxpg report runs/svrpg")
    figure_path = None if figure is None else resolve_directory(figure)
    experiments = load_experiments(directories)
    # In a machine-readable format, the standard output has only the table.
    status_file = sys.stdout if format == "text" else sys.stderr
    for path in find_unsaved_jobs(directories):
        print(f"{path} is unfinished: it has no checkpoint yet", file=status_file)
    for label, runs in experiments.items():
        if runs.progress.min() < 1:
            print(f"{label} is unfinished: {_describe_progress(runs)}", file=status_file)

    started = {label: runs for label, runs in experiments.items() if runs.split()}
    if not started:
        return
    metric = choose_return_metric(*started.values())
    table = jaxpg.table(started, threshold, statistic, band, metric, x)
    text = str(table) if format == "text" else getattr(table, f"to_{format}")()
    print(text.rstrip("\n"))
    if figure_path is not None:
        has_suffix = figure_path.suffix.lower() in (".png", ".pdf")
        stem = figure_path.with_suffix("") if has_suffix else figure_path
        save_curves(started, stem, by, statistic=statistic, band=band, metric=metric, x=x)


def _describe_progress(runs: jaxpg.Runs) -> str:
    progress, budget = runs.progress, runs.settings[runs.unit]
    return (
        f"{(progress == 1).sum()} of {progress.size} runs are done, and the slowest has "
        f"{progress.min() * budget:,.0f} of {budget:,} {runs.unit}"
    )


def save_curves(runs: Any, stem: Path, by: str | None, **plot_options: Any) -> None:
    """Write `jaxpg.plot(runs, by=by, **plot_options)` to `{stem}.png` and `{stem}.pdf`."""
    from jaxpg.analysis.report_files import create_figure, save_figure

    if by:
        figure = jaxpg.plot(runs, by=by, **plot_options)[0].figure
    else:
        figure, (ax,) = create_figure()
        jaxpg.plot(runs, ax, **plot_options)
    save_figure(figure, stem)
