"""An adapter that maximises the return with an optax optimiser, which minimises a loss."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxpg.core import validation
from jaxpg.core.tracing import is_outside_trace
from jaxpg.core.types import Array, FloatLike, Params
from jaxpg.problem import Problem

type Optimizer = optax.GradientTransformation
type FisherProduct = Callable[[Params], Params]  # vector -> F · vector

EXTREME_LOSS = 1e30  # Any finite lower bound on the loss lies between this and its negative.
BOUND_CHECK_EPISODE_COUNT = 16


def _multiply_by_identity(vector: Params) -> Params:
    """Replace the Fisher product where an optimiser is only inspected, or does not use it."""
    return vector


class MaximizingOptimizer(NamedTuple):
    """An optax optimiser that is applied to the loss −J, where J is the expected return.

    Attributes:
        optimizer: The optax optimiser. Its `init` creates the state that `step` takes.
        uses_loss: Whether its `update` reads the loss as `value=`, as Polyak's step size does.
        uses_fisher: Whether its `update` calls `fisher=`, as `natural` does.
    """

    optimizer: optax.GradientTransformationExtraArgs
    uses_loss: bool
    uses_fisher: bool

    @classmethod
    def from_optax(cls, name: str, optimizer: Any, params: Params) -> "MaximizingOptimizer":
        """Wrap `optimizer`, after tracing its `update` to detect which extra arguments it uses.

        Args:
            name: The name of the user's argument, for error messages.
            optimizer: An optax optimiser.
            params: The parameters that it will train, or their shapes.

        Raises:
            TypeError: `optimizer` needs more than a gradient, the loss and a Fisher product.
        """
        validation.check_optimizer(name, optimizer)
        optimizer = optax.with_extra_args_support(optimizer)
        uses_fisher = _detect_fisher_use(optimizer, params)
        return cls(optimizer, _detect_loss_use(name, optimizer, params, uses_fisher), uses_fisher)

    def compute_descent_step(
        self,
        gradient: Params,
        opt_state: optax.OptState,
        params: Params,
        loss: FloatLike,
        fisher: FisherProduct = _multiply_by_identity,
    ) -> Any:
        """Return the optax optimiser's step and new state, given the `gradient` of `loss`."""
        extra_args: dict[str, Any] = {}
        if self.uses_loss:
            extra_args["value"] = loss
        if self.uses_fisher:
            extra_args["fisher"] = fisher
        return self.optimizer.update(gradient, opt_state, params, **extra_args)

    def step(
        self,
        gradient: Params,
        opt_state: optax.OptState,
        params: Params,
        mean_return: Array,
        fisher: FisherProduct = _multiply_by_identity,
    ) -> tuple[Params, optax.OptState]:
        """Return the increment of `params` and the new state, for `gradient`, an estimate of ∇J.

        If −`mean_return` is below the optimiser's lower bound on the loss, the step would reverse
        its direction. The increment is then NaN, so that the run is flagged as diverged.
        """
        loss_gradient = optax.tree.scale(-1, gradient)
        increment, opt_state = self.compute_descent_step(
            loss_gradient, opt_state, params, -mean_return, fisher
        )
        if not self.uses_loss:
            return increment, opt_state
        is_reversed = self._measure_descent(params, -mean_return) < 0
        return optax.tree.scale(jnp.where(is_reversed, jnp.nan, 1), increment), opt_state

    def check_loss_bound(self, name: str, problem: Problem) -> None:
        """Raise if the optimiser's lower bound on the loss exceeds an untrained policy's loss."""
        if not (self.uses_loss and is_outside_trace()):
            return
        shapes, key = problem.shapes.params, jax.random.key(0)
        descent_at_minimum = self._measure_descent(shapes, -EXTREME_LOSS)
        has_lower_bound = descent_at_minimum <= 0 < self._measure_descent(shapes, EXTREME_LOSS)
        if not has_lower_bound:
            return
        episodes = problem.evaluate(key, problem.policy.init(key), BOUND_CHECK_EPISODE_COUNT)
        initial_loss = -episodes.returns.mean()
        if self._measure_descent(shapes, initial_loss) <= 0:
            raise ValueError(
                f"{name} takes a lower bound on the loss, which here is minus the return, and an "
                f"untrained policy's loss of {initial_loss:.3g} is already below it: set its f_min "
                "or lower_bound to minus the largest possible return"
            )

    def _measure_descent(self, params: Params, loss: FloatLike) -> Array:
        """Return how far a first step at `loss` moves against a gradient of ones.

        Only the shapes of `params` are used. The result is negative if the step ascends.
        """
        zeros, ones = jax.tree.map(jnp.zeros_like, params), jax.tree.map(jnp.ones_like, params)
        opt_state = self.optimizer.init(zeros)
        increment, _ = self.compute_descent_step(ones, opt_state, zeros, jnp.asarray(loss))
        return -optax.tree.sum(increment)


def _detect_fisher_use(optimizer: Any, params: Params) -> bool:
    is_called = False

    def record_call(vector: Params) -> Params:
        nonlocal is_called
        is_called = True
        return vector

    def update(params: Params) -> Any:
        opt_state = optimizer.init(params)
        return optimizer.update(params, opt_state, params, value=0.0, fisher=record_call)

    with suppress(TypeError, ValueError, AttributeError):  # `_detect_loss_use` reports the error.
        jax.eval_shape(update, params)
    return is_called


def _detect_loss_use(name: str, optimizer: Any, params: Params, uses_fisher: bool) -> bool:
    """Return whether `optimizer.update` reads `value=`. Raise if it cannot be called at all."""
    fisher_args = {"fisher": _multiply_by_identity} if uses_fisher else {}

    def update(params: Params, loss_args: dict[str, Array]) -> Any:
        return optimizer.update(params, optimizer.init(params), params, **loss_args, **fisher_args)

    try:
        try:
            jaxpr = jax.make_jaxpr(update)(params, {"value": 0.0}).jaxpr
        except TypeError:  # Some optimisers, such as contrib.sam, do not accept `value=`.
            jax.eval_shape(update, params, {})
            return False
    except (TypeError, ValueError, AttributeError) as error:
        raise TypeError(
            f"{name} cannot step from only a gradient and the parameters ({error}). An estimate "
            "has no loss function to call again, and there is one set of weights: disable a line "
            "search, as in optax.lbfgs(rate, linesearch=None), use contrib.sam without "
            "opaque_mode, and write a method such as lookahead with jaxpg.method"
        ) from error
    loss_variable = jaxpr.invars[-1]
    return any(operand is loss_variable for equation in jaxpr.eqns for operand in equation.invars)
