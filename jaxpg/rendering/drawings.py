"""For each built-in task, a function that draws one state on matplotlib axes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxpg.envs.cartpole import CartpoleState
from jaxpg.envs.mountain_car import MAX_POSITION, MIN_POSITION

AGENT_COLOR, GOAL_COLOR, GROUND_COLOR = "#0072B2", "#D55E00", "#999999"


def draw_cartpole(settings: Mapping[str, Any], ax: Any, state: CartpoleState) -> None:
    """Draw the track, the cart and the pole. A positive angle tilts the pole to the left."""
    pole_length, max_x = 2 * settings["half_length"], settings["max_position"]
    ax.plot([-max_x, max_x], [0, 0], "|-", color=GROUND_COLOR)
    cart_x = state.x + np.array([-0.3, 0.3, 0.3, -0.3])
    ax.fill(cart_x, [-0.12, -0.12, 0.12, 0.12], color=AGENT_COLOR)
    tip_x, tip_y = state.x - pole_length * np.sin(state.angle), pole_length * np.cos(state.angle)
    ax.plot([state.x, tip_x], [0, tip_y], color=GOAL_COLOR, linewidth=4)
    ax.set(xlim=(-max_x - 0.4, max_x + 0.4), ylim=(-1, pole_length + 1), aspect="equal")


def draw_mountain_car(settings: Mapping[str, Any], ax: Any, state: np.ndarray) -> None:
    """Draw the valley, the flag at the goal, and the car."""
    position, goal = state[0], settings["goal_position"]
    ground_x = np.linspace(MIN_POSITION, MAX_POSITION)
    ax.plot(ground_x, np.sin(3 * ground_x), color=GROUND_COLOR)
    flag_y = np.sin(3 * goal) + np.array([0, 0.3])
    ax.plot([goal, goal], flag_y, ">-", color=GOAL_COLOR, markevery=[1])
    ax.plot(position, np.sin(3 * position) + 0.08, "o", color=AGENT_COLOR, markersize=14)
    ax.set(xlim=(MIN_POSITION - 0.1, MAX_POSITION + 0.1), ylim=(-1.2, 1.5))


def draw_lqr(_: Mapping[str, Any], ax: Any, state: np.ndarray) -> None:
    """Draw the origin and the point mass, with its velocity as an arrow."""
    position, velocity = state
    max_x = max(2.2, 1.6 * abs(position))
    ax.axhline(color=GROUND_COLOR)
    ax.plot(0, 0, "|", color=GOAL_COLOR, markersize=30)
    ax.plot(position, 0, "o", color=AGENT_COLOR, markersize=14)
    ax.arrow(position, 0.2, velocity / 2, 0, head_width=0.05, color=AGENT_COLOR)
    ax.set(xlim=(-max_x, max_x), ylim=(-1, 1))


def draw_chain(settings: Mapping[str, Any], ax: Any, state: np.ndarray) -> None:
    """Draw the row of states, the current one, and the rewards at both ends."""
    state_count = settings["states"]
    last_state = state_count - 1
    ax.plot(range(state_count), np.zeros(state_count), "o-", color=GROUND_COLOR, markersize=10)
    ax.plot(state, 0, "o", color=AGENT_COLOR, markersize=22)
    for x, name in ((0, "left_reward"), (last_state, "right_reward")):
        ax.text(x, 0.25, f"{settings[name]:+g}", color=GOAL_COLOR, ha="center")
    ax.set(xlim=(-0.6, last_state + 0.6), ylim=(-1, 1))


# For each task: a function of (settings, ax, state), and the playback duration of a step in s.
DRAWINGS: dict[str, tuple[Callable, float]] = {
    "Cartpole-rllab": (draw_cartpole, 0.05),
    "MountainCar-rllab": (draw_mountain_car, 0.02),
    "LQR-exact": (draw_lqr, 0.3),
    "Chain-exact": (draw_chain, 0.4),
}
