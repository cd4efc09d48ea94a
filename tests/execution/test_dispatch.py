"""The dispatcher's choices, and the explanations that are made from its record."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxpg
from jaxpg.compiler import UnsupportedError
from jaxpg.execution import dispatch
from tests.helpers import oracle

PACKAGE = Path(jaxpg.__file__).parent


def reject_kernel(builder):
    raise UnsupportedError("a test")


def test_choices_are_recorded_once_each_in_order_and_despite_cached_traces():
    @jax.jit
    def compute():
        dispatch.dispatch(jaxpg.CPU, None, reject_kernel, lambda: 0)
        dispatch.dispatch(jaxpg.CPU, "sums", lambda builder: 0, pytest.fail)
        dispatch.dispatch(jaxpg.PLAIN, "sums", pytest.fail, lambda: 0)
        for _ in range(2):
            result = dispatch.dispatch(jaxpg.CPU, "scans", reject_kernel, lambda: jnp.ones(()))
        return result

    compute.eval_shape()
    assert dispatch.explain_choices(compute).splitlines() == [
        "kernel runs the sums",
        "XLA runs the sums, because of a plan without kernels",
        "XLA runs the scans, because of a test",
    ]


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        (jaxpg.Critic(hidden=()), "kernel runs the gradients, "),
        ("peters", "XLA runs the gradients, because of Peters' baseline"),
    ],
    ids=["critic", "peters"],
)
def test_problem_explains_only_its_rollouts_and_gradients(baseline, expected):
    rollouts, gradients = oracle.make_problem(baseline=baseline).explain().splitlines()
    assert rollouts.startswith("kernel runs the rollouts, ") and gradients.startswith(expected)


def test_only_the_dispatcher_catches_unsupported_error_outside_the_compiler():
    sources = {path: path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
    handlers = [
        path.name
        for path, source in sources.items()
        if "UnsupportedError" in source and "compiler" not in path.relative_to(PACKAGE).parts
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ExceptHandler) and "UnsupportedError" in ast.unparse(node.type)
    ]
    assert handlers == ["dispatch.py"]
