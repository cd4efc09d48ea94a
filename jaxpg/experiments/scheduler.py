"""The host's training loop, which advances the runs of a record in rounds.

A round trains the runs of one compilation group for a few seconds at most, and evaluates them at
the evaluation points that they pass. Its span is the part of the budget that it covers. Between
rounds the record is consistent and can be saved.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxpg.algorithms.counts import Count
from jaxpg.algorithms.state import State
from jaxpg.core.types import Params, PyTree
from jaxpg.experiments.compilation_groups import CompilationGroup
from jaxpg.experiments.config import ExperimentConfig
from jaxpg.experiments.packed_tree import PackedTree
from jaxpg.experiments.preparation import PreparedGroup
from jaxpg.experiments.programs import POINTS_PER_ROUND, RoundRecords
from jaxpg.experiments.workers import max_across_processes, run_in_threads
from jaxpg.storage.record import (
    COUNT_COLUMNS,
    EXACT_COLUMNS,
    MEASURED_COLUMNS,
    NOT_STARTED,
    RESERVED_COLUMNS,
    Record,
)
from jaxpg.storage.trees import flatten_by_path, unflatten_by_path

# This many groups compile in parallel, so their programs are in memory at the same time.
MAX_CONCURRENT_GROUPS = 4
# Episodes lengthen as policies learn, so a round spans at most this multiple of the previous one.
MAX_SPAN_GROWTH = 4
# Under a budget of steps a round discards its last update, so it should span at least this many.
MIN_UPDATES_PER_ROUND = 5


class RoundPlan(NamedTuple):
    """The extent of one round, in the budget's unit.

    Attributes:
        start: The budget that the runs have completed before the round.
        end: The budget that they will have completed after it.
        points: The evaluation points that the round reaches, padded with `end`,
            `[POINTS_PER_ROUND]`.
        point_count: The number of `points` that are not padding.
        first_point_index: The index of `points[0]` among all evaluation points.
        snapshot_indices: The indices of the `points` that are in `keep_params`.
    """

    start: int
    end: int
    points: np.ndarray
    point_count: int
    first_point_index: int
    snapshot_indices: np.ndarray


class RoundOutputs(NamedTuple):
    """The results of one round, as NumPy arrays with a leading axis of runs.

    Attributes:
        state: The `State` after the round.
        records: The `RoundRecords` at its points.
        snapshots: The parameters at each of its `snapshot_indices`.
        metrics: The evaluations' returns and exact values, each `[runs, POINTS_PER_ROUND]`.
        env_scalars: The evaluations' means of the environment's scalars, with the same shape.
    """

    state: PackedTree
    records: PackedTree
    snapshots: list[Params]
    metrics: dict[str, np.ndarray]
    env_scalars: dict[str, np.ndarray]


def train_groups(
    record: Record,
    pending: deque[tuple[CompilationGroup, PreparedGroup]],
    config: ExperimentConfig,
    round_seconds: float,
) -> Iterator[int]:
    """Train all runs of `record` to its budget, and yield a group's index after each round.

    `pending` has the record's groups in order. It is emptied, which frees their programs.
    """
    queue: list[TrainingScheduler] = []
    for group_index in range(len(record.groups)):
        group, prepared = pending.popleft()
        if record.get_completed(group_index).min() < record.budget:
            scheduler = TrainingScheduler(record, group_index, group, prepared, config)
            if prepared.calls_python:
                # Its callbacks must read the variables as `make_algo` sets them for this group.
                if len(record.groups) > 1:
                    group.rebuild()
                yield from _compile_and_train([scheduler], round_seconds)
            else:
                queue.append(scheduler)
        if len(queue) == MAX_CONCURRENT_GROUPS or not pending:
            yield from _compile_and_train(queue, round_seconds)


def _compile_and_train(queue: list["TrainingScheduler"], round_seconds: float) -> Iterator[int]:
    """Compile the groups in `queue` in parallel, and train them sequentially. It is emptied."""
    run_in_threads([job for scheduler in queue for job in scheduler.list_compile_jobs()])
    while queue:
        yield from queue.pop(0).run_rounds(round_seconds)


class TrainingScheduler:
    """Advances the runs of one compilation group of a record, in place.

    A run is identified by its row in the group's arrays. After seeds or cells have been added to
    an experiment, the runs that have completed the least are trained first.
    """

    def __init__(
        self,
        record: Record,
        group_index: int,
        group: CompilationGroup,
        prepared: PreparedGroup,
        config: ExperimentConfig,
    ) -> None:
        assert prepared.stages is not None
        self.record, self.group_index = record, group_index
        self.program_cache, self.stages = prepared.program_cache, prepared.stages
        self.workers = prepared.program_cache.workers
        self.min_trajectory_budget = group.example.min_trajectory_budget
        self.initial_params = config.params
        self.reserved_names = {*RESERVED_COLUMNS, record.unit, *record.grid}

        # Each of these has a row for each run. `completed` is the record's array, not a copy.
        self.completed = record.get_completed(group_index)
        self.seeds = np.tile(np.array(record.seeds, np.uint32), len(group.cell_indices))
        self.floats = {
            name: np.repeat(values, len(record.seeds), 0)
            for name, values in prepared.floats.items()
        }

        # The order of creation is the order of the columns of `Runs.curves`.
        exact_columns = EXACT_COLUMNS if config.evaluation and config.evaluation.exact else ()
        for name in (*MEASURED_COLUMNS, *COUNT_COLUMNS, *exact_columns):
            self._ensure_curve(name)

    def list_compile_jobs(self) -> list[Callable]:
        """Return a function for each program, which compiles it."""
        return [program.warm_up for program in self.stages if program is not None]

    def run_rounds(self, round_seconds: float) -> Iterator[int]:
        """Train to the budget in rounds of about `round_seconds`, each yielding `group_index`."""
        if len(new_rows := np.flatnonzero(self.completed == NOT_STARTED)):
            state = self._map_calls(self._call_start, new_rows).unpack()
            self.record.set_rows(self.group_index, "state/", new_rows, flatten_by_path(state))
        span = math.inf
        while (min_completed := self.completed.min()) < self.record.budget:
            rows = np.flatnonzero(self.completed == min_completed)
            span = self._choose_span(rows, round_seconds, MAX_SPAN_GROWTH * span)
            self._run_round(rows, span)
            yield self.group_index

    def _choose_span(self, rows: np.ndarray, round_seconds: float, max_span: float) -> int:
        """Return how much of the budget `rows` can complete in about `round_seconds`."""
        min_span = self._compute_min_span(rows)
        if not (seconds_per_unit := self.program_cache.seconds_per_unit.get(self.record.unit)):
            return min_span
        span = round_seconds / (seconds_per_unit * self._count_calls(rows))
        return int(max(min_span, min(span, max_span)))

    def _compute_min_span(self, rows: np.ndarray) -> int:
        """Return the smallest part of the budget that gives `rows` enough updates for one round."""
        if self.record.unit == "trajectories":
            return self.min_trajectory_budget
        state = self._get_state()
        live_steps = state.live_steps.value
        steps_per_update = live_steps // np.maximum(state.updates, 1)
        # The remaining steps are a lower bound on the next update, and the only one on the first.
        remaining_steps = np.where(state.diverged, 0, self.completed - live_steps)
        update_cost = max(
            self.min_trajectory_budget, steps_per_update[rows].max(), remaining_steps[rows].max()
        )
        return MIN_UPDATES_PER_ROUND * int(update_cost)

    def _run_round(self, rows: np.ndarray, span: int) -> None:
        """Train `rows`, whose completed budgets are equal, for at most `span` more of it."""
        plan, min_span = self._plan_round(rows, span), self._compute_min_span(rows)
        state = PackedTree.from_tree(self._get_state(), self.seeds.shape)

        start_time = time.perf_counter()
        outputs = self._map_calls(partial(self._call_train, state, plan), rows)
        (elapsed_seconds,) = max_across_processes(time.perf_counter() - start_time)

        self._store_round(rows, plan, outputs, elapsed_seconds)
        # A shorter round may have made no update, so its duration predicts nothing.
        if (actual_span := plan.end - plan.start) >= min_span:
            seconds_per_unit = elapsed_seconds / actual_span / self._count_calls(rows)
            self.program_cache.seconds_per_unit[self.record.unit] = seconds_per_unit

    def _plan_round(self, rows: np.ndarray, span: int) -> RoundPlan:
        completed, all_points = self.completed[rows[0]], np.array(self.record.evaluation_points)
        start = max(completed, 0)
        first_index = int(np.searchsorted(all_points, completed, "right"))
        # The last element of the padded points is reserved for the end of the round.
        next_points = all_points[first_index : first_index + POINTS_PER_ROUND - 1]
        # If the round ends at the completed budget of other runs, the next one includes them.
        larger_budgets = self.completed[self.completed > completed]
        end = int(larger_budgets.min(initial=min(start + span, next_points[-1])))
        points = next_points[next_points <= end]
        padded_points = np.pad(points, (0, POINTS_PER_ROUND - len(points)), constant_values=end)
        snapshot_indices = np.flatnonzero(np.isin(points, self.record.settings["keep_params"]))
        return RoundPlan(start, end, padded_points, len(points), first_index, snapshot_indices)

    def _store_round(
        self, rows: np.ndarray, plan: RoundPlan, outputs: RoundOutputs, elapsed_seconds: float
    ) -> None:
        """Write the curves, the states, the snapshots and the progress of `rows` to the record."""
        records: RoundRecords = outputs.records.unpack()
        scalars = self._extract_scalars(rows, records)
        columns = outputs.metrics | _extract_counts(records) | scalars
        seconds = self.record.get_seconds(self.group_index)
        point_seconds = np.interp(plan.points, [plan.start, plan.end], [0, elapsed_seconds])
        columns["wall_time"] = seconds[rows, None] + point_seconds
        used_names = self.reserved_names | columns.keys()
        for name, values in outputs.env_scalars.items():
            columns[f"env_{name}" if name in used_names else name] = values
        point_slice = slice(plan.first_point_index, plan.first_point_index + plan.point_count)
        for name, values in columns.items():
            self._ensure_curve(name)[rows, point_slice] = values[:, : plan.point_count]

        set_rows = partial(self.record.set_rows, self.group_index)
        set_rows("state/", rows, flatten_by_path(outputs.state.unpack()))
        set_rows("last_update/", rows, {name: values[:, -1] for name, values in scalars.items()})
        for index, params in zip(plan.snapshot_indices, outputs.snapshots, strict=True):
            set_rows(f"snapshot/{plan.points[index]}/.params", rows, flatten_by_path(params))
        self.completed[rows] = plan.end
        seconds[rows] += elapsed_seconds

    def _extract_scalars(self, rows: np.ndarray, records: RoundRecords) -> dict[str, np.ndarray]:
        """Return the method's scalars and `train_return`, each as `[rows, POINTS_PER_ROUND]`.

        Points before the round's first update get the values of the previous round, or NaN.
        """
        previous = self.record.get_arrays(f"{self.group_index}/last_update/")
        missing = np.full(len(self.seeds), np.nan)
        scalars = {}
        for name, values in records.scalars.items():
            if name in self.reserved_names and name != "train_return":
                raise ValueError(f"{name!r} names another column of the results: rename the scalar")
            fallback = previous.get(name, missing)[rows, None]
            scalars[name] = np.where(records.has_update, values, fallback)
        return scalars

    def _call_start(self, rows: np.ndarray, _: np.ndarray) -> PackedTree:
        floats, seeds = _take_rows((self.floats, self.seeds), rows)
        params = jax.tree.map(lambda leaf: np.stack([leaf] * len(rows)), self.initial_params)
        return self.workers.fetch(self.stages.start(floats, seeds, params))

    def _call_train(
        self, state: PackedTree, plan: RoundPlan, rows: np.ndarray, is_valid: np.ndarray
    ) -> RoundOutputs:
        floats, seeds, state = _take_rows((self.floats, self.seeds, state), rows)
        points = Count.from_int(is_valid[:, None] * plan.points)  # Padding gets a budget of 0.
        is_step_budget = np.full(len(rows), self.record.unit == "steps")
        state, params, records = self.stages.train(floats, state, is_step_budget, points)
        evaluations: tuple = {}, {}
        if self.stages.evaluate is not None:
            is_requested = is_valid[:, None] & (np.arange(POINTS_PER_ROUND) < plan.point_count)
            evaluations = self.stages.evaluate(floats, seeds, params, points, is_requested)
        fetch = self.workers.fetch
        snapshots = [
            jax.tree.map(partial(np.take, indices=index, axis=1), fetch(params))
            for index in plan.snapshot_indices
        ]
        return RoundOutputs(fetch(state), fetch(records), snapshots, *fetch(evaluations))

    def _map_calls[T](self, call: Callable[[np.ndarray, np.ndarray], T], rows: np.ndarray) -> T:
        """Split `rows` into calls of `runs_per_call`, run those, and concatenate their results.

        `call(rows, is_valid)` gets a fixed number of rows, so the last call is padded with copies
        of the last row, for which `is_valid` is false.
        """
        call_count = self._count_calls(rows)
        indices = np.arange(call_count * self.workers.runs_per_call).reshape(call_count, -1)
        jobs = [
            partial(call, rows.take(index, mode="clip"), index < len(rows)) for index in indices
        ]
        results = run_in_threads(jobs, self.workers.thread_count)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(rows)], *results)

    def _count_calls(self, rows: np.ndarray) -> int:
        return math.ceil(len(rows) / self.workers.runs_per_call)

    def _get_state(self) -> State:
        """Return the state of all runs, as NumPy arrays `[runs, ...]`."""
        leaves = self.record.get_state(self.group_index)
        return unflatten_by_path(self.program_cache.state_shapes, leaves)

    def _ensure_curve(self, name: str) -> np.ndarray:
        """Return the record's array for the column `name`, and create it if it is missing."""
        path = f"{self.group_index}/curve/{name}"
        if path not in self.record.arrays:
            shape = len(self.seeds), len(self.record.evaluation_points)
            self.record.arrays[path] = np.full(shape, 0 if name in COUNT_COLUMNS else np.nan)
        return self.record.arrays[path]


def _extract_counts(records: RoundRecords) -> dict[str, np.ndarray]:
    """Return the `COUNT_COLUMNS`, each as `[runs, POINTS_PER_ROUND]`."""
    *count_words, updates, diverged = np.moveaxis(records.counts, -1, 0)
    sampled, live_steps = Count(*count_words[:2]).value, Count(*count_words[2:]).value
    return {"sampled": sampled, "updates": updates, "live_steps": live_steps, "diverged": diverged}


def _take_rows(tree: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda array: array[rows], tree)
