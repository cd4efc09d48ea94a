import pandas as pd
import pytest

from jaxpg.papers import catalog


@pytest.fixture
def read_table(tmp_path):
    """Return a function that reads a report's table by name."""
    return lambda name: pd.read_csv(tmp_path / f"{name}.csv", index_col="label")


@pytest.fixture
def run_small_experiment(tmp_path, monkeypatch, read_table):
    """Return a function that runs an experiment with replaced constants, and returns its table.

    The constants of `module` stay replaced for the remainder of the test.
    """

    def run_experiment(name, module, seed_count=2, table_name=None, **constants):
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        catalog.run_experiment(name, tmp_path, seed_count)
        return read_table(table_name or name)

    return run_experiment
