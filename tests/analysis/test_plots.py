"""The lines, legends and panels of plots, on handwritten curves."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxpg
from tests.helpers.handwritten_runs import (
    make_cell,
    make_runs,
    make_runs_by_unit,
    make_runs_with_diverged_seed,
    make_runs_with_failed_evaluations,
    make_sweep,
    make_two_task_sweep,
)


@pytest.fixture
def ax():
    return Figure().subplots()


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_legend_counts_diverged_seeds(ax):
    jaxpg.plot(make_runs_with_diverged_seed(), ax)
    assert get_legend_labels(ax) == ["mock (1 diverged)"]


@pytest.mark.parametrize("failed_value", [-np.inf, np.nan])
def test_legend_counts_failed_evaluations(ax, failed_value):
    jaxpg.plot(make_runs_with_failed_evaluations(failed_value), ax)
    assert get_legend_labels(ax) == ["mock (5 not finite)"]


def test_labels_are_not_parsed_as_mathtext(ax):
    labels = ["=_a & 5% $x^{$ | <b>", "_hidden"]
    assert jaxpg.plot({label: make_runs([[0, 1], [0, 2]]) for label in labels}, ax) is ax
    assert get_legend_labels(ax) == labels
    ax.figure.savefig(io.BytesIO())


def test_labels_with_leading_underscore_remain_in_later_legends(ax):
    labels = ["_child", "_nolegend_"]
    ax.axhline(1, label="solved")
    for label in labels:
        jaxpg.plot({label: make_runs([[0, 1], [0, 2]])}, ax)
    assert get_legend_labels(ax) == ["solved", *labels]
    ax.legend(loc="upper left")
    assert len(get_legend_labels(ax)) == 3
    ax.figure.savefig(io.BytesIO())


def test_budgets_in_different_units_share_the_requested_axis(ax):
    jaxpg.plot(make_runs_by_unit(), ax, x="trajectories")
    assert [line.get_xdata().tolist() for line in ax.lines] == [[0, 10, 20], [0, 2, 4]]


def test_by_draws_one_panel_per_value_with_one_color_per_label():
    runs = make_two_task_sweep()
    best_cells = runs.select(*runs.best(by="task").values())
    easy, hard = jaxpg.plot(best_cells, Figure().subplots(1, 2), by="task")
    assert (easy.get_title(), get_legend_labels(easy)) == ("$easy$", ["mock, method=a"])
    assert (hard.get_title(), hard.lines[0].get_ydata().tolist()) == ("hard", [0, 2])
    assert easy.lines[0].get_color() != hard.lines[0].get_color()


def test_sensitivity_compares_unfinished_sweep_up_to_the_last_shared_point(ax):
    runs = make_sweep(make_cell([[0, 1, 100]]), make_cell([[0, 2, np.nan]], completed=10))
    jaxpg.plot_sensitivity(runs, "cell", ax)
    assert ax.lines[0].get_ydata().tolist() == [0.5, 1]


def test_sensitivity_sorts_values_and_draws_a_line_per_other_setting(ax):
    cells = [make_cell([[0, final_return]]) for final_return in (2, 4, 6, 8)]
    runs = make_sweep(*cells, grid={"method": ["a", "b"], "lr": [1.0, 0.01]})
    jaxpg.plot_sensitivity({"sweep": runs}, "lr", ax)
    assert get_legend_labels(ax) == ["sweep, method=a", "sweep, method=b"]
    assert ax.lines[1].get_xydata().tolist() == [[0.01, 4], [1, 3]] and ax.get_xscale() == "log"
