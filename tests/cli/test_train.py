"""`jaxpg train`, and `report` and `render` on its results."""

import shlex
import sys

import jax
import pytest

import jaxpg

CUSTOM_MODULE = """
import jaxpg, optax

def make_env(goal=1.0):
    step = lambda key, x, action: (x + action, x + action, -(x + action - goal) ** 2, False)
    return jaxpg.Env(lambda key: (0.0, 0.0), step, 3, jaxpg.Continuous(()), settings={"goal": goal})

def make_algorithm(env, learning_rate=0.1):
    problem = jaxpg.Problem(env, jaxpg.policies.mlp(env, ()))
    return jaxpg.gpomdp(problem, optax.sgd(learning_rate), 4)

def draw_state(ax, x):
    ax.plot(x, 0, "o")
"""
# The file has mixed line endings and a byte order mark, as a Windows editor may save it.
CONFIG = (
    'env = "my_walk:make_env"\r\nalgorithm = "my_walk.py:make_algorithm"\r\nseeds = [7]\n'
    "trajectories = 999\nlearning-rate = [0.01, 1e30]\nprogress = false\n"
    "[env_param]\ngoal = [1.0, -2.0]\n"
)


def test_train_stores_its_settings_and_report_skips_saved_agents(run_command, tmp_path):
    out = tmp_path / "runs"
    args = "train chain-exact --algorithm SVRPG --seeds 2 --steps 3000 --env-param slip=0.0"
    assert "svrpg" in run_command(*args.split(), "--baseline", "None", "--hidden", "--out", out)
    settings = jaxpg.load(out).settings
    assert (settings["env.slip"], settings["baseline"], settings["steps"]) == (0, None, 3000)
    assert (out / "curves.png").exists()

    env = jaxpg.envs.make("Chain-exact")
    policy = jaxpg.policies.mlp(env, ())
    agent = jaxpg.Agent(policy, policy.init(jax.random.key(0)), jaxpg.check(env).obs)
    agent.save(tmp_path / "agent")
    options = "--format latex --threshold 99 --x trajectories --figure"
    stdout = run_command("report", tmp_path, *options.split(), tmp_path / "figure.v2.png")
    assert r"\toprule" in stdout and "& never &" in stdout
    assert (tmp_path / "figure.v2.pdf").exists()


def test_config_file_sweeps_custom_code_and_render_requires_naming_it_again(
    run_command, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_walk.py").write_text(CUSTOM_MODULE)
    (tmp_path / "my options.toml").write_text(CONFIG, encoding="utf-8-sig")
    run_command("train", "--config", "my options.toml", "--trajectories", 40, "--out", "runs")
    runs = jaxpg.load("runs")
    assert runs.seeds == [7] and runs.settings["trajectories"] == 40
    assert runs.cells == [
        {"learning_rate": rate, "goal": goal} for rate in (0.01, 1e30) for goal in (1, -2)
    ]

    # The stored command does not need the file, and repeating it changes nothing.
    (stored_command,) = runs.settings["commands"]
    run_command(*shlex.split(stored_command)[1:])
    assert "config" not in stored_command and jaxpg.load("runs").curves.equals(runs.curves)

    with pytest.raises(SystemExit, match="1"):
        run_command("render", "runs")
    assert "--env and --algorithm" in capsys.readouterr().err
    code = "--env my_walk:make_env --algorithm my_walk:make_algorithm --draw my_walk:draw_state"
    stdout = run_command("render", "runs", "--select", "goal=-2", *code.split())
    assert "learning_rate=0.01 goal=-2.0" in stdout
    assert (tmp_path / "runs/episode.gif").exists()

    overrides = "--learning-rate 1e30 --env-param goal=1"
    with pytest.raises(SystemExit, match="1"):
        run_command("train", "--config=my options.toml", *overrides.split())
    assert "every run diverged" in capsys.readouterr().err


@pytest.mark.slow
def test_render_prefers_the_stored_method_name_to_the_stored_command(run_command, tmp_path):
    """Before format 6, this command ran GPOMDP. The migration renames only the method's setting."""
    algo = jaxpg.default_algorithm(jaxpg.envs.make("Chain-exact"), "gpomdp", batch_size=6)
    command = "jaxpg train Chain-exact --baseline mean"
    jaxpg.run(algo, 1, 20, evaluations=0, out=tmp_path, progress=False, command=command)
    run_command("render", tmp_path)
    assert (tmp_path / "episode.gif").exists()
