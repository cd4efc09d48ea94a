"""A stored experiment that gains seeds, cells or budget trains only what is missing."""

import chex
import pandas as pd
import pytest

import jaxpg
from jaxpg.cli.report import print_report
from jaxpg.experiments.scheduler import TrainingScheduler
from tests.helpers.experiments import SHORT_EVALUATIONS, assert_curves_equal, make_lqr_gpomdp

pytestmark = pytest.mark.slow


def sweep_gpomdp(grid, seeds, **options):
    return jaxpg.sweep(make_lqr_gpomdp, grid, seeds, 40, **SHORT_EVALUATIONS, **options)


def run_gpomdp(seeds, trajectories, learning_rate=0.05, **options):
    algo = make_lqr_gpomdp(learning_rate=learning_rate)
    return jaxpg.run(algo, seeds, trajectories, **SHORT_EVALUATIONS, **options)


def test_added_seeds_and_values_train_only_the_missing_runs(tmp_path):
    original = sweep_gpomdp({"discount": [0.5, 0.9], "batch_size": [2]}, [4, 1], out=tmp_path)
    grid, seeds, new_rows = {"batch_size": [4, 2], "discount": [0.3, 0.9, 0.5]}, [0, 1, 4], []
    grown = sweep_gpomdp(grid, seeds, out=tmp_path, callback=new_rows.append)
    assert_curves_equal(grown, sweep_gpomdp(grid, seeds), check_like=True)
    assert_curves_equal(grown, jaxpg.load(tmp_path), check_like=True)

    # The callback received each new row once, and the old rows kept their wall times.
    columns = list(original.curves)
    all_rows = pd.concat([pd.DataFrame(new_rows)[columns], original.curves])
    actual = all_rows.sort_values(columns[:4], ignore_index=True)
    expected = grown.curves[columns].sort_values(columns[:4], ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    stored_csv = pd.read_csv(tmp_path / "curves.csv")
    pd.testing.assert_frame_equal(stored_csv, grown.curves, check_dtype=False)

    for message, arguments in {
        "seeds can only be added": (grid, 2),
        "values can only be added": (grid | {"batch_size": [2]}, seeds),
        "the grid was over": ({"batch_size": [4, 2]}, seeds),
    }.items():
        with pytest.raises(ValueError, match=message):
            sweep_gpomdp(*arguments, out=tmp_path)
    assert_curves_equal(grown, jaxpg.load(tmp_path), check_like=True)


def test_interrupted_growth_reports_its_progress_and_catches_up(tmp_path, monkeypatch, capsys):
    run_gpomdp(2, 40, out=tmp_path)
    with pytest.raises(ValueError, match="optimizer"):
        run_gpomdp(3, 40, learning_rate=0.1, out=tmp_path)

    def interrupt_at_20(row):
        if row["trajectories"] == 20:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(TrainingScheduler, "_choose_span", lambda *_: 10)
        run_gpomdp(3, 80, out=tmp_path, callback=interrupt_at_20, save_seconds=0)
    stored = jaxpg.load(tmp_path)
    assert stored.curves.groupby("seed").trajectories.max().tolist() == [40, 40, 10]
    assert stored.matrix().shape == (3, 2)
    assert stored.progress.tolist() == [[0.5, 0.5, 0.125]]
    print_report((tmp_path,))
    report = capsys.readouterr().out
    assert "0 of 3 runs are done, and the slowest has 10 of 80" in report
    assert "37%" in report

    resumed, uninterrupted = run_gpomdp(4, 80, out=tmp_path), run_gpomdp(4, 80)
    for seed in range(4):
        chex.assert_trees_all_equal(resumed.params(seed), uninterrupted.params(seed))
