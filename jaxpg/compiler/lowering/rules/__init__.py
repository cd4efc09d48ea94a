"""One rule for each primitive. Importing this package fills `interpreter.RULES`."""

from jaxpg.compiler.lowering.rules import (
    control,
    elementwise,
    indexing,
    movement,
    random,
    reduction,
    routines,
)

__all__ = ["control", "elementwise", "indexing", "movement", "random", "reduction", "routines"]
