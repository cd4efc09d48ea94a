"""The batch size that `jaxpg train` gives the default method if `--batch-size` is not set."""

import sys

import jax

import jaxpg
from jaxpg.cli.train import TrainCommand, parse_stored_command
from jaxpg.storage.directories import list_checkpoints, resolve_directory

GPU_BATCH_SIZE = 1024
MIN_GPU_STEPS = 10_000_000


def choose_batch_option(command: TrainCommand) -> list[str]:
    """Return the arguments to append to `command`, `--batch-size N` or none, and print the choice.

    A new experiment with a large budget gets a large batch on a GPU. Its stored command then has
    that option, so a resumed experiment keeps its batch size on any device and with any budget.
    """
    if command.algorithm != ("default",) or command.batch_size:
        return []
    if command.out is not None and list_checkpoints(resolve_directory(command.out)):
        stored_command = parse_stored_command(jaxpg.load(command.out))
        is_large = stored_command is not None and stored_command.batch_size == (GPU_BATCH_SIZE,)
        reason = f"as stored in {command.out}"
    else:
        is_large = jax.default_backend() == "gpu" and (command.steps or 0) >= MIN_GPU_STEPS
        reason = f"for a GPU and at least {MIN_GPU_STEPS:,} steps; on a CPU the default is 16"
    if not is_large:
        return []
    print(f"jaxpg: using --batch-size {GPU_BATCH_SIZE}, {reason}", file=sys.stderr)
    return ["--batch-size", str(GPU_BATCH_SIZE)]
