"""Reporting during training: a progress bar, and each new row of the curves."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpg.analysis.runs import Runs
from jaxpg.storage.record import Record

Row = dict[str, Any]  # One row of `Runs.curves`.
RowCallback = Callable[[Row], Any]
RoundListener = Callable[[int], None]  # Takes the index of the group that finished a round.


@contextmanager
def report_progress(
    record: Record, show_bar: bool, log_directory: Path | None, callback: RowCallback | None
) -> Iterator[RoundListener]:
    """Yield a function to call after each round of `record`. Only JAX process 0 reports.

    It updates the progress bar if `show_bar` is set, and passes each new row of the curves to
    `callback` and to a TensorBoard log in `log_directory`.
    """
    listeners: list[RoundListener] = []

    def notify_listeners(group_index: int) -> None:
        for listener in listeners:
            listener(group_index)

    with ExitStack() as stack:
        if jax.process_index() == 0:
            callbacks = [] if callback is None else [callback]
            if log_directory is not None:
                callbacks.append(stack.enter_context(_open_tensorboard_log(log_directory, record)))
            if callbacks:
                listeners.append(_create_row_emitter(record, callbacks))
            if show_bar:
                listeners.append(stack.enter_context(_open_progress_bar(record)))
        yield notify_listeners


def _create_row_emitter(record: Record, callbacks: list[RowCallback]) -> RoundListener:
    """Return a listener that passes each row that is completed from now on to all `callbacks`."""
    cells = Runs(record).split(unstarted=True)
    points = np.array(record.evaluation_points)

    def compute_completed_mask(group_index: int) -> np.ndarray:
        """Return which rows of a group exist, as `[cells, seeds, evaluation points]`."""
        return points <= record.get_completed(group_index).reshape(-1, len(record.seeds), 1)

    is_emitted = [compute_completed_mask(index) for index in range(len(record.groups))]

    def emit_new_rows(group_index: int) -> None:
        is_completed = compute_completed_mask(group_index)
        is_new = is_completed & ~is_emitted[group_index]
        for cell_index, mask in zip(record.groups[group_index]["cells"], is_new, strict=True):
            for row in _list_rows(cells[cell_index], mask):
                for callback in callbacks:
                    callback(dict(row))  # A callback may modify its row.
        is_emitted[group_index] = is_completed

    return emit_new_rows


def _list_rows(cell: Runs, mask: np.ndarray) -> list[Row]:
    """Return the rows of one `cell` that `mask`, `[seeds, evaluation points]`, selects."""
    if not mask.any():
        return []
    columns = {name: column.tolist() for name, column in cell.get_curve_columns(mask).items()}
    rows = zip(*columns.values(), strict=True)
    return [cell.cells[0] | dict(zip(columns, values, strict=True)) for values in rows]


@contextmanager
def _open_tensorboard_log(directory: Path, record: Record) -> Iterator[RowCallback]:
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise ImportError('tensorboard needs an extra: pip install "jaxpg[tensorboard]"') from error

    def log_row(row: Row) -> None:
        run_tag = "/".join(f"{name}_{row.pop(name)}" for name in (*record.grid, "seed"))
        point = row.pop(record.unit)
        for name, value in row.items():
            if np.isfinite(value):
                writer.add_scalar(f"{name}/{run_tag}", value, point)

    with SummaryWriter(str(directory)) as writer:
        yield log_row


@contextmanager
def _open_progress_bar(record: Record) -> Iterator[RoundListener]:
    from tqdm import tqdm

    # Training updates these arrays in place.
    completed_by_group = [record.get_completed(index) for index in range(len(record.groups))]

    def count_completed() -> int:
        # Python ints, since the sum may exceed 64 bits.
        return sum(int(completed.clip(0).sum(dtype=object)) for completed in completed_by_group)

    def update_bar(group_index: int) -> None:
        min_completed = completed_by_group[group_index].min()
        point_index = np.searchsorted(record.evaluation_points, min_completed, "right") - 1
        if point_index >= 0 and record.settings["evaluations"]:
            mean_return = record.get_curves(group_index)["return"][:, point_index].mean()
            bar.set_postfix_str(f"return {mean_return:.4g}", refresh=False)
        bar.update(count_completed() - bar.n)

    with tqdm(
        desc=record.groups[0]["settings"]["algorithm"],
        total=sum(map(len, completed_by_group)) * record.budget,
        initial=count_completed(),
        unit=" steps" if record.unit == "steps" else " traj",
        unit_scale=True,
    ) as bar:
        yield update_bar
