"""The entry point: the version, the list of names, and the reporting of errors."""

import pytest

import jaxpg


def test_version_is_printed(run_command):
    assert run_command("--version") == f"jaxpg {jaxpg.__version__}\n"


def test_list_has_environments_methods_and_experiments(run_command):
    expected = {"Cartpole-rllab", "Hopper-v5", "n_pg_igt", "trpo", "league"}
    assert expected <= set(run_command("list").split())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("train Cartpol", "did you mean"),
        ("train LQR-exact --algorithm svrgp", "did you mean svrpg"),
        ("train LQR-exact --batch-size 0", "batch_size must be at least 1"),
        ("train LQR-exact --learning-rate -1", "learning_rate must be"),
        ("train LQR-exact --momentum 0.5", "has no momentum"),
        ("train LQR-exact --algorithm trpo --baseline mean", "trpo needs a critic"),
        ("train LQR-exact --algorithm ppo --segment-length 0", "segment_length must be"),
        ("train LQR-exact --env-param noise", "NAME=NUMBER"),
        ("train LQR-exact --trajectories 3", "raise trajectories"),
        ("train LQR-exact --trajectories 30 --steps 300", "either trajectories or steps"),
        ("train LQR-exact --out gs://bucket/x", "is a URL"),
        ("train LQR-exact --seeds 9-3", "an ascending range"),
        ("train LQR-exact --seeds 3 3", "none twice"),
        ("train LQR-exact --seeds 0-99999999999", "at most 10,000,000"),
        ("train LQR-exact --hidden wide", "--hidden takes sizes"),
        ("train LQR-exact --config missing.toml", "No such file"),
        ("train missing:env", "No module named 'missing'"),
        ("train math:tau", "math has no function 'tau'"),
        ("train builtins:dict", "must return a jaxpg.Env"),
        ("render missing --out a.avi", "must end in .gif or .mp4"),
        ("render missing --select goal", "--select takes NAME=VALUE"),
        ("reproduce cartpol", "did you mean cartpole"),
        ("report missing", "does not exist"),
    ],
)
def test_user_error_prints_one_line_and_exits_with_1(run_command, capsys, args, message):
    with pytest.raises(SystemExit, match="1"):
        run_command(*args.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
