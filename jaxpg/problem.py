"""An environment, a policy and an estimator, with the operations that methods are made of."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import contract, symbolic, validation
from jaxpg.core.resources import check_fits_in_memory, count_bytes
from jaxpg.core.types import Array, Batch, Env, FloatLike, Key, Params, Policy
from jaxpg.estimators.baselines import Baseline
from jaxpg.estimators.batch_estimator import BatchEstimator, Episodes
from jaxpg.estimators.critic import Critic, CriticState, ValueFunction
from jaxpg.estimators.gradient_estimator import GradientEstimator
from jaxpg.execution.backend import Backend
from jaxpg.execution.plan import Plan
from jaxpg.networks import checks
from jaxpg.rollout.sampler import RolloutSampler
from jaxpg.rollout.step_function import RolloutState
from jaxpg.rollout.trajectories import END_FIELDS, SEGMENT_FIELDS, Trajectories

ESTIMATORS = ("gpomdp", "reinforce")
BASELINES = ("mean", "linear", "peters", "critic")


@symbolic.declare_methods(
    "Problem", "sample", "gradient", "hvp", "evaluate", "measure", "objective"
)
@symbolic.declare_methods("Problem", "init_critic", "fit_critic", "start_segments", "segments")
@dataclass(frozen=True, eq=False)
class Problem:
    """The maximisation of J(θ) = E[Σₕ γʰ rₕ] over the parameters θ of a policy.

    Its methods are pure functions that work under `jax.jit` and `jax.vmap`.

    Attributes:
        env: The environment.
        policy: The policy.
        discount: γ, between 0 and 1.
        estimator: `"gpomdp"` weighs each reward by the scores of the actions up to it.
            `"reinforce"` weighs the whole return by the scores of all actions.
        baseline: What is subtracted from the discounted rewards. None, a number, `"mean"`
            (leave-one-out), `"linear"` and `"peters"` all keep the estimate unbiased. It may also
            be a function like `parts.leave_one_out`, or a learned value function: `"critic"`, or
            a `Critic` with other settings.
        plan: How to use the device. None means the one that `JAXPG_PLAN` names, or else
            `jaxpg.CPU` on a CPU and `jaxpg.ACCELERATOR` elsewhere.
        devices: The devices over which each batch of episodes is sharded, such as `jax.devices()`.
        shapes: The shapes and dtypes of one trajectory's values, as `jaxpg.check` returns them.

    Raises:
        ValueError: If a setting is out of range, or `policy` does not fit `env`.
        TypeError: If an argument has the wrong type.
        MemoryError: If one trajectory's observations exceed the memory.
    """

    env: Env
    policy: Policy
    discount: FloatLike = 0.99
    estimator: str = "gpomdp"
    baseline: Baseline = "mean"
    _: KW_ONLY
    plan: Plan | None = None
    devices: Sequence[Any] | None = None
    shapes: contract.Shapes = field(init=False, repr=False)
    # `bind_critic` sets these two.
    critic_state: CriticState | None = field(default=None, init=False, repr=False)
    _keeps_subsample: bool = field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        validation.validate_fraction("discount", self.discount)
        set_field("estimator", validation.validate_choice("estimator", self.estimator, ESTIMATORS))
        if isinstance(self.baseline, str):
            set_field("baseline", validation.validate_choice("baseline", self.baseline, BASELINES))
        elif not (isinstance(self.baseline, Critic | None) or callable(self.baseline)):
            validation.validate_float("baseline", self.baseline, np.isfinite, "finite")
        if not isinstance(self.plan, Plan | None):
            raise TypeError(f"plan must be a Plan, such as jaxpg.CPU, not {self.plan!r}")
        if not all(isinstance(device, jax.Device) for device in np.ravel(self.devices or [])):
            raise TypeError(f"devices must be a list such as jax.devices(), not {self.devices!r}")
        set_field("shapes", checks.check(self.env, self.policy))
        is_peters = isinstance(self.baseline, str) and self.baseline == "peters"
        if is_peters and self.policy.is_recurrent:
            raise ValueError('baseline="peters" needs a policy without memory: use "mean"')
        check_fits_in_memory(
            "one trajectory's observations",
            self.env.horizon * count_bytes(self.shapes.obs),
            "lower the horizon",
        )

    def sample(self, key: Key, params: Params, count: int, per_trajectory: bool = False) -> Batch:
        """Sample whole episodes.

        Args:
            key: A PRNG key. Episode i depends on it and on i, but not on `count`.
            params: The policy's parameters.
            count: The number of episodes.
            per_trajectory: Whether `params` has a leading axis `[count]`, with one set of
                parameters for each episode.

        Returns:
            A `Batch` of arrays `[horizon, count, ...]`, with zeros after each episode's end.

        Raises:
            ValueError: If `params` does not have the policy's shapes.
            MemoryError: If the batch exceeds the memory.
        """
        count = validation.validate_int("count", count)
        _check_param_shapes(self, "params", params, count if per_trajectory else None)
        self.batch_estimator.check_batch_fits(count)
        sample = self._jit_method(
            BatchEstimator.sample_batch, count=count, per_trajectory=per_trajectory
        )
        return sample(key, params)

    def gradient(
        self,
        params: Params,
        batch: Batch,
        advantages: Array | None = None,
        *,
        critic: CriticState | None = None,
    ) -> Params:
        """Estimate ∇J(params) from a batch, with importance weights against `batch.log_prob`.

        The estimate is the mean over episodes of Σₕ wₕ Sₕ (γʰ rₕ − bₕ). The score Sₕ and the weight
        wₕ are those of the steps up to h under GPOMDP, and of the whole episode under REINFORCE.

        Args:
            params: The parameters at which to differentiate. The batch may come from others.
            batch: The result of `sample`, or a `Batch` of your own.
            advantages: Your own Aₜ, `[horizon, count]`, in place of the rewards, the discount and
                the baseline. The estimate is then the mean of Σₜ wₜ Aₜ ∇log π(aₜ|sₜ).
            critic: The critic's state, which a problem with a critic needs.

        Returns:
            The estimate, in the structure of `params`.

        Raises:
            ValueError: If a shape is wrong, or the critic's state is missing.
            TypeError: If `batch` is no `Batch`, or `critic` does not come from `init_critic`.
        """
        _check_param_shapes(self, "params", params)
        _check_batch(self, batch)
        if advantages is not None and np.shape(advantages) != batch.reward.shape:
            raise ValueError(
                f"advantages has shape {np.shape(advantages)} but needs {batch.reward.shape}: "
                "one for each step, [horizon, count]"
            )
        critic = _resolve_critic_state(self, critic)
        return self._jit_method(BatchEstimator.compute_gradient)(params, batch, advantages, critic)

    def hvp(
        self,
        params: Params,
        batch: Batch,
        direction: Params,
        per_trajectory: bool = False,
        *,
        critic: CriticState | None = None,
    ) -> Params:
        """Estimate ∇²J(params) · direction, as the derivative of `gradient` along `direction`.

        Args:
            params: The parameters at which to differentiate.
            batch: The result of `sample`, or a `Batch` of your own.
            direction: A tree in the shapes of one set of parameters.
            per_trajectory: Whether `params` has a leading axis `[count]`, as in `sample`. Each
                episode's product is then taken at its own parameters.
            critic: The critic's state, which a problem with a critic needs. It is held constant.

        Returns:
            The mean of the episodes' products, in the structure of `direction`.

        Raises:
            ValueError: If a shape is wrong, or the critic's state is missing.
            TypeError: If `batch` is no `Batch`, or `critic` does not come from `init_critic`.
        """
        _check_batch(self, batch)
        count = batch.reward.shape[1]
        _check_param_shapes(self, "params", params, count if per_trajectory else None)
        _check_param_shapes(self, "direction", direction)
        compute_hvp = self._jit_method(BatchEstimator.compute_hvp, per_trajectory=per_trajectory)
        return compute_hvp(params, batch, direction, _resolve_critic_state(self, critic))

    def evaluate(self, key: Key, params: Params, count: int, *, mode: bool = False) -> Episodes:
        """Return the totals of the episodes that `sample` would give, without storing their steps.

        Args:
            key: A PRNG key.
            params: The policy's parameters.
            count: The number of episodes.
            mode: Whether each action is the most likely one instead of a random one.

        Returns:
            A named tuple of `returns`, `discounted_returns` and `lengths`, each `[count]`.
        """
        episodes, _ = self.measure(key, params, count, mode=mode)
        return episodes

    def measure(
        self, key: Key, params: Params, count: int, *, mode: bool = False
    ) -> tuple[Episodes, dict[str, Array]]:
        """Evaluate the policy, and also total the scalars in the `info` of the environment's step.

        Args:
            key: A PRNG key.
            params: The policy's parameters.
            count: The number of episodes.
            mode: Whether each action is the most likely one instead of a random one.

        Returns:
            The result of `evaluate`, and for each scalar its sum over each episode, `[count]`.
        """
        count = validation.validate_int("count", count)
        _check_param_shapes(self, "params", params)
        self.batch_estimator.check_evaluation_fits("count", count)
        evaluate = self._jit_method(
            BatchEstimator.evaluate_episodes, count=count, greedy=bool(mode)
        )
        return evaluate(key, params)

    def objective(self, params: Params) -> Array:
        """Compute J(params) exactly, without sampling.

        Args:
            params: The policy's parameters.

        Returns:
            The expected discounted return, a scalar that is differentiable in `params`.

        Raises:
            ValueError: If the environment has no `model`. LQR-exact and Chain-exact have one.
        """
        if self.env.model is None:
            raise ValueError(f"{self.env.name} has no exact J: use LQR-exact or Chain-exact")
        return self.env.model.objective(self.policy, params, self.discount, self.env.horizon)

    def init_critic(self, key: Key) -> CriticState:
        """Initialise the critic.

        Args:
            key: A PRNG key for the network's weights.

        Returns:
            The state in which V is 0 everywhere.

        Raises:
            ValueError: If the baseline is no critic.
        """
        return self.value_function.init(key)

    def fit_critic(self, key: Key, critic: CriticState, batch: Batch) -> CriticState:
        """Fit the critic to at most 1,024 steps that are spread evenly over a batch.

        Call it after `gradient` and `hvp`: a critic biases estimates on the batch it was fitted to.

        Args:
            key: A PRNG key for the minibatches.
            critic: The critic's state.
            batch: The result of `sample`.

        Returns:
            The critic's new state.
        """
        _check_batch(self, batch)
        return self._jit_method(BatchEstimator.fit_critic)(
            key, _resolve_critic_state(self, critic), batch
        )

    def start_segments(self, key: Key, count: int) -> RolloutState:
        """Reset parallel environments, from which `segments` continues.

        Args:
            key: A PRNG key.
            count: The number of parallel environments.

        Returns:
            Their states, as arrays `[count, ...]`.
        """
        return self._sampler.start_segments(key, count)

    def segments(
        self, key: Key, params: Params, rollout_states: RolloutState, steps: int
    ) -> tuple[Trajectories, RolloutState]:
        """Continue N parallel environments, each with a new episode after every end.

        Args:
            key: A new PRNG key for each call.
            params: The policy's parameters.
            rollout_states: The result of `start_segments`, or the second result of the last call.
            steps: The number of steps T in each segment.

        Returns:
            The segments, and the states from which to continue. The segments have `obs`, `action`,
            `reward`, `log_prob`, `next_obs`, `terminated`, `truncated`, `episode_step` and the
            policy's `memory` as `[T, N, ...]`, and `lengths` as `[N]`.
        """
        sampler = self._sampler.with_fields(*SEGMENT_FIELDS)
        return sampler.sample_segments(key, params, rollout_states, steps)

    def explain(self) -> str:
        """Report whether the rollouts and the gradients run in native kernels.

        It traces a gradient estimate, and compiles and runs nothing.

        Returns:
            A line on the rollouts and one on the gradients. Each starts with "kernel", or with
            "XLA" and then names the operation, type or size that no kernel supports.
        """

        def estimate_gradient() -> None:
            key = jax.random.key(0)
            problem = bind_critic(self, self.init_critic(key)) if self.critic else self
            params = jax.tree.map(jnp.zeros_like, self.shapes.params)
            problem.batch_estimator.estimate_gradient(key, params, count=2)

        return self.backend.explain_rollouts_and_gradients(estimate_gradient)

    @cached_property
    def critic(self) -> Critic | None:
        """The settings of the critic, or None if the baseline is no critic."""
        if isinstance(self.baseline, str):
            return Critic() if self.baseline == "critic" else None
        return self.baseline if isinstance(self.baseline, Critic) else None

    @property
    def value_function(self) -> ValueFunction:
        """The critic's functions, of which `value(state, obs)` is V.

        Raises:
            ValueError: If the baseline is no critic.
        """
        if self.critic is None:
            raise ValueError('this problem has no critic: build it with baseline="critic"')
        return ValueFunction(
            self.critic, self.shapes.obs, self.discount, self.env.horizon, self.backend
        )

    # The lower layers, which the built-in methods use. They are not cached, since `ignore_plans`
    # changes them.

    @property
    def backend(self) -> Backend:
        """Internal: compiles and runs this problem's computations."""
        return Backend.from_plan(self.plan, self.devices, self.shapes.activation_bytes)

    @property
    def batch_estimator(self) -> BatchEstimator:
        """Internal: samples this problem's batches and estimates from them."""
        estimator = GradientEstimator(
            policy=self.policy,
            discount=self.discount,
            is_reinforce=self.estimator == "reinforce",
            baseline=self.critic or self.baseline,
            horizon=self.env.horizon,
            backend=self.backend,
            value_function=self.value_function if self.critic else None,
            critic_state=self.critic_state,
        )
        return BatchEstimator(self._sampler, estimator, self._keeps_subsample)

    @property
    def _sampler(self) -> RolloutSampler:
        return RolloutSampler.create(self.env, self.policy, self.shapes, self.backend)

    @cached_property
    def _programs(self) -> dict[tuple, Callable]:
        return {}  # They are held here, so that they are freed with the problem.

    def _jit_method(self, method: Callable, **static_args: Any) -> Callable:
        """Return a `method` of `batch_estimator` under `jax.jit`, cached for its `static_args`."""

        def run_method(*args: Any) -> Any:
            compute = partial(method, self.batch_estimator, *args, **static_args)
            return self.backend.run_program(compute)

        run_method.__name__ = method.__name__
        cache_key = method, *static_args.values()
        if cache_key not in self._programs:
            self._programs[cache_key] = jax.jit(run_method)
        return self._programs[cache_key]


def bind_critic(problem: Problem, critic_state: CriticState | None) -> Problem:
    """Return `problem` with `critic_state` as the default of `critic=`.

    Each `Experience` of the result also has a `subsample`, for the critic or for a natural step.
    """
    bound = copy.copy(problem)
    vars(bound).update(critic_state=critic_state, _keeps_subsample=True, _programs={})
    return bound


def validate_params(problem: Problem, params: Params) -> Params:
    """Return `params` in the policy's dtypes, or raise if their structure or shapes differ."""
    _check_param_shapes(problem, "params", params)
    actual, expected = jax.tree.structure(params), jax.tree.structure(problem.shapes.params)
    if len({actual, expected}) > 1:
        raise ValueError(f"params has the structure {actual}, but the policy needs {expected}")
    return jax.tree.map(lambda shape, x: jnp.asarray(x, shape.dtype), problem.shapes.params, params)


def _check_param_shapes(
    problem: Problem, name: str, params: Params, count: int | None = None
) -> None:
    """Raise unless the argument `name` has the policy's shapes, after any axis `[count]`."""
    leading_axes = () if count is None else (count,)
    expected = [leading_axes + leaf.shape for leaf in jax.tree.leaves(problem.shapes.params)]
    actual = [np.shape(leaf) for leaf in jax.tree.leaves(params)]
    if actual != expected:
        raise ValueError(
            f"{name} has arrays of shapes {actual}, but the policy needs {expected}: pass what "
            "policy.init returns, stacked along a first axis if and only if per_trajectory=True"
        )


def _check_batch(problem: Problem, batch: Batch) -> None:
    """Raise unless `batch` is a `Batch` whose fields have the shapes of `problem`."""
    if not isinstance(batch, Batch):
        raise TypeError(f"batch must be a Batch from `sample`, not {type(batch).__name__}")
    step_shapes = problem._sampler.with_fields(*SEGMENT_FIELDS).step_function.get_record_shapes()
    step_shapes["alive"] = step_shapes["reward"]
    for name, value in batch._asdict().items():
        expected = [batch.alive.shape[:2] + x.shape for x in jax.tree.leaves(step_shapes[name])]
        actual = [x.shape for x in jax.tree.leaves(value)]
        if actual != expected and not (value is None and name in END_FIELDS):
            raise ValueError(
                f"batch.{name} has shape {actual} but needs {expected}: "
                "every field is time-major, [horizon, count, ...]"
            )
    chex.assert_rank(batch.alive, 2)


def _resolve_critic_state(problem: Problem, critic: CriticState | None) -> CriticState | None:
    """Return the argument `critic`, or if it is None the state that `bind_critic` has set."""
    if critic is None:
        return problem.critic_state
    if not (problem.critic and isinstance(critic, CriticState)):
        raise TypeError('critic must come from init_critic of a problem with baseline="critic"')
    return critic
