"""`run` and `sweep`."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from jaxpg.algorithms.driver import Algorithm
from jaxpg.analysis.runs import Runs
from jaxpg.core.types import Params
from jaxpg.experiments.checkpoints import save_periodically
from jaxpg.experiments.compilation_groups import CompilationGroup, iterate_groups
from jaxpg.experiments.config import ExperimentConfig, check_results_fit
from jaxpg.experiments.preparation import GroupRequest, PreparedGroup, prepare_group
from jaxpg.experiments.progress import RowCallback, report_progress
from jaxpg.experiments.scheduler import train_groups
from jaxpg.storage import directories, identity, resume
from jaxpg.storage.grid import Cell, label_grid, list_cells
from jaxpg.storage.record import Record
from jaxpg.storage.trees import encode_structure, flatten_by_path

# The target duration of a round. Threads wait for each other at the end of each, so rounds are
# longer if there is no progress bar, callback, log or checkpoint to update.
ROUND_SECONDS = 1.0
QUIET_ROUND_SECONDS = 5.0


def run(
    algo: Algorithm,
    seeds: int | Iterable[int] = 10,
    trajectories: int | None = None,
    evaluations: int = 50,
    eval_trajectories: int = 20,
    out: directories.DirectoryPath | None = None,
    progress: bool = True,
    **options: Any,
) -> Runs:
    """Train one run per seed, on all cores or devices, with periodic evaluations.

    This is `sweep` without a grid.

    Args:
        algo: The algorithm. The run of seed `s` equals `train(algo, jax.random.key(s), ...)`, up
            to rounding.
        seeds: A count `n`, for the seeds `0, …, n − 1`, or a list of distinct seeds.
        trajectories: The budget of each run. It is 2,500 if neither this nor `steps` is given.
        evaluations: The number of evenly spaced evaluations, in addition to one at the start.
        eval_trajectories: The trajectories per evaluation. They do not count towards the budget.
        out: A directory for checkpoints. Repeating the call resumes from it.
        progress: Whether to show a progress bar.
        **options: Any keyword-only argument of `sweep`, such as `steps`.

    Returns:
        The curves, and the final parameters and state of each run.

    Raises:
        ValueError: An argument is out of range, the budget allows no update, or `out` cannot be
            resumed.
    """
    arguments = seeds, trajectories, evaluations, eval_trajectories, out, progress
    return sweep(lambda: algo, {}, *arguments, **options)


def sweep(
    make_algo: Callable[..., Algorithm],
    grid: Mapping[str, Iterable],
    seeds: int | Iterable[int] = 10,
    trajectories: int | None = None,
    evaluations: int = 50,
    eval_trajectories: int = 20,
    out: directories.DirectoryPath | None = None,
    progress: bool = True,
    *,
    steps: int | None = None,
    exact: bool = False,
    eval_mode: bool = False,
    params: Params = None,
    keep_params: Iterable[int] = (),
    callback: RowCallback | None = None,
    tensorboard: directories.DirectoryPath | None = None,
    save_seconds: float = 3.0,
    command: str | None = None,
    trust_probes: bool = False,
) -> Runs:
    """Train `make_algo(**cell)` for every seed and every cell of a grid.

    A cell is one combination of the grid's values. The run of seed `s` equals
    `train(make_algo(**cell), jax.random.key(s), ...)`, up to rounding.

    Args:
        make_algo: Takes the grid's settings as keywords, and returns an `Algorithm`. It may be
            called several times for one cell.
        grid: The values of each setting. Floats are traced, so they share one compilation. Each
            combination of the other values (ints, strings, tuples, objects) compiles separately.
        seeds: A count `n`, for the seeds `0, …, n − 1`, or a list of distinct seeds.
        trajectories: The budget of each run. It is 2,500 if neither this nor `steps` is given.
        evaluations: The number of evenly spaced evaluations, in addition to one at the start.
            With 0, each run has one row, at the end, which has counts but no evaluation.
        eval_trajectories: The trajectories per evaluation. They do not count towards the budget.
        out: A directory for checkpoints. Repeating the call resumes from it. A call with a larger
            budget, more seeds or more values in the grid trains only what is missing.
        progress: Whether to show a progress bar.
        steps: A budget of environment steps for each run, instead of `trajectories`.
        exact: Whether evaluations also record the exact objective `J` and `‖∇J‖²`. This needs an
            environment with an exact model.
        eval_mode: Whether evaluations also record `mode_return`, the mean return of the most
            likely actions.
        params: The initial parameters of every run. By default each seed draws them.
        keep_params: Points of the budget at which to store the parameters, for `runs.at(point)`.
        callback: Called with each new row of the curves, as a dict.
        tensorboard: A directory for a TensorBoard log.
        save_seconds: The interval between checkpoints, in seconds.
        command: The command line that made this call, to store with the runs.
        trust_probes: Whether to resume if the hashes differ after an upgrade of JAX or another
            library, provided that the probes agree. docs/format.md defines both.

    Returns:
        The curves, and the final parameters and state of each run.

    Raises:
        TypeError: An argument has the wrong type, or both `trajectories` and `steps` are given.
        ValueError: An argument is out of range, or the budget allows no update. Or `out` is
            locked, or holds other files or another experiment, and is then left unchanged.
    """
    if isinstance(make_algo, Algorithm):
        raise TypeError(
            "make_algo must be a function from the grid's settings to an algorithm, "
            f"not {make_algo!r}"
        )
    if not (callback is None or callable(callback)):
        raise TypeError(f"callback must be a function of one row, not {callback!r}")
    directory = None if out is None else directories.resolve_directory(out)
    log_directory = None if tensorboard is None else directories.resolve_directory(tensorboard)
    config = ExperimentConfig.from_arguments(
        grid=grid,
        seeds=seeds,
        trajectories=trajectories,
        steps=steps,
        evaluations=evaluations,
        eval_trajectories=eval_trajectories,
        exact=exact,
        eval_mode=eval_mode,
        params=params,
        keep_params=keep_params,
    )

    def describe_cell(cell_index: int) -> dict[str, Any]:
        return identity.describe_algorithm(make_algo(**list_cells(config.grid)[cell_index]))

    with ExitStack() as stack:
        # An existing directory is locked at once. A new one is created only after all checks, so
        # that an invalid call leaves nothing behind.
        is_locked, finished_cells = False, []
        if directory is not None and (directory / directories.MARKER_FILE).exists():
            stack.enter_context(directories.lock_directory(directory))
            is_locked = True
            finished_cells = resume.list_finished_cells(
                directory, config.seeds, config.budget.amount
            )

        pending = _prepare_groups(make_algo, config, finished_cells, directory is not None)
        code = [prepared.code for _, prepared in pending]
        record = _create_record(config, pending, command)

        save_if_due = None
        if directory is not None:
            if not is_locked:
                stack.enter_context(directories.lock_directory(directory))
            if directories.list_checkpoints(directory):
                resume.restore_runs(directory, record, describe_cell, trust_probes)
            save_if_due = stack.enter_context(save_periodically(directory, record, save_seconds))
        report = stack.enter_context(report_progress(record, progress, log_directory, callback))

        has_listener = progress or directory or log_directory or callback
        round_seconds = ROUND_SECONDS if has_listener else QUIET_ROUND_SECONDS
        for group_index in train_groups(record, pending, config, round_seconds):
            report(group_index)
            if save_if_due is not None:
                save_if_due()

    _check_any_update(record)
    runs = Runs(record, code, config.grid)
    if directory is not None:
        from jaxpg.analysis.tables import format_csv  # It imports pandas, which is slow.

        directories.write_atomic(directory / "curves.csv", format_csv(runs.curves))
    return runs


def _prepare_groups(
    make_algo: Callable[..., Algorithm],
    config: ExperimentConfig,
    finished_cells: list[Cell],
    needs_probes: bool,
) -> deque[tuple[CompilationGroup, PreparedGroup]]:
    """Check and trace each compilation group. One with only `finished_cells` gets no programs."""
    cell_labels = list_cells(label_grid(config.grid))
    groups: deque[tuple[CompilationGroup, PreparedGroup]] = deque()
    result_bytes = 0
    for group in iterate_groups(make_algo, config.grid):
        config.check_can_run(group.example)
        result_bytes += len(group.cell_indices) * config.estimate_cell_bytes(group.example)
        check_results_fit(result_bytes)
        needs_training = any(cell_labels[i] not in finished_cells for i in group.cell_indices)
        request = GroupRequest(
            len(config.seeds), config.evaluation, config.params, needs_probes, needs_training
        )
        groups.append((group, prepare_group(group, request)))
    return groups


def _create_record(
    config: ExperimentConfig,
    groups: Sequence[tuple[CompilationGroup, PreparedGroup]],
    command: str | None,
) -> Record:
    """Return the record of an experiment in which no run has started."""
    group_meta = [
        {
            "cells": group.cell_indices,
            "settings": prepared.settings,
            "hashes": prepared.hashes,
            "params_structure": encode_structure(prepared.code.state_shapes.params),
            "state_paths": list(flatten_by_path(prepared.code.state_shapes)),
        }
        for group, prepared in groups
    ]
    record = Record(
        {
            "kind": "runs",
            "seeds": config.seeds,
            "grid": label_grid(config.grid),
            "unit": config.budget.unit,
            "evaluation_points": config.list_evaluation_points(),
            "settings": config.settings,
            "commands": [] if command is None else [command],
            "machines": [identity.describe_machine()],
            "trace_versions": identity.get_trace_versions(),
            "compilation_groups": group_meta,
        }
    )
    for group_index, (_, prepared) in enumerate(groups):
        record.set_arrays(f"{group_index}/probe/", prepared.probes)
    record.reset_progress()
    return record


def _check_any_update(record: Record) -> None:
    """Raise if no run made an update. The steps of an episode are not known before training."""
    states = map(record.get_state, range(len(record.groups)))
    if not any(state[".updates"].any() for state in states):
        raise ValueError(
            f"{record.unit}={record.budget} allowed no update: raise it or lower batch_size"
        )
