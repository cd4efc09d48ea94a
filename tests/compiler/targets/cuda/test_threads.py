"""GPU kernels with a thread or a warp for each item, in the emulator and as PTX."""

import dataclasses
import re
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.compiler import get_kernel_builder, sparse
from jaxpg.compiler.targets.cuda import builder
from jaxpg.compiler.targets.cuda.ptx import compile_ptx
from jaxpg.envs.robots import TASKS
from tests.helpers import rule_cases, tasks
from tests.helpers.gpu_emulator import NEEDS_LINUX, emulate_gpu
from tests.helpers.kernel_problems import KEY, assert_matches_plain_plan, make_reward_problem
from tests.helpers.ptx import assemble_ptx, compile_rollout, count_instructions, lower_for_cuda

pytestmark = NEEDS_LINUX
CUDA = get_kernel_builder("cuda")


def make_cuda_problem(name, horizon, hidden=(5,)):
    env = jaxpg.envs.make(name, horizon)
    return jaxpg.Problem(env, jaxpg.policies.mlp(env, hidden, std=0.3), plan=jaxpg.CUDA)


@pytest.fixture(params=["warp", "thread"])
def mapping(request, monkeypatch):
    """Run each scan in a warp, or in a thread."""
    monkeypatch.setattr(builder, "MAX_WARP_SCANS", 0 if request.param == "thread" else 2**31)
    return request.param


def test_nested_vmaps_enlarge_one_launch(mapping):
    def sample(plan, gravity, scale, key):
        env = jaxpg.envs.make("Cartpole-rllab", 20, gravity=gravity)
        problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, (40,)), plan=plan)
        return problem.sample(key, optax.tree.scale(scale, problem.policy.init(KEY)), 7)

    def make_sweep(plan):
        sample_seeds = jax.vmap(partial(sample, plan), (None, None, 0))
        return jax.vmap(sample_seeds, (0, 0, None))

    inputs = jnp.array([3.0, 9.8, 30.0]), jnp.array([0.0, 1.0, 2.0]), jax.random.split(KEY, 2)
    with emulate_gpu() as launches:
        actual, expected = (jax.jit(make_sweep(x))(*inputs) for x in (jaxpg.CUDA, jaxpg.PLAIN))
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
    assert len(np.unique(expected.alive.sum(2))) > 3
    (rollout,) = (launch for launch in launches if launch.thread_count == 32)
    assert rollout.block_count == (42 if mapping == "warp" else 2)
    text = lower_for_cuda(make_sweep(jaxpg.CUDA), *inputs)
    assert "stablehlo.while" not in text and "tensor<6x20x7x4xf32>" in text
    ptx = compile_ptx(rollout)
    assert "ld.global.nc.v4" in ptx and "local.b8" not in ptx


def test_estimates_match_the_plain_plan(monkeypatch):
    monkeypatch.setattr(builder, "MAX_WARP_SCANS", 0)
    problem = make_reward_problem(
        lambda action, _: jnp.sin(action) % 2, lambda _, action: action > 0.5, plan=jaxpg.CUDA
    )
    assert problem.explain().startswith("kernel runs the rollouts, in a thread each")
    with emulate_gpu():
        assert_matches_plain_plan(problem, 37)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["svrpg", "hapg", "def_pg", "ppo"])
def test_training_matches_the_plain_plan(method, monkeypatch):
    def train(plan_name):
        monkeypatch.setenv("JAXPG_PLAN", plan_name)
        algo = jaxpg.default_algorithm(tasks.make_pendulum(20), method, hidden=(8,))
        assert algo.problem.explain().startswith("kernel" if plan_name == "cuda" else "XLA")
        steps = 2500 if method == "ppo" else 900
        return jaxpg.run(algo, 3, steps=steps, evaluations=2, progress=False).curves

    with emulate_gpu():
        actual, expected = train("cuda"), train("plain")
    assert expected.updates.max() >= 1 and (actual.live_steps == expected.live_steps).all()
    np.testing.assert_allclose(actual["return"], expected["return"], 2e-2)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "Reacher-v5" else pytest.mark.slow) for x in TASKS]
)
def test_robot_rollouts_match_the_cpu_kernel(name, mapping):
    """The tests of the physics compare that kernel with MuJoCo."""
    on_gpu = make_cuda_problem(name, 4)
    params, on_cpu = on_gpu.policy.init(KEY), dataclasses.replace(on_gpu, plan=jaxpg.CPU)
    assert on_gpu.explain().startswith("kernel")
    with emulate_gpu() as launches:
        actual, expected = (problem.sample(KEY, params, 5).obs for problem in (on_gpu, on_cpu))
    assert [x.block_count for x in launches if x.routines] == [5 if mapping == "warp" else 1]
    assert np.quantile(np.abs(actual - expected), 0.95) < 1e-4 * np.abs(expected).max()


def test_robot_step_is_a_standalone_kernel_on_request(monkeypatch):
    env, keys = jaxpg.envs.make("InvertedPendulum-v5"), jax.random.split(KEY, 3)
    operands = keys, jax.vmap(env.reset)(keys)[0], jnp.linspace(-1, 1, 3)[:, None]

    def make_step():  # a new function each time, so that JAX traces and lowers it again
        return jax.vmap(lambda *x: env.step(*x)[1])

    assert "@jaxpg_" not in lower_for_cuda(make_step(), *operands)
    with sparse.gpu_kernels_enabled(True):
        assert lower_for_cuda(make_step(), *operands).count("custom_call @jaxpg_") == 1
    expected = jax.jit(make_step())(*operands)
    monkeypatch.setattr(get_kernel_builder("cpu"), "map_items", CUDA.map_items)
    with emulate_gpu() as launches:
        np.testing.assert_allclose(jax.jit(make_step())(*operands), expected, atol=1e-5)
    assert len(launches) == 1


@pytest.mark.slow
def test_environment_variable_makes_sparse_functions_gpu_kernels(python):
    script = """
import jax, jaxpg
from jaxpg.compiler.sparse import map_sparse
traced = jax.jit(map_sparse(lambda x: 2 * x)).trace(jax.numpy.ones(3))
print("@jaxpg_" in traced.lower(lowering_platforms=("cuda",)).as_text())
"""
    outputs = [python("-c", script, JAXPG_PLAN=name).communicate()[0] for name in ("CUDA", "cpu")]
    assert outputs == ["True\n", "False\n"]


def test_unsupported_rollouts_fall_back_to_xla_and_are_explained(monkeypatch):
    problem = make_reward_problem(lambda action, _: jax.lax.lgamma(action), plan=jaxpg.CUDA)
    assert re.match("XLA runs the rollouts, because of the operation lgamma", problem.explain())
    assert "bytes on the stack" in make_cuda_problem("Cartpole-rllab", 5, (5000,)).explain()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert "the back end tpu" in make_cuda_problem("Cartpole-rllab", 5).explain()


def test_kernels_are_opt_in_and_other_platforms_use_xla(monkeypatch):
    problem = make_cuda_problem("Cartpole-rllab", 5)
    sample = jax.jit(lambda key: problem.sample(key, problem.policy.init(key), 3))
    exported = jax.export.export(sample, platforms=["cpu", "cuda", "tpu"])(KEY)
    assert "@jaxpg_" not in exported.mlir_module()
    chex.assert_trees_all_close(exported.call(KEY), sample(KEY), atol=1e-5)
    assert "@jaxpg_" not in sample.trace(KEY).lower(lowering_platforms=("tpu",)).as_text()

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    default = dataclasses.replace(problem, plan=None)
    assert default.explain().startswith("XLA")
    monkeypatch.setenv("JAXPG_PLAN", "CUDA")
    assert default.explain().startswith("kernel")
    monkeypatch.setenv("JAXPG_PLAN", "cdua")
    with pytest.raises(ValueError, match="JAXPG_PLAN 'cdua'"):
        default.explain()


@pytest.mark.slow
def test_every_rule_agrees_with_xla_in_a_thread_and_assembles(monkeypatch):
    """LLVM aborts the process on what it cannot translate, so each rule has to be tried."""

    def map_in_threads(function, *items):
        def run_kernel(*items):
            def step(item, time, carry):
                return jnp.bool(False), (), function(*item)

            _, records = CUDA.scan_items(lambda _: (), step, items, 1)
            return jax.tree.map(lambda x: x[0], records)

        return jax.jit(run_kernel)(*items)

    def assert_agrees(function, *items, tolerance=0.0, check_zero_signs=True):
        actual, expected = map_in_threads(function, *items), jax.jit(jax.vmap(function))(*items)
        rule_cases.assert_results_match(actual, expected, tolerance, check_zero_signs)

    monkeypatch.setattr(builder, "MAX_WARP_SCANS", 0)
    with emulate_gpu() as launches:
        for check in rule_cases.ALL_CHECKS:
            check(assert_agrees)
        rule_cases.assert_sparse_functions_agree(map_in_threads)
    assert len(launches) > 10
    for launch in launches:
        assemble_ptx(compile_ptx(launch))


SMALL_TASKS = [
    ("Acrobot-v1", (48,)),
    ("CartPole-v1", (64,)),
    ("MountainCarContinuous-v0", (16,)),
    ("Pendulum-v1", (64,)),
    ("Pendulum-v1", (64, 64)),
    ("Reacher-misc", (32,)),
]


@pytest.mark.matrix("Acrobot-v1")
@pytest.mark.parametrize(("name", "hidden"), SMALL_TASKS + [(name, (64, 64)) for name in TASKS])
@jax.numpy_rank_promotion("allow")
def test_rollout_kernels_assemble_for_an_a100_and_an_h100(name, hidden):
    env = jaxpg.envs.make(name, 16)
    ptx, _ = compile_rollout(jaxpg.Problem(env, jaxpg.policies.mlp(env, hidden), plan=jaxpg.CUDA))
    assert count_instructions(ptx) > 500
    assemble_ptx(ptx, "sm_80")
    # ptxas may spill a word or two, to fit more warps on a multiprocessor.
    assert assemble_ptx(ptx, "sm_90").spilled_bytes <= 8 or name in TASKS
