"""The entry point: it dispatches to the commands, and reports their errors."""

import dataclasses
import shlex
import sys
from collections.abc import Callable, Sequence

import jax
import platformdirs
import tyro

import jaxpg
from jaxpg.algorithms.default import METHOD_NAMES
from jaxpg.cli.batch_size import choose_batch_option
from jaxpg.cli.config import expand_config
from jaxpg.cli.render import render_episode
from jaxpg.cli.report import print_report
from jaxpg.cli.reproduce import reproduce_experiment
from jaxpg.cli.train import TrainCommand
from jaxpg.cli.transfer import check_transfer

INTERRUPTED_EXIT_CODE = 130


def list_names() -> None:
    """List the environments, methods and experiments."""
    from jaxpg.papers.catalog import EXPERIMENTS

    for title, names in (
        ("Environments", jaxpg.envs.names()),
        ("Methods", METHOD_NAMES),
        ("Experiments", EXPERIMENTS),
    ):
        print(f"{title}:", *names, sep="\n  ")


# Each signature defines a command's options, and its docstring is the help text.
COMMANDS: dict[str, Callable] = {
    "train": TrainCommand,
    "transfer": check_transfer,
    "reproduce": reproduce_experiment,
    "report": print_report,
    "render": render_episode,
    "list": list_names,
}


def main(args: Sequence[str] | None = None) -> None:
    """Run the command in `args`, or in `sys.argv`. A user error prints one line and exits."""
    args = list(sys.argv[1:] if args is None else args)
    if args == ["--version"]:
        print("jaxpg", jaxpg.__version__)
        return
    _enable_compilation_cache()
    try:
        _run_command(args)
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        print("jaxpg:", *str(error).split(), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        print("jaxpg: interrupted; with --out, the same command resumes", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)


def _enable_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxpg"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _run_command(args: list[str]) -> None:
    if args[:1] == ["train"]:
        fields = dataclasses.fields(TrainCommand)
        option_types = {field.name: field.type for field in fields if field.name != "config"}
        args = ["train", *expand_config(args[1:], option_types)]
    description = f"{jaxpg.__doc__} `jaxpg --version` prints the version."
    # This call runs a command that is a function. For `train`, it only parses the options.
    result = tyro.extras.subcommand_cli_from_dict(
        COMMANDS, prog="jaxpg", description=description, args=args
    )
    if isinstance(result, TrainCommand):
        args = [*args, *choose_batch_option(result)]
        tyro.cli(TrainCommand, args=args[1:]).run_sweep(shlex.join(["jaxpg", *args]))
