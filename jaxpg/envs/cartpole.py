"""Cartpole-rllab: rllab's Box2D cart-pole, the "Cartpole" of the SVRPG papers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpg.core.spaces import Continuous
from jaxpg.core.types import Array, Env, FloatLike, Key

HORIZON = 100
RESET_RANGE = (0.12, 0.2, 0.01, 0.2)  # the maximum magnitude of each initial observation
POLE_WIDTH = 0.1  # in m


class CartpoleState(NamedTuple):
    """The state. Checkpoints store the names of its fields."""

    x: Array  # the cart's position, in m
    speed: Array  # the cart's velocity, in m/s
    angle: Array  # the pole's, in rad, anticlockwise from upright
    spin: Array  # the pole's angular velocity, in rad/s
    observed_angle: Array  # differs from `angle` only between a reset and the first step


class CartpoleDynamics(NamedTuple):
    """The inertia of the cart and its pole."""

    cart_mass: FloatLike  # in kg
    pole_mass: FloatLike
    half_length: FloatLike  # of the pole, in m

    @property
    def pole_inertia(self) -> FloatLike:
        """The pole's moment of inertia about its centre, in kg·m²."""
        return self.pole_mass * (4 * self.half_length**2 + POLE_WIDTH**2) / 12

    def solve_mass_matrix(
        self, angle: Array, linear: FloatLike, angular: FloatLike
    ) -> tuple[Array, Array]:
        """Return M⁻¹ (`linear`, `angular`), for the 2×2 mass matrix M at `angle`."""
        total_mass = self.cart_mass + self.pole_mass
        hinge_inertia = self.pole_inertia + self.pole_mass * self.half_length**2
        coupling = self.pole_mass * self.half_length * jnp.cos(angle)
        determinant = total_mass * hinge_inertia - coupling**2
        return (
            (hinge_inertia * linear + coupling * angular) / determinant,
            (coupling * linear + total_mass * angular) / determinant,
        )

    def enforce_hinge_constraint(self, obs: Array) -> CartpoleState:
        """Return the state to which Box2D's solver projects the initial observation `obs`.

        rllab's reset moves the cart without the pole, which violates the hinge between them.
        """
        x, velocity, angle, angular_velocity = obs
        velocity, angular_velocity = self.solve_mass_matrix(
            angle, self.cart_mass * velocity, self.pole_inertia * angular_velocity
        )
        x, angle_correction = self.solve_mass_matrix(angle, self.cart_mass * x, 0.0)
        return CartpoleState(x, velocity, angle + angle_correction, angular_velocity, angle)


def make_cartpole(
    gravity: FloatLike = 10.0,
    cart_mass: FloatLike = 1.0,
    pole_mass: FloatLike = 0.1,
    half_length: FloatLike = 0.5,
    max_force: FloatLike = 10.0,
    dt: FloatLike = 0.05,
    max_position: FloatLike = 2.4,
    max_angle: FloatLike = 0.2,
) -> Env:
    """Return the task of balancing a pole on a cart, at a reward of about 10 for each step.

    The observation is (position, velocity, angle, angular velocity), and all units are SI.
    The action is clipped to [−1, 1] and scales `max_force`. An episode terminates beyond
    `max_position` or `max_angle`.
    """
    dynamics = CartpoleDynamics(cart_mass, pole_mass, half_length)

    def reset(key: Key) -> tuple[CartpoleState, Array]:
        obs = jnp.array(RESET_RANGE) * jax.random.uniform(key, (4,), minval=-1)
        return dynamics.enforce_hinge_constraint(obs), obs

    def step(
        key: Key, state: CartpoleState, action: Array
    ) -> tuple[CartpoleState, Array, Array, Array]:
        force = max_force * jnp.clip(action[0], -1, 1)
        mass_moment = pole_mass * half_length * jnp.sin(state.observed_angle)
        acceleration, angular_acceleration = dynamics.solve_mass_matrix(
            state.observed_angle, force - mass_moment * state.spin**2, gravity * mass_moment
        )
        velocity = state.speed + dt * acceleration
        angular_velocity = state.spin + dt * angular_acceleration
        x, angle = state.x + dt * velocity, state.angle + dt * angular_velocity
        terminated = (jnp.abs(x) > max_position) | (jnp.abs(angle) > max_angle)
        reward = jnp.where(terminated, 0, 10 - (1 - jnp.cos(angle)) - 1e-5 * force**2)
        obs = jnp.stack([x, velocity, angle, angular_velocity])
        return CartpoleState(x, velocity, angle, angular_velocity, angle), obs, reward, terminated

    return Env(reset, step, HORIZON, Continuous((1,)))
