"""The figures of Xu, Gao and Gu (2019), at small sizes. tests/cli runs `cartpole` at full size."""

import pytest

from jaxpg.papers import catalog, xu2019

pytestmark = pytest.mark.slow

SMALL_TASK = xu2019.MOUNTAIN_CAR._replace(
    hidden_size=4, trajectories=100, inner_batch_sizes=(5, 5), epoch_lengths=(2, 2)
)


def test_figure1_completes_its_budget(run_small_experiment, monkeypatch):
    experiment = catalog.make_figure1_experiment(SMALL_TASK)
    monkeypatch.setitem(catalog.EXPERIMENTS, "mountain-car", experiment)
    table = run_small_experiment(
        "mountain-car", xu2019, table_name=SMALL_TASK.env_name, METHODS=["GPOMDP"]
    )
    assert table.trajectories["GPOMDP"] == 100


def test_figure2_has_a_row_per_pair_of_sizes(run_small_experiment, tmp_path):
    table = run_small_experiment(
        "figure2", xu2019, TASKS=(SMALL_TASK,), FIGURE2_LEARNING_RATES=[0.01, 0.1]
    )
    (row,) = table.itertuples()
    assert "B = 5, m = 2" in row.Index and (row.seeds, row.trajectories) == (2, 100)
    assert (tmp_path / "figure2.png").exists()


def test_hapg_step_has_a_row_per_step_length(run_small_experiment):
    table = run_small_experiment(
        "hapg-step", xu2019, TASKS=(SMALL_TASK,), HAPG_STEP_LENGTHS=[0.01, 0.1]
    )
    assert len(table) == 2
