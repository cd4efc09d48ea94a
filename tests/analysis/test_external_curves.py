"""External curves give correct values, or an error that names the ambiguous column."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxpg
from jaxpg.analysis.tables import format_csv
from tests.helpers.handwritten_runs import make_two_task_sweep


@pytest.fixture
def write_csv(tmp_path):
    def write_rows(text):
        """Write a file whose rows are separated by spaces or line breaks."""
        path = tmp_path / "curves.csv"
        path.write_text(text if "\n" in text else text.replace(" ", "\n"))
        return path

    return write_rows


def get_final_values(source, **options):
    return jaxpg.table({"external": source}, **options).frame["final return"].tolist()


@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("method", "method,seed,steps,return ppo,0,0,1 ppo,0,9,11 sac,1,0,1 sac,1,9,1001"),
        ("method", "seed,steps,return,method 0,0,1,ppo 0,9,11,ppo 1,0,1,sac 1,9,1001,sac"),
        ("method", "seed,steps,return,method 0,0,1,ppo 0,9,11,ppo 0,0,1,sac 0,9,1001,sac"),
        ("method", "method,steps,return ppo,0,1 sac,1,1 ppo,9,11 sac,10,1001"),
        ("method", "method,seed,steps,return ppo,0,9,11 sac,1,9,1001"),
        ("rate", "seed,rate,steps,return 0,.1,0,1 0,.1,9,11 1,.2,0,1 1,.2,9,1001"),
        ("rate", "seed,rate,steps,return 0,.1,0,1 0,.1,9,11 0,.2,1,1 0,.2,10,1001"),
    ],
)
def test_ambiguous_setting_column_is_rejected_until_passed_as_by(write_csv, column, text):
    path = write_csv(text)
    for source in (path, pd.read_csv(path)):
        with pytest.raises(ValueError, match=rf"column '{column}'.*by=\['{column}'\]"):
            jaxpg.table(source)
        assert get_final_values(jaxpg.read_curves(source, by=column)) == [11, 1001]


def test_empty_by_treats_all_seeds_as_one_experiment(write_csv):
    path = write_csv("host,seed,steps,return a,0,0,1 a,0,9,10 b,1,0,1 b,1,9,20")
    assert get_final_values(jaxpg.read_curves(path, by=[])) == [15]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("method,loss,seed,steps,return a,.4,0,0,1 a,.3,0,9,2 b,.2,0,0,1 b,.1,0,9,3", [2, 3]),
        ("method,seed,steps,return a,0,9,1 a,1,9,3 b,0,9,5 b,1,9,7", [2, 6]),
        ("iteration,seed,steps,return 0,0,0,1 1,0,9,2 0,1,0,1 1,1,9,4", [3]),
        (
            "steps,return,success,time 0,1,False,1:00 3,1,False,1:01 6,1,True,1:02 9,4,True,1:03",
            [4],
        ),
        ("steps,return,loss 0,1, 0,,.5 9,,.4 9,2, 12,,.3", [2]),
    ],
)
def test_measurement_columns_are_not_inferred_as_settings(write_csv, text, expected):
    assert get_final_values(write_csv(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "loss,return,steps,seed .5,1,0,0 .4,2,10,0 .3,2,10,0 .2,3,20,0",
        "epoch,seed,steps,return 0,0,0,1 0,0,10,2 1,0,10,2 1,0,20,3",
        "run,seed,steps,return a,0,0,1 a,0,9,2 b,1,0,1 b,1,9,2 c,0,0,1 c,0,9,2",
    ],
)
def test_repeated_step_is_rejected_instead_of_splitting_the_run(write_csv, text):
    with pytest.raises(ValueError, match="twice"):
        jaxpg.table(write_csv(text))


@pytest.mark.parametrize("returns", [[1, 9, 1, np.nan], [1, 9, 1, None], [1, 9, np.nan, np.nan]])
def test_trailing_missing_values_count_as_a_failed_seed(write_csv, returns):
    frame = pd.DataFrame({"seed": [0, 0, 1, 1], "steps": [0, 100, 0, 100], "return": returns})
    for source in (frame, frame.convert_dtypes(), write_csv(frame.to_csv(index=False))):
        row = jaxpg.table(source).frame.iloc[0]
        assert row[["seeds", "steps", "not finite"]].tolist() == [2, 100, 1]
        assert np.isnan(row["final return"])


def test_gaps_and_trailing_missing_values_require_the_missing_argument():
    returns = [1, np.nan, 3, 1, np.nan, np.nan]
    frame = pd.DataFrame({"seed": [0] * 3 + [1] * 3, "steps": [0, 1, 2] * 2, "return": returns})
    with pytest.raises(ValueError, match=r"row 5: return is empty or NaN.*missing="):
        jaxpg.table(frame)
    assert get_final_values(jaxpg.read_curves(frame, missing="skip")) == [1]
    assert jaxpg.table(jaxpg.read_curves(frame, missing="failed")).frame["not finite"][0] == 2
    assert get_final_values(frame[:3]) == [3]


@pytest.mark.parametrize(("axis", "scale"), [("steps", 1), ("wall_time", 0.5)])
def test_tables_use_every_row_and_plots_are_downsampled(axis, scale):
    index = np.arange(1000)
    frame = pd.concat(
        pd.DataFrame({"seed": seed, "steps": 100 * index + seed, "return": 1.0 * (index == 503)})
        for seed in range(3)
    )
    frame["wall_time"] = frame["steps"] / 2
    row = jaxpg.table(frame, threshold=0.9, x=axis).frame.iloc[0]
    assert row["mean at 0.9"] == 50_302 * scale and row["median seed at 0.9"] == 50_301 * scale
    assert row["area"] == pytest.approx(1e-3, rel=0.01)
    assert len(jaxpg.plot(frame, Figure().subplots(), x=axis).lines[0].get_xdata()) == 1000


@pytest.mark.parametrize(("starts", "end"), [((1.7e9, 1.7e9 + 500), 100), ((900, 900.5), 1000)])
def test_wall_time_may_be_a_timestamp_or_start_above_zero(starts, end):
    times = np.arange(101)
    frame = pd.concat(
        pd.DataFrame({"seed": seed, "steps": times, "wall_time": start + times, "return": times})
        for seed, start in enumerate(starts)
    )
    row = jaxpg.table(frame, x="wall_time").frame.iloc[0]
    assert row["wall_time"] == end
    assert row[["final return", "area"]].tolist() == pytest.approx([100, 50], abs=0.6)


@pytest.mark.parametrize("axis", ["wall_time", "trajectories"])
@pytest.mark.parametrize(
    ("field", "message"), [("", "row 3: {} is empty"), ("9", "row 4: {} decr")]
)
def test_invalid_column_is_rejected_only_when_used_as_axis(write_csv, axis, field, message):
    path = write_csv(f"steps,{axis},return 0,0,0 10,{field},5 20,8,10")
    assert get_final_values(path) == [10]
    with pytest.raises(ValueError, match=message.format(axis)):
        jaxpg.table(path, x=axis)


def test_stable_baselines3_monitor_accumulates_episode_lengths(write_csv):
    text = '#{"t_start": 1700000000.0, "env_id": "CartPole-v1"}\nr,l,t\n1,10,.5\n2,10,1.5\n6,5,2\n'
    path, renames = write_csv(text), {"r": "return", "l": "steps"}
    for source in (path, pd.read_csv(io.StringIO(text), skiprows=1)):
        for curves in (source, jaxpg.read_curves(source, renames)):
            assert jaxpg.table(curves).frame.loc[0, ["steps", "final return"]].tolist() == [25, 6]
    assert jaxpg.table(path, x="wall_time").frame["wall_time"][0] == 2
    assert jaxpg.table(jaxpg.read_curves(path, {"t": "wall_time"})).frame["wall_time"][0] == 2


@pytest.mark.parametrize("axis", ["trajectories", "steps"])
def test_exported_curves_give_the_same_table_as_their_runs(write_csv, axis):
    runs = make_two_task_sweep()
    expected = jaxpg.table(runs, 3, x=axis).frame
    for source in (runs.curves, write_csv(format_csv(runs.curves))):
        actual = jaxpg.table({"mock": source}, 3, x=axis).frame
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
