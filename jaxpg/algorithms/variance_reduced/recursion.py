"""The recursion of which every episodic method is a special case."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

from jaxpg.algorithms.components.component import declare_setting, declare_settings
from jaxpg.algorithms.components.optimizer import declare_optimizer
from jaxpg.algorithms.driver import Algorithm, Declaration, check_problem
from jaxpg.algorithms.phases import Method, Phase
from jaxpg.algorithms.variance_reduced.components import (
    declare_correction,
    declare_gradient_point,
    declare_momentum,
    declare_schedule,
)
from jaxpg.algorithms.variance_reduced.corrections import Correction, Estimate, on_policy
from jaxpg.algorithms.variance_reduced.schedules import Schedule, Update
from jaxpg.core import prng, validation
from jaxpg.core.types import Array, FloatLike, Key, Params
from jaxpg.estimators.critic import CriticState
from jaxpg.estimators.subsampling import concatenate_subsamples
from jaxpg.estimators.weights import compute_effective_sample_size
from jaxpg.execution.control_flow import select_tree
from jaxpg.optimizers.maximizing import MaximizingOptimizer, Optimizer
from jaxpg.optimizers.natural import fisher_product
from jaxpg.problem import Problem, bind_critic
from jaxpg.rollout.trajectories import Trajectories


class VarianceReductionState(NamedTuple):
    """The memory of `recursion`. Without a schedule, only `opt_states` and `critic` are set.

    Attributes:
        opt_states: The state of `optimizer`, and then that of `inner_optimizer` if there is one.
        anchor: The parameters against which the next correction is taken.
        anchor_gradient: The estimate of ∇J at `anchor`.
        refresh: Whether the next update begins with a refresh.
        inner_updates: The updates on inner batches since the last refresh.
        schedule_memory: The schedule's float.
        time: The number t of updates, which a momentum function is given.
        critic: The state of the critic, if the problem has one.
    """

    opt_states: tuple[optax.OptState, ...]
    anchor: Params = None
    anchor_gradient: Params = None
    refresh: Any = None
    inner_updates: Any = None
    schedule_memory: Any = None
    time: Any = None
    critic: CriticState | None = None


class Term(NamedTuple):
    """The contribution of one batch to an update."""

    gradient: Params  # its summand of vₜ
    return_sum: Array
    effective_sample_size: Array
    subsample: Trajectories | None  # some of its steps, for a critic or a natural step


def recursion(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int | None = None,
    *,
    schedule: Schedule | None = None,
    correction: Correction | None = None,
    anchor: str = "previous",
    momentum: FloatLike | Callable[[Array], FloatLike] | None = None,
    gradient_point: Callable[[Params, Params, FloatLike], Params] | None = None,
    snapshot_step: bool = True,
    inner_optimizer: Optimizer | None = None,
    name: str = "recursion",
) -> Algorithm:
    """Build an episodic method from the components in `jaxpg.parts`.

        on a refresh:  vₜ = the gradient from N trajectories
        otherwise:     vₜ = β G + (1 − β)(v_anchor + D),   from B trajectories
        θₜ₊₁ = θₜ + optimizer(vₜ)

    G estimates ∇J(θₜ), and D estimates ∇J(θₜ) − ∇J(anchor). The first update is a refresh.
    An update reports `gradient_norm`, `effective_sample_size`, `refreshed`, and with a critic
    `value_error`.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser. It minimises, so it is given −vₜ.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of each other batch. A schedule needs it.
        schedule: Decides when to refresh. Without one, every update is a refresh.
        correction: Estimates D. Without one, D = 0.
        anchor: `"previous"` for the previous iterate, or `"refresh"` for that of the last refresh.
        momentum: β in [0, 1], or a function of the update's index t. Without it, β = 0.
        gradient_point: `(params, anchor, β) -> params` at which G is sampled, in a batch of its
            own. Without it, G is taken at θₜ, from the correction's batch if that gives it.
        snapshot_step: Whether a refresh is an update of its own. If not, it is merged with the
            following inner update, which then costs N + B trajectories.
        inner_optimizer: Makes the inner updates, with a separate state.
        name: The label of the results.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.

    Raises:
        ValueError: If there is a schedule, but neither a correction nor a momentum.
    """
    check_problem(problem)
    _check_components(schedule, correction, momentum)
    batch_size = validation.validate_int("batch_size", batch_size)
    inner_size = validation.validate_int("inner_batch_size", inner_batch_size) if schedule else 0
    anchor = validation.validate_choice("anchor", anchor, ("previous", "refresh"))
    snapshot_step, shapes = snapshot_step or schedule is None, problem.shapes.params
    optimizers = {"optimizer": optimizer}
    if inner_optimizer is not None:
        optimizers["inner_optimizer"] = inner_optimizer
    maximizers = tuple(MaximizingOptimizer.from_optax(*x, shapes) for x in optimizers.items())
    for argument_name, maximizer in zip(optimizers, maximizers, strict=True):
        maximizer.check_loss_bound(argument_name, problem)

    method = Recursion(
        problem=problem,
        maximizers=maximizers,
        batch_size=batch_size,
        inner_batch_size=inner_size,
        schedule=schedule,
        correction=correction,
        anchor=anchor,
        momentum=momentum,
        gradient_point=gradient_point,
        snapshot_step=snapshot_step,
    ).create_method()
    components = {
        "optimizer": declare_optimizer("optimizer", optimizer, shapes),
        "inner_optimizer": declare_optimizer("inner_optimizer", inner_optimizer, shapes),
        **declare_settings(batch_size=batch_size, inner_batch_size=inner_size),
        "schedule": declare_schedule(schedule, optimizers, shapes),
        "correction": declare_correction(correction, problem, inner_size),
        "anchor": declare_setting("anchor", anchor),
        "momentum": declare_momentum(momentum, shapes),
        "gradient_point": declare_gradient_point(gradient_point, shapes),
        "snapshot_step": declare_setting("snapshot_step", snapshot_step),
    }
    return Algorithm.from_declaration(name, Declaration(problem, method, components, recursion))


def _check_components(schedule: Any, correction: Any, momentum: Any) -> None:
    if not isinstance(schedule, Schedule | None):
        raise TypeError(
            f"schedule must be a Schedule, such as jaxpg.parts.every(3), not {schedule!r}"
        )
    if not isinstance(correction, Correction | None):
        raise TypeError(
            f"correction must be a Correction, such as jaxpg.parts.hessian(), not {correction!r}"
        )
    if momentum is not None and not callable(momentum):
        validation.validate_fraction("momentum", momentum)
    if schedule is not None and correction is None and momentum is None:
        raise ValueError("a schedule's inner updates need a correction, a momentum or both")


@dataclass(frozen=True, eq=False)
class Recursion:
    """The validated arguments of `recursion`, and the method that they define."""

    problem: Problem
    maximizers: tuple[MaximizingOptimizer, ...]  # the outer one, then the inner one if any
    batch_size: int
    inner_batch_size: int
    schedule: Schedule | None
    correction: Correction | None
    anchor: str
    momentum: FloatLike | Callable[[Array], FloatLike] | None
    gradient_point: Callable[[Params, Params, FloatLike], Params] | None
    snapshot_step: bool

    def create_method(self) -> Method:
        """Return the method. Its phases are the refresh, then D, then G unless D's batch has it."""
        if self.schedule is None:
            phases = [Phase(self.batch_size, self._collect_refresh)]
        else:
            phases = [Phase(self.batch_size, self._collect_refresh, lambda state: state.refresh)]
            inner_size = self.inner_batch_size
            if self.correction is not None:
                phases.append(Phase(inner_size, self._collect_correction, self._is_inner))
            if self.momentum is not None and not self._shares_batch:
                phases.append(Phase(inner_size, self._collect_gradient, self._is_inner))
        first_phases = phases[:1] if self.snapshot_step else phases
        return Method(self.init, self.update, tuple(phases), sum(x.size for x in first_phases))

    def init(self, key: Key, params: Params) -> VarianceReductionState:
        """Return the state before the first update, which is a refresh."""
        opt_states = tuple(maximizer.optimizer.init(params) for maximizer in self.maximizers)
        critic = self.problem.init_critic(key) if self.problem.critic else None
        if self.schedule is None:
            return VarianceReductionState(opt_states, critic=critic)
        return VarianceReductionState(
            opt_states=opt_states,
            anchor=params,
            anchor_gradient=optax.tree.zeros_like(params),
            refresh=True,
            inner_updates=jnp.int32(0),
            schedule_memory=jnp.zeros(()),
            time=jnp.int32(0),
            critic=critic,
        )

    def update(
        self, key: Key, params: Params, state: VarianceReductionState, terms: tuple[Term, ...]
    ) -> tuple[Params, VarianceReductionState, dict[str, Any]]:
        """Form vₜ from the `terms` of the phases, step along it, and advance the schedule."""
        outer_term, *inner_terms = terms
        gradient, sample_size = outer_term.gradient, outer_term.effective_sample_size
        is_refresh, is_inner, count = jnp.bool(True), jnp.bool(False), jnp.int32(self.batch_size)
        if self.schedule is not None:
            is_refresh, is_inner = state.refresh, self._is_inner(state)
            state = state._replace(
                anchor=self._get_anchor(params, state),
                anchor_gradient=select_tree(is_refresh, gradient, state.anchor_gradient),
            )
            anchor_term = optax.tree.scale(1 - self._get_momentum(state), state.anchor_gradient)
            inner_gradient = optax.tree.add(anchor_term, *(term.gradient for term in inner_terms))
            gradient = select_tree(is_inner, inner_gradient, gradient)
            sample_size = jnp.where(is_inner, inner_terms[0].effective_sample_size, sample_size)
            count = is_refresh * count + is_inner * len(inner_terms) * self.inner_batch_size

        mean_return = jnp.stack([term.return_sum for term in terms]).sum() / count
        subsamples = [term.subsample for term in terms if term.subsample is not None]
        subsample = concatenate_subsamples(subsamples) if subsamples else None
        step, state = self._compute_step(params, state, gradient, mean_return, is_inner, subsample)

        if self.schedule is not None:
            state = self._advance_schedule(self.schedule, key, state, step, gradient)
            if self.anchor == "previous":
                state = state._replace(anchor=params, anchor_gradient=gradient)
        scalars = {
            "gradient": gradient,
            "gradient_norm": optax.tree.norm(gradient),
            "effective_sample_size": sample_size,
            "refreshed": is_refresh,
        }
        if state.critic and subsample:  # Fit the critic after the gradient, to avoid bias.
            critic, value_error = self.problem.value_function.fit(key, state.critic, subsample)
            state, scalars = state._replace(critic=critic), scalars | {"value_error": value_error}
        return optax.apply_updates(params, step), state, scalars

    def _collect_refresh(
        self, key: Key, params: Params, state: VarianceReductionState
    ) -> tuple[Term, Any]:
        """Sample the gradient from N trajectories."""
        estimate = on_policy(self._bind_problem(state), key, self.batch_size, params)
        return self._create_summary(state, estimate.gradient, estimate)

    def _collect_correction(
        self, key: Key, params: Params, state: VarianceReductionState
    ) -> tuple[Term, Any]:
        """Sample (1 − β) D, plus β G if the same batch gives G."""
        assert self.correction is not None
        anchor = state.anchor if self.snapshot_step else self._get_anchor(params, state)
        problem, momentum = self._bind_problem(state), self._get_momentum(state)
        estimate = self.correction.estimate(problem, key, self.inner_batch_size, params, anchor)
        summand = optax.tree.scale(1 - momentum, estimate.difference)
        if self._shares_batch:
            summand = optax.tree.add_scale(summand, momentum, estimate.gradient)
        return self._create_summary(state, summand, estimate)

    def _collect_gradient(
        self, key: Key, params: Params, state: VarianceReductionState
    ) -> tuple[Term, Any]:
        """Sample β G."""
        momentum = self._get_momentum(state)
        if self.gradient_point is not None:
            params = self.gradient_point(params, self._get_anchor(params, state), momentum)
        estimate = on_policy(self._bind_problem(state), key, self.inner_batch_size, params)
        return self._create_summary(state, optax.tree.scale(momentum, estimate.gradient), estimate)

    def _create_summary(
        self, state: VarianceReductionState, summand: Params, estimate: Estimate
    ) -> tuple[Term, Any]:
        """Return the result of a phase's `collect`, for its `summand` of vₜ."""
        episodes, subsample = estimate.episodes, None
        sample_size: Any = len(episodes.returns)
        if estimate.log_weights is not None:
            sample_size = compute_effective_sample_size(estimate.log_weights)
        if self._needs_subsample:
            subsample = self._bind_problem(state).batch_estimator.subsample_steps(episodes)
        term = Term(summand, episodes.returns.sum(), jnp.asarray(sample_size, float), subsample)
        return term, episodes

    def _compute_step(
        self,
        params: Params,
        state: VarianceReductionState,
        gradient: Params,
        mean_return: Array,
        is_inner: Array,
        subsample: Trajectories | None,
    ) -> tuple[Params, VarianceReductionState]:
        """Return Δθ and the new state, from the inner optimiser if `is_inner` and there is one."""

        def multiply_by_fisher(vector: Params) -> Params:
            assert subsample is not None
            return fisher_product(self.problem, params, subsample.obs, vector, subsample.weight)

        results = [
            maximizer.step(gradient, opt_state, params, mean_return, multiply_by_fisher)
            for maximizer, opt_state in zip(self.maximizers, state.opt_states, strict=True)
        ]
        step, outer_state = results[0]
        if len(results) == 1:
            return step, state._replace(opt_states=(outer_state,))
        inner_step, inner_state = results[1]
        step, opt_states = select_tree(
            is_inner,
            (inner_step, (state.opt_states[0], inner_state)),
            (step, (outer_state, state.opt_states[1])),
        )
        return step, state._replace(opt_states=opt_states)

    def _advance_schedule(
        self,
        schedule: Schedule,
        key: Key,
        state: VarianceReductionState,
        step: Params,
        gradient: Params,
    ) -> VarianceReductionState:
        """Count the update that made `step`, and decide whether the next one is a refresh."""
        is_inner, uniform = self._is_inner(state), prng.convert_key_to_uniform(key)
        inner_updates = jnp.where(state.refresh, 0, state.inner_updates) + is_inner
        size = jnp.where(is_inner, self.inner_batch_size, self.batch_size)

        def decide(opt_state: optax.OptState) -> tuple[Array, Array]:
            update = Update(state.refresh, inner_updates, size, step, gradient, opt_state, uniform)
            refresh, memory = schedule.decide(update, state.schedule_memory)
            return jnp.asarray(refresh, bool), jnp.asarray(memory, float)

        # The two optimisers' states may differ in structure, so the decisions are selected.
        outer_decision, inner_decision = decide(state.opt_states[0]), decide(state.opt_states[-1])
        refresh, memory = select_tree(is_inner, inner_decision, outer_decision)
        return state._replace(
            refresh=refresh,
            inner_updates=inner_updates,
            schedule_memory=memory,
            time=state.time + 1,
        )

    @property
    def _needs_subsample(self) -> bool:
        """Whether an update needs individual steps, for a critic or for a natural step."""
        return bool(self.problem.critic) or any(x.uses_fisher for x in self.maximizers)

    @property
    def _shares_batch(self) -> bool:
        """Whether the correction's batch also gives G."""
        gives_gradient = self.correction is not None and self.correction.gives_gradient
        return self.momentum is not None and gives_gradient and self.gradient_point is None

    def _bind_problem(self, state: VarianceReductionState) -> Problem:
        return bind_critic(self.problem, state.critic) if self._needs_subsample else self.problem

    def _is_inner(self, state: VarianceReductionState) -> Array:
        """Return whether the update after `state` uses inner batches."""
        return ~state.refresh | (not self.snapshot_step)

    def _get_anchor(self, params: Params, state: VarianceReductionState) -> Params:
        """Return the anchor of the update after `state`. A refresh moves it to `params`."""
        return select_tree(state.refresh, params, state.anchor)

    def _get_momentum(self, state: VarianceReductionState) -> FloatLike:
        if callable(self.momentum):
            return self.momentum(state.time)
        return 0 if self.momentum is None else self.momentum
