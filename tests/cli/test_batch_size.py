"""The batch size that `jaxpg train` chooses for the default on a GPU."""

from types import SimpleNamespace

import jax
import pytest

import jaxpg
from jaxpg import cli
from jaxpg.cli import batch_size
from jaxpg.cli.train import TrainCommand


@pytest.fixture
def run_train(monkeypatch, capsys, tmp_path):
    """Run `jaxpg train` on a mock back end, and return the stored batch size and the messages."""
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # Protects the user's cache.
    monkeypatch.setattr(batch_size, "MIN_GPU_STEPS", 20_000)

    def run_command(backend, steps):
        monkeypatch.setattr(batch_size, "jax", SimpleNamespace(default_backend=lambda: backend))
        command = "train Chain-exact --seeds 1 --evaluations 0 --no-progress --hidden 4 --steps"
        cli.main([*command.split(), str(steps), "--out", str(tmp_path / "out")])
        return jaxpg.load(tmp_path / "out").settings["batch_size"], capsys.readouterr().err

    return run_command


@pytest.mark.slow
def test_large_batch_is_printed_stored_and_kept_on_cpu(run_train):
    for backend, steps in (("gpu", 20_000), ("cpu", 40_000)):
        size, messages = run_train(backend, steps)
        assert size == 1024 and "using --batch-size 1024" in messages


@pytest.mark.slow
def test_small_batch_is_kept_when_budget_grows(run_train):
    assert run_train("gpu", 2000) == run_train("gpu", 20_000) == (16, "")


@pytest.mark.parametrize(
    ("backend", "options", "is_large"),
    [
        ("gpu", {"steps": 10**7}, True),
        ("cpu", {"steps": 10**7}, False),
        ("gpu", {"steps": 10**6}, False),
        ("gpu", {"steps": 10**7, "batch_size": (64,)}, False),
        ("gpu", {"steps": 10**7, "algorithm": ("default", "ppo")}, False),
    ],
)
def test_only_default_on_gpu_gets_large_batch(backend, options, is_large, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    actual = batch_size.choose_batch_option(TrainCommand(("Chain-exact",), **options))
    assert actual == (["--batch-size", "1024"] if is_large else [])
