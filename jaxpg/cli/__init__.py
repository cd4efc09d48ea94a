"""The `jaxpg` command line. `entry` dispatches to one module for each command."""

from jaxpg.cli.entry import main

__all__ = ["main"]
