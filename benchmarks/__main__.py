"""`python -m benchmarks`: jaxpg against plain JAX and gymnax, on a CPU."""

import sys
from pathlib import Path
from typing import Literal

import tyro

from benchmarks import microbenchmarks, training, workloads
from benchmarks.timing import write_report

Section = Literal["training", "scaling", "rollouts", "methods", "interfaces", "checkpoints"]


def main(
    sections: tuple[Section, ...] = Section.__args__,
    names: tuple[str, ...] = tuple(workloads.WORKLOADS),
    rounds: int = 5,
    one_core: tuple[str, ...] = tuple(workloads.WORKLOADS) if sys.platform == "linux" else (),
    out: Path = Path("runs/benchmark"),
) -> None:
    """Run the benchmark. Nothing else should be running on the machine.

    Args:
        sections: What to measure.
        names: The workloads of the training section.
        rounds: Timed calls of each job, whose median is reported.
        one_core: The workloads to repeat on one core.
        out: Where to write the tables, as .md and .json.
    """
    tables = {}
    for section in sections:
        if section == "training":
            tables[section] = [
                training.measure_workload(name, rounds, name in one_core) for name in names
            ]
        else:
            tables[section] = microbenchmarks.SECTIONS[section](rounds)
        write_report(out, tables)


tyro.cli(main)
