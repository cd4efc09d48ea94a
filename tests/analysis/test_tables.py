"""The columns, the headings and the escaping of tables, on handwritten curves."""

import csv
import io

import numpy as np
import pytest

import jaxpg
from tests.helpers.handwritten_runs import (
    make_runs,
    make_runs_by_unit,
    make_runs_with_diverged_seed,
    make_runs_with_failed_evaluations,
)


def test_frame_has_short_column_names_and_text_has_descriptive_headings():
    table = jaxpg.table(make_runs_with_diverged_seed(), 3, "median")
    assert list(table.frame) == [
        *("label", "seeds", "trajectories"),
        *("final return", "final return low", "final return high"),
        *("area", "area low", "area high"),
        *("mean at 3", "median seed at 3", "seeds never there", "diverged"),
    ]
    assert list(table.text) == [
        *("experiment", "seeds", "trajectories"),
        *("median final return [95% CI]", "median area under curve [95% CI]"),
        *("trajectories to 3 (mean curve)", "trajectories to 3 (median seed)"),
        *("seeds that never reach 3", "diverged seeds"),
    ]


def test_table_counts_diverged_seeds_and_seeds_below_the_threshold():
    frame = jaxpg.table(make_runs_with_diverged_seed(), 3).frame
    assert frame[["seeds", "seeds never there", "diverged"]].to_numpy().tolist() == [[4, 1, 1]]


@pytest.mark.parametrize("failed_value", [-np.inf, np.nan])
def test_failed_evaluations_propagate_and_are_counted(failed_value):
    (row,) = jaxpg.table(make_runs_with_failed_evaluations(failed_value)).frame.to_dict("records")
    np.testing.assert_equal([row["final return"], row["area"]], [failed_value] * 2)
    assert (row["diverged"], row["not finite"]) == (0, 5)


def test_single_seed_is_reported_instead_of_an_interval():
    assert "too few seeds" in str(jaxpg.table(make_runs([[1, 2]])))


def test_budgets_in_different_units_are_compared_in_steps():
    assert jaxpg.table(make_runs_by_unit()).frame["steps"].tolist() == [400, 20]


def test_every_format_escapes_labels():
    label = "=_a & 5% $x^{$ | <b>"
    table = jaxpg.table({label: make_runs([[0, 1], [0, 2]])})
    assert label in str(table)
    assert r"=\_a \& 5\% \$x\textasciicircum{}\{\$ \textbar{}" in table.to_latex()
    assert r"=\_a \& 5% \$x^{\$ \| \<b\>" in table.to_markdown()
    assert "&lt;b&gt;" in table._repr_html_()
    assert list(csv.reader(io.StringIO(table.to_csv())))[1][0] == "'" + label


@pytest.mark.parametrize("label", ["x\r=2+2", "x\n=2+2", "x;=2+2", "\t=2+2", "@x", 'a",=2'])
def test_label_cannot_split_csv_row_or_start_formula(label):
    text = jaxpg.table({label: make_runs([[0, 1], [0, 2]])}).to_csv()
    header, row = csv.reader(io.StringIO(text, newline=""))
    assert len(row) == len(header) and row[0].removeprefix("'") == label
    assert row[0].strip()[0] not in "=+-@" and text.split("\n", 1)[1].startswith('"')
