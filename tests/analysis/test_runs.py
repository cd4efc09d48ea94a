"""The curves of `Runs` and the choice of the best cell, on handwritten curves."""

import numpy as np
import pytest

import jaxpg
from tests.helpers.handwritten_runs import (
    make_cell,
    make_runs_by_unit,
    make_runs_with_diverged_seed,
    make_sweep,
    make_two_task_sweep,
    make_unstarted_cell,
)


def test_areas_match_manual_calculation():
    assert make_runs_with_diverged_seed().areas().tolist() == [1, 5, 2.25, 24.75]


def test_matrix_resamples_seeds_with_different_costs_on_one_grid():
    actual = make_runs_by_unit()["trajectories"].matrix(x="steps")
    assert actual.columns.tolist() == [0, 200, 400]
    assert actual.to_numpy().tolist() == [[0, 1, 2], [0, 0, 10]]


def test_curves_have_a_column_for_the_budget_unit_only():
    curves = make_runs_by_unit()["steps"].curves
    assert "steps" in curves and "trajectories" not in curves


@pytest.mark.parametrize("failed_value", [-np.inf, np.nan])
def test_best_skips_cell_with_failed_evaluation(failed_value):
    runs = make_sweep(make_cell([[9, 9, failed_value]]), make_cell([[0, 0, 0]]))
    assert runs.best() == {"cell": "b"}


def test_best_compares_unfinished_sweep_up_to_the_last_shared_point():
    cells = make_cell([[0, 1, 100]]), make_cell([[0, 2, np.nan]], completed=10)
    assert make_sweep(*cells).best() == {"cell": "b"}
    with pytest.raises(ValueError, match="unfinished"):
        make_sweep(*cells, make_unstarted_cell()).best()


def test_best_chooses_within_each_group():
    runs = make_two_task_sweep()
    assert [cell["method"] for cell in runs.best(by="task").values()] == ["a", "b"]
    with pytest.raises(ValueError, match="no setting 'env'"):
        runs.best(by="env")


def test_train_return_is_backfilled_before_the_first_batch():
    cells = [make_cell([[0] * 3], train_return=[[np.nan, 2, final]]) for final in (2, 6)]
    runs = make_sweep(*cells)
    assert runs.best("train_return") == {"cell": "b"}
    assert runs.select(cell="b").areas("train_return").tolist() == [3]
    assert "not finite" not in str(jaxpg.table(runs, metric="train_return"))
