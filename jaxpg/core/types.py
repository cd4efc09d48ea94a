"""The types that all layers share: `Env`, `Policy` and `Batch`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxpg.core import spaces, symbolic, validation

Array = jax.Array
Key = jax.Array
PyTree = Any
Params = Any
FloatLike = float | jax.Array  # a float that may be traced

# The keys of the observation statistics in the params of a policy that `normalizes`.
STATISTICS_KEYS = ("mean", "scale", "variance", "count")


class ObservationSequence(NamedTuple):
    """Consecutive observations, over which a recurrent policy is unrolled and differentiated."""

    obs: PyTree  # [T, ...]
    is_episode_start: Array  # [T]
    memory: PyTree  # before step 0


class PolicySpec(NamedTuple):
    """The call that created a built-in policy. See `networks/specs.py`."""

    constructor: str  # its stored name
    settings: dict[str, Any]  # all arguments except `env`, including defaults
    action_space: spaces.SpaceTree
    default_call: dict[str, Any] | None = None  # the `method` and `overrides` of default_algorithm


@symbolic.declare_methods("Policy", "step")
@dataclass(frozen=True, eq=False)
class Policy:
    """A parameterised distribution over actions, π(action | obs). Create one with `jaxpg.policies`.

    All functions take one observation: use `jax.vmap` or an `Agent` for a batch. A distribution
    has the methods `log_prob(action)`, `entropy()`, `kl(other)` and `mode()`.

    Attributes:
        init: `init(key) -> params`.
        network: `network(params, obs) -> distribution`, or for a recurrent policy
            `network(params, obs, memory) -> (distribution, memory)`.
        normalizes: Whether `params` is a dict that also holds statistics of the observations.
            Training updates them from the sampled data, and they have no gradient.
        memory: The recurrent state at the start of an episode, or None for a feedforward policy.
        keeps_masks: Whether the normalisation leaves action masks unchanged.
        spec: The constructor and the settings of a built-in policy, which `Agent.save` stores.
            It is None for other policies, including the result of `dataclasses.replace`.
    """

    init: Callable[[Key], Params]
    network: Callable[..., Any]
    normalizes: bool = False
    memory: PyTree = None
    keeps_masks: bool = False
    spec: PolicySpec | None = field(default=None, init=False, repr=False)

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy has a memory, and so needs `step` instead of `distribution`."""
        return self.memory is not None

    def step(self, params: Params, memory: PyTree, obs: PyTree) -> tuple[Any, PyTree]:
        """Apply a feedforward or recurrent policy to one observation.

        Args:
            params: The policy's parameters.
            memory: `policy.memory` at the start of an episode, and then the last call's result.
            obs: One observation.

        Returns:
            The distribution π(· | obs, memory), and the next memory, which is None for a
            feedforward policy.
        """
        if statistics := self.get_statistics(params):
            params = params | jax.lax.stop_gradient(statistics)
        # TF32 rounding depends on the batch shape, which would move importance weights away from 1.
        with jax.default_matmul_precision("highest"):
            if self.is_recurrent:
                return self.network(params, obs, memory)
            return self.network(params, obs), None

    def distribution(self, params: Params, obs: PyTree) -> Any:
        """Return the distribution π(· | obs).

        Args:
            params: The policy's parameters.
            obs: One observation.

        Raises:
            ValueError: If the policy is recurrent.
        """
        if self.is_recurrent:
            raise ValueError(
                "this policy is recurrent, so its distribution also depends on its memory: use "
                "policy.step(params, memory, obs) or agent.step, starting from policy.memory"
            )
        distribution, _ = self.step(params, None, obs)
        return distribution

    def log_prob(self, params: Params, obs: PyTree, action: PyTree) -> Array:
        """Return the scalar log π(action | obs) of a feedforward policy, with its normaliser.

        Args:
            params: The policy's parameters.
            obs: One observation.
            action: One action, as sampled, not clipped.
        """
        return self.distribution(params, obs).log_prob(action)

    def act(self, params: Params, obs: PyTree, key: Key | None = None) -> PyTree:
        """Return an action of a feedforward policy, not clipped to the action space's bounds.

        Args:
            params: The policy's parameters.
            obs: One observation.
            key: The key with which the action is sampled, or None for the most likely action.
        """
        return select_action(self.distribution(params, obs), key)

    def get_statistics(self, params: Params) -> dict[str, Array]:
        """Return the items of `params` that are observation statistics instead of weights."""
        if not self.normalizes:
            return {}
        return {key: params[key] for key in STATISTICS_KEYS if key in params}

    def with_differentiable_statistics(self) -> "Policy":
        """Return this policy with statistics that are differentiated like weights.

        A Hessian-vector product along a change of the statistics needs their derivative.
        """
        return replace(self, normalizes=False)

    def compute_distributions(self, params: Params, inputs: PyTree) -> Any:
        """Return the distributions at `inputs`.

        For a feedforward policy `inputs` is one observation. For a recurrent policy it is an
        `ObservationSequence`, and the result has a leading time axis.
        """
        if not self.is_recurrent:
            return self.distribution(params, inputs)

        def scan_step(memory: PyTree, step_inputs: tuple[PyTree, Array]) -> tuple[PyTree, Any]:
            obs, is_episode_start = step_inputs
            memory = jax.tree.map(partial(jnp.where, is_episode_start), self.memory, memory)
            distribution, memory = self.step(params, memory, obs)
            return memory, distribution

        sequence = inputs.obs, inputs.is_episode_start
        _, distributions = jax.lax.scan(scan_step, inputs.memory, sequence)
        return distributions

    def average_over_steps(self, function: Callable) -> Callable:
        """Return `function` of one step, averaged over the steps of `compute_distributions`."""
        if not self.is_recurrent:
            return function
        return lambda *sequences: jax.tree.map(jnp.mean, jax.vmap(function)(*sequences))

    def compute_probe_distribution(self, params: Params, obs: PyTree) -> Any:
        """Return the distribution at `obs`, by which stored policies are compared.

        A recurrent policy receives `obs` three times, so that the result depends on its memory.
        """
        if not self.is_recurrent:
            return self.distribution(params, obs)
        memory = self.memory
        for _ in range(3):
            distribution, memory = self.step(params, memory, obs)
        return distribution


@symbolic.declare_function("Policy.act")
def select_action(distribution: Any, key: Key | None) -> PyTree:
    """Sample an action from `distribution`, or return its mode if `key` is None."""
    if key is None:
        return distribution.mode()
    uniform = jax.random.uniform(key, (distribution.uniforms,), minval=2**-24)
    return distribution.draw(distribution.noise(uniform))


class ExactModel(Protocol):
    """Known dynamics, from which the objective J(θ) follows without sampling."""

    def objective(self, policy: Policy, params: Params, discount: FloatLike, horizon: int) -> Array:
        """Return the expected discounted return of `policy` at `params` over `horizon` steps."""


@dataclass(frozen=True, eq=False)
class Env:
    """An environment, as pure functions for one trajectory.

    An episode ends at the first step that is `terminated` or `truncated`, or after `horizon` steps.
    States and observations are pytrees of arrays, whose structure and shapes stay constant.

    Attributes:
        reset: `reset(key) -> (state, obs)`.
        step: `step(key, state, action) -> (state, obs, reward, terminated)`, or
            `-> (state, obs, reward, terminated, truncated, info)` with a dict `info`.
        horizon: The maximum number of steps in an episode.
        action_space: `Continuous`, `Discrete`, `MultiDiscrete`, or a pytree of them.
        name: A label for stored results.
        settings: Further labels for stored results. They do not affect `reset` or `step`.
        model: An object whose `objective(policy, params, discount, horizon)` returns the exact
            expected discounted return, or None if that is not known.

    Raises:
        TypeError: If `horizon` is not an integer, or `action_space` is not made of jaxpg's spaces.
        ValueError: If `horizon` is less than 1.
    """

    reset: Callable[[Key], tuple[PyTree, PyTree]]
    step: Callable[[Key, PyTree, PyTree], tuple]
    horizon: int
    action_space: spaces.SpaceTree
    name: str = "custom"
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: ExactModel | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "horizon", validation.validate_int("horizon", self.horizon))
        spaces.check_spaces(self.action_space)


class Batch(NamedTuple):
    """`N` trajectories of up to `H` steps each, as time-major arrays.

    `Problem.sample` fills `next_obs`, `terminated` and `truncated` only if there is a critic.

    Attributes:
        obs: `[H, N, ...]`, the observation before each action.
        action: `[H, N, ...]`, as sampled, never clipped.
        reward: `[H, N]`, which is 0 after the end of a trajectory.
        alive: `[H, N]`, true up to and including the last transition of a trajectory.
        log_prob: `[H, N]`, the normalised log-density of `action` under the sampling policy.
        next_obs: `[H, N, ...]`, the observation after each action. The last one that is `alive`
            is the trajectory's final observation.
        terminated: `[H, N]`, true where the environment terminated the episode.
        truncated: `[H, N]`, true where the environment's time limit or the horizon ended it.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    alive: Array
    log_prob: Array
    next_obs: PyTree = None
    terminated: Array | None = None
    truncated: Array | None = None

    @property
    def returns(self) -> Array:
        """The undiscounted return of each trajectory, `[N]`."""
        return jnp.where(self.alive, self.reward, 0).sum(0)

    @property
    def lengths(self) -> Array:
        """The number of transitions in each trajectory, `[N]`."""
        return jnp.sum(self.alive, 0, dtype=jnp.int32)
