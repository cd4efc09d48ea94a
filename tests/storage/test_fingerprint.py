"""A user's code is hashed by its operations, and jaxpg's by its name and arguments."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import layers, parts
from jaxpg.core import symbolic, tracing
from jaxpg.estimators.batch_estimator import BatchEstimator
from jaxpg.experiments.trace_cache import invalidate_traces
from jaxpg.networks import normalization
from jaxpg.storage.fingerprint import compute_fingerprint


def compute_hashes(build, float_names=()):
    with invalidate_traces():
        return compute_fingerprint(build, float_names).hashes


def list_changed_keys(old, new):
    return [key for key in old | new if old.get(key) != new.get(key)]


def create_algorithm(
    bonus=1.0, gravity=10.0, activation=layers.tanh, discount=0.5, weight=0.1, rate=0.01
):
    """Return user code that calls an environment, a policy, estimators and an optimiser."""
    base = jaxpg.envs.make("Cartpole-rllab", horizon=4, gravity=gravity)

    @functools.wraps(base.step)
    def step(key, state, action):
        state, obs, reward, terminated = base.step(key, state, action)
        return state, obs, reward + bonus * (obs[0] > 1e6), terminated

    env = dataclasses.replace(base, step=step, settings={})
    policy = jaxpg.policies.mlp(env, (3,), activation=activation, normalize=True)
    problem = jaxpg.Problem(env, policy)
    second_problem, optimizer = dataclasses.replace(problem, discount=discount), jaxpg.soap(rate)

    def compute_loss(params, batch):
        def compute_term(obs, action):
            distribution = policy.distribution(params, obs)
            return distribution.log_prob(action) + weight * distribution.entropy()

        return jax.vmap(compute_term)(batch.obs[0], batch.action[0]).mean()

    def update(key, params, state, batch):
        gradients = jax.grad(compute_loss)(params, batch), second_problem.gradient(params, batch)
        updates, state = optimizer.update(optax.tree.add(*gradients), state, params)
        return optax.apply_updates(params, updates), state, {}

    return jaxpg.method(problem, lambda key, params: optimizer.init(params), update, 2)


@pytest.fixture(scope="module")
def original_hashes():
    return compute_hashes(create_algorithm)


def test_changed_implementations_of_declared_functions_change_no_hash(original_hashes, monkeypatch):
    monkeypatch.setattr(layers, "_tanh", jnp.tanh)
    monkeypatch.setattr(normalization, "MAX_Z_SCORE", 11.0)
    monkeypatch.setattr("jaxpg.optimizers.soap.EPSILON", 1e-9)
    monkeypatch.setattr("jaxpg.envs.cartpole.POLE_WIDTH", 0.2)
    monkeypatch.setattr(BatchEstimator, "compute_gradient", lambda self, params, *_: params)
    assert compute_hashes(create_algorithm) == original_hashes


@pytest.mark.parametrize(
    ("edit", "component"),
    [
        ({"bonus": 100.0}, "environment.rewards"),
        ({"discount": 0.6}, "method.update"),
        ({"weight": 0.2}, "method.update"),
        ({"activation": lambda x: layers.tanh(2 * x)}, "network"),
        pytest.param({"gravity": 9.0}, "environment.step", marks=pytest.mark.slow),
        pytest.param({"rate": 0.02}, "method.update", marks=pytest.mark.slow),
    ],
)
def test_user_code_and_arguments_change_their_hash(original_hashes, edit, component):
    assert component in list_changed_keys(
        original_hashes, compute_hashes(lambda: create_algorithm(**edit))
    )


@pytest.mark.parametrize("method", ["default", "ppo", "trpo", "npg", "gpomdp", "n_pg_igt", "hapg"])
def test_built_in_methods_hash_no_jaxpg_operations(method, monkeypatch):
    algo = jaxpg.default_algorithm(jaxpg.envs.make("Cartpole-rllab"), method)
    jaxprs, hash_results = [], tracing.hash_results
    monkeypatch.setattr(tracing, "hash_results", lambda *x: jaxprs.append(x[0]) or hash_results(*x))
    hashes = compute_hashes(lambda: algo)
    assert "method.update" not in hashes
    if method in ("gpomdp", "n_pg_igt", "hapg"):  # The others call optax's and JAX's functions.
        assert {equation.primitive.name for equation in jaxprs[0].eqns} == {"jaxpg_symbol"}


@pytest.mark.parametrize(
    ("method", "component", "expected"),
    [
        ("default", "environment.step", "f1c61b"),
        ("default", "network", "200a48"),
        ("default", "optimizer", "b644bd"),
        ("default", "method.settings", "cf9cc7"),
        ("hapg", "network", "094ca3"),
        ("hapg", "correction", "b5307e"),
        ("hapg", "schedule", "53fc43"),
    ],
)
def test_default_algorithms_keep_hashes_of_format_5(method, component, expected):
    algo = jaxpg.default_algorithm(jaxpg.envs.make("Cartpole-rllab"), method)
    assert compute_hashes(lambda: algo)[component].startswith(expected)


def test_wrapped_built_in_update_is_hashed_as_user_code():
    env = jaxpg.envs.make("LQR-exact", horizon=2)
    algo = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.1), 2)

    def build(scale):
        @functools.wraps(algo.method.update)
        def update(key, params, *args):
            return algo.method.update(key, optax.tree.scale(scale, params), *args)

        return dataclasses.replace(algo, method=algo.method._replace(update=update))

    old, new = (compute_hashes(functools.partial(build, scale)) for scale in (1.0, 0.9))
    assert list_changed_keys(old, new) == ["method.update"]


def test_swept_settings_are_hashed_as_functions_of_their_floats():
    env = jaxpg.envs.make("LQR-exact", horizon=2)
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()))

    def build(factor, x):
        correction = parts.importance(clip=factor * x)
        return jaxpg.svrpg(problem, optax.sgd(0.1), 4, 2, 2, correction=correction)

    old, new = (compute_hashes(functools.partial(build, factor), ["x"]) for factor in (2, 3))
    assert list_changed_keys(old, new) == ["correction"]


def test_network_without_derivative_in_its_observation_is_hashed():
    env = jaxpg.envs.make("LQR-exact", horizon=2)

    def apply(params, obs):
        return params * jax.pure_callback(np.negative, obs, obs, vmap_method="sequential")[:1]

    policy = jaxpg.policies.normalized(env, jaxpg.policies.gaussian(lambda key: jnp.ones(1), apply))
    algo = jaxpg.gpomdp(jaxpg.Problem(env, policy), optax.sgd(0.1), 2)
    assert compute_fingerprint(lambda: algo, ()).calls_python


def test_argument_equal_to_its_default_changes_no_hash():
    @symbolic.declare_function("scale")
    def scale(x, factor=2.0):
        return factor * x

    @symbolic.declare_function("scale")
    def scale_in_later_release(value, multiplier=2.0, *, offset=0.0):
        return value * multiplier + offset

    def compute_hash(function, *args):
        with symbolic.use_resolver(lambda value: value):
            return tracing.hash_function_results(lambda x: {"": jax.grad(function)(x, *args)}, 1.0)

    assert compute_hash(scale) == compute_hash(scale_in_later_release, 2) != compute_hash(scale, 3)


def test_robot_hash_depends_on_dynamics_and_not_on_colors():
    mujoco = pytest.importorskip("mujoco")

    def build(attributes):
        body = f'<body><joint type="slide"/><geom size=".1" {attributes}/></body>'
        model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
        world = jaxpg.physics.load(model)

        def step(key, state, action):
            return world.step(state), state.qpos, 0.0, False

        env = jaxpg.Env(lambda key: (world.state(), jnp.zeros(1)), step, 2, jaxpg.Discrete(2))
        return jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.1), 2)

    edits = "", 'rgba="1 0 0 1"', 'mass="7"'
    plain, red, heavy = (compute_hashes(functools.partial(build, edit)) for edit in edits)
    assert plain == red and "environment.step" in list_changed_keys(plain, heavy)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, flag: jnp.searchsorted(x, x, side="left" if flag else "right"),
        lambda x, flag: jnp.interp(x, x, x, left=0.0 if flag else 1.0),
        lambda x, flag: jax.random.choice(jax.random.key(0), 3, (2,), replace=flag, p=x),
    ],
)
def test_options_of_high_level_primitives_are_hashed(function):
    def compute_hash(flag):
        return tracing.hash_function_results(lambda x: {"": function(x, flag)}, jnp.ones(3))

    assert compute_hash(True) == compute_hash(True) != compute_hash(False)
