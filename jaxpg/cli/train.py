"""`jaxpg train`."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional, UseAppendAction

import jaxpg
from jaxpg.cli import values
from jaxpg.cli.report import save_curves
from jaxpg.storage.directories import resolve_directory

Floats = tuple[float, ...]
Integers = tuple[int, ...]
# The values of these options need no parsing. Their order is that of a stored grid's settings.
DIRECT_OPTIONS = (
    "env",
    "algorithm",
    "horizon",
    "learning_rate",
    "batch_size",
    "inner_batch_size",
    "epoch_length",
    "refresh_prob",
    "momentum",
    "segment_length",
    "gae_lambda",
    "discount",
)


@dataclasses.dataclass(frozen=True)
class TrainCommand:
    """Train a method on an environment. Omitted settings get the method's defaults.

    Several values of the environment, the method or any of their settings define a sweep.

    Args:
        env: An environment from `jaxpg list`, or module:function for a function that returns one.
        algorithm: A method from `jaxpg list`, or module:function for a function that takes the
            environment and the specified settings, and returns an Algorithm.
        config: A TOML file with any of these options. The command line overrides it.
        seeds: A count, a range such as 10-19, or a list such as 3 4 5. A single seed is 3-3.
        trajectories: The budget of each run in trajectories; 2,500 unless --steps is set.
        steps: The budget of each run in environment steps, instead of --trajectories.
        out: A directory for checkpoints, curves.csv, a table and a figure. Repeating the command
            resumes. With a larger budget, more seeds or more values, it runs only what is missing.
        evaluations: The number of evaluations of each run, after the initial one.
        eval_trajectories: The trajectories per evaluation, which do not count towards the budget.
        eval_mode: Whether to evaluate the most likely actions too, as the column mode_return.
        keep_params: The points of the budget at which to store a snapshot of the parameters.
        learning_rate: The initial learning rate.
        batch_size: N, the trajectories of a large-batch gradient. For default, ppo, trpo and npg,
            the segments per update.
        inner_batch_size: B, the trajectories of a variance-reduced correction.
        epoch_length: m, the number of inner updates between large-batch gradients.
        refresh_prob: p, the probability of a large-batch gradient in page_pg and def_pg.
        momentum: β, the momentum parameter of storm_pg.
        segment_length: The environment steps per segment, for default, ppo, trpo and npg.
        gae_lambda: λ of generalised advantage estimation, for default, ppo, trpo and npg.
        hidden: The sizes of the hidden layers, or no value for a linear policy. To sweep, put
            commas between the layers of each network, as in 32, 64,64.
        discount: γ, the discount factor.
        baseline: none, a number, mean, linear, peters or critic. The methods default, ppo, trpo
            and npg accept only critic.
        horizon: The maximum number of steps per episode.
        env_param: NAME=VALUE for the environment. Repeat it for each parameter and each value.
        clip_actions: Whether a gymnax task or a robot receives actions clipped to its bounds.
        tensorboard: A directory for a TensorBoard log. It needs the tensorboard extra.
        progress: Whether to show a progress bar.
        trust_probes: Whether to resume if hashes differ after an upgrade of JAX or another
            library, provided that the probes agree.
    """

    env: Positional[tuple[str, ...]]
    algorithm: tuple[str, ...] = ("default",)
    config: Path | None = None
    seeds: tuple[str, ...] = ("10",)
    trajectories: int | None = None
    steps: int | None = None
    out: Path | None = None
    evaluations: int = 50
    eval_trajectories: int = 20
    eval_mode: bool = False
    keep_params: Integers = ()
    learning_rate: Floats = ()
    batch_size: Integers = ()
    inner_batch_size: Integers = ()
    epoch_length: Integers = ()
    refresh_prob: Floats = ()
    momentum: Floats = ()
    segment_length: Integers = ()
    gae_lambda: Floats = ()
    hidden: tuple[str, ...] | None = None
    discount: Floats = ()
    baseline: tuple[str, ...] = ()
    horizon: Integers = ()
    env_param: Annotated[tuple[str, ...], UseAppendAction] = ()
    clip_actions: bool = True
    tensorboard: Path | None = None
    progress: bool = True
    trust_probes: bool = False

    def run_sweep(self, command_line: str) -> None:
        """Train all runs, and print or save the results. `command_line` is stored with them."""
        settings = self._parse_settings()
        grid = {name: options for name, options in settings.items() if len(options) > 1}
        runs = jaxpg.sweep(
            self.make_algorithm,
            grid,
            values.parse_seeds(self.seeds),
            self.trajectories,
            self.evaluations,
            self.eval_trajectories,
            self.out,
            self.progress,
            steps=self.steps,
            eval_mode=self.eval_mode,
            keep_params=self.keep_params,
            tensorboard=self.tensorboard,
            command=command_line,
            trust_probes=self.trust_probes,
        )
        if self.out is not None and self.evaluations:
            from jaxpg.analysis.report_files import save_table

            directory = resolve_directory(self.out)
            save_table(jaxpg.table(runs), directory / "table")
            save_curves(runs, directory / "curves", by="env" if len(self.env) > 1 else None)
        else:
            print(runs)
        if runs.curves["diverged_at"].notna().all():
            raise ValueError("every run diverged: try a lower --learning-rate")

    def make_algorithm(self, **cell: Any) -> jaxpg.Algorithm:
        """Return the algorithm for the swept settings `cell` and the other options' values."""
        settings = {name: options[0] for name, options in self._parse_settings().items()} | cell
        env_parameters = {
            name: settings.pop(self._get_setting_name(name)) for name in self._parse_env_param()
        }
        env = self._make_env(settings.pop("env"), settings.pop("horizon", None), env_parameters)
        return make_named_algorithm(settings.pop("algorithm"), env, **settings)

    def _make_env(self, name: str, horizon: int | None, parameters: dict[str, Any]) -> jaxpg.Env:
        if not values.is_import_path(name):
            return jaxpg.envs.make(name, horizon, clip_actions=self.clip_actions, **parameters)
        if not self.clip_actions:
            raise ValueError(
                f"--no-clip-actions has no effect on {name}: set clip in its action space"
            )
        env = values.import_function(name)(**parameters)
        if not isinstance(env, jaxpg.Env):
            raise TypeError(f"{name} must return a jaxpg.Env, not a {type(env).__name__}")
        return env if horizon is None else dataclasses.replace(env, horizon=horizon)

    def _parse_settings(self) -> dict[str, list]:
        """Return the list of values of each setting that has any."""
        if not (self.env and self.algorithm):
            raise ValueError(
                "the environment must come first, and --algorithm needs a value, as in: "
                "jaxpg train CartPole-v1 --algorithm ppo"
            )
        settings = {name: list(getattr(self, name)) for name in DIRECT_OPTIONS}
        settings["baseline"] = list(map(values.parse_literal, self.baseline))
        settings["hidden"] = [] if self.hidden is None else values.parse_hidden_sizes(self.hidden)
        for name, options in self._parse_env_param().items():
            settings[self._get_setting_name(name)] = options
        return {name: options for name, options in settings.items() if options}

    def _parse_env_param(self) -> dict[str, list]:
        is_custom = all(map(values.is_import_path, self.env))
        return values.parse_assignments(self.env_param, allow_strings=is_custom)

    def _get_setting_name(self, env_parameter: str) -> str:
        """Return the grid's name for `env_parameter`, with a prefix if an option has that name."""
        return f"env_{env_parameter}" if env_parameter in vars(self) else env_parameter


def make_named_algorithm(name: str, env: jaxpg.Env, **settings: Any) -> jaxpg.Algorithm:
    """Return the built-in method `name` with its defaults, or call `module:function`."""
    if not values.is_import_path(name):
        return jaxpg.default_algorithm(env, name, **settings)
    algo = values.import_function(name)(env, **settings)
    if not isinstance(algo, jaxpg.Algorithm):
        raise TypeError(f"{name} must return an Algorithm, not a {type(algo).__name__}")
    return algo


def parse_stored_command(runs: jaxpg.Runs) -> TrainCommand | None:
    """Return the `jaxpg train` command that last started `runs`, or None if a script did."""
    commands = runs.settings["commands"]
    if not (commands and commands[-1].startswith("jaxpg train ")):
        return None
    return tyro.cli(TrainCommand, args=shlex.split(commands[-1])[2:])
