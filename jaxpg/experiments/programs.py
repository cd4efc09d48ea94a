"""The three compiled programs of a compilation group: start, train for a round, and evaluate."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpg.algorithms.counts import Count
from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.state import Info, State
from jaxpg.algorithms.training import train_to_points
from jaxpg.core import prng
from jaxpg.core.types import Array, Params, PyTree
from jaxpg.execution import control_flow
from jaxpg.experiments.packed_tree import PackedTree
from jaxpg.experiments.trace_cache import embed_constants
from jaxpg.experiments.workers import Workers

# It is fixed, so that the training program does not depend on the number of evaluations.
POINTS_PER_ROUND = 16

type Build = Callable[..., Algorithm]  # takes the entries of `Floats` as keywords
type Floats = dict[str, Array]
type Measurements = tuple[dict[str, Array], dict[str, Array]]  # jaxpg's, and the environment's


class EvaluationConfig(NamedTuple):
    """What an evaluation measures."""

    trajectory_count: int
    exact: bool  # whether it includes the exact J and ‖∇J‖²
    mode: bool  # whether it includes the return of the most likely actions


class RoundRecords(NamedTuple):
    """What a round records at each of its points. Every field is `[POINTS_PER_ROUND, ...]`."""

    counts: Any  # the words of `sampled` and of `live_steps`, then `updates` and `diverged`
    scalars: dict[str, Array]  # of the last update, with its "train_return"
    has_update: Array  # whether the round had made an update by then; if not, ignore `scalars`


class Program:
    """A function of `workers.runs_per_call` runs, with separate tracing and compilation."""

    def __init__(
        self, function: Callable, workers: Workers, args: tuple, donate: tuple[int, ...] = ()
    ) -> None:
        """Trace `function` of one run's arguments on `args`, for which it has nothing to do."""
        self._workers, self._lock = workers, threading.Lock()
        self._warm_up_args = args
        self._stage: Any = workers.map_runs(function)
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self._stage = workers.trace(function, args, donate)

    def lower(self) -> None:
        """Copy the constants into the program. Until then they alias the caller's NumPy arrays."""
        if isinstance(self._stage, jax.stages.Traced):
            with embed_constants():
                self._stage = self._stage.lower()

    def warm_up(self) -> None:
        """Compile the program and make its first call, so that no timing includes either."""
        with self._lock:  # Compilation groups with equal templates share a program.
            if isinstance(self._stage, jax.stages.Lowered):
                self._stage = self._stage.compile()
                args, self._warm_up_args = self._warm_up_args, ()
                self(*args)

    def __call__(self, *args: Any) -> PyTree:
        """Run the program, after `warm_up`."""
        return self._stage(*self._workers.shard(args))


class Stages(NamedTuple):
    """The programs that one call of `sweep` uses for a compilation group."""

    start: Program  # (floats, seed, params)
    train: Program  # (floats, packed_state, is_step_budget, points)
    evaluate: Program | None  # (floats, seed, params, points, is_requested)


class ProgramCache:
    """The programs of one algorithm, or of all algorithms with equal templates, on `workers`."""

    def __init__(self, state_shapes: State, workers: Workers) -> None:
        self.state_shapes, self.workers = state_shapes, workers
        # The latest measured time of one call for one unit of budget, by the unit's name.
        self.seconds_per_unit: dict[str, float] = {}
        self._programs: dict[Hashable, Program] = {}

    def trace_stages(
        self,
        get_build: Callable[[], Build],
        floats: dict[str, np.ndarray],
        params: Params,
        evaluation: EvaluationConfig | None,
        trace_context: Callable[[], AbstractContextManager],
    ) -> Stages:
        """Return the programs, and trace those that are not cached.

        Args:
            get_build: Returns the function from `floats` to the algorithm, if one is needed.
            floats: Its arguments, with a row for each cell.
            params: The given initial parameters, or None.
            evaluation: What to evaluate, or None for nothing.
            trace_context: Returns a context manager, within which one program is traced.
        """
        run_count = self.workers.runs_per_call
        floats = {name: np.repeat(rows[:1], run_count, 0) for name, rows in floats.items()}
        seeds = np.zeros(run_count, np.uint32)
        points = Count.from_int(np.zeros((run_count, POINTS_PER_ROUND), int))

        def get_program(
            key: Hashable, function: Callable, create_args: Callable, donate: tuple[int, ...] = ()
        ) -> Program:
            if key not in self._programs:
                function = partial(function, get_build())
                with trace_context():
                    self._programs[key] = Program(function, self.workers, create_args(), donate)
            return self._programs[key]

        def create_start_args() -> tuple:
            return floats, seeds, jax.tree.map(lambda x: np.stack([x] * run_count), params)

        def create_train_args() -> tuple:
            packed_state = PackedTree.from_tree(self._create_zero_state(run_count), (run_count,))
            return floats, packed_state, np.zeros(run_count, bool), points

        def create_evaluate_args() -> tuple:
            snapshots = self._create_zero_state(run_count, POINTS_PER_ROUND).params
            return floats, seeds, snapshots, points, np.zeros(points.low.shape, bool)

        leaves, tree = jax.tree.flatten(params)
        start_key = "start", tree, *(np.asarray(leaf).dtype for leaf in leaves)
        start = get_program(start_key, _start, create_start_args)
        train = partial(_train, self.state_shapes)
        return Stages(
            start,
            get_program("train", train, create_train_args, donate=(1,)),
            evaluation
            and get_program(evaluation, partial(_evaluate, evaluation), create_evaluate_args),
        )

    def _create_zero_state(self, *leading_shape: int) -> State:
        shapes = jax.eval_shape(prng.unwrap_keys, self.state_shapes)
        return jax.tree.map(lambda x: np.zeros(leading_shape + x.shape, x.dtype), shapes)


def _start(build: Build, floats: Floats, seed: Array, params: Params) -> PackedTree:
    """Return the initial state of the run with `seed`. `params` may be None."""
    algo = build(**floats)
    state = algo.init(jax.random.key(seed), params)
    return algo.problem.backend.run_fused(lambda: PackedTree.from_tree(prng.unwrap_keys(state)))


def _train(
    state_shapes: State,
    build: Build,
    floats: Floats,
    packed_state: PackedTree,
    is_step_budget: Array,
    points: Count,
) -> tuple[PackedTree, Params, PackedTree]:
    """Train up to the last of `points`. Return the state, and each point's params and records."""
    algo = build(**floats)
    run_fused = algo.problem.backend.run_fused
    initial_state = prng.wrap_keys(run_fused(packed_state.unpack), state_shapes)

    def take_snapshot(state: State) -> tuple[Params, Array]:
        counts = *state.sampled, *state.live_steps, state.updates, state.diverged
        return state.params, jnp.stack([count.astype(jnp.uint32) for count in counts])

    def make_record(state: State, info: Info) -> tuple:
        if "train_return" in info.scalars:
            raise ValueError(
                "'train_return' names another column of the results: rename the scalar"
            )
        scalars = {"train_return": info.mean_return, **info.scalars}
        return take_snapshot(state), {name: jnp.asarray(x, float) for name, x in scalars.items()}

    final_state, records, record_indices = train_to_points(
        algo, initial_state, is_step_budget, points, make_record
    )

    def select_record(index: Array) -> tuple[Params, RoundRecords]:
        snapshot, scalars = jax.tree.map(lambda x: x[index], records)
        params, counts = control_flow.select_tree(index < 0, take_snapshot(initial_state), snapshot)
        return params, RoundRecords(counts, scalars, index >= 0)

    params, round_records = jax.vmap(select_record)(record_indices)
    packed_state, packed_records = run_fused(
        lambda: tuple(map(PackedTree.from_tree, (prng.unwrap_keys(final_state), round_records)))
    )
    return packed_state, params, packed_records


def _evaluate(
    config: EvaluationConfig,
    build: Build,
    floats: Floats,
    seed: Array,
    params: Params,
    points: Count,
    is_requested: Array,
) -> Measurements:
    """Evaluate `params` at `points` where `is_requested`. All are `[POINTS_PER_ROUND, ...]`."""
    problem = build(**floats).problem

    def measure(params: Params, point: Count) -> Measurements:
        # These keys are disjoint from those of training, and the same for all methods.
        key = prng.derive_keys(jax.random.key(seed), point.low, prng.AUXILIARY_COUNTER - point.high)
        episodes, info_sums = problem.measure(key, params, config.trajectory_count)
        columns = {"return": episodes.returns, "discounted_return": episodes.discounted_returns}
        if config.mode:
            greedy_episodes = problem.evaluate(key, params, config.trajectory_count, mode=True)
            columns["mode_return"] = greedy_episodes.returns
        if config.exact:
            columns["objective"], gradient = jax.value_and_grad(problem.objective)(params)
            columns["squared_gradient_norm"] = optax.tree.norm(gradient, squared=True)
        return jax.tree.map(jnp.mean, (columns, info_sums))

    def measure_if_requested(params: Params, point: Count, is_requested: Array) -> Measurements:
        compute = partial(control_flow.run_if_any, is_requested, partial(measure, params, point))
        return problem.backend.run_program(compute)

    return jax.vmap(measure_if_requested)(params, points, is_requested)
