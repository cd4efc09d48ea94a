"""Joining the directories of an array job."""

import shutil

import chex
import pytest

import jaxpg
from jaxpg.cli.report import print_report
from jaxpg.storage import directories
from tests.helpers.experiments import SHORT_EVALUATIONS, assert_curves_equal, make_lqr_gpomdp


def run_gpomdp(seeds, out=None, **edits):
    return jaxpg.run(make_lqr_gpomdp(**edits), seeds, 40, out=out, **SHORT_EVALUATIONS)


def test_shards_join_unless_they_differ_or_repeat_a_seed(tmp_path, capsys):
    array_job = tmp_path / "array"
    run_gpomdp([2, 3], array_job / "late")
    run_gpomdp([1, 0], array_job / "early")
    joined, expected = jaxpg.load(array_job), run_gpomdp(4)
    assert_curves_equal(joined, expected, check_like=True)
    chex.assert_trees_all_equal(joined.params(2), expected.params(2))

    run_gpomdp([7], tmp_path / "other", learning_rate=0.1)
    with pytest.raises(ValueError, match=r"different experiments: the optimizer.* changed"):
        jaxpg.load(tmp_path)
    with directories.lock_directory(tmp_path / "killed"):
        print_report((tmp_path,), "csv")
    output = capsys.readouterr()
    labels_and_seed_counts = [line.split(",")[:2] for line in output.out.splitlines()[1:]]
    assert labels_and_seed_counts == [[f'"{array_job}"', "4"], [f'"{tmp_path / "other"}"', "1"]]
    assert "killed is unfinished" in output.err

    shutil.copytree(array_job / "late", array_job / "again")
    with pytest.raises(ValueError, match=r"seed 2 is repeated, in .*again and .*late"):
        jaxpg.load(array_job)
