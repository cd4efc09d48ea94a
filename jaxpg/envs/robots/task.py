"""The interface between a robot's task and its simulation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxpg.core.types import Array, FloatLike, Key
from jaxpg.physics import State
from jaxpg.physics.data import Data
from jaxpg.physics.integrators import IntegrationResult, compute_origin_shifts


class Transition(NamedTuple):
    """One step of an environment, which is `frame_skip` time steps of the simulation.

    Attributes:
        result: The final state, and the displacements of the time steps.
        previous_data: `mjData` as the previous `mj_step` or `set_state` left it.
        data: `mjData` as `mj_step` leaves it, which describes `result.forward_state`.
        stale_displacement: `[nv]`, from `previous_data` to the state at which this step starts.
        duration: The simulated time, in s.
    """

    result: IntegrationResult
    previous_data: Data
    data: Data
    stale_displacement: Array
    duration: float

    @property
    def state(self) -> State:
        """The state at the end of the step."""
        return self.result.state

    @property
    def squared_action(self) -> Array:
        """The squared norm of the action."""
        return self.data.ctrl @ self.data.ctrl

    def compute_x_velocities(self, get_points: Callable[[Data], Array]) -> Array:
        """Return the mean x velocity `[nbody]`, in m/s, of a point in each body.

        `get_points(data)` returns the points `[nbody, 3]`, relative to their tree origins.
        """
        displacement = self.stale_displacement + self.result.forward_displacement
        origin_shifts = compute_origin_shifts(self.data.model, displacement)
        relative_shifts = get_points(self.data) - get_points(self.previous_data)
        return (origin_shifts + relative_shifts)[:, 0] / self.duration


class Task(NamedTuple):
    """The functions that turn a MuJoCo model into a reinforcement-learning task.

    Attributes:
        sample_initial_state: Maps a key to the initial `qpos` and `qvel`.
        compute_obs: Maps a state and its `Data` to the observation.
        compute_reward: Maps a transition to the reward and whether the episode terminates.
        reads_previous_data: Whether `compute_reward` depends on `Transition.previous_data`.
    """

    sample_initial_state: Callable[[Key], tuple[Array, Array]]
    compute_obs: Callable[[State, Data], Array]
    compute_reward: Callable[[Transition], tuple[FloatLike, Any]]
    reads_previous_data: bool = False
