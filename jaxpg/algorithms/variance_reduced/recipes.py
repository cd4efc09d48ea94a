"""The episodic methods. Each is `recursion` with certain components."""

import dataclasses
from typing import Any

import optax

from jaxpg.algorithms.driver import Algorithm, check_problem
from jaxpg.algorithms.variance_reduced.corrections import (
    defensive,
    extrapolated,
    hessian,
    importance,
)
from jaxpg.algorithms.variance_reduced.recursion import recursion
from jaxpg.algorithms.variance_reduced.schedules import adaptive, every, with_probability
from jaxpg.core.types import FloatLike
from jaxpg.optimizers.maximizing import Optimizer
from jaxpg.optimizers.normalized import harmonic
from jaxpg.problem import Problem


def reinforce(problem: Problem, optimizer: Optimizer, batch_size: int) -> Algorithm:
    """Build REINFORCE (Williams 1992).

        v = mean of S (Σₕ γʰ rₕ − b)

    S = Σₜ ∇log π(aₜ|sₜ) is the score of the whole trajectory, and b is the problem's baseline.

    Args:
        problem: The objective to maximise. Its `estimator` is replaced by `"reinforce"`.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of an update.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    problem = _replace_estimator(problem, "reinforce")
    return recursion(problem, optimizer, batch_size, name="reinforce")


def gpomdp(problem: Problem, optimizer: Optimizer, batch_size: int) -> Algorithm:
    """Build GPOMDP (Baxter and Bartlett 2001).

        v = mean of Σₕ Sₕ (γʰ rₕ − bₕ)

    Sₕ = Σ_{t≤h} ∇log π(aₜ|sₜ) is the score up to step h, and bₕ is the problem's baseline.

    Args:
        problem: The objective to maximise. Its `estimator` is replaced by `"gpomdp"`.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of an update.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    problem = _replace_estimator(problem, "gpomdp")
    return recursion(problem, optimizer, batch_size, name="gpomdp")


def svrpg(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int,
    epoch_length: int,
    **parts: Any,
) -> Algorithm:
    """Build SVRPG (Papini et al. 2018; Xu, Gao and Gu 2019).

        vₜ = μ + g(θₜ) − g_w(θ̃)

    μ is the gradient from N trajectories at the snapshot θ̃. g is the problem's estimator, and g_w
    the same with importance weights. An epoch costs N + mB trajectories. `snapshot_step=False`
    gives Algorithm 1 of Xu, Gao and Gu, whose uniformly drawn output is `state.output_params`.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of an inner update.
        epoch_length: The number m of inner updates between two refreshes.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "svrpg",
        "schedule": every(epoch_length),
        "correction": importance(),
        "anchor": "refresh",
    }
    return recursion(problem, optimizer, batch_size, inner_batch_size, **defaults | parts)


def practical_svrpg(
    problem: Problem,
    learning_rate: FloatLike | optax.Schedule,
    batch_size: int,
    inner_batch_size: int,
    epoch_length: int,
    self_normalize: bool = False,
    **parts: Any,
) -> Algorithm:
    """Build SVRPG as in section 7 of Xu, Gao and Gu (2019), after Papini et al. (2018).

    Refreshes and inner updates each have an Adam with β = (0.9, 0.99). Epochs end by
    `parts.adaptive`, so they cost at most N + mB trajectories.

    Args:
        problem: The objective to maximise.
        learning_rate: The rate of the refreshes. Inner updates use half of it. If it is a schedule,
            each Adam counts its own steps.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of an inner update.
        epoch_length: The maximum number m of inner updates between two refreshes.
        self_normalize: As for `parts.importance`. It biases the estimate.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    rate: Any = learning_rate
    half_rate = (lambda count: rate(count) / 2) if callable(rate) else rate / 2
    defaults: dict[str, Any] = {
        "schedule": adaptive(epoch_length),
        "correction": importance(self_normalize=self_normalize),
        "inner_optimizer": optax.adam(half_rate, b2=0.99),
    }
    optimizer = optax.adam(learning_rate, b2=0.99)
    return svrpg(problem, optimizer, batch_size, inner_batch_size, epoch_length, **defaults | parts)


def hapg(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int,
    epoch_length: int,
    **parts: Any,
) -> Algorithm:
    """Build HAPG (Shen et al. 2019).

        vₜ = vₜ₋₁ + Ĥ(θₜ₋₁ + a·d) d,   d = θₜ − θₜ₋₁

    Ĥ estimates the Hessian of J, and each trajectory draws its own a ~ U(0, 1). An epoch costs N +
    mB trajectories.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser. The authors' code uses `jaxpg.normalized(η)`.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of an inner update.
        epoch_length: The number m of inner updates between two refreshes.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "hapg",
        "schedule": every(epoch_length),
        "correction": hessian(),
    }
    return recursion(problem, optimizer, batch_size, inner_batch_size, **defaults | parts)


def srvr_pg(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int,
    epoch_length: int,
    **parts: Any,
) -> Algorithm:
    """Build SRVR-PG (Xu, Gao and Gu 2020).

        vₜ = vₜ₋₁ + g(θₜ) − g_w(θₜ₋₁)

    g is the problem's estimator, and g_w the same with importance weights. An epoch costs N + mB
    trajectories.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of an inner update.
        epoch_length: The number m of inner updates between two refreshes.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "srvr_pg",
        "schedule": every(epoch_length),
        "correction": importance(),
    }
    return recursion(problem, optimizer, batch_size, inner_batch_size, **defaults | parts)


def storm_pg(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int,
    momentum: FloatLike,
    **parts: Any,
) -> Algorithm:
    """Build STORM-PG (Yuan et al. 2020).

        vₜ = g(θₜ) + (1 − β)(vₜ₋₁ − g_w(θₜ₋₁))

    g is the problem's estimator, and g_w the same with importance weights.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of the first update.
        inner_batch_size: The number B of trajectories of each later update.
        momentum: β in [0, 1]. With 1, vₜ is the plain gradient.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "storm_pg",
        "schedule": with_probability(0),
        "correction": importance(),
        "momentum": momentum,
    }
    return recursion(problem, optimizer, batch_size, inner_batch_size, **defaults | parts)


def page_pg(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int,
    refresh_prob: FloatLike,
    **parts: Any,
) -> Algorithm:
    """Build PAGE-PG (Gargiani et al. 2022).

        vₜ = vₜ₋₁ + g(θₜ) − g_w(θₜ₋₁),   or at random a refresh

    g is the problem's estimator, and g_w the same with importance weights.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of an inner update.
        refresh_prob: The probability that an update is a refresh.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "page_pg",
        "schedule": with_probability(refresh_prob),
        "correction": importance(),
    }
    return recursion(problem, optimizer, batch_size, inner_batch_size, **defaults | parts)


def def_pg(
    problem: Problem,
    optimizer: Optimizer,
    batch_size: int,
    inner_batch_size: int,
    refresh_prob: FloatLike,
    **parts: Any,
) -> Algorithm:
    """Build DEF-PG (2024), which is PAGE-PG with defensive sampling.

        vₜ = vₜ₋₁ + g_w(θₜ) − g_w(θₜ₋₁),   or at random a refresh

    g_w is the problem's estimator with importance weights. Inner trajectories come from the mixture
    ½ p(θₜ) + ½ p(θₜ₋₁), so no weight exceeds 2.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser.
        batch_size: The number N of trajectories of a refresh.
        inner_batch_size: The number B of trajectories of an inner update.
        refresh_prob: The probability that an update is a refresh.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "def_pg",
        "schedule": with_probability(refresh_prob),
        "correction": defensive(),
    }
    return recursion(problem, optimizer, batch_size, inner_batch_size, **defaults | parts)


def n_harpg(problem: Problem, optimizer: Optimizer, batch_size: int, **parts: Any) -> Algorithm:
    """Build N-HARPG (Fatkhullin et al. 2023).

        vₜ = β g(θₜ) + (1 − β)(vₜ₋₁ + Ĥ(θₜ₋₁ + a·d) d),   β = 2/(t + 2)

    g is the problem's estimator, and Ĥ, a and d are as in `hapg`. The first update costs N
    trajectories and the others 2N, since g and Ĥ have a batch each.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser. The paper uses `jaxpg.normalized(jaxpg.harmonic(η))`.
        batch_size: The number N of trajectories of a batch.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "n_harpg",
        "schedule": with_probability(0),
        "correction": hessian(),
        "momentum": harmonic(),
    }
    return recursion(problem, optimizer, batch_size, batch_size, **defaults | parts)


def n_pg_igt(problem: Problem, optimizer: Optimizer, batch_size: int, **parts: Any) -> Algorithm:
    """Build N-PG-IGT, with implicit gradient transport (Fatkhullin et al. 2023).

        vₜ = β g(θₜ + d(1 − β)/β) + (1 − β) vₜ₋₁,   β = (2/(t + 2))^0.8

    g is the problem's estimator, and d = θₜ − θₜ₋₁.

    Args:
        problem: The objective to maximise.
        optimizer: An optax optimiser. The paper uses `jaxpg.normalized(jaxpg.harmonic(η))`.
        batch_size: The number N of trajectories of an update.
        **parts: Keywords of `recursion`, which replace this method's components.

    Returns:
        The algorithm, for `train`, `run` and `sweep`.
    """
    defaults: dict[str, Any] = {
        "name": "n_pg_igt",
        "schedule": with_probability(0),
        "momentum": harmonic(power=0.8),
        "gradient_point": extrapolated,
    }
    return recursion(problem, optimizer, batch_size, batch_size, **defaults | parts)


def _replace_estimator(problem: Problem, estimator: str) -> Problem:
    check_problem(problem)
    if problem.estimator == estimator:
        return problem
    return dataclasses.replace(problem, estimator=estimator)
