import jax
import pytest

from jaxpg import cli


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Return a function that runs `jaxpg ARGS` in this process, and returns its standard output."""
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # Protects the user's cache.

    def run_main(*args):
        cli.main(list(map(str, args)))
        return capsys.readouterr().out

    return run_main
