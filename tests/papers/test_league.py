"""The experiment `league`, at a small size."""

import re

import pytest

import jaxpg
from jaxpg.papers import catalog, league


@pytest.mark.parametrize("method", league.METHODS)
def test_every_method_has_a_critic_and_the_same_network(method):
    problem = league.make_algorithm(jaxpg.envs.make("LQR-exact"), method, 0.01, 0.9).problem
    layers = problem.shapes.params["policy"]["network"]
    assert problem.critic and problem.discount == 0.9 and len(layers[1]["weight"]) == 64


@pytest.mark.slow
def test_league_tunes_on_disjoint_seeds_and_caches_its_jobs(
    run_small_experiment, read_table, tmp_path, monkeypatch, capsys
):
    ranking = run_small_experiment(
        "league",
        league,
        seed_count=3,
        METHODS=("gpomdp",),
        STEP_BUDGETS={"LQR-exact": 6000},
        TUNING_GRID={"step": [1e-7, 0.01], "discount": [0.9]},
    )
    assert 0.5 < ranking.iqm["gpomdp"] < 1
    assert list(read_table("league-details").index) == ["LQR-exact, gpomdp, 0.01, 0.9"]
    directory = tmp_path / "league/gpomdp/LQR-exact"
    tuning_seeds = jaxpg.load(directory / "tuning").seeds
    assert set(tuning_seeds).isdisjoint(jaxpg.load(directory / "final").seeds)
    stderr = capsys.readouterr().err
    assert re.match(r"With its default of 10 seeds, league takes about \d+ minutes", stderr)
    assert "[1/1] LQR-exact, gpomdp" in stderr

    # From here on, a job that is not cached raises.
    monkeypatch.setattr(league, "tune_and_run", None)
    assert run_small_experiment("league", league, seed_count=3).equals(ranking)
    (tmp_path / "league.csv").unlink()
    catalog.redraw_experiment("league", tmp_path)
    assert read_table("league").equals(ranking)
    with pytest.raises(TypeError, match="not callable"):
        run_small_experiment("league", league, seed_count=4)
