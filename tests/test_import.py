"""Importing jaxpg has no side effects."""

SCRIPT = """
import sys, jax, optax
config = dict(jax.config.values)
import jaxpg
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
assert config.items() <= jax.config.values.items()
assert not {"gymnax", "flax", "pandas", "matplotlib", "llvmlite", "scipy.stats"} & set(sys.modules)
assert all(getattr(jaxpg, name).__doc__ for name in jaxpg.__all__)
"""


def test_import_loads_no_backend_or_heavy_library_and_changes_no_setting(python):
    process = python("-c", SCRIPT)
    assert process.wait() == 0, process.communicate()[1]
