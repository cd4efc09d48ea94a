"""The validated arguments of `sweep` that define an experiment."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.training import Budget, check_algorithm
from jaxpg.core import validation
from jaxpg.core.resources import check_fits_in_memory, count_bytes
from jaxpg.core.types import Params
from jaxpg.experiments.programs import EvaluationConfig
from jaxpg.problem import validate_params
from jaxpg.storage import identity
from jaxpg.storage.grid import validate_grid
from jaxpg.storage.record import RESERVED_COLUMNS

DEFAULT_TRAJECTORIES = 2500

# A rough estimate of the host memory of one run.
MIN_BYTES_PER_RUN = 200  # Its counters and its progress.
BYTES_PER_EVALUATION = 100
PARAMS_COPIES_PER_STATE = 8


@dataclass(frozen=True)
class ExperimentConfig:
    """What a call of `sweep` requests, apart from the algorithm.

    Attributes:
        grid: The values of each swept setting.
        seeds: The seed of each of a cell's runs.
        budget: The budget of each run.
        evaluation: What an evaluation measures, or None if there are no evaluations.
        params: The initial parameters of every run, on the host, or None to draw them.
        settings: The arguments that a resume must repeat, as JSON.
    """

    grid: dict[str, list]
    seeds: list[int]
    budget: Budget
    evaluation: EvaluationConfig | None
    params: Params
    settings: dict[str, Any]

    @classmethod
    def from_arguments(
        cls,
        *,
        grid: Mapping[str, Iterable],
        seeds: int | Iterable[int],
        trajectories: int | None,
        steps: int | None,
        evaluations: int,
        eval_trajectories: int,
        exact: bool,
        eval_mode: bool,
        params: Params,
        keep_params: Iterable[int],
    ) -> "ExperimentConfig":
        """Validate the arguments of `sweep` that have these names."""
        if trajectories is None and steps is None:
            trajectories = DEFAULT_TRAJECTORIES
        budget = Budget.from_arguments(trajectories, steps)
        values = validate_grid(grid, (*RESERVED_COLUMNS, budget.unit))
        evaluations = validation.validate_int("evaluations", evaluations, minimum=0)
        eval_trajectories = validation.validate_int("eval_trajectories", eval_trajectories)
        settings = {
            "evaluations": evaluations,
            "eval_trajectories": eval_trajectories,
            "exact": exact,
            "eval_mode": bool(eval_mode),
            "keep_params": _validate_keep_params(keep_params, budget),
            "params": None if params is None else identity.hash_params(params),
        }
        if eval_mode and not evaluations:
            raise ValueError("eval_mode=True needs evaluations above 0, not evaluations=0")
        evaluation = EvaluationConfig(eval_trajectories, exact, eval_mode) if evaluations else None
        seeds = _validate_seeds(seeds)
        return cls(values, seeds, budget, evaluation, jax.device_get(params), settings)

    def list_evaluation_points(self) -> list[int]:
        """Return the ascending counts at which the curves have a value. The last is the budget."""
        amount, interval_count = self.budget.amount, self._count_intervals()
        points = {amount, *self.settings["keep_params"]}
        points.update(amount * index // interval_count for index in range(interval_count))
        return sorted(points)

    def check_can_run(self, algo: Algorithm) -> None:
        """Raise unless `algo` is an algorithm that supports this configuration."""
        check_algorithm(algo)
        problem = algo.problem
        if self.params is not None:
            validate_params(problem, self.params)
        self.budget.check_first_update_fits(algo)
        if self.settings["exact"] and not (self.evaluation and problem.env.model):
            raise ValueError(
                "exact=True needs evaluations above 0, and an environment with an exact model, "
                "such as LQR-exact or Chain-exact"
            )
        if self.evaluation:
            count = self.evaluation.trajectory_count
            problem.batch_estimator.check_evaluation_fits("eval_trajectories", count)

    def estimate_cell_bytes(self, algo: Algorithm) -> int:
        """Return roughly the host memory that the states and curves of one cell of `algo` need."""
        copy_count = PARAMS_COPIES_PER_STATE + len(self.settings["keep_params"])
        params_bytes = copy_count * count_bytes(algo.problem.shapes.params)
        curve_bytes = BYTES_PER_EVALUATION * self._count_intervals()
        return len(self.seeds) * (params_bytes + curve_bytes + MIN_BYTES_PER_RUN)

    def _count_intervals(self) -> int:
        return min(self.settings["evaluations"], self.budget.amount)


def check_results_fit(byte_count: int) -> None:
    """Raise if results of `byte_count` bytes exceed the host's memory."""
    remedy = "lower seeds or evaluations, or split the grid"
    check_fits_in_memory("the states and curves of all runs", byte_count, remedy, on_host=True)


def _validate_keep_params(points: Any, budget: Budget) -> list[int]:
    if not isinstance(points, Iterable):
        raise TypeError(f"keep_params must be a list of counts of {budget.unit}, not {points!r}")
    name = "each of keep_params"
    return sorted({validation.validate_int(name, point, 0, budget.amount) for point in points})


def _validate_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, jax.Array) and jax.dtypes.issubdtype(seeds.dtype, jax.dtypes.prng_key):
        raise TypeError("seeds must be a count or a list of ints, not a key")
    if isinstance(seeds, Iterable):
        seeds = list(seeds)
    else:
        seeds = range(validation.validate_int("seeds", seeds))
    check_results_fit(len(seeds) * MIN_BYTES_PER_RUN)  # Before a huge range becomes a list.
    seeds = [validation.validate_int("each seed", seed, minimum=0) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must list at least one seed, and none twice, not {seeds}")
    return seeds
