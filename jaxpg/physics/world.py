"""`World`, the public interface of the engine, and how its stages are compiled."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.compiler.sparse import mark_sparse, marking_disabled
from jaxpg.core import symbolic, validation
from jaxpg.core.types import Array, PyTree
from jaxpg.physics import integrators
from jaxpg.physics.forward import State
from jaxpg.physics.linear_system import MAX_UNROLLED_DOFS
from jaxpg.physics.model import Model


@symbolic.declare_methods("World", "state", "step")
@dataclass(frozen=True, eq=False, repr=False)
class World:
    """A MuJoCo model as pure functions of one `State`. Create one with `jaxpg.physics.load`.

    The methods work under `jax.jit`. Use `jax.vmap` for a batch of states.
    """

    _model: Model
    _models_by_precision: dict[bool, Model] = field(default_factory=dict)
    _step_functions: dict[int, Callable] = field(default_factory=dict)  # by the number of steps

    @property
    def model(self) -> Model:
        """The engine's internal tables. `model.mj_model` is the `MjModel` that they come from."""
        # JAX caches a NumPy array in the precision of its first use, even if `jax_enable_x64` has
        # changed since. So each precision has a copy, and no stage passes JAX a global array.
        is_x64 = jax.enable_x64.value
        if is_x64 not in self._models_by_precision:
            self._models_by_precision[is_x64] = jax.tree.map(
                lambda leaf: leaf if isinstance(leaf, jax.Array) else copy.copy(leaf), self._model
            )
        return self._models_by_precision[is_x64]

    def state(self, qpos: Any = None, qvel: Any = None) -> State:
        """Create a state.

        Args:
            qpos: `[nq]`, the joint positions. The default is the model's `qpos0`.
            qvel: `[nv]`, the joint velocities. The default is 0.

        Returns:
            A `State` of floating-point arrays, whose `qacc` is 0.

        Raises:
            ValueError: If `qpos` or `qvel` has another shape.
        """
        m = self.model.mj_model
        qpos = m.qpos0 if qpos is None else qpos
        qvel = np.zeros(m.nv) if qvel is None else qvel
        return validate_state(self.model, State(qpos, qvel, np.zeros(m.nv)))  # type: ignore[arg-type]

    def step(self, state: State, ctrl: Any = (), steps: int = 1) -> State:
        """Advance a state as `mj_step` does.

        The constraints are solved to convergence, whatever the model's `solver` and `iterations`.
        A simulation that diverges gives NaN, where MuJoCo would reset it. The result has
        forward-mode derivatives (`jax.jvp`, `jax.jacfwd`), but no reverse-mode ones.

        Args:
            state: The initial state.
            ctrl: `[nu]`, the control of each actuator, which is constant over all `steps`. It may
                be omitted for a model without actuators.
            steps: The number of time steps, each of `opt.timestep` seconds. It cannot be traced.

        Returns:
            The state after the last time step.

        Raises:
            TypeError: If `state` is not a `State`, or `steps` is not an integer.
            ValueError: If an array has the wrong shape, or if in float32 the condition number of
                the mass matrix exceeds 10⁶.
        """
        steps = validation.validate_int("steps", steps)
        if steps not in self._step_functions:
            self._step_functions[steps] = jit_stages(
                self.model,
                lambda state, ctrl: (
                    integrators.simulate_steps(self.model, state, ctrl, steps).state
                ),
            )
        state, ctrl = validate_state(self.model, state), validate_ctrl(self.model, ctrl)
        return self._step_functions[steps](state, ctrl)


def jit_stages(model: Model, function: Callable) -> Callable:
    """Jit a `function` that calls the engine's stages on a model of the size of `model`.

    It is traced with the JAX settings that the stages need, whatever the caller's are. Unless the
    model is too large to unroll, it is marked as sparse, so that it runs as a kernel.
    """
    is_too_large = model.mj_model.nv > MAX_UNROLLED_DOFS

    def run_stages(*args: PyTree) -> PyTree:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            marking_disabled(is_too_large or marking_disabled.value),
        ):
            return function(*args)

    return jax.jit(run_stages if is_too_large else mark_sparse(run_stages))


def validate_state(model: Model, state: State) -> State:
    """Return `state` as a `State` of float arrays with the shapes of `model`, or raise.

    `state` may be any named tuple that starts with the fields of `State`.
    """
    if not (isinstance(state, tuple) and getattr(state, "_fields", ())[:3] == State._fields):
        raise TypeError(
            f"state must be a physics.State, not a {type(state).__name__}: "
            "create one with world.state(qpos, qvel)"
        )
    m = model.mj_model
    return State(
        _validate_vector("qpos", state.qpos, m.nq),
        _validate_vector("qvel", state.qvel, m.nv),
        _validate_vector("qacc", state.qacc, m.nv),
    )


def validate_ctrl(model: Model, ctrl: Any) -> Array:
    """Return `ctrl` as a float array `[nu]`, or raise."""
    return _validate_vector("ctrl", ctrl, model.mj_model.nu)


def _validate_vector(name: str, value: Any, size: int) -> Array:
    array = jnp.asarray(value, float)
    if array.shape != (size,):
        raise ValueError(
            f"{name} has shape {array.shape}, but this model needs ({size},): "
            "use jax.vmap for a batch"
        )
    return array
