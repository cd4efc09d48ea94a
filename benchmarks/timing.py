"""Interleaved timing, and reports with the hardware that they were measured on."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import pandas as pd

from jaxpg.analysis.tables import Table
from jaxpg.core.resources import count_cores
from jaxpg.storage.identity import describe_machine

Row = dict[str, Any]


def measure_seconds(job: Callable) -> float:
    """Return the wall time of `job()`, blocking until its results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def measure_interleaved(
    jobs: dict[str, Callable], repeat_count: int, is_warm: bool = False
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each job's first time and its median time, in seconds.

    The jobs alternate for `repeat_count` further calls, so noise affects all alike. If they have
    been called before, `is_warm` skips the first calls.
    """

    def measure_all() -> dict[str, float]:
        return {name: measure_seconds(job) for name, job in jobs.items()}

    first_seconds = {} if is_warm else measure_all()
    repeats = [measure_all() for _ in range(repeat_count)]
    medians = {name: statistics.median(seconds[name] for seconds in repeats) for name in jobs}
    return first_seconds, medians


def describe_hardware() -> Row:
    """Return the library versions, the devices, the processor's name and the core count."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), None)
    return describe_machine() | {"cpu": name, "cores": count_cores()}


def write_report(out: Path, sections: dict[str, list[Row]], hardware: Row | None = None) -> None:
    """Print the last of `sections`, and write all of them to `out`.md and `out`.json."""
    tables = {name: Table.from_frame(pd.DataFrame(rows)) for name, rows in sections.items()}
    last_name, hardware = list(tables)[-1], hardware or describe_hardware()
    print(f"\n{last_name}\n{tables[last_name]}", flush=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    text = "\n".join(f"## {name}\n\n{table.to_markdown()}" for name, table in tables.items())
    Path(f"{out}.md").write_text(f"{text}\n{hardware}\n", encoding="utf-8")
    Path(f"{out}.json").write_text(json.dumps({"machine": hardware, **sections}, indent=1))
