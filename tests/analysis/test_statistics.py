"""Summaries, paired differences and thresholds, on handwritten curves."""

import numpy as np
import pytest
from scipy import stats

import jaxpg
from tests.helpers.handwritten_runs import (
    make_runs,
    make_runs_by_unit,
    make_runs_with_diverged_seed,
)


@pytest.mark.parametrize(("statistic", "expected"), [("mean", 27), ("median", 3.5), ("iqm", 3.5)])
def test_summary_includes_diverged_seed_at_its_last_finite_value(statistic, expected):
    assert jaxpg.summary(make_runs_with_diverged_seed(), statistic).value[20] == expected


def test_std_band_is_the_sample_standard_deviation():
    actual = jaxpg.summary(make_runs_with_diverged_seed(), band="std").loc[10]
    std = (38 / 3) ** 0.5
    assert actual.tolist() == pytest.approx([3, 3 - std, 3 + std])


def test_single_seed_has_no_band():
    assert np.isnan(jaxpg.summary(make_runs([[1, 2]])).low).all()


def test_threshold_matches_manual_calculation():
    actual = jaxpg.trajectories_to(make_runs_with_diverged_seed(), 3)
    assert (actual.mean_curve, actual.median, actual.never) == (10, 15, 1)
    assert actual.per_seed.tolist() == [np.inf, 10, 10, 20]


def test_summary_has_nominal_coverage_and_pairing_narrows_the_interval():
    noise = np.random.default_rng(0).normal(size=(30, 300))
    summary = jaxpg.summary(make_runs(noise))
    covered_count = int(((summary.low < 0) & (summary.high > 0)).sum())
    assert stats.binomtest(covered_count, 300, 0.95).pvalue > 0.001
    difference = jaxpg.paired_difference(make_runs(1.01 * noise + 0.1), make_runs(noise))
    assert (difference.low > 0.08).all() and (difference.high < 0.12).all()


def test_statistics_accept_an_axis_other_than_the_budget_unit():
    trajectory_runs, step_runs = make_runs_by_unit().values()
    by_wall_time = jaxpg.summary(trajectory_runs, x="wall_time")
    assert by_wall_time.value.to_dict() == {0: 0, 0.5: 5.5, 2: 11}
    assert jaxpg.steps_to(trajectory_runs, 2).per_seed.tolist() == [400, 300]
    assert jaxpg.trajectories_to(step_runs, 3).mean_curve == 2
    difference = jaxpg.paired_difference(step_runs, trajectory_runs, x="trajectories")
    assert difference.value.to_dict() == {0: 0, 2: 3, 4: 4}
