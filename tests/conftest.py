import gc
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import matplotlib
import pytest

import jaxpg

ROOT = Path(__file__).parents[1]

pytest.register_assert_rewrite("tests.helpers")

jax.config.update("jax_numpy_rank_promotion", "raise")
matplotlib.use("agg")


def pytest_configure(config):
    """Tests spend their time compiling, so the quick suite optimises as little as it can.

    The slow suite compiles as users do, and so do test_default_compiler_options.py and the test of
    `jaxpg reproduce`, in separate processes.
    """
    if config.option.markexpr == "not slow":
        jax.config.update("jax_disable_most_optimizations", True)
        options = jaxpg.CPU.cpu_options
        vars(jaxpg.CPU)["cpu_options"] = tuple(pair for pair in options if "level" not in pair[0])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark a matrix's cases as slow, but for those with a named value, or else the first."""
    visited_functions = set()
    for item in items:
        if matrix := item.get_closest_marker("matrix"):
            is_named = any(
                x in matrix.args for x in item.callspec.params.values() if isinstance(x, str)
            )
            if not (is_named if matrix.args else item.function not in visited_functions):
                item.add_marker("slow")
            visited_functions.add(item.function)


def pytest_collection_finish():
    gc.freeze()  # Each full garbage collection would otherwise traverse every imported module.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skip a test that asks for a gymnax task where gymnax is not installed, as on Python 3.15."""
    try:
        return (yield)
    except ImportError as error:
        if "is a gymnax task" in str(error) and not find_spec("gymnax"):
            pytest.skip("needs gymnax")
        raise


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    yield
    jax.clear_caches()  # Thousands of live kernels exhaust the process's memory mappings.


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """Return a function that starts a Python subprocess. All share a compilation cache."""
    shared_env = {
        "PYTHONPATH": str(ROOT),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.getbasetemp().parent / "jax-cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "MPLBACKEND": "agg",
    }
    processes = []

    def start_process(*args, cwd=None, **env):
        command, pipes = [sys.executable, *map(str, args)], subprocess.PIPE
        env = os.environ | shared_env | env
        processes.append(
            subprocess.Popen(command, env=env, cwd=cwd, stdout=pipes, stderr=pipes, text=True)
        )
        return processes[-1]

    yield start_process
    for process in processes:
        with process:
            process.kill()
