"""Templates: floats are lifted into an argument, and any other edit changes the structure."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxpg
from jaxpg import parts
from jaxpg.algorithms.declaration import create_template

KEY = jax.random.key(0)
ENV = jaxpg.envs.make("LQR-exact", horizon=3)


def make_problem(policy=None, env=ENV, **options):
    return jaxpg.Problem(env, policy or jaxpg.policies.mlp(env, ()), **options)


def make_critic_problem(policy=None, **settings):
    return make_problem(policy, baseline=jaxpg.Critic(hidden=(2,), **settings))


def make_svrpg(problem=None, **components):
    return jaxpg.svrpg(problem or make_problem(), optax.sgd(0.1), 4, 2, 2, **components)


def make_custom_method(rate=0.1, problem=None, compute_gradient=None):
    problem = problem or make_problem()

    def update(key, params, memory, batch):
        gradient = (compute_gradient or problem.gradient)(params, batch)
        return optax.tree.add_scale(params, rate, gradient), memory, {}

    return jaxpg.method(problem, lambda key, params: (), update, 2)


def make_default(x):
    floats = dict.fromkeys(("learning_rate", "clip", "novelty_bonus", "gae_lambda", "discount"), x)
    return jaxpg.default_algorithm(ENV, hidden=(2,), **floats)


def make_svrpg_with_closure_over_problem(discount=0.9, std=1.0):
    problem = make_problem(jaxpg.policies.mlp(ENV, (), std), discount=discount)

    def scale_params(params, anchor, momentum):
        entropy = problem.policy.distribution(params, jnp.zeros(2)).entropy()
        return optax.tree.scale(entropy, params)

    def ascend_objective(params, anchor, momentum):
        return optax.tree.add(params, jax.grad(problem.objective)(params))

    gradient_point = ascend_objective if std == 1 else scale_params
    return make_svrpg(problem, momentum=0.5, gradient_point=gradient_point)


def make_scaled_gradient(scale):
    """Return the identity function, with its derivative multiplied by `scale`."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
    return identity


# Each is a function of one float.
LIFTED_EDITS = {
    "default": make_default,
    "ppo": lambda x: jaxpg.ppo(
        make_critic_problem(target_lambda=x, optimizer=optax.sgd(x)), optax.sgd(x), entropy_bonus=x
    ),
    "trpo": lambda x: jaxpg.trpo(make_critic_problem(), x, damping=x),
    "npg": lambda x: jaxpg.npg(make_critic_problem(), jaxpg.natural(x, x)),
    "recurrent": lambda x: jaxpg.ppo(
        make_critic_problem(jaxpg.policies.recurrent(ENV, 2, std=x)), optax.sgd(x), 2, 4
    ),
    "recursion": lambda x: make_svrpg(
        make_problem(baseline=x),
        schedule=parts.with_probability(x),
        correction=parts.importance(1 + x),
        momentum=x,
    ),
    "custom": make_custom_method,
}
STRUCTURAL_EDITS = {
    "custom_discount": lambda x: make_custom_method(problem=make_problem(discount=x)),
    "custom_second_problem": lambda x: make_custom_method(
        compute_gradient=make_problem(discount=x).gradient
    ),
    "critic_activation": lambda x: jaxpg.ppo(make_critic_problem(activation=lambda h: x * h)),
    "critic_derivative": lambda x: jaxpg.ppo(
        make_critic_problem(activation=make_scaled_gradient(x))
    ),
    "reward_transform": lambda x: jaxpg.ppo(
        make_critic_problem(), reward_transform=lambda segments, memory: x * segments.reward
    ),
    "natural_schedule": lambda x: jaxpg.npg(make_critic_problem(), jaxpg.natural(lambda t: x)),
    "schedule": lambda x: make_svrpg(schedule=parts.Schedule(lambda u, m: (u.uniform < x, m))),
    "closure_over_problem": lambda x: make_svrpg_with_closure_over_problem(discount=x),
    "closure_over_policy": lambda x: make_svrpg_with_closure_over_problem(std=x),
    "momentum": lambda x: make_svrpg(momentum=lambda t: x),
    "baseline": lambda x: make_svrpg(make_problem(baseline=lambda reward, alive: x * reward)),
    "initial_memory": lambda x: make_svrpg(
        make_problem(
            jaxpg.policies.custom(
                ENV.action_space,
                lambda key: jnp.ones(1),
                lambda params, memory, obs: (params * memory, memory),
                memory=jnp.full(1, x),
            )
        )
    ),
}


@pytest.mark.matrix("trpo", "custom")
@pytest.mark.parametrize("name", LIFTED_EDITS)
def test_float_edit_changes_only_floats_of_template(name):
    old, new = (create_template(LIFTED_EDITS[name](x)) for x in (0.25, 0.5))
    assert old.structure == new.structure and not np.array_equal(old.floats, new.floats)


@pytest.mark.slow
@pytest.mark.parametrize("name", LIFTED_EDITS)
def test_template_with_floats_of_other_algorithm_makes_its_update(name):
    def run_updates(algo):
        state, _ = algo.step(algo.init(KEY))
        return algo.step(state)[0].params

    old, new = (LIFTED_EDITS[name](x) for x in (0.02, 0.01))
    build, floats = create_template(old).build, create_template(new).floats
    actual = jax.jit(lambda floats: run_updates(build(floats)))(floats)
    chex.assert_trees_all_close(actual, run_updates(new), rtol=1e-2, atol=1e-4)


@pytest.mark.matrix("custom_second_problem")
@pytest.mark.parametrize("name", STRUCTURAL_EDITS)
def test_edit_of_constant_that_is_not_lifted_changes_structure(name):
    old, new = (create_template(STRUCTURAL_EDITS[name](x)) for x in (0.25, 0.5))
    assert old.structure != new.structure


def test_built_in_method_with_replaced_update_has_no_template():
    algo = make_svrpg()
    method = algo.method._replace(update=lambda *args: algo.method.update(*args))
    assert create_template(dataclasses.replace(algo, method=method)) is None


def test_template_keeps_hessian_product_along_observation_statistics():
    problem = make_problem(jaxpg.policies.normalized(ENV, jaxpg.policies.mlp(ENV, ())))
    template = create_template(jaxpg.hapg(problem, optax.sgd(0.1), 4, 2, 2))
    rebuilt = template.build(jnp.asarray(template.floats)).problem
    params = problem.policy.init(KEY)
    batch = problem.sample(KEY, params, 4)
    direction = optax.tree.zeros_like(params) | {"mean": jnp.ones(2)}
    expected = problem.hvp(params, batch, direction)
    chex.assert_trees_all_close(rebuilt.hvp(params, batch, direction), expected, rtol=1e-3)
    assert optax.tree.norm(expected) > 0.01 and rebuilt.policy.keeps_masks


@pytest.mark.slow
def test_environment_with_many_floats_keeps_them_as_constants():
    def make_algo(scale):
        def step(key, state, action):
            state, obs, reward, terminated = ENV.step(key, state, action)
            return state, obs, sum(reward * (scale + i) for i in range(300)), terminated

        return make_svrpg(make_problem(env=dataclasses.replace(ENV, step=step)))

    old, new = create_template(make_algo(0.25)), create_template(make_algo(0.5))
    assert old.structure != new.structure and len(old.floats) < 100
    batch = new.build(jnp.asarray(new.floats)).problem.sample(
        KEY, make_problem().policy.init(KEY), 2
    )
    expected = make_algo(0.5).problem.sample(KEY, make_problem().policy.init(KEY), 2)
    chex.assert_trees_all_close(batch, expected, rtol=1e-4)
