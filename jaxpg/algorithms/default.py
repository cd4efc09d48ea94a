"""`default_algorithm`: a working configuration of each method, for any environment."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.actor_critic import presets
from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.variance_reduced import recipes
from jaxpg.core import symbolic, validation
from jaxpg.core.types import Env, FloatLike, Params
from jaxpg.estimators.baselines import Baseline
from jaxpg.estimators.critic import Critic
from jaxpg.networks import specs
from jaxpg.networks.default_policies import build_episodic_policy
from jaxpg.optimizers.normalized import harmonic, normalized
from jaxpg.problem import BASELINES, Problem

ACTOR_CRITIC_METHODS: dict[str, Callable[..., Algorithm]] = {
    "default": presets.create_default,
    "ppo": presets.create_standard_ppo,
    "trpo": presets.create_standard_trpo,
    "npg": presets.create_standard_npg,
}
# The settings of the episodic methods were tuned together on Cartpole-rllab, MountainCar-rllab and
# CartPole-v1.
BATCH_SIZES = {"batch_size": 12, "inner_batch_size": 4}
EPISODIC_METHODS: dict[str, tuple[Callable[..., Algorithm], dict[str, Any]]] = {
    "reinforce": (recipes.reinforce, {"batch_size": 4}),
    "gpomdp": (recipes.gpomdp, {"batch_size": 4}),
    "svrpg": (recipes.svrpg, BATCH_SIZES | {"epoch_length": 3}),
    "hapg": (recipes.hapg, BATCH_SIZES | {"epoch_length": 3}),
    "srvr_pg": (recipes.srvr_pg, BATCH_SIZES | {"epoch_length": 3}),
    "storm_pg": (recipes.storm_pg, BATCH_SIZES | {"momentum": 0.5}),
    "page_pg": (recipes.page_pg, BATCH_SIZES | {"refresh_prob": 0.25}),
    "def_pg": (recipes.def_pg, BATCH_SIZES | {"refresh_prob": 0.25}),
    "n_harpg": (recipes.n_harpg, {"batch_size": 4}),
    "n_pg_igt": (recipes.n_pg_igt, {"batch_size": 4}),
}
EPISODIC_LEARNING_RATE = 0.033
NORMALIZED_STEP_SIZES = {"n_harpg": 0.17, "n_pg_igt": 0.3}  # The length of their first step.
METHOD_NAMES = (*ACTOR_CRITIC_METHODS, *EPISODIC_METHODS)


def default_algorithm(
    env: Env, method: str = "default", *, learning_rate: FloatLike | None = None, **settings: Any
) -> Algorithm:
    """Build a method with the recommended policy and settings for an environment.

    The settings depend only on the spaces and the horizon. docs/methods.md lists their values.

    Args:
        env: The environment.
        method: `"default"` is PPO with SOAP and a bonus for novelty. `"ppo"`, `"trpo"` and `"npg"`
            have their standard settings. The episodic methods, such as `"gpomdp"` and `"svrpg"`,
            get a smaller network and no critic.
        learning_rate: The initial rate of the policy's optimiser. TRPO and NPG have none.
        **settings: Replace the recommended settings.

            - Every method takes `hidden`, `discount`, `baseline` and `batch_size`. `hidden` sets
              the critic's layers too, unless it is `()`.
            - The default, PPO, TRPO and NPG take `segment_length` and `gae_lambda`.
            - The default and PPO take `epochs`, `minibatch_size` and `clip`.
            - The default takes `novelty_bonus`, or None for no bonus. PPO takes `entropy_bonus`,
              TRPO takes `max_kl`, and NPG takes `step_kl`.
            - An episodic method takes its own `inner_batch_size`, `epoch_length`, `momentum` or
              `refresh_prob`.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.

    Raises:
        ValueError: If `method` or a setting is unknown, or if the default, PPO, TRPO or NPG is
            given a `baseline` that is not a critic.
    """
    name = validation.validate_choice("algorithm", method, METHOD_NAMES)
    if learning_rate is not None:
        validation.validate_float("learning_rate", learning_rate, lambda x: x >= 0, "at least 0")
        settings["learning_rate"] = learning_rate
    create = _create_actor_critic if name in ACTOR_CRITIC_METHODS else _create_episodic
    algo = create(env, name, **settings)
    policy_settings = {"hidden": settings["hidden"]} if "hidden" in settings else {}
    specs.mark_as_default(algo.problem.policy, name, policy_settings)
    return dataclasses.replace(algo, name=name)


def _create_actor_critic(
    env: Env, name: str, /, baseline: Baseline = "critic", **settings: Any
) -> Algorithm:
    if isinstance(baseline, str):
        baseline = validation.validate_choice("baseline", baseline, BASELINES)
    if isinstance(baseline, Critic):
        if "gae_lambda" in settings:
            raise ValueError("a Critic has its own gae_lambda: set it there, or omit baseline")
        settings["baseline"] = baseline
    elif not (isinstance(baseline, str) and baseline == "critic"):
        message = f"{name} needs a critic, not baseline={baseline!r}: omit the baseline"
        if name == "default":
            message += (
                ". For GPOMDP with that baseline, as this call gave in earlier versions, use "
                f'default_algorithm(env, "gpomdp", batch_size=6, baseline={baseline!r}), or add '
                "--algorithm gpomdp --batch-size 6. Its stored runs resume with that"
            )
        raise ValueError(message)
    create = ACTOR_CRITIC_METHODS[name]
    keywords = (create.__kwdefaults__ or {}) | (
        presets.create_standard_problem.__kwdefaults__ or {}
    )
    _check_setting_names(name, settings, list(keywords))
    return create(env, **settings)


def _create_episodic(
    env: Env, name: str, /, learning_rate: FloatLike | None = None, **settings: Any
) -> Algorithm:
    create, defaults = EPISODIC_METHODS[name]
    problem_names = [key for key in ("hidden", "discount", "baseline") if key in settings]
    problem_settings = {key: settings.pop(key) for key in problem_names}
    _check_setting_names(name, settings, list(defaults))
    if learning_rate is None:
        learning_rate = NORMALIZED_STEP_SIZES.get(name, EPISODIC_LEARNING_RATE)
    if name in NORMALIZED_STEP_SIZES:
        optimizer = normalized(harmonic(learning_rate))
    else:
        optimizer = _create_episodic_optimizer(learning_rate)
    problem = create_episodic_problem(env, **problem_settings)
    return create(problem, optimizer, **defaults | settings)


def create_episodic_problem(
    env: Env,
    hidden: Sequence[int] = (32,),
    discount: FloatLike | None = None,
    baseline: Baseline = "mean",
) -> Problem:
    """Return the problem on which `default_algorithm` builds the episodic methods.

    By default, rewards are discounted over 3·H^⅔ steps, with the horizon H taken as at least 100.
    """
    policy = build_episodic_policy(env, hidden, std=1.15, input_gain=1.8, linear_limit=2.0)
    if discount is None:
        discount = 1 - max(env.horizon, 100) ** (-2 / 3) / 3
    return Problem(env, policy, discount, baseline=baseline)


@symbolic.declare_factory("default_algorithm.episodic_optimizer")
def _create_episodic_optimizer(learning_rate: FloatLike) -> optax.GradientTransformation:
    """Return RMSProp with lower rates for the last layer and the std, which prolong exploration."""

    def scale_last_layer(updates: Any, params: Params) -> Params:
        updates = jax.tree.map(lambda x: x, updates)  # Copies the containers, to edit them below.
        layers = updates["mlp"]["network"] if isinstance(updates["mlp"], dict) else updates["mlp"]
        layers[-1] = optax.tree.scale(0.45, layers[-1])
        return updates

    std_warmup = optax.scale_by_schedule(lambda t: jnp.clip(t / 150, 0.3, 1))
    return optax.chain(
        optax.adam(lambda t: learning_rate / (1 + t / 40) ** 0.8, b1=0.0, b2=0.88),
        optax.stateless(scale_last_layer),
        optax.masked(std_warmup, presets.create_log_std_mask),
    )


def _check_setting_names(method: str, names: Iterable[str], known_names: Sequence[str]) -> None:
    for name in names:
        if name not in known_names:
            raise ValueError(f"{method} has no {name}: it takes {', '.join(known_names)}")
