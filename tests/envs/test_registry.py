"""The lookup of names where gymnax is not installed."""

import sys

import pytest

import jaxpg
from jaxpg.cli.entry import list_names


@pytest.fixture(autouse=True)
def without_gymnax(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)


def test_list_omits_gymnax_ids(capsys):
    list_names()
    listed_names = set(capsys.readouterr().out.split())
    assert {"Cartpole-rllab", "Hopper-v5"} <= listed_names and "CartPole-v1" not in listed_names


def test_name_ignores_case_and_separators():
    assert jaxpg.envs.make("lqr_EXACT").name == "LQR-exact"


def test_misspelled_name_or_parameter_suggests_alternatives():
    with pytest.raises(ValueError, match="did you mean Cartpole-rllab"):
        jaxpg.envs.make("Cartpole-rlab")
    with pytest.raises(ValueError, match=r"no parameter 'gravty'.*gravity"):
        jaxpg.envs.make("Cartpole-rllab", gravty=5.0)


def test_gymnax_id_raises_import_error_with_remedy():
    with pytest.raises(ImportError, match=r"CartPole-v1 is a gymnax task.*Python 3\.12 to 3\.14"):
        jaxpg.envs.make("cartpole_v1")
