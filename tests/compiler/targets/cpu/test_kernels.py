"""Whole CPU kernels: their fallbacks, lanes and threads, and other processes and processors."""

import re

import chex
import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.compiler.host import jit
from jaxpg.compiler.targets.cpu import builder, kernel
from tests.helpers import oracle
from tests.helpers.kernel_problems import KEY, assert_matches_plain_plan, make_reward_problem


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("compute_reward", "cause"),
    [
        (lambda action, _: jax.lax.lgamma(action * action + 1), "the operation lgamma"),
        (lambda action, _: action.astype(jnp.float16) * 2, "the type float16"),
        (lambda action, time: jnp.zeros(999).at[time].set(action).sum(), "size 999"),
        (lambda _, time: jnp.asarray(np.ones(20_000))[time], "size 20,000"),
        (lambda action, _: (jax.debug.callback(lambda: None), action)[1], "a callback"),
    ],
)
def test_unsupported_step_falls_back_to_xla_and_is_explained(compute_reward, cause):
    problem = make_reward_problem(compute_reward)
    rollouts, gradients, *_ = problem.explain().splitlines()
    assert re.match(f"XLA runs the rollouts, because of .*{cause}", rollouts)
    assert gradients.startswith("kernel")
    assert_matches_plain_plan(problem, rtol=2e-3)


def test_settings_that_disable_kernels_are_explained():
    def explain(**options):
        return make_reward_problem(lambda action, _: action, **options).explain()

    assert explain().startswith("kernel") and "XLA" not in explain()
    assert "a plan without kernels" in explain(plan=jaxpg.PLAIN)
    with jax.enable_x64(True):
        assert re.match("XLA.*the type [a-z]+64", explain())
    with jax.debug_nans(True):
        assert re.match("XLA.*jax_debug_nans", explain())


@pytest.mark.matrix
@pytest.mark.parametrize("lane_count", [8, 16])
@pytest.mark.parametrize(("obs_size", "hidden"), [(3, (40, 17)), (50, (20,))])
def test_wide_layers_match_the_plain_plan(obs_size, hidden, lane_count, monkeypatch):
    monkeypatch.setattr(builder, "detect_lane_count", lambda: lane_count)

    def step(key, state, action):
        return state, jax.random.normal(key, (obs_size,)), action.sum(), action[0] > 1

    env = jaxpg.Env(lambda _: (0, jnp.ones(obs_size)), step, 9, jaxpg.Continuous((2,)))
    policy = jaxpg.policies.mlp(env, hidden, learn_std=True, activation=jnp.tanh)
    problem = jaxpg.Problem(env, policy)
    assert "XLA" not in problem.explain()
    assert_matches_plain_plan(problem, 70)


def test_finished_lane_neither_blocks_nor_changes_other_lanes():
    """After the end of an episode, the reward is NaN and comes from an infinite loop."""

    def step(key, is_done, action):
        count = jax.lax.while_loop(lambda n: n < 3, lambda n: n + jnp.where(is_done, 0, 1), 0)
        reward = count + jnp.where(is_done, jnp.nan, action)
        return is_done | (action > 0), jnp.where(is_done, jnp.nan, 1.0), reward, action > 0

    env = jaxpg.Env(lambda _: (False, 1.0), step, 30, jaxpg.Continuous(()))
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()))
    params = problem.policy.init(KEY)
    batch, single = (problem.sample(KEY, params, batch_size) for batch_size in (19, 1))
    assert len(np.unique(batch.lengths)) > 1
    np.testing.assert_array_equal(batch.reward, np.where(batch.alive, 3 + batch.action, 0))
    chex.assert_trees_all_equal(jax.tree.map(lambda x: x[:, :1], batch), single)


def test_results_are_bitwise_independent_of_the_core_count(monkeypatch):
    env = jaxpg.envs.make("Cartpole-rllab")

    def run_update(core_count):
        monkeypatch.setattr(kernel, "count_cores", lambda: core_count)
        algo = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, (9,))), optax.sgd(1), 1000)
        return algo.step(algo.init(KEY))

    chex.assert_trees_all_equal(run_update(1), run_update(5))


def test_exported_program_has_no_kernel_and_the_same_results():
    algo = jaxpg.svrpg(oracle.make_problem(), optax.adam(0.1), 70, 4, 2)
    train = jax.jit(lambda key: jaxpg.train(algo, key, 78)[0].params)
    exported = jax.export.export(train)(KEY)
    assert "@jaxpg_" in train.lower(KEY).as_text() and "@jaxpg_" not in exported.mlir_module()
    chex.assert_trees_all_close(exported.call(KEY), train(KEY), atol=1e-5)


def test_persistent_cache_hits_only_for_the_same_kernel(python, tmp_path):
    script = """
import sys, jax, jaxpg
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
env = jaxpg.envs.make("LQR-exact", action_cost=float(sys.argv[1]))
policy = jaxpg.policies.gaussian(lambda _: 0.0, lambda mean, obs: mean + obs[:1])
returns = jaxpg.Problem(env, policy).evaluate(jax.numpy.zeros(2, "uint32"), 0.0, 3).returns
print(hits[-1], returns.tolist())
"""

    def evaluate_in_new_process(action_cost):
        process = python("-c", script, action_cost, JAX_COMPILATION_CACHE_DIR=str(tmp_path))
        return process.communicate()[0].split(" ", 1)

    hits, returns = zip(*map(evaluate_in_new_process, (1, 1, 2)), strict=True)
    assert hits == ("False", "True", "False")
    assert returns[0] == returns[1] != returns[2]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("triple", "cpu", "lane_count", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", 16, r"vfmadd\w+.*zmm"),
        ("x86_64-unknown-linux-gnu", "haswell", 8, r"vfmadd\w+.*ymm"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 8, "fmla"),
        ("arm64-apple-darwin", "apple-m1", 8, "fmla"),
    ],
)
def test_kernels_compile_for_other_processors(triple, cpu, lane_count, instruction, monkeypatch):
    sources, register_handler = set(), jit.register_handler

    def record_modules(name, modules):
        sources.update(modules)
        register_handler(name, modules)

    monkeypatch.setattr(builder, "detect_lane_count", lambda: lane_count)
    monkeypatch.setattr(jit, "register_handler", record_modules)
    problem = make_reward_problem(lambda action, _: jnp.sin(action) % 2)
    algo = jaxpg.hapg(problem, optax.adam(0.1), 4, 2, 2)
    jax.jit(lambda key: algo.step(algo.init(key))).lower(KEY)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, opt=1)
    modules = [jit.optimize_module(llvm.parse_assembly(source), machine) for source in sources]
    assert len(modules) > 5 and re.search(instruction, "".join(map(machine.emit_assembly, modules)))
