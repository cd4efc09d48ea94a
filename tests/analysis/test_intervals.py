"""Confidence intervals over seeds: their coverage, and their agreement with SciPy."""

import numpy as np
import pytest
from scipy import stats

import jaxpg


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
@pytest.mark.parametrize("seed_count", [2, 3, 4, 5, 6, 7, 8, 10, 13, 30])
def test_interval_has_95_percent_coverage_on_normal_data(statistic, seed_count):
    values = np.random.default_rng(seed_count).normal(3, 2, (seed_count, 20_000))
    actual = jaxpg.interval(values, statistic)
    assert 0.935 < np.mean((actual.low < 3) & (actual.high > 3)) < 0.98
    assert np.all((actual.low <= actual.value) & (actual.value <= actual.high))
    # Control: the normal approximation, which is close to a percentile bootstrap, undercovers.
    is_covered = np.abs(values.mean(0) - 3) < 1.96 * values.std(0) / np.sqrt(seed_count)
    assert is_covered.mean() < 0.935 or seed_count == 30


def test_intervals_match_scipy():
    values = np.random.default_rng(0).exponential(size=12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert jaxpg.interval(values)[1:] == pytest.approx(expected)
    assert jaxpg.interval(values, "median")[1:] == pytest.approx(stats.mstats.median_cihs(values))
    assert jaxpg.interval(values, "iqm").value == pytest.approx(stats.trim_mean(values, 0.25))


def test_iqm_weights_values_at_the_quartiles_fractionally():
    assert jaxpg.interval([0, 0, 1000], "iqm").value == pytest.approx(1000 / 6)


def test_iqm_trims_infinity_and_propagates_nan():
    assert jaxpg.interval([-np.inf, 1, 2, 3], "iqm").value == 1.5
    assert np.isnan(jaxpg.interval([np.nan, 1, 2, 3], "iqm").value)


def test_unknown_band_error_lists_the_choices():
    with pytest.raises(ValueError, match=r"band 'bootstrap'.*ci, std"):
        jaxpg.interval([1, 2, 3], band="bootstrap")
