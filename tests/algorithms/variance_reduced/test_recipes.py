"""The contract of all episodic methods, their reductions to each other, and SVRPG's variants."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxpg
from jaxpg import parts
from tests.helpers import oracle
from tests.helpers.oracle import OTHER_PARAMS, PARAMS, compute_exact_gradient, flatten_tree

N, B = 60, 40  # batch_size and inner_batch_size
EPOCH_COSTS = [N, B, B] * 3
# Each method's arguments after the optimiser, and the trajectories of its first nine updates,
# which are None if they are random.
METHODS = {
    "reinforce": ((N,), [N] * 9),
    "gpomdp": ((N,), [N] * 9),
    "svrpg": ((N, B, 2), EPOCH_COSTS),
    "hapg": ((N, B, 2), EPOCH_COSTS),
    "srvr_pg": ((N, B, 2), EPOCH_COSTS),
    "storm_pg": ((N, B, 0.3), [N] + [B] * 8),
    "page_pg": ((N, B, 0.3), None),
    "def_pg": ((N, B, 0.3), None),
    "n_harpg": ((N,), [N] + [2 * N] * 8),
    "n_pg_igt": ((N,), [N] * 9),
}
METHODS_WITHOUT_ANCHOR = ("reinforce", "gpomdp")


def make_algo(name, rate=0.05, problem=None, fraction=0.3):
    """Return one of `METHODS`, with `fraction` as its momentum or its refresh probability."""
    arguments = [fraction if isinstance(x, float) else x for x in METHODS[name][0]]
    return getattr(jaxpg, name)(problem or oracle.make_problem(), optax.adam(rate), *arguments)


def run_updates(algo, count, state=None):
    """Return `count + 1` states, of which the first is the initial one, and `count` infos."""
    states, infos = [algo.init(jax.random.key(0)) if state is None else state], []
    for _ in range(count):
        state, info = algo.step(states[-1])
        states.append(state)
        infos.append(info)
    return states, infos


def check_costs(name, algo):
    _, expected = METHODS[name]
    states, infos = run_updates(algo, 9 if expected else 600)
    costs = np.diff([state.trajectories for state in states]).tolist()
    if expected is None:
        is_refresh = [bool(info.refreshed) for info in infos]
        assert stats.binomtest(sum(is_refresh[1:]), 599, 0.3).pvalue > 0.001
        expected = [N if flag else B for flag in is_refresh]
    assert costs == expected == [algo.count_next_trajectories(state) for state in states[:-1]]
    assert int(states[-1].live_steps) == sum(int(info.live_steps) for info in infos)
    for cost, info in zip(costs, infos, strict=True):
        assert cost < info.live_steps < 3 * cost
        assert 0.5 < info.mean_return < 9
        assert 1 < info.effective_sample_size <= N
        norm = np.linalg.norm(flatten_tree(info.gradient))
        assert info.gradient_norm == pytest.approx(norm, 1e-5)


def check_anchor(name, algo):
    states, infos = run_updates(algo, 3)
    if name == "svrpg":
        actual, expected = states[2], (states[0].params, infos[0].gradient)
    else:
        actual, expected = states[3], (states[2].params, infos[2].gradient)
    if name not in METHODS_WITHOUT_ANCHOR:
        chex.assert_trees_all_equal((actual.anchor, actual.anchor_gradient), expected)


def check_resume_and_constant_types(algo):
    states, infos = run_updates(algo, 4)
    stored = jax.tree.map(np.array, states[2])
    resumed_states, resumed_infos = run_updates(algo, 2, stored)
    chex.assert_trees_all_equal((resumed_states[-1], resumed_infos[-1]), (states[-1], infos[-1]))
    types = {tuple(map(jax.typeof, jax.tree.leaves(state))) for state in [*states, stored]}
    assert len(types) == 1


def check_expectation(name, algo):
    """With an exact anchor gradient, the mean of the estimate is the exact gradient."""
    state = algo.init(jax.random.key(0))
    if name not in METHODS_WITHOUT_ANCHOR:
        memory = state.memory._replace(
            anchor=OTHER_PARAMS,
            anchor_gradient=jax.grad(oracle.compute_objective)(OTHER_PARAMS),
            time=jnp.int32(2),
            refresh=jnp.bool(False),
        )
        state = state._replace(memory=memory)
    samples = []
    for key in np.asarray(jax.random.key_data(oracle.make_keys(800))):
        _, info = algo.step(state._replace(key=key))
        samples.append(np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(info.gradient)]))
    expected, at_anchor = compute_exact_gradient(PARAMS), compute_exact_gradient(OTHER_PARAMS)
    if name == "n_pg_igt":
        momentum = 0.5**0.8
        point = optax.tree.add_scale(PARAMS, (1 - momentum) / momentum, oracle.PARAMS_DIFFERENCE)
        expected = momentum * compute_exact_gradient(point) + (1 - momentum) * at_anchor
    assert oracle.compute_max_z_score(samples, expected) < 4
    assert oracle.compute_max_z_score(samples, at_anchor) > 20


@pytest.mark.matrix
@pytest.mark.parametrize("name", METHODS)
def test_method_meets_contract(name):
    algo = make_algo(name)
    check_costs(name, algo)
    check_anchor(name, algo)
    check_resume_and_constant_types(algo)
    check_expectation(name, algo)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_vmap_over_traced_settings_on_accelerator_plan_equals_single_updates_on_cpu(name):
    def train(key, rate, discount, fraction):
        problem = jaxpg.Problem(oracle.make_mdp(), oracle.POLICY, discount, plan=jaxpg.ACCELERATOR)
        return jaxpg.train(make_algo(name, rate, problem, fraction), key, 2000, records=8)

    settings = [jnp.array(x) for x in ([0.05, 0.05, 0.0], [oracle.DISCOUNT] * 3, [0.3] * 3)]
    keys, train_all = jax.vmap(jax.random.key)(jnp.array([0, 1, 0])), jax.jit(jax.vmap(train))
    batched_state, history = train_all(keys, *settings)
    first, other_seed, zero_rate = (
        jax.tree.map(lambda x, index=index: x[index], batched_state) for index in range(3)
    )
    states, infos = run_updates(make_algo(name), int(first.updates) + 1)
    assert states[-2].trajectories == first.trajectories <= 2000 < states[-1].trajectories
    chex.assert_trees_all_close(first.params, states[-2].params, atol=1e-3)
    for point, actual in zip(history.trajectories[0], history.mean_return[0], strict=True):
        update_count = sum(state.trajectories <= point for state in states[1:])
        assert actual == oracle.approx_relative(infos[update_count - 1].mean_return, 1e-5)
    assert np.abs(flatten_tree(first.params) - flatten_tree(other_seed.params)).max() > 0.01
    chex.assert_trees_all_equal(zero_rate.params, PARAMS)
    assert oracle.compute_objective(first.params) > oracle.compute_objective(PARAMS) + 0.1

    exported = jax.export.export(train_all, platforms=["cuda", "tpu"])(keys, *settings)
    assert "callback" not in exported.mlir_module()
    assert "jaxpg_" not in exported.mlir_module()


@functools.cache
def compute_iterates(create_algo, *arguments, **options):
    states, _ = run_updates(
        create_algo(oracle.make_problem(), optax.sgd(0.3), *arguments, **options), 5
    )
    return np.array([flatten_tree(state.params) for state in states])


SVRPG_AS_HAPG = functools.partial(jaxpg.svrpg, anchor="previous", correction=parts.hessian())


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("general", "special"),
    [
        ((jaxpg.storm_pg, B, B, 1.0), (jaxpg.gpomdp, B)),
        ((jaxpg.page_pg, B, 3, 1.0), (jaxpg.gpomdp, B)),
        ((jaxpg.storm_pg, N, B, 0.0), (jaxpg.srvr_pg, N, B, 9)),
        ((SVRPG_AS_HAPG, N, B, 2), (jaxpg.hapg, N, B, 2)),
    ],
)
def test_method_reduces_to_special_case(general, special):
    actual = compute_iterates(*general)
    np.testing.assert_allclose(actual, compute_iterates(*special), atol=1e-5)
    assert np.abs(actual[-1] - flatten_tree(PARAMS)).max() > 0.05


def test_reinforce_and_gpomdp_override_estimator_of_problem():
    assert make_algo("reinforce").problem.estimator == "reinforce"
    problem = oracle.make_problem(estimator="reinforce")
    assert make_algo("gpomdp", problem=problem).problem.estimator == "gpomdp"
    assert make_algo("svrpg", problem=problem).problem.estimator == "reinforce"


def test_svrpg_without_snapshot_step_merges_refresh_and_draws_uniform_output():
    algo = jaxpg.svrpg(oracle.make_problem(), optax.sgd(0.3), N, B, 2, snapshot_step=False)
    states, (info, *_) = run_updates(algo, 4)
    assert np.diff([state.trajectories for state in states]).tolist() == [N + B, B] * 2
    assert N + B < info.live_steps < 3 * (N + B)
    chex.assert_trees_all_close(info.gradient, states[1].anchor_gradient, atol=1e-6)
    expected = optax.tree.add_scale(PARAMS, 0.3, info.gradient)
    chex.assert_trees_all_close(states[1].params, expected, atol=1e-6)

    output_indices = []
    for key in oracle.make_keys(400):
        (*iterates, last), _ = run_updates(algo, 4, algo.init(key))
        is_output = [np.array_equal(x.params["out"], last.output_params["out"]) for x in iterates]
        output_indices.append(is_output.index(True))
    assert stats.chisquare(np.bincount(output_indices, minlength=4)).pvalue > 0.001


def test_practical_svrpg_equals_two_adams_with_adaptive_epochs():
    states, infos = run_updates(jaxpg.practical_svrpg(oracle.make_problem(), 0.1, 20, 10, 4), 60)
    params, epoch_lengths, is_refresh = np.asarray(flatten_tree(PARAMS), float), [], True
    adams = {True: (0.1, 0, 0, 0), False: (0.05, 0, 0, 0)}  # by `is_refresh`
    for state, info in zip(states[1:], infos, strict=True):
        assert info.refreshed == is_refresh
        rate, count, mu, nu = adams[is_refresh]
        gradient = np.asarray(flatten_tree(info.gradient), float)
        count, mu, nu = count + 1, 0.9 * mu + 0.1 * gradient, 0.99 * nu + 0.01 * gradient**2
        adams[is_refresh] = rate, count, mu, nu
        step = rate * mu / (1 - 0.9**count) / (np.sqrt(nu / (1 - 0.99**count)) + 1e-8)
        params, step_size = params + step, np.linalg.norm(step) / np.linalg.norm(mu)
        np.testing.assert_allclose(flatten_tree(state.params), params, atol=1e-4)
        if is_refresh:
            outer_step_size, inner_count, is_refresh = step_size, 0, False
        else:
            inner_count += 1
            is_refresh = bool(outer_step_size / 20 > step_size / 10 or inner_count == 4)
            if is_refresh:
                epoch_lengths.append(inner_count)
    assert min(epoch_lengths) < max(epoch_lengths) <= 4


def test_custom_correction_equals_built_in_and_must_sample_count_trajectories():
    def estimate(problem, key, count, params, anchor):
        batch = problem.sample(key, params, count)
        gradients = (problem.gradient(point, batch) for point in (params, anchor))
        return parts.Estimate(batch, optax.tree.sub(*gradients))

    def estimate_with_double_count(problem, key, count, params, anchor):
        return estimate(problem, key, 2 * count, params, anchor)

    actual = compute_iterates(jaxpg.srvr_pg, N, B, 9, correction=parts.Correction(estimate))
    np.testing.assert_allclose(actual, compute_iterates(jaxpg.srvr_pg, N, B, 9), atol=1e-5)
    invalid = parts.Correction(estimate_with_double_count)
    with pytest.raises(ValueError, match="exactly count=40"):
        compute_iterates(jaxpg.srvr_pg, N, B, 9, correction=invalid)


def test_train_continues_state_bitwise():
    algo = make_algo("svrpg")
    expected, history = jaxpg.train(algo, jax.random.key(3), 1000)
    intermediate, _ = jaxpg.train(algo, jax.random.PRNGKey(3), 390)
    assert (intermediate.trajectories, intermediate.refresh) == (380, False)
    chex.assert_trees_all_equal(jaxpg.train(algo, intermediate, 1000)[0], expected)
    assert history.trajectories.tolist() == list(range(20, 1001, 20))
    assert np.isfinite(history.mean_return).all()
    chex.assert_trees_all_equal(jaxpg.train(algo, expected, 500)[0], expected)
