"""The tables in docs/results.md are generated from the reference results."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from jaxpg.papers import catalog
from jaxpg.papers.measurements import REFERENCE_DIRECTORY, get_measurements_path

RESULTS_PAGE = Path(__file__).parents[2] / "docs/results.md"
UNDOCUMENTED_TABLES = {"hapg-step", "payoff", "league-details", "league-final"}


@pytest.mark.parametrize("name", catalog.EXPERIMENTS)
def test_documented_tables_match_reference_results(name, tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # It takes most of the time.
    catalog.redraw_experiment(name, tmp_path)
    page = RESULTS_PAGE.read_text(encoding="utf-8")
    tables = {path.stem: path.read_text(encoding="utf-8") for path in tmp_path.glob("*.md")}
    assert tables and get_measurements_path(REFERENCE_DIRECTORY, name).stat().st_size < 100_000
    assert {stem for stem, text in tables.items() if text not in page} <= UNDOCUMENTED_TABLES
