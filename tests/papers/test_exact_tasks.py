"""The experiments on the exact tasks, `guarantees`, `payoff` and `exponents`, at small sizes."""

import numpy as np
import pytest

from jaxpg.papers import exponents, guarantees, payoff

pytestmark = pytest.mark.slow


def test_weight_variance_is_quadratic_and_the_bound_holds(run_small_experiment, read_table):
    lemma = run_small_experiment(
        "guarantees", guarantees, table_name="lemma", EPOCH_COUNTS=np.array([2, 5])
    )
    short_distance_exponents = lemma.exponent.iloc[::2].tolist()
    assert short_distance_exponents == pytest.approx([2, 2], abs=0.1)
    theorem = read_table("theorem")
    assert ((theorem.measured > 0) & (theorem.measured < theorem.bound)).all()


@pytest.mark.filterwarnings("ignore::scipy.stats.DegenerateDataWarning", "ignore::RuntimeWarning")
def test_svrpg_has_lower_error_only_with_short_steps(run_small_experiment, monkeypatch):
    monkeypatch.setattr(exponents, "BATCH_SIZES", (256,))
    monkeypatch.setattr(exponents, "STEP_SIZES", {"LQR-exact": [0.02]})
    monkeypatch.setattr(exponents, "WORST_CASE_EXPONENTS", {"GPOMDP": 2.0})
    varied = {"step": payoff.VariedSetting("Step length", [0.003, 0.3])}
    table = run_small_experiment("payoff", payoff, VARIED_SETTINGS=varied)
    short_step_ratio, long_step_ratio = table.SVRPG
    assert short_step_ratio < 1 < long_step_ratio
    # `payoff` has run the jobs of `exponents` too, so this call resumes their directories.
    assert np.isfinite(run_small_experiment("exponents", exponents).trajectories).all()
