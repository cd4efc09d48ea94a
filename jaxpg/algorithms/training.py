"""Training up to a budget of trajectories or of steps, as a pure function."""

from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.algorithms.counts import MAX_POINT_COUNT, Count, compute_even_points
from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.state import Info, State, expose_shadowed_entries, get_named_entry
from jaxpg.core import validation
from jaxpg.core.resources import PROGRAM_CACHE_SIZE
from jaxpg.core.types import Array, Key, PyTree
from jaxpg.execution import control_flow

MAX_BUDGETS = {"trajectories": validation.INT32_MAX, "steps": 2**62}


class Budget(NamedTuple):
    """How much one run may sample in total.

    Attributes:
        unit: "trajectories" or "steps".
        amount: A Python int, or a traced integer.
    """

    unit: str
    amount: Any

    @classmethod
    def from_arguments(cls, trajectories: Any, steps: Any) -> "Budget":
        """Return the budget from `trajectories` and `steps`, of which exactly one must be None."""
        if (trajectories is None) == (steps is None):
            raise TypeError(
                f"pass either trajectories or steps, not trajectories={trajectories} and "
                f"steps={steps}"
            )
        unit, amount = ("trajectories", trajectories) if steps is None else ("steps", steps)
        if not isinstance(amount, jax.core.Tracer):
            amount = validation.validate_int(unit, amount, maximum=MAX_BUDGETS[unit])
        return cls(unit, amount)

    def check_first_update_fits(self, algo: Algorithm) -> None:
        """Raise if the first update of `algo` is certain to exceed this budget."""
        if isinstance(self.amount, jax.core.Tracer):
            return
        # A trajectory takes at least one step, so this bound holds in both units.
        if self.amount < algo.min_trajectory_budget:
            raise ValueError(
                f"{self.unit}={self.amount} is less than the first update's "
                f"{algo.min_trajectory_budget} trajectories: raise {self.unit} or lower batch_size"
            )
        segment_steps = sum(
            phase.size * phase.steps
            for phase in algo.method.phases
            if phase.steps and not phase.due
        )
        if self.unit == "steps" and self.amount < segment_steps:
            raise ValueError(
                f"steps={self.amount} is less than the first update's {segment_steps}: "
                "raise steps, or lower batch_size or segment_length"
            )


@expose_shadowed_entries
class History(NamedTuple):
    """The records of one call of `train`, at evenly spaced points of its budget.

    A record shows the last update that ended at or before its point. Points before the first
    update repeat the first record that has one. Every array has the shape `[records]`.

    Attributes:
        trajectories: The points, under a budget of trajectories. Under a budget of steps, the
            trajectories sampled up to the update shown.
        steps: The points, under a budget of steps, and otherwise `live_steps`. It is a 64-bit
            counter: read it as `history.steps.value`.
        mean_return: The mean undiscounted return of the update's complete episodes. It is NaN if
            the call made no update.
        updates: The number of updates made up to and including the one shown.
        live_steps: The environment steps taken up to the update shown, as a 64-bit counter.
        scalars: The method's scalars by name. Each is also an attribute, as in
            `history.gradient_norm`, unless a field has that name.
    """

    trajectories: Array
    steps: Count
    mean_return: Array
    updates: Array
    live_steps: Count
    scalars: dict[str, Array]

    def __getattr__(self, name: str) -> Any:
        return get_named_entry(self, self.scalars, name)


def train(
    algo: Algorithm,
    key: Key | State,
    trajectories: int | None = None,
    records: int = 50,
    *,
    steps: int | None = None,
) -> tuple[State, History]:
    """Train one run, until the next update would exceed the budget or the run diverges.

    This is a pure function, so it can be used under `jax.jit` and `jax.vmap`.

    Args:
        algo: The algorithm.
        key: A PRNG key, which starts a run, or a `State`, which continues one.
        trajectories: The budget in trajectories. It is a total, which includes those that a
            `State` has already sampled. It may be traced.
        records: The number of points in the history, at most 32,768.
        steps: The budget in environment steps, instead of `trajectories`.

    Returns:
        The final `State`, and the `History` of this call.

    Raises:
        TypeError: `algo` is not an `Algorithm`, or not exactly one budget is given.
        ValueError: The budget of a new run is too small for its first update.
    """
    check_algorithm(algo)
    budget = Budget.from_arguments(trajectories, steps)
    record_count = validation.validate_int("records", records, maximum=MAX_POINT_COUNT)
    if isinstance(key, State):
        state = key
    else:
        budget.check_first_update_fits(algo)
        state = algo.init(key)
    train_function = _get_train_function(algo, record_count)
    return train_function(state, budget.unit == "steps", Count.from_int(budget.amount))


def check_algorithm(algo: Algorithm) -> None:
    """Raise unless `algo` is an `Algorithm`."""
    if not isinstance(algo, Algorithm):
        raise TypeError(f"algo must be an Algorithm, such as jaxpg.svrpg(...), not {algo!r}")


def train_to_points(
    algo: Algorithm,
    state: State,
    is_step_budget: Array,
    points: Count,
    make_record: Callable[[State, Info], PyTree],
) -> tuple[State, PyTree, Array]:
    """Train up to the last of `points`, and record the last update at or before each.

    The steps of whole episodes, and the episodes of segments, are known only after sampling. So
    the first update that exceeds the budget may be computed and then discarded.

    Args:
        algo: The algorithm.
        state: One run's state.
        is_step_budget: Whether `points` count steps rather than trajectories.
        points: Ascending totals of the budget, `[P]`.
        make_record: Returns what to record of an update, given its resulting state and its info.

    Returns:
        The final state; the records, `[P, ...]`; and for each point the index of its record,
        `[P]`, which is −1 if no update of this call had ended by then.
    """
    backend, point_count = algo.problem.backend, len(points.low)
    budget = Count(points.high[-1], points.low[-1])

    def can_continue(state: State) -> Array:
        min_steps = algo.count_min_next_steps(state)
        min_trajectories = algo.count_next_trajectories(state).astype(jnp.uint32)
        min_cost = jnp.where(is_step_budget, min_steps, min_trajectories)
        if not algo.samples_segments:  # Only segments can advance without starting a trajectory.
            min_cost = jnp.maximum(min_cost, 1)
        return ~state.diverged & _get_spent(state, is_step_budget).add(min_cost).is_at_most(budget)

    def is_within_budget(state: State) -> Array:
        return _get_spent(state, is_step_budget).is_at_most(budget)

    @jax.jit
    def step(state: State, is_running: Array) -> tuple[State, Array, Array, PyTree]:
        # Under `vmap`, sample the phases that most runs need, and mask the other runs.
        is_due = algo.get_due_phases(state)
        is_sampled = control_flow.choose_majority(is_running, is_due)
        is_active = reduce(jnp.logical_and, map(jnp.equal, is_due, is_sampled), is_running)
        next_state, info = algo.step_masked(state, is_active, is_within_budget, is_sampled)

        def locate_update() -> tuple[Array, Array]:
            """Return whether the run continues, and the index of the update's record."""
            is_updated = next_state.updates > state.updates
            is_passed = ~_get_spent(next_state, is_step_budget).is_at_most(points)
            index = jnp.sum(is_passed, dtype=jnp.int32)
            continues = is_running & (is_updated | ~is_active) & can_continue(next_state)
            return continues, jnp.where(is_updated, index, point_count)  # That index is dropped.

        continues, index = backend.run_fused(locate_update)
        return next_state, continues, index, make_record(next_state, info)

    def run_iteration(carry: tuple) -> tuple:
        state, is_running, buffers = carry
        state, is_running, index, record = step(state, is_running)
        buffers = jax.tree.map(
            lambda buffer, value: buffer.at[index].set(value, mode="drop"), buffers, (record, index)
        )
        return state, is_running, buffers

    def is_any_running(carry: tuple) -> Array:
        return control_flow.any_across_batch(carry[1])

    is_running = can_continue(state)
    record_shapes = step.eval_shape(state, is_running)[-1]
    records = jax.tree.map(lambda x: jnp.zeros((point_count, *x.shape), x.dtype), record_shapes)
    initial_carry = state, is_running, (records, jnp.full(point_count, -1, jnp.int32))
    state, _, (records, written_indices) = backend.run_program(
        lambda: jax.lax.while_loop(is_any_running, run_iteration, initial_carry)
    )
    return state, records, jax.lax.cummax(written_indices)


def _get_spent(state: State, is_step_budget: Array) -> Count:
    return control_flow.select_tree(is_step_budget, state.live_steps, state.sampled)


def _get_counts(state: State) -> tuple[Array, Array, Count]:
    return state.trajectories, state.updates, state.live_steps


def _make_history_record(state: State, info: Info) -> tuple:
    metrics = jax.tree.map(lambda x: jnp.asarray(x, float), (info.mean_return, info.scalars))
    return metrics, _get_counts(state)


@lru_cache(maxsize=PROGRAM_CACHE_SIZE)
def _get_train_function(algo: Algorithm, record_count: int) -> Callable:
    """Return the jitted body of `train`, for which the budget and its unit are arguments."""
    select_tree = control_flow.select_tree

    def train(state: State, is_step_budget: Array, budget: Count) -> tuple[State, History]:
        # Calibration takes a different number of steps for each seed. Starting a new run's points
        # at 0 makes them equal for all seeds.
        starts_at_zero = is_step_budget & (state.updates == 0)
        spent = select_tree(starts_at_zero, Count.from_int(0), _get_spent(state, is_step_budget))
        start = select_tree(spent.is_at_most(budget), spent, budget)
        points = compute_even_points(start, budget, record_count)

        final_state, records, indices = train_to_points(
            algo, state, is_step_budget, points, _make_history_record
        )

        indices = jnp.where(indices < 0, jnp.argmax(indices >= 0), indices)
        metrics, counts = jax.tree.map(lambda x: x[indices], records)
        without_update = jax.tree.map(lambda _: jnp.nan, metrics), _get_counts(state)
        (mean_return, scalars), (sampled, updates, live_steps) = select_tree(
            final_state.updates == state.updates, without_update, (metrics, counts)
        )
        trajectories, steps = select_tree(
            is_step_budget, (sampled, points), (points.int32, live_steps)
        )
        return final_state, History(trajectories, steps, mean_return, updates, live_steps, scalars)

    return algo.problem.backend.jit(train)
