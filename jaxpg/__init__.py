"""Fast, exactly tested policy-gradient methods in JAX."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxpg import envs, physics
from jaxpg.agent import Agent
from jaxpg.algorithms import diagnostics, parts
from jaxpg.algorithms.actor_critic.npg import npg
from jaxpg.algorithms.actor_critic.ppo import ppo
from jaxpg.algorithms.actor_critic.trpo import trpo
from jaxpg.algorithms.custom import method, phased_method
from jaxpg.algorithms.default import default_algorithm
from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.phases import Phase
from jaxpg.algorithms.state import Info, State
from jaxpg.algorithms.training import History, train
from jaxpg.algorithms.variance_reduced.recipes import (
    def_pg,
    gpomdp,
    hapg,
    n_harpg,
    n_pg_igt,
    page_pg,
    practical_svrpg,
    reinforce,
    srvr_pg,
    storm_pg,
    svrpg,
)
from jaxpg.algorithms.variance_reduced.recursion import recursion
from jaxpg.analysis import theory
from jaxpg.analysis.loading import load
from jaxpg.analysis.runs import Runs
from jaxpg.core import observations
from jaxpg.core.spaces import Continuous, Discrete, MultiDiscrete
from jaxpg.core.types import Batch, Env, Policy
from jaxpg.core.version import __version__ as __version__
from jaxpg.estimators.critic import Critic
from jaxpg.execution.plan import ACCELERATOR, CPU, CUDA, PLAIN, Plan
from jaxpg.experiments.runner import run, sweep
from jaxpg.experiments.transfer import compare_with_gymnasium
from jaxpg.networks import layers, policies
from jaxpg.networks.checks import check
from jaxpg.optimizers.natural import natural
from jaxpg.optimizers.normalized import harmonic, normalized
from jaxpg.optimizers.soap import soap
from jaxpg.problem import Problem

if TYPE_CHECKING:
    from jaxpg.analysis.external_curves import read_curves
    from jaxpg.analysis.intervals import interval
    from jaxpg.analysis.plots import (
        plot,
        plot_errors,
        plot_profiles,
        plot_scores,
        plot_sensitivity,
        plot_weight_variance,
    )
    from jaxpg.analysis.scores import scores
    from jaxpg.analysis.statistics import paired_difference, steps_to, summary, trajectories_to
    from jaxpg.analysis.tables import table

# As with `os.path`, these modules are also imported by their public names: `import jaxpg.policies`.
for _name in ("diagnostics", "layers", "observations", "parts", "policies", "theory"):
    sys.modules[f"jaxpg.{_name}"] = globals()[_name]

# These need pandas, scipy or matplotlib, which are slow to import.
_LAZY = {
    "plots": (
        "plot",
        "plot_errors",
        "plot_profiles",
        "plot_scores",
        "plot_sensitivity",
        "plot_weight_variance",
    ),
    "external_curves": ("read_curves",),
    "intervals": ("interval",),
    "scores": ("scores",),
    "statistics": ("paired_difference", "steps_to", "summary", "trajectories_to"),
    "tables": ("table",),
}

__all__ = [
    "ACCELERATOR",
    "CPU",
    "CUDA",
    "PLAIN",
    "Agent",
    "Algorithm",
    "Batch",
    "Continuous",
    "Critic",
    "Discrete",
    "Env",
    "History",
    "Info",
    "MultiDiscrete",
    "Phase",
    "Plan",
    "Policy",
    "Problem",
    "Runs",
    "State",
    "check",
    "compare_with_gymnasium",
    "def_pg",
    "default_algorithm",
    "diagnostics",
    "envs",
    "gpomdp",
    "hapg",
    "harmonic",
    "interval",
    "layers",
    "load",
    "method",
    "n_harpg",
    "n_pg_igt",
    "natural",
    "normalized",
    "npg",
    "observations",
    "page_pg",
    "paired_difference",
    "parts",
    "phased_method",
    "physics",
    "plot",
    "plot_errors",
    "plot_profiles",
    "plot_scores",
    "plot_sensitivity",
    "plot_weight_variance",
    "policies",
    "ppo",
    "practical_svrpg",
    "read_curves",
    "recursion",
    "reinforce",
    "run",
    "scores",
    "soap",
    "srvr_pg",
    "steps_to",
    "storm_pg",
    "summary",
    "svrpg",
    "sweep",
    "table",
    "theory",
    "train",
    "trajectories_to",
    "trpo",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(f"jaxpg.analysis.{module}"), name)
    raise AttributeError(f"module 'jaxpg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
