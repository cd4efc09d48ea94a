"""Expanding `--config FILE` to the command-line arguments that the TOML file represents."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from jaxpg.cli.values import PATH_PARAMETER, format_literal
from jaxpg.core import validation


def expand_config(args: Sequence[str], option_types: Mapping[str, Any]) -> list[str]:
    """Return `args` with `--config FILE` replaced by the file's options that `args` do not set.

    The new arguments parse back to the file's values and types, so a stored command does not
    depend on the file.

    Args:
        args: The arguments after `jaxpg train`.
        option_types: The type annotation of each option, by its name in Python.
    """
    args = [token for arg in args for token in (arg.split("=", 1) if "--config=" in arg else [arg])]
    if "--config" not in args[:-1]:
        return args
    path = args.pop(args.index("--config") + 1)
    args.remove("--config")

    explicit_options = {_parse_option_name(arg) for arg in args if arg.startswith("--")}
    has_explicit_env = bool(args) and not args[0].startswith("--")
    positional_args: list[str] = []
    option_args: list[str] = []
    for key, value in _read_toml(path).items():
        name = validation.validate_choice(f"option in {path}:", key, option_types)
        label, flag = f"{key} in {path}", name.replace("_", "-")
        if name == "env_param":
            option_args += _format_env_parameters(label, value, _list_assigned_names(args))
        elif name == "env":
            if not has_explicit_env:
                positional_args = _format_values(label, name, value, option_types[name])
        elif name in explicit_options:
            continue
        elif option_types[name] is bool:
            _check_type(label, value, bool, "true or false")
            option_args.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            option_args += [f"--{flag}", *_format_values(label, name, value, option_types[name])]
    return [*positional_args, *args, *option_args]


def _read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8: {error}") from error


def _format_env_parameters(label: str, table: Any, overridden_names: set[str]) -> list[str]:
    """Return an `--env-param` argument for each value in `table`, where a list is a sweep."""
    _check_type(label, table, dict, "a table, such as { gravity = 5.0 }")
    args = []
    for name, values in table.items():
        if "=" in name or name != name.strip():
            raise ValueError(f"{label} has the key {name!r}: remove its '=' and outer spaces")
        if values == []:
            raise ValueError(f"{label} sweeps {name} over no values: an empty list is [[]]")
        if name in overridden_names:
            continue
        for value in _ensure_list(values):
            value = tuple(value) if isinstance(value, list) else value
            text = value if name == PATH_PARAMETER else format_literal(value)
            args.append(f"--env-param={name}={text}")
    return args


def _format_values(label: str, name: str, value: Any, annotation: Any) -> list[str]:
    """Return the arguments of the option `name`, or raise if `value` does not fit `annotation`."""
    if name == "seeds" and isinstance(value, list):
        # Each seed is written as a range, so that a list of one seed is not parsed as a count.
        return [
            seed if isinstance(seed, str) else "{0}-{0}".format(_validate_integer(label, seed))
            for seed in value
        ]
    types = (annotation, *get_args(annotation))
    accepts_list = any(get_origin(member) is tuple for member in types)
    elements = _ensure_list(value) if accepts_list else [value]
    return [_format_element(label, name, element, types) for element in elements]


def _format_element(label: str, name: str, value: Any, types: tuple) -> str:
    """Return one argument of the option `name`, whose annotation contains `types`."""
    if name == "hidden" and isinstance(value, list):
        return ",".join(str(_validate_integer(label, size)) for size in value) + ","
    if int in types or (name in ("hidden", "seeds") and not isinstance(value, str)):
        return str(_validate_integer(label, value))
    if float in types:
        _check_type(label, value, int | float, "a number")
    elif name == "baseline":
        _check_type(label, value, int | float | str, "a number or a string")
    else:
        _check_type(label, value, str, "a string")
    # The parser reads `None` as no path, and an argument with a leading `-` as an option.
    is_ambiguous_path = Path in types and (value == "None" or value.startswith("-"))
    return f"./{value}" if is_ambiguous_path else str(value)


def _validate_integer(label: str, value: Any) -> int:
    """Return `value` as an int. TOML parses an integer with an exponent as a float."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    _check_type(label, value, int, "an integer")
    return value


def _check_type(label: str, value: Any, expected_type: Any, description: str) -> None:
    is_unexpected_bool = isinstance(value, bool) and expected_type is not bool
    if is_unexpected_bool or not isinstance(value, expected_type):
        raise ValueError(f"{label} must be {description}, not {value!r}")


def _ensure_list(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def _parse_option_name(arg: str) -> str:
    """Return the Python name of the option in `--some-name`, `--some-name=1` or `--no-name`."""
    return arg.removeprefix("--").partition("=")[0].replace("-", "_").removeprefix("no_")


def _list_assigned_names(args: list[str]) -> set[str]:
    """Return the names in the `args` of the form `NAME=VALUE` or `--env-param=NAME=VALUE`."""
    return {arg.removeprefix("--env-param=").partition("=")[0] for arg in args if "=" in arg}
