"""The values of a TOML file reach the program unchanged."""

import shlex
import tomllib

import pytest

from jaxpg.cli import values
from jaxpg.cli.train import TrainCommand


@pytest.fixture
def parse_config(run_command, tmp_path, monkeypatch):
    """Return a function that parses TOML text, and checks that the stored command is equivalent."""
    calls = []
    monkeypatch.setattr(TrainCommand, "run_sweep", lambda *args: calls.append(args))

    def parse_text(text):
        (tmp_path / "config.toml").write_text(f'env = "task.py:make"\n{text}', encoding="utf-8")
        run_command("train", "--config", tmp_path / "config.toml")
        options, command_line = calls[-1]
        run_command(*shlex.split(command_line)[1:])
        assert calls[-1][0] == options
        return options

    return parse_text


@pytest.mark.parametrize(
    "value",
    [
        *('"1.10"', '"007"', '"true"', '"None"', '"inf"', '"(1, 2)"', '""', "\" Goal = 'é'\\n\""),
        *("inf", "-inf", "nan", "1e6", "-3", "true"),
        *("2024-01-31", "07:32:00", "1979-05-27T07:32:00Z"),
        '{ Goal = 1.0, Wall = { Cost = -inf, Names = ["A", "1"], Solid = false } }',
    ],
)
def test_env_parameter_keeps_its_value_and_type(parse_config, value):
    options = parse_config(f"[env_param]\nName = {value}")
    expected = tomllib.loads(f"Name = [{value}]")
    assert repr(values.parse_assignments(options.env_param, allow_strings=True)) == repr(expected)


def test_list_is_a_sweep_and_nested_list_is_a_tuple(parse_config):
    options = parse_config(
        'env_param = { limits = [[0.5, inf], ["A"], []], tag = ["1.10", "1.1"] }'
    )
    expected = {"limits": [(0.5, float("inf")), ("A",), ()], "tag": ["1.10", "1.1"]}
    assert values.parse_assignments(options.env_param, allow_strings=True) == expected


def test_integers_accept_exponents_and_ambiguous_paths_are_escaped(parse_config):
    options = parse_config(
        "steps = 1e6\nkeep_params = [0, 5e5]\nseeds = 1e1\nhidden = [[6.4e1], [8, 8]]\n"
        'out = "None"\ntensorboard = "-1.10"\nbaseline = [-1e-7, "mean"]\nprogress = false'
    )
    assert (options.steps, options.keep_params) == (10**6, (0, 500_000))
    assert values.parse_seeds(options.seeds) == 10
    assert values.parse_hidden_sizes(options.hidden) == [(64,), (8, 8)]
    assert (str(options.out), str(options.tensorboard)) == ("None", "-1.10")
    assert options.progress is False
    assert list(map(values.parse_literal, options.baseline)) == [-1e-7, "mean"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps = 1.5", "must be an integer, not 1.5"),
        ("steps = inf", "must be an integer, not inf"),
        ("steps = true", "must be an integer, not True"),
        ('progress = "false"', "must be true or false"),
        ('out = ["a", "b"]', "must be a string"),
        ("out = 1.10", "must be a string"),
        ("env_param = { walls = [] }", "an empty list is [[]]"),
    ],
)
def test_value_of_wrong_type_is_rejected_in_one_line(parse_config, capsys, text, message):
    with pytest.raises(SystemExit, match="1"):
        parse_config(text)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
