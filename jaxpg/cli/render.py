"""`jaxpg render`."""

import dataclasses
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated

import jax
import optax
from tyro.conf import Positional, UseAppendAction

import jaxpg
from jaxpg.analysis.runs import choose_return_metric
from jaxpg.cli import values
from jaxpg.cli.train import TrainCommand, make_named_algorithm, parse_stored_command
from jaxpg.rendering.video import validate_video_path
from jaxpg.storage.directories import resolve_directory


def render_episode(
    directory: Positional[Path],
    out: Path | None = None,
    seed: int | None = None,
    select: Annotated[tuple[str, ...], UseAppendAction] = (),
    at: int | None = None,
    mode: bool = False,
    episode: int = 0,
    env: str | None = None,
    algorithm: str | None = None,
    draw: str | None = None,
) -> None:
    """Save a video of one episode of a stored policy.

    Args:
        directory: The result directory of `jaxpg train`, `run` or `sweep`.
        out: A .gif or .mp4 file; by default episode.gif in the result directory.
        seed: The seed of the run; by default the first.
        select: NAME=VALUE, to select a sweep's settings; by default the best ones.
        at: One of the points of --keep-params; by default the end of training.
        mode: Whether to take the most likely actions, instead of sampling.
        episode: The random seed of the episode.
        env: A custom environment, as module:function. Code that a stored command names is never
            imported, so it must be named again here.
        algorithm: A custom method, as module:function, which provides the policy.
        draw: module:function for a function of (ax, state) that draws a custom environment.
    """
    video_path = validate_video_path(
        resolve_directory(directory) / "episode.gif" if out is None else out
    )
    runs = _load_cell(directory, select)
    problem = _rebuild_problem(runs, env, algorithm)
    if problem is None:
        raise ValueError(
            f"{directory} stores no code, and its environment or policy is none that jaxpg can "
            "rebuild: pass --env and --algorithm as module:function, or call agent.render in a "
            "script"
        )
    if seed is None:
        seed = runs.seeds[0]
    if at is not None:
        runs = runs.at(at)
    params = runs.params_like(problem.shapes.params, seed)
    agent = jaxpg.Agent(problem.policy, params, problem.shapes.obs, problem.env)
    draw_state = values.import_function(draw) if draw else None
    video = agent.render(jax.random.key(episode), video_path, mode=mode, draw=draw_state)
    run_settings = runs.cells[0] | {"seed": seed}
    print(f"Saved {video_path}: {video}", *(f"{k}={v}" for k, v in run_settings.items()))


def _load_cell(directory: Path, assignments: tuple[str, ...]) -> jaxpg.Runs:
    """Return the runs of the best cell in `directory` among those that match `assignments`."""
    settings = values.parse_assignments(assignments, allow_strings=True, option="--select")
    runs = jaxpg.load(directory).select(**{name: options[-1] for name, options in settings.items()})
    if len(runs.cells) == 1:
        return runs
    with warnings.catch_warnings(action="ignore"):  # `best` warns about the edge of the grid.
        return runs.select(**runs.best(choose_return_metric(runs)))


def _rebuild_problem(
    runs: jaxpg.Runs, env_path: str | None, algorithm_path: str | None
) -> jaxpg.Problem | None:
    """Return a problem whose environment and policy match those of the cell `runs`, or None."""
    command = parse_stored_command(runs)
    if command is None:
        candidates = _generate_script_candidates(runs, env_path, algorithm_path)
    else:
        candidates = _generate_command_candidates(command, runs, env_path, algorithm_path)
    return next((algo.problem for algo in candidates if runs.matches_algorithm(algo)), None)


def _generate_command_candidates(
    command: TrainCommand, runs: jaxpg.Runs, env_path: str | None, algorithm_path: str | None
) -> Iterator[jaxpg.Algorithm]:
    """Yield the algorithm of the stored `command`, unless that would import code that it names."""
    cell = runs.cells[0]
    env = cell.get("env", command.env[0])
    algorithm = cell.get("algorithm", command.algorithm[0])
    if not values.is_import_path(algorithm):
        # A migration may have renamed a built-in method in the settings, but not in the command.
        algorithm = runs.settings["algorithm"]
    for stored_name, override in ((env, env_path), (algorithm, algorithm_path)):
        if values.is_import_path(stored_name) and override is None:
            return
    names = {"env": env_path or env, "algorithm": algorithm_path or algorithm}
    yield command.make_algorithm(**cell | names)


def _generate_script_candidates(
    runs: jaxpg.Runs, env_path: str | None, algorithm_path: str | None
) -> Iterator[jaxpg.Algorithm]:
    """Yield algorithms with the policies that a script commonly uses, in the stored sizes."""
    env = _rebuild_env(runs, env_path)
    if env is None:
        return
    if algorithm_path is not None:
        yield make_named_algorithm(algorithm_path, env)
        return
    weights = [leaf for leaf in jax.tree.leaves(runs.params(runs.seeds[0])) if leaf.ndim == 2]
    hidden = tuple(weight.shape[1] for weight in weights[:-1])
    for method in ("default", "ppo", "gpomdp"):
        yield jaxpg.default_algorithm(env, method, hidden=hidden)
    for learn_std, normalize in product((False, True), repeat=2):
        policy = jaxpg.policies.mlp(env, hidden, learn_std=learn_std, normalize=normalize)
        yield jaxpg.gpomdp(jaxpg.Problem(env, policy), optax.sgd(0.0), 1)


def _rebuild_env(runs: jaxpg.Runs, env_path: str | None) -> jaxpg.Env | None:
    """Return the environment at `env_path`, or the stored one if it is built in, or None."""
    settings = runs.settings
    if env_path is not None:
        env = values.import_function(env_path)()
    elif settings["env"] in jaxpg.envs.names():
        parameters = {
            key.removeprefix("env."): value
            for key, value in settings.items()
            if key.startswith("env.")
        }
        parameters |= {name: value for name, value in runs.cells[0].items() if name in parameters}
        env = jaxpg.envs.make(settings["env"], **parameters)
    else:
        return None
    return dataclasses.replace(env, horizon=settings["horizon"])
