"""Scores over tasks: against rliable and manual calculation, and the coverage of intervals."""

import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxpg
from jaxpg.analysis import intervals
from jaxpg.analysis.scores import Scores

# From rliable 1.2.0: the IQM, mean and median, and the fractions of runs above 0.5, 1 and 2.
RLIABLE_ESTIMATES = {
    "a": [1.485, 2.2425, 2.3375, 0.825, 0.625, 0.35],
    "b": [1.26, 1.8833333, 1.85, 0.7833333, 0.5333333, 0.2666667],
}
RLIABLE_IMPROVEMENT = 0.55625  # of a over b


def make_scores(**values):
    return Scores(values, {})


def make_curves(*returns_by_seed, steps=(0, 10, 20)):
    rows = [
        (seed, step, value)
        for seed, returns in enumerate(returns_by_seed)
        for step, value in zip(steps, returns, strict=True)
    ]
    return pd.DataFrame(rows, columns=["seed", "steps", "return"])


METHODS = {
    "slow": {
        "A": make_curves([0, 0, 4], [0, 4, 4]),
        "B": make_curves([-9, -9, -9], [-11, -11, -5]),
    },
    "$fast_": {
        "A": make_curves([0, 8, 8, 99], [0, 8, 8, 99], steps=(0, 5, 20, 40)),
        "B": make_curves([-10, -8, -8], [-10, -10, -8]),
    },
}


def test_point_estimates_match_rliable():
    # rliable's IQM has no fractional weights, so the numbers of runs are multiples of four.
    rng = np.random.RandomState(0)
    scores = make_scores(
        a=rng.lognormal(size=(8, 5)).round(1), b=rng.lognormal(0.3, size=(12, 5)).round(1)
    )
    for method, expected in RLIABLE_ESTIMATES.items():
        aggregates = [scores.interval(method, name).value for name in ("iqm", "mean", "median")]
        assert [*aggregates, *scores.profile(method, [0.5, 1, 2]).value] == pytest.approx(expected)
    assert scores.improvement("a", "b").value == pytest.approx(RLIABLE_IMPROVEMENT)
    assert scores.improvement("b", "a").value == pytest.approx(1 - RLIABLE_IMPROVEMENT)


@pytest.mark.parametrize("is_corrected", [True, False])
def test_only_corrected_intervals_have_nominal_coverage_with_three_seeds(is_corrected, monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLE_COUNT", 500)
    rng, task_means = np.random.default_rng(0), np.linspace(-1, 1, 6)
    true_values = 0, stats.norm.cdf(0.5**0.5)  # The IQM of a, and the improvement of b + 1 over a.
    is_covered = []
    for _ in range(400):
        a, b = task_means + rng.normal(size=(2, 3, 6))
        if is_corrected:
            scores = make_scores(a=a, b=b + 1)
            ends = [scores.interval("a")[1:], scores.improvement("b", "a")[1:]]
        else:  # Control: a percentile bootstrap of the IQM.
            resamples = np.take_along_axis(a[..., None], rng.integers(3, size=(3, 6, 300)), 0)
            ends = [np.quantile(intervals.compute_iqm(resamples.reshape(18, -1)), [0.025, 0.975])]
        pairs = zip(ends, true_values, strict=False)
        is_covered.append([low <= value <= high for (low, high), value in pairs])
    coverage = np.mean(is_covered, 0)
    assert ((coverage > 0.91) & (coverage < 0.985)).all() == is_corrected, coverage


def test_bootstrap_resamples_within_each_task():
    scores = make_scores(a=np.tile([0.0, 5.0, 1.0, 100.0], (3, 1)))
    assert scores.interval("a") == pytest.approx((3, 3, 3))


def test_single_seed_has_no_interval():
    assert np.isnan(make_scores(a=np.ones((1, 4))).interval("a").low)


def test_default_range_is_from_untrained_to_best_within_the_shared_budget():
    scores = jaxpg.scores(METHODS)
    assert scores.ranges == {"A": (0, 8), "B": (-10, -7)}
    np.testing.assert_allclose(scores.values["slow"], [[1 / 8, 1 / 3], [3 / 8, 1 / 6]])
    np.testing.assert_allclose(scores.values["$fast_"], [[7 / 8, 1 / 2], [7 / 8, 1 / 6]])
    reordered = jaxpg.scores(dict(reversed(METHODS.items())))
    assert all((reordered.values[name] == scores.values[name]).all() for name in METHODS)


def test_explicit_range_may_descend():
    scores = jaxpg.scores(METHODS, ranges={"A": (0, 2), "B": (-9, -10)}, of="final")
    np.testing.assert_allclose(scores.values["slow"], [[2, 0], [2, -4]])


def test_table_ranks_methods_and_has_probability_of_improvement():
    table = jaxpg.scores(METHODS).table(against="slow")
    assert list(table.frame.label) == ["$fast_", "slow"]
    assert table.frame["beats slow"][0] == pytest.approx((1 + 5 / 8) / 2)
    assert table.text["P(run beats slow) [95% CI]"][1] == "0.50"


def test_plots_show_ranking_and_profiles():
    scores, (score_ax, profile_ax) = jaxpg.scores(METHODS), Figure().subplots(2)
    jaxpg.plot_scores(scores, score_ax)
    assert [label.get_text() for label in score_ax.get_yticklabels()] == ["slow", "$fast_"]
    profile = jaxpg.plot_profiles(scores, profile_ax).lines[0].get_ydata()
    assert (profile[0], profile[-1]) == (0.75, 0)


def test_sweep_is_scored_by_a_setting():
    def make_algorithm(cost, rate):
        env = jaxpg.envs.make("LQR-exact", action_cost=cost)
        return jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.adam(rate), 8)

    grid = {"cost": [0.1, 0.2], "rate": [0.0, 0.05]}
    runs = jaxpg.sweep(make_algorithm, grid, 4, 400, 4, progress=False)
    scores = jaxpg.scores(runs.groups("rate"), "cost", of="final")
    assert scores.ranking() == ["0.05", "0.0"]
    np.testing.assert_allclose(scores.values["0.05"].mean(0), [1, 1])
    frame_scores = jaxpg.scores(dict(list(runs.curves.groupby("rate"))), "cost", of="final")
    np.testing.assert_allclose(frame_scores.values["0.0"], scores.values["0.0"])
    with pytest.raises(ValueError, match=r"several cells on 0\.1"):
        jaxpg.scores(runs, "cost")
    with pytest.raises(ValueError, match="no setting 'task'"):
        jaxpg.scores(runs.groups("rate"))


@pytest.mark.parametrize(
    ("slow_curves", "options", "message"),
    [
        ({"A": make_curves([0, 1, 2])}, {}, "slow has no runs on B"),
        ({"A": make_curves([0, 1, 2]), "B": METHODS["slow"]["B"]}, {}, "equally many seeds"),
        (
            {"A": make_curves([0, np.inf, 2]), "B": make_curves([0, 1, 2])},
            {},
            "on A that is not finite",
        ),
        (METHODS["slow"], {"ranges": {"A": (0, 1)}}, "ranges has no 'B'"),
        (METHODS["slow"], {"ranges": {"A": (1, 1), "B": (0, 1)}}, "from 1 to 1"),
        (METHODS["slow"], {"of": "best"}, "unknown score"),
    ],
)
def test_invalid_input_is_rejected_with_the_cause(slow_curves, options, message):
    with pytest.raises(ValueError, match=message):
        jaxpg.scores(METHODS | {"slow": slow_curves}, **options)
