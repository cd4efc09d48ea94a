"""`jaxpg reproduce`."""

from pathlib import Path

from tyro.conf import Positional

from jaxpg.core import validation
from jaxpg.storage.directories import resolve_directory


def reproduce_experiment(
    experiment: Positional[str],
    out: Path = Path("runs"),
    seeds: int | None = None,
    redraw: bool = False,
) -> None:
    """Run one of the experiments in docs/results.md, print its tables and save its figures.

    Args:
        experiment: An experiment from `jaxpg list`, such as cartpole.
        out: The directory for runs, tables and figures. Repeating the command resumes.
        seeds: The number of reported seeds; by default that of docs/results.md.
        redraw: Skip training, and use the measurements in the --out directory. If it has none,
            use the reference results of docs/results.md.
    """
    from jaxpg.papers import catalog  # It imports pandas, SciPy and matplotlib, which is slow.

    name = validation.validate_choice("experiment", experiment, catalog.EXPERIMENTS)
    directory = resolve_directory(out)
    if redraw:
        if seeds is not None:
            raise ValueError(f"--redraw does not train, so remove --seeds {seeds}")
        catalog.redraw_experiment(name, directory)
    else:
        seed_count = None if seeds is None else validation.validate_int("seeds", seeds)
        catalog.run_experiment(name, directory, seed_count)
