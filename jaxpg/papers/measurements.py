"""An experiment's measurements: the one small DataFrame from which its report is generated."""

import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxpg
from jaxpg.storage import identity

# The measurements behind docs/results.md.
REFERENCE_DIRECTORY = Path(__file__).with_name("reference_results")
# An experiment's jobs by label. Each returns some rows of its measurements.
Jobs = dict[str, Callable[[], pd.DataFrame]]


def extract_returns(runs: jaxpg.Runs, **labels: Any) -> pd.DataFrame:
    """Return the curves of `return` as `read_curves` takes them, after a column for each label."""
    curves = runs.curves[[*runs.cells[0], "seed", runs.unit, "diverged"]]
    # A diverged run keeps its last finite return, as in every statistic.
    returns = [cell.get_cell_curves().get_values("return").ravel() for cell in runs.split()]
    curves = curves.assign(**{"return": np.concatenate(returns)})
    return pd.concat([pd.DataFrame(labels, curves.index), curves], axis=1)


def run_jobs(jobs: Jobs, cache_directory: Path, cache_key: str) -> pd.DataFrame:
    """Return the rows of all `jobs`, and skip those whose rows are in `cache_directory`.

    A cached result is valid for one `cache_key`, and one version of jaxpg and its libraries.
    """
    versions = identity.get_trace_versions()
    frames = []
    for job_number, (label, job) in enumerate(jobs.items(), start=1):
        print(f"[{job_number}/{len(jobs)}] {label}", file=sys.stderr)
        digest = hashlib.sha256(f"{versions} {cache_key} {label}".encode()).hexdigest()
        path = get_measurements_path(cache_directory, digest[:16])
        if not path.exists():
            save_measurements(job(), path)
        frames.append(pd.read_csv(path))
    return pd.concat(frames, ignore_index=True)


def group_rows(measurements: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    """Return the rows for each value of `column`, in the order of first appearance."""
    return {str(value): rows for value, rows in measurements.groupby(column, sort=False)}


def get_measurements_path(directory: Path, name: str) -> Path:
    """Return the path of the measurements called `name` in `directory`."""
    return directory / f"{name}.csv.gz"


def save_measurements(measurements: pd.DataFrame, path: Path) -> None:
    """Write `measurements` atomically, to six digits. Equal values give identical bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    compression: Any = {"method": "gzip", "mtime": 0}
    temporary_path = path.with_suffix(".part")
    measurements.to_csv(temporary_path, index=False, float_format="%.6g", compression=compression)
    temporary_path.replace(path)
