"""Running statistics: gradients, large offsets, outliers and action masks."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg.networks import normalization
from jaxpg.networks.normalization import Moments

KEY = jax.random.key(0)


@jax.jit
def accumulate_statistics(batches):
    """Return the statistics after `batches`, `[batch_count, batch_size, feature_count]`."""

    def add_batch(statistics, values):
        moments = normalization.measure_features(statistics, values, jnp.ones(len(values)))
        return normalization.update_statistics(statistics, moments), None

    return jax.lax.scan(add_batch, normalization.init_statistics(batches.shape[2:]), batches)[0]


def estimate_std(values, batch_size=500):
    """Return the std by which one feature is scaled after `values` have been accumulated."""
    batches = np.float32(values).reshape(-1, batch_size, 1)
    return 1 / float(accumulate_statistics(batches)["scale"][0])


def make_cue_env(encode_cue):
    """Return a task of 10 steps with a reward of 1 for repeating a binary cue.

    The observation is `encode_cue(cue, key)`. A uniformly random policy has a mean return of 5.
    """

    def reset(key):
        cue_key, noise_key = jax.random.split(key)
        cue = jax.random.bernoulli(cue_key).astype(jnp.int32)
        return cue, encode_cue(cue, noise_key)

    def step(key, cue, action):
        return *reset(key), action == cue, False

    return jaxpg.Env(reset, step, 10, jaxpg.Discrete(2))


@pytest.mark.parametrize("make_policy", [jaxpg.policies.mlp, jaxpg.policies.recurrent])
def test_statistics_have_no_gradient_in_custom_loss(make_policy):
    env = jaxpg.envs.make("LQR-exact")
    problem = jaxpg.Problem(env, make_policy(env, normalize=True), baseline=jaxpg.Critic(hidden=()))
    policy, obs = problem.policy, jnp.ones(2)

    def compute_loss(params, critic):
        log_prob = policy.step(params, policy.memory, obs)[0].log_prob(jnp.ones(1))
        return log_prob + problem.value_function.value(critic, obs)

    @jax.jit
    def compute_gradients():
        critic = problem.init_critic(KEY)
        critic = critic._replace(weights=optax.tree.ones_like(critic.weights), opt_state=())
        return jax.grad(compute_loss, (0, 1))(policy.init(KEY), critic)

    actor, critic = jax.device_get(compute_gradients())
    assert optax.tree.norm(actor.pop("policy")) > 0 and optax.tree.norm(critic.weights) > 0
    statistics_gradients = actor, critic.observation_statistics, critic.return_statistics
    assert not any(leaf.any() for leaf in jax.tree.leaves(statistics_gradients))


@pytest.mark.parametrize(("offset", "spread"), [(6000, 1), (-1e6, 1), (1, 1e-5), (1e12, 1e7)])
def test_small_spread_around_large_offset_is_scaled(offset, spread):
    assert estimate_std(offset + spread * (np.arange(2000) % 2)) == pytest.approx(
        spread / 2, rel=0.02
    )


def test_rounding_noise_is_not_amplified():
    assert estimate_std(np.full(2000, 0.3)) == 1 and estimate_std(np.full(2000, 6000.1)) > 6000
    assert estimate_std(1 + 2.0**-23 * (np.arange(2000) % 2)) == 1


def test_sums_preserve_small_variance_far_from_center():
    moments, center = Moments(jnp.float32(77), jnp.float32(123456.7), jnp.float32(0.25)), 0.0
    chex.assert_trees_all_close(Moments.from_sums(moments.to_sums(center), center), moments)


@pytest.mark.parametrize("batch_size", [1, 500])
@pytest.mark.parametrize("outlier", [1e3, -1e6, 1e30, np.inf])
@pytest.mark.parametrize("period", [50, 500])
def test_rare_outliers_do_not_determine_scale(batch_size, outlier, period):
    values = np.random.default_rng(0).normal(7, 2, 2000)
    values[40::period] = outlier
    assert estimate_std(values, batch_size) == pytest.approx(2, rel=0.15)


def test_ordinary_sparse_and_shifted_features_have_exact_moments():
    generator = np.random.default_rng(0)
    columns = [
        generator.exponential(size=2000),
        generator.uniform(size=2000) < 0.003,
        generator.normal(size=2000) * np.where(np.arange(2000) < 1400, 1e-4, 1),
        generator.normal(size=2000) + 1e4 * (np.arange(2000) >= 1500),
    ]
    values = np.stack(columns, 1).astype(np.float32)
    actual = accumulate_statistics(values.reshape(4, 500, 4))
    np.testing.assert_allclose(actual["mean"], values.mean(0, dtype=float), rtol=1e-4)
    np.testing.assert_allclose(actual["variance"], values.var(0, dtype=float), rtol=1e-4)


def test_nan_propagates_only_with_nonzero_weight():
    values, statistics = (
        jnp.array([[np.nan], [1.0], [3.0], [np.nan]]),
        normalization.init_statistics((1,)),
    )
    measure = jax.jit(normalization.measure_features)
    assert measure(statistics, values, jnp.array([0.0, 1, 1, 0])) == (2, 2, 1)
    assert np.isnan(measure(statistics, values, jnp.array([1.0, 1, 1, 0])).mean)


@pytest.mark.parametrize("method", ["ppo", pytest.param("gpomdp", marks=pytest.mark.slow)])
def test_float_masks_reach_network_unchanged(method):
    def encode_cue(cue, key):
        masks = [cue, 2 * cue - 1, jnp.where(cue, 0, -1e9), jnp.where(cue, 0, -jnp.inf)]
        return jnp.array([*masks, 5 + cue], float)

    def compute_logits(params, obs):
        """Allow action 1 only if all four masks allow it, and action 0 only if none does."""
        is_allowed = obs[None, :4] == jnp.array([[0, -1, -1e9, -jnp.inf], [1, 1, 0, 0]])
        return jnp.where(is_allowed.all(1), params, -jnp.inf)

    env = make_cue_env(encode_cue)
    masked_policy = jaxpg.policies.categorical(lambda _: jnp.zeros(2), compute_logits)
    policy, critic = (
        jaxpg.policies.normalized(env, masked_policy),
        jaxpg.Critic(hidden=(), epochs=1),
    )
    problem = jaxpg.Problem(env, policy, baseline=critic)
    algo = {
        "ppo": lambda: jaxpg.ppo(problem, batch_size=2, segment_length=10, epochs=1),
        "gpomdp": lambda: jaxpg.gpomdp(problem, optax.sgd(0.1), 2),
    }[method]()
    state, info = algo.step(algo.init(KEY))
    assert not state.diverged and info.mean_return == 10
    np.testing.assert_allclose(state.params["mean"], [0, 0, 0, 0, 5.5], atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["default", "ppo", "gpomdp"])
@pytest.mark.parametrize(("offset", "outlier"), [(0.0, 1e6), (6000.0, -1e9)])
def test_learning_is_robust_to_offsets_and_outliers(method, offset, outlier):
    def encode_cue(cue, key):
        return jnp.where(jax.random.bernoulli(key, 0.002), outlier, offset + cue)[None]

    algo = jaxpg.default_algorithm(make_cue_env(encode_cue), method)
    runs = jaxpg.run(algo, 3, steps=30_000, evaluations=1, progress=False)
    assert runs.matrix()[30_000].min() > 9
