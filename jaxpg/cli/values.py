"""Parsers for the values of command-line options: literals, seeds, layer sizes and functions."""

import ast
import math
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from datetime import date, datetime, time
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

PATH_PARAMETER = "xml_file"  # Its value is a path, and is never parsed as a literal.
STRING_PARAMETERS = (PATH_PARAMETER, "main_body")  # of the built-in environments
MAX_SEED_COUNT = 10**7
# Literals extend Python's by these names, in any case, and by calls such as `date("2024-01-31")`.
CONSTANTS = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}
DATE_TYPES: dict[str, Any] = {"date": date, "datetime": datetime, "time": time}


def parse_literal(text: str) -> Any:
    """Return the value of the literal `text`, or `text` itself if it is not a literal."""
    try:
        return _evaluate_node(ast.parse(text.strip(), mode="eval").body)
    except (ValueError, SyntaxError, TypeError):
        return text


def _evaluate_node(node: ast.expr | None) -> Any:
    """Return `ast.literal_eval(node)`, extended by `CONSTANTS` and `DATE_TYPES`."""
    match node:
        case ast.Name(name) if name.lower() in CONSTANTS:
            return CONSTANTS[name.lower()]
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate_node(operand)
        case ast.Call(ast.Name(name), [ast.Constant(str(text))]) if name in DATE_TYPES:
            return DATE_TYPES[name].fromisoformat(text)
        case ast.Dict(keys, values):
            return dict(zip(map(_evaluate_node, keys), map(_evaluate_node, values), strict=True))
        case ast.List(elements):
            return list(map(_evaluate_node, elements))
        case ast.Tuple(elements):
            return tuple(map(_evaluate_node, elements))
    return ast.literal_eval(node)  # type: ignore[arg-type]


def format_literal(value: Any) -> str:
    """Return the text that `parse_literal` converts back to the TOML `value`, with its type."""
    match value:
        case date() | time():
            return f"{type(value).__name__}({value.isoformat()!r})"
        case dict():
            items = (f"{key!r}: {format_literal(item)}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"
        case list():
            return f"[{', '.join(map(format_literal, value))}]"
        case tuple():
            trailing_comma = "," if len(value) == 1 else ""
            return f"({', '.join(map(format_literal, value))}{trailing_comma})"
    return repr(value)


def parse_assignments(
    assignments: Sequence[str], allow_strings: bool = False, option: str = "--env-param"
) -> dict[str, list]:
    """Return the list of values that `assignments` give each name.

    Args:
        assignments: Strings of the form `NAME=VALUE`.
        allow_strings: Whether names other than `STRING_PARAMETERS` may have string values.
        option: The command-line option, for the error message.
    """
    values_by_name: dict[str, list] = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        name = name.strip()
        value = text if name == PATH_PARAMETER else parse_literal(text)
        is_allowed = allow_strings or name in STRING_PARAMETERS or not isinstance(value, str)
        if not (separator and is_allowed):
            form = "NAME=VALUE" if allow_strings else "NAME=NUMBER"
            raise ValueError(f"{option} takes {form}, such as gravity=5.0, not {assignment!r}")
        values_by_name.setdefault(name, []).append(value)
    return values_by_name


def parse_seeds(args: Sequence[str]) -> int | list[int]:
    """Return a single integer in `args` as a count, and several integers or a range as a list."""
    tokens = " ".join(args).replace(",", " ").split()
    if len(tokens) == 1 and re.fullmatch(r"[0-9]+", tokens[0]):
        return int(tokens[0])
    ranges = list(map(_parse_seed_range, tokens))
    if not (ranges and all(ranges)):
        raise ValueError(
            "--seeds takes a count (10), an ascending range (10-19) or a list (3 4 5), "
            f"not {tokens}"
        )
    seed_count = sum(seeds.stop - seeds.start for seeds in ranges)
    if seed_count > MAX_SEED_COUNT:
        raise ValueError(f"--seeds may name at most {MAX_SEED_COUNT:,} seeds, not {seed_count:,}")
    return [seed for seeds in ranges for seed in seeds]


def _parse_seed_range(token: str) -> range:
    """Return the seeds of `FIRST-LAST` or `SEED`. The range is empty if `token` is invalid."""
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", token)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def parse_hidden_sizes(args: Sequence[str]) -> list[tuple[int, ...]]:
    """Return the layer sizes of each network. `args` is one network, unless it has a comma."""
    is_sweep = any("," in arg for arg in args)
    networks = [arg.replace(",", " ").split() for arg in args] if is_sweep else [list(args)]
    if not all(size.lstrip("-").isdecimal() for sizes in networks for size in sizes):
        raise ValueError(
            f"--hidden takes sizes (64 64), or several networks (32, 64,64), not {args}"
        )
    return [tuple(map(int, sizes)) for sizes in networks]


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `module:function`, unlike a built-in name."""
    return ":" in name


@cache
def import_function(import_path: str) -> Callable:
    """Return the function at `module:function` or `file.py:function`.

    The module is an installed package, or is in the working directory.
    """
    module, _, name = import_path.rpartition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    namespace = runpy.run_path(module) if module.endswith(".py") else vars(import_module(module))
    if not callable(namespace.get(name)):
        raise ValueError(f"{module} has no function {name!r}")
    return namespace[name]
