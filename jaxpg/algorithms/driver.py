"""The driver of all methods. It handles PRNG keys, counts, statistics and divergence."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.algorithms.components.component import Component
from jaxpg.algorithms.counts import Count
from jaxpg.algorithms.phases import Method, Phase
from jaxpg.algorithms.state import Info, State
from jaxpg.core import prng
from jaxpg.core.observations import describe_shapes
from jaxpg.core.resources import check_fits_in_memory
from jaxpg.core.types import Array, Key, Params, PyTree
from jaxpg.execution import control_flow
from jaxpg.execution.dispatch import explain_choices
from jaxpg.networks import normalization
from jaxpg.networks.normalization import Moments
from jaxpg.problem import Problem, validate_params

# The PRNG counters within an update. Its batches take the other ones, in the order of sampling.
OUTPUT_COUNTER, UPDATE_COUNTER = 3, 4
# The fields of a `State` that advance even if the update is not finite.
COUNT_FIELDS = ("sampled", "live_steps", "updates", "diverged_at")
CALIBRATION_TRAJECTORIES = 8  # A policy that normalises takes its first statistics from these.


class Declaration(NamedTuple):
    """How an algorithm was built. `jaxpg.algorithms.declaration` reads it.

    Attributes:
        problem: The problem that `method` uses.
        method: The functions that were built from `components`.
        components: The arguments of the method, by keyword.
        build: `build(problem, **values)` returns the algorithm for other values of the
            components. None if they do not determine it.
        is_built_in: Whether `method` is jaxpg's code, so that its components identify it.
    """

    problem: Problem
    method: Method
    components: Mapping[str, Component]
    build: Callable[..., "Algorithm"] | None
    is_built_in: bool = True


class PhaseResult(NamedTuple):
    """The summary of one phase, and the totals of its trajectories."""

    summary: PyTree
    return_sum: Array  # over complete episodes
    episode_count: Array  # of complete episodes
    has_invalid_return: Array  # whether any return, complete or not, is NaN or infinite
    live_steps: Array
    trajectory_count: Array
    moments: Moments | None  # of the observations, for a policy with running statistics


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A method on a problem, as pure functions of a `State`.

    Do not call the constructor: use `default_algorithm`, a method such as `ppo` or `svrpg`,
    `recursion`, `method` or `phased_method`.

    Attributes:
        problem: The problem that it solves.
        method: The functions that the driver calls.
        name: The label of its results.
        declaration: Its components, which identify it in stored results.
    """

    problem: Problem
    method: Method
    name: str
    declaration: Declaration

    @classmethod
    def from_declaration(cls, name: str, declaration: Declaration) -> "Algorithm":
        """Return the algorithm of `declaration`, with `name` as the label of its results."""
        return cls(declaration.problem, declaration.method, str(name), declaration)

    def __post_init__(self) -> None:
        horizon = self.problem.env.horizon
        shapes = [(phase.size, phase.steps or horizon) for phase in self.method.phases]
        length_name = "segment_length" if self.samples_segments else "the horizon"
        remedy = f"lower batch_size or {length_name}"
        if (step_count := sum(size * length for size, length in shapes)) >= 2**32:
            raise ValueError(
                f"one update may take at most 2**32 steps, not {step_count:,}: {remedy}"
            )
        description = "an update on {:,} trajectories of {:,} steps".format(*max(shapes))
        check_fits_in_memory(description, self.working_bytes, remedy)

    def __repr__(self) -> str:
        return f"Algorithm({self.name} on {self.problem.env.name})"

    @cached_property
    def init(self) -> Callable[..., State]:
        """The compiled function `init(key, params=None) -> state`, which starts a run.

        Without `params`, it draws them from `policy.init`, and a policy that normalises samples 8
        trajectories for its first statistics. Given `params` are used unchanged.
        """

        def init(key: Key, params: Params = None) -> State:
            return self.problem.backend.run_program(partial(self._create_state, key, params))

        return jax.jit(init)

    @cached_property
    def step(self) -> Callable[[State], tuple[State, Info]]:
        """The compiled function `step(state) -> (state, info)`, which makes one update."""

        def step(state: State) -> tuple[State, Info]:
            update = partial(self.step_masked, state, jnp.bool(True))
            return self.problem.backend.run_program(update)

        return self.problem.backend.jit(step)

    def explain(self) -> str:
        """Describe where an update runs.

        Returns:
            One line for each computation of an update: whether a kernel runs it, or XLA and why.
        """
        shapes = jax.eval_shape(self.init, jax.random.key(0))
        return explain_choices(
            lambda: self.step_masked(jax.tree.map(jnp.zeros_like, shapes), jnp.bool(True))
        )

    @property
    def parts(self) -> dict[str, Any]:
        """The arguments that the method was built from, by keyword."""
        return {name: component.value for name, component in self.declaration.components.items()}

    @property
    def calibration_trajectories(self) -> int:
        """The trajectories that `init` samples for the first observation statistics."""
        return CALIBRATION_TRAJECTORIES * self.problem.policy.normalizes

    @property
    def min_trajectory_budget(self) -> int:
        """The smallest budget of trajectories that allows an update."""
        return self.method.min_trajectory_count + self.calibration_trajectories

    @property
    def samples_segments(self) -> bool:
        """Whether it samples segments, whose number of episodes is known only after sampling."""
        return any(phase.steps for phase in self.method.phases)

    @property
    def working_bytes(self) -> int:
        """An estimate of the peak memory of an update, in bytes."""
        estimator = self.problem.batch_estimator
        return max(
            estimator.estimate_segment_bytes(phase.size * phase.steps)
            if phase.steps
            else estimator.estimate_episode_bytes(phase.size)
            for phase in self.method.phases
        )

    def get_due_phases(self, state: State) -> list[Array]:
        """Return for each phase whether the update after `state` samples it."""
        return [
            jnp.asarray(True if phase.due is None else phase.due(state.memory), bool)
            for phase in self.method.phases
        ]

    def count_next_trajectories(self, state: State) -> Array:
        """Return the trajectories that the update after `state` samples, not counting segments."""
        count = self._sum_over_due_phases(state, lambda phase: 0 if phase.steps else phase.size)
        return count.astype(jnp.int32)

    def count_min_next_steps(self, state: State) -> Array:
        """Return a lower bound on the environment steps of the update after `state`."""
        return self._sum_over_due_phases(state, lambda phase: phase.size * (phase.steps or 1))

    def step_masked(
        self,
        state: State,
        is_active: Array,
        is_within_budget: Callable[[State], Array] | None = None,
        is_sampled: list[Array] | None = None,
    ) -> tuple[State, Info]:
        """Make one update, or return `state` unchanged. `step` is this function, compiled.

        Args:
            state: The state of one run.
            is_active: Whether to make the update.
            is_within_budget: A function of the new state. The update is dropped if it is false.
            is_sampled: For each phase, whether any run of a `vmap` needs it, if that is known.

        Returns:
            The new state, and the report of the update.
        """
        if not isinstance(state, State) or jnp.ndim(state.updates):
            raise TypeError(
                "step takes one run's state: write `state, info = algo.step(state)`, "
                "and use jax.vmap for several"
            )
        run_fused = self.problem.backend.run_fused
        is_needed, (*phase_keys, update_key) = run_fused(partial(self._plan_step, state, is_active))
        is_sampled = is_sampled or list(map(control_flow.any_across_batch, is_needed))
        results = []
        for index, phase in enumerate(self.method.phases):
            collect = partial(_collect_phase, self.problem, phase, phase_keys[index], state)
            with jax.named_scope(f"phase{index}"):
                if phase.due is None:  # Some run is always active, so this needs no branch.
                    results.append(collect())
                else:
                    results.append(control_flow.run_if(is_sampled[index], collect))
        return run_fused(
            partial(self._apply_update, state, update_key, results),
            then=partial(_commit_update, state, is_active, is_within_budget),
        )

    def _create_state(self, key: Key, initial_params: Params) -> State:
        """Return the state before the first update. `initial_params` may be None."""

        def draw_params_and_key() -> tuple[Params, Array]:
            params_key, run_key = prng.derive_keys(key, jnp.arange(2), prng.RESET_COUNTER)
            params = _drop_weak_types(self.problem.policy.init(params_key))
            return params, prng.get_key_data(run_key)

        params, run_key = self.problem.backend.run_fused(draw_params_and_key)
        calibration_key, memory_key = prng.derive_keys(run_key, jnp.arange(2), prng.RESET_COUNTER)
        sampled = live_steps = Count(jnp.uint32(0), jnp.uint32(0))
        if initial_params is not None:
            params = validate_params(self.problem, initial_params)
        elif self.problem.policy.normalizes:
            params, step_count = _calibrate_statistics(self.problem, calibration_key, params)
            sampled, live_steps = sampled.add(CALIBRATION_TRAJECTORIES), live_steps.add(step_count)
        return State(
            params=params,
            memory=_drop_weak_types(self.method.init(memory_key, params)),
            sampled=sampled,
            live_steps=live_steps,
            updates=jnp.int32(0),
            diverged_at=jnp.int32(-1),
            output_params=params,
            key=run_key,
        )

    def _sum_over_due_phases(self, state: State, get_amount: Callable[[Phase], int]) -> Array:
        pairs = zip(self.method.phases, self.get_due_phases(state), strict=True)
        return reduce(jnp.add, (jnp.uint32(get_amount(phase)) * is_due for phase, is_due in pairs))

    def _plan_step(self, state: State, is_active: Array) -> tuple[list[Array], list[Key]]:
        """Return which phases this run needs, and a key for each phase and then for `update`."""
        due_flags = self.get_due_phases(state)
        # The first sampled batch takes the first key, so that methods reduce to each other exactly.
        ranks = [sum(due_flags[:index], jnp.int32(0)) for index in range(len(due_flags))]
        counters = [rank + 2 * (rank >= OUTPUT_COUNTER) for rank in ranks]
        keys = prng.derive_keys(state.key, state.updates, jnp.array([*counters, UPDATE_COUNTER]))
        return [is_active & is_due for is_due in due_flags], list(keys)

    def _apply_update(
        self, state: State, key: Key, results: list[PhaseResult]
    ) -> tuple[State, Info, Array]:
        """Return the state after the method's update, its report, and whether it had valid data."""
        due_flags = self.get_due_phases(state)
        results = list(map(_zero_unless_due, self.method.phases, due_flags, results))
        by_phase: Any = PhaseResult._make(zip(*results, strict=True))  # Each field is a tuple.
        params, memory, gradient, scalars = _validate_update(
            self.method.update(key, state.params, state.memory, by_phase.summary), state
        )
        add_all = partial(reduce, jnp.add)
        mean_return = add_all(by_phase.return_sum) / add_all(by_phase.episode_count)  # 0/0 is NaN.
        info = Info(mean_return, add_all(by_phase.live_steps), gradient, scalars)
        has_invalid_return = reduce(jnp.logical_or, by_phase.has_invalid_return)
        has_valid_data = reduce(jnp.logical_or, due_flags) & ~has_invalid_return
        new_state = state._replace(
            params=_update_statistics(self.problem, params, state.params, results),
            memory=memory,
            sampled=state.sampled.add(add_all(by_phase.trajectory_count)),
            live_steps=state.live_steps.add(info.live_steps),
            updates=state.updates + 1,
        )
        return new_state, info, has_valid_data


def check_problem(problem: Problem) -> None:
    """Raise a `TypeError` unless `problem` is a `Problem`."""
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxpg.Problem, not a {type(problem).__name__}")


def _calibrate_statistics(problem: Problem, key: Key, params: Params) -> tuple[Params, Array]:
    """Return `params` with their first observation statistics, and the steps that those took."""
    batch = problem.sample(key, params, CALIBRATION_TRAJECTORIES)
    moments = normalization.measure_observations(problem.policy, params, batch.obs, batch.alive)
    statistics = normalization.update_statistics(params, moments)
    return params | statistics, batch.lengths.sum(dtype=jnp.uint32)


def _collect_phase(problem: Problem, phase: Phase, key: Key, state: State) -> PhaseResult:
    """Sample `phase` at the parameters of `state`, and count its episodes and steps."""
    summary, episodes = phase.collect(key, state.params, state.memory)
    if not (hasattr(episodes, "lengths") and hasattr(episodes, "returns")):
        raise TypeError(
            "collect must return (summary, episodes), with episodes such as a Batch, but a "
            f"{type(episodes).__name__} has no returns and lengths"
        )
    if (shape := episodes.lengths.shape) != (phase.size,):
        raise ValueError(
            f"a phase or a correction must sample exactly count={phase.size} trajectories, or they "
            f"are miscounted, but this one reported lengths of shape {shape}"
        )
    moments = getattr(episodes, "moments", None)
    policy, params = problem.policy, state.params
    if hasattr(episodes, "obs") and normalization.has_running_statistics(policy, params):
        moments = normalization.measure_observations(policy, params, episodes.obs, episodes.alive)
    return_sum, episode_count = episodes.returns.sum(), jnp.uint32(phase.size)
    has_invalid_return = ~jnp.isfinite(return_sum)
    if hasattr(episodes, "is_complete"):
        return_sum = jnp.where(episodes.is_complete, episodes.returns, 0).sum()
        episode_count = episodes.is_complete.sum(dtype=jnp.uint32)
    trajectory_count = episodes.episodes_started if phase.steps else phase.size
    return PhaseResult(
        summary=summary,
        return_sum=return_sum,
        episode_count=episode_count,
        has_invalid_return=has_invalid_return,
        live_steps=episodes.lengths.sum(dtype=jnp.uint32),
        trajectory_count=jnp.asarray(trajectory_count, jnp.uint32),
        moments=moments,
    )


def _zero_unless_due(phase: Phase, is_due: Array, result: PhaseResult) -> PhaseResult:
    """Mask `result`, since under `vmap` all runs sample a phase if any run needs it."""
    if phase.due is None:
        return result
    return control_flow.select_tree(is_due, result, jax.tree.map(jnp.zeros_like, result))


def _validate_update(result: Any, state: State) -> tuple[Params, PyTree, Params, dict[str, Array]]:
    """Return the params, the memory, the gradient or None, and the scalars of `update`."""
    is_triple = isinstance(result, tuple | list) and len(result) == 3
    if not (is_triple and isinstance(result[2], Mapping)):
        raise TypeError("update must return (params, memory, scalars), with a dict of scalars")
    params, memory = _drop_weak_types(result[0]), _drop_weak_types(result[1])
    for name, new, old in (("params", params, state.params), ("memory", memory, state.memory)):
        has_same_structure = len({jax.tree.structure(new), jax.tree.structure(old)}) == 1
        if not (has_same_structure and jax.tree.all(jax.tree.map(_is_assignable, new, old))):
            raise TypeError(
                f"update was given the {name} {describe_shapes(old)} but returned "
                f"{describe_shapes(new)}: keep the structure, shapes and dtypes, and initialise a "
                "float with 0.0, not with 0"
            )
    scalars = dict(result[2])
    gradient = scalars.pop("gradient", None)
    for name, value in scalars.items():
        is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
        if not (isinstance(name, str) and is_scalar):
            raise ValueError(
                f"each of update's scalars must be one number under a string, but {name!r} is not"
            )
    return params, memory, gradient, _drop_weak_types(scalars)


def _is_assignable(new: Array, old: Array) -> bool:
    """Return whether `new` has the shape of `old`, and is not cast to an integer or a bool."""
    kinds = jnp.floating, jnp.integer
    is_narrowed = any(jnp.issubdtype(new.dtype, x) > jnp.issubdtype(old.dtype, x) for x in kinds)
    return new.shape == old.shape and (jnp.issubdtype(old.dtype, jnp.floating) or not is_narrowed)


def _update_statistics(
    problem: Problem, new_params: Params, old_params: Params, results: list[PhaseResult]
) -> Params:
    """Return `new_params` with the statistics of `old_params` and of the sampled observations."""
    if moments := [result.moments for result in results if result.moments is not None]:
        old_params = normalization.update_statistics(old_params, reduce(Moments.merge, moments))
    return normalization.restore_statistics(problem.policy, new_params, old_params)


def _commit_update(
    state: State,
    is_active: Array,
    is_within_budget: Callable[[State], Array] | None,
    update: tuple[State, Info, Array],
) -> tuple[State, Info]:
    """Accept the result of `_apply_update`. One that is not finite is counted, but not applied."""
    new_state, info, has_valid_data = update
    # Reservoir sampling: iterate t replaces `output_params` with probability 1/t.
    uniform = prng.draw_uniform(state.key, state.updates, jnp.int32(OUTPUT_COUNTER))
    is_output = uniform * new_state.updates < 1
    is_valid = has_valid_data & _is_finite_update(state, new_state, info)
    diverged_at = jnp.where(is_valid | state.diverged, state.diverged_at, new_state.trajectories)
    new_state = new_state._replace(
        output_params=control_flow.select_tree(is_output, state.params, state.output_params),
        diverged_at=diverged_at,
    )
    is_counted = is_active if is_within_budget is None else is_active & is_within_budget(new_state)
    result = control_flow.select_with_cond(is_counted & is_valid, new_state, state)
    counts = ({name: getattr(x, name) for name in COUNT_FIELDS} for x in (new_state, state))
    return result._replace(**control_flow.select_tree(is_counted, *counts)), info


def _is_finite_update(state: State, new_state: State, info: Info) -> Array:
    """Return whether an update is finite. A memory may hold ±inf, and NaN that it held before."""
    gradient_norm = None if info.gradient is None else optax.tree.norm(info.gradient)
    flags = [jnp.isfinite(x).all() for x in jax.tree.leaves((new_state.params, gradient_norm))]
    for new, old in zip(*map(jax.tree.leaves, (new_state.memory, state.memory)), strict=True):
        if jnp.issubdtype(old.dtype, jnp.floating):
            flags.append((~jnp.isnan(new) | jnp.isnan(old)).all())
    return jnp.stack(flags).all() & ~state.diverged


def _drop_weak_types(tree: PyTree) -> PyTree:
    """Return `tree` as strongly typed arrays. A type that changes would cause a second trace."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)
