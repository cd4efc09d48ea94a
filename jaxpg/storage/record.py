"""The contents of one checkpoint: JSON metadata and named arrays. See docs/format.md."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

# The columns of `Runs.curves`.
COUNT_COLUMNS = ("sampled", "updates", "live_steps", "diverged")
MEASURED_COLUMNS = ("return", "discounted_return", "train_return", "wall_time")
EXACT_COLUMNS = ("objective", "squared_gradient_norm")
RESERVED_COLUMNS = (
    "seed",
    "trajectories",
    *MEASURED_COLUMNS,
    *COUNT_COLUMNS,
    *EXACT_COLUMNS,
    "mode_return",
    "diverged_at",
    "area",
)
NOT_STARTED = -1  # The completed budget of a run that has no state yet.


@dataclass
class Record:
    """An experiment's runs so far, or a saved agent. The properties are those of runs.

    Attributes:
        meta: The contents of `meta.json`.
        arrays: The contents of `arrays.npz`. Those of runs are named
            `{group_index}/{section}/{name}`, and have one row for each run of the compilation
            group: cells × seeds, with seeds varying fastest.
    """

    meta: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def has_runs(self) -> bool:
        """Whether the record holds runs, as opposed to a saved agent."""
        return self.meta.get("kind") == "runs"

    @property
    def seeds(self) -> list[int]:
        """The seeds, in the order of the rows."""
        return self.meta["seeds"]

    @property
    def grid(self) -> dict[str, list]:
        """The labels of each swept setting's values. JSON turns tuples into lists."""
        return self.meta["grid"]

    @property
    def unit(self) -> str:
        """The unit of the budget: "trajectories" or "steps"."""
        return self.meta["unit"]

    @property
    def evaluation_points(self) -> list[int]:
        """The ascending counts, in `unit`, at which the curves have a value."""
        return self.meta["evaluation_points"]

    @property
    def budget(self) -> int:
        """The budget of each run, in `unit`."""
        return self.evaluation_points[-1]

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `sweep` that a resume must repeat, such as `evaluations`."""
        return self.meta["settings"]

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The metadata of each compilation group, whose keys docs/format.md lists."""
        return self.meta["compilation_groups"]

    @property
    def trace_versions(self) -> dict[str, str]:
        """The versions of the libraries that traced the hashes. Format 1 has none."""
        return self.meta.get("trace_versions", {})

    @property
    def migration_hint(self) -> str:
        """A sentence from a migration, to append to the message of a mismatch, or ""."""
        return self.meta.get("migration_hint", "")

    def get_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays whose names start with `prefix`, keyed by the remainder of the name."""
        return {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }

    def set_arrays(self, prefix: str, arrays: dict[str, np.ndarray]) -> None:
        """Replace all arrays whose names start with `prefix` by `arrays`."""
        for name in self.get_arrays(prefix):
            del self.arrays[prefix + name]
        self.arrays.update({prefix + name: array for name, array in arrays.items()})

    def get_completed(self, group_index: int) -> np.ndarray:
        """Return the budget that each run has completed, or `NOT_STARTED`, as `[runs]`."""
        return self.arrays[f"{group_index}/progress/completed"]

    def get_seconds(self, group_index: int) -> np.ndarray:
        """Return each run's wall time so far, in seconds, as `[runs]`."""
        return self.arrays[f"{group_index}/progress/seconds"]

    def get_curves(self, group_index: int) -> dict[str, np.ndarray]:
        """Return each column as `[runs, evaluation points]`, valid up to `get_completed`."""
        return self.get_arrays(f"{group_index}/curve/")

    def get_state(self, group_index: int) -> dict[str, np.ndarray]:
        """Return the leaves of the runs' `State` by path, each as `[runs, ...]`."""
        return self.get_arrays(f"{group_index}/state/")

    def get_params(self, group_index: int, point: int | None = None) -> dict[str, np.ndarray]:
        """Return the parameters' leaves by path, each as `[runs, ...]`.

        They are the latest ones, or the snapshot at `point`, which must be in `keep_params`.
        """
        section = "state" if point is None else f"snapshot/{point}"
        return self.get_arrays(f"{group_index}/{section}/.params")

    def get_probes(self, group_index: int) -> dict[str, np.ndarray]:
        """Return each probe's outputs, as `[cells, rows, values]`."""
        return self.get_arrays(f"{group_index}/probe/")

    def set_rows(
        self, group_index: int, prefix: str, rows: np.ndarray, arrays: dict[str, np.ndarray]
    ) -> None:
        """Write `arrays` into `rows` of the arrays named `{group_index}/{prefix}{name}`.

        An array that does not exist yet is created, with NaN or 0 in its other rows.
        """
        run_count = len(self.get_completed(group_index))
        for name, array in arrays.items():
            path = f"{group_index}/{prefix}{name}"
            if path not in self.arrays:
                shape = run_count, *array.shape[1:]
                self.arrays[path] = np.full(shape, _get_fill_value(array), array.dtype)
            self.arrays[path][rows] = array

    def reset_progress(self) -> None:
        """Set every run to `NOT_STARTED`."""
        for group_index, group in enumerate(self.groups):
            run_count = len(group["cells"]) * len(self.seeds)
            completed = np.full(run_count, NOT_STARTED, np.int64)
            progress = {"completed": completed, "seconds": np.zeros(run_count)}
            self.set_arrays(f"{group_index}/progress/", progress)

    def pad_curves(self, point_count: int) -> None:
        """Extend every curve to `point_count` evaluation points, with NaN or 0."""
        for path, curve in self.arrays.items():
            if path.split("/")[1:2] == ["curve"]:
                padding = (0, 0), (0, point_count - curve.shape[1])
                self.arrays[path] = np.pad(curve, padding, constant_values=_get_fill_value(curve))


def _get_fill_value(array: np.ndarray) -> float:
    return np.nan if array.dtype.kind == "f" else 0
