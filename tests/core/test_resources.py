"""The limits of a container and of `ulimit -v` apply to core counts and memory checks."""

from types import SimpleNamespace

import optax
import proclimits
import pytest

import jaxpg
from jaxpg.core import resources
from tests.helpers import oracle


def test_container_limits_apply(monkeypatch):
    monkeypatch.setattr(proclimits, "get_cpu_limit", lambda: 0.5)
    monkeypatch.setattr(proclimits, "get_memory_budget", lambda: SimpleNamespace(limit=10**9))
    get_uncached_limits = resources._get_container_limits.__wrapped__
    monkeypatch.setattr(resources, "_get_container_limits", get_uncached_limits)
    assert resources.count_cores() == 1
    assert resources.get_device_memory_bytes() == 10**9
    algorithm = jaxpg.gpomdp(oracle.make_problem(plan=jaxpg.PLAIN), optax.sgd(0.1), 2)
    with pytest.raises(ValueError, match=r"there are 1\.0 GB.*lower eval_trajectories"):
        jaxpg.run(algorithm, eval_trajectories=10**8)


@pytest.mark.parametrize("option", ["--eval-trajectories=2000000000", "--horizon=100000000"])
def test_request_above_address_space_limit_is_rejected(python, option):
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)
from jaxpg.cli import main
main(["train", "Cartpole-rllab", "{option}"])
"""
    process = python("-c", script)
    (error_line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert "GB of memory" in error_line and ": lower " in error_line
