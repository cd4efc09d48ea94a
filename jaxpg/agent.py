"""A trained policy with its parameters, which acts, plays episodes, and is saved and loaded."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpg.core import observations, prng, spaces
from jaxpg.core.types import Array, Env, Key, Params, Policy, PyTree, select_action
from jaxpg.execution.backend import Backend
from jaxpg.networks import checks, serialization
from jaxpg.rendering.renderers import render_states
from jaxpg.rendering.video import Video, validate_video_path
from jaxpg.rollout.sampler import RolloutSampler
from jaxpg.storage import directories, probes, trees
from jaxpg.storage.directories import DirectoryPath, StoreError
from jaxpg.storage.record import Record

# A saved agent stores its policy's outputs on observations that are filled with each of these
# values, to verify the policy that it is loaded with. The keys and the values are stored format.
PROBE_VALUES = {"probe": [1.0], "wide probe": [-100.0, -3.0, -0.1, 0.0, 0.1, 3.0, 100.0]}


class Episode(NamedTuple):
    """One episode of `T` steps, as NumPy arrays.

    Attributes:
        states: `[T + 1, ...]`, the environment's states, including the final one.
        observations: `[T + 1, ...]`, including the final one.
        actions: `[T, ...]`, as sampled, never clipped.
        rewards: `[T]`.
    """

    states: PyTree
    observations: PyTree
    actions: PyTree
    rewards: np.ndarray


@dataclass(frozen=True, eq=False)
class Agent:
    """A policy with its parameters. Get one from `runs.agent(seed=3)` or `Agent.load`.

    Attributes:
        policy: The policy.
        params: Its parameters.
        obs_shapes: The shapes and dtypes of one observation, as in `jaxpg.check(env).obs`.
        env: The environment, which `episode` and `render` need. Actions are clipped to its bounds.
        action_space: The space to whose bounds actions are clipped if `env` is None. If both are
            None, actions are not clipped.
    """

    policy: Policy
    params: Params
    obs_shapes: PyTree
    env: Env | None = None
    action_space: spaces.SpaceTree | None = None

    def act(self, obs: PyTree, key: Key | None = None) -> PyTree:
        """Return the action of a feedforward policy, as `env.step` receives it in training.

        Args:
            obs: One observation, or a batch of them along leading axes. Dtypes that differ from
                the environment's are cast if no value changes.
            key: The key with which actions are sampled, or None for the most likely action. A
                batch takes one key, or one for each observation.

        Returns:
            An action for each observation, clipped to the bounds of the action space.

        Raises:
            ValueError: If the policy is recurrent, or `obs` or `key` has the wrong shape.
            TypeError: If `obs` cannot be cast to the environment's dtypes.
        """
        if self.policy.is_recurrent:
            raise ValueError(
                "this policy is recurrent: use action, memory = agent.step(memory, obs, key)"
            )
        action, _ = self.step(None, obs, key)
        return action

    def step(self, memory: PyTree, obs: PyTree, key: Key | None = None) -> tuple[PyTree, PyTree]:
        """Return the action of a recurrent or feedforward policy, and its next memory.

        Args:
            memory: None at the start of an episode, and then the last call's result.
            obs: One observation or a batch, as in `act`.
            key: One key, a batch of keys or None, as in `act`.

        Returns:
            The action as in `act`, and the memory, which is None for a feedforward policy.

        Raises:
            ValueError: If `memory`, `obs` or `key` has the wrong shape.
            TypeError: If `obs` cannot be cast to the environment's dtypes.
        """
        obs = observations.convert_to_arrays(obs, self.obs_shapes)
        batch_shape = observations.get_batch_shape(obs, self.obs_shapes)
        obs = jax.tree.map(
            lambda leaf, shape: observations.cast_losslessly(leaf, shape.dtype),
            obs,
            self.obs_shapes,
        )
        if key is not None and _get_key_batch_shape(key) not in ((), batch_shape):
            raise ValueError(
                f"key must be one key, or keys of the batch's shape {batch_shape}, not of shape "
                f"{_get_key_batch_shape(key)}"
            )
        memory = self._validate_memory(memory, batch_shape)
        return self._step_function(self.params, memory, obs, key)

    def episode(self, key: Key, *, mode: bool = False) -> Episode:
        """Play one episode, which is the first that `problem.sample` gives for the same key.

        Args:
            key: The key for the environment and the actions.
            mode: Whether to take the most likely actions instead of sampling them.

        Returns:
            The episode's `states`, `observations`, `actions` and `rewards`.

        Raises:
            ValueError: If the agent has no environment.
        """
        padded_episode = self._episode_function(prng.get_key_data(key), self.params, greedy=mode)
        length, states, obs, actions, rewards = jax.device_get(padded_episode)
        states, obs = jax.tree.map(lambda x: x[: length + 1], (states, obs))
        actions, rewards = jax.tree.map(lambda x: x[:length], (actions, rewards))
        return Episode(states, obs, actions, rewards)

    def render(
        self,
        key: Key,
        path: str | os.PathLike | None = None,
        *,
        mode: bool = False,
        draw: Any = None,
    ) -> Video:
        """Play one `episode` and render it.

        Args:
            key: The key for the environment and the actions.
            path: A `.gif` or `.mp4` file in which to save the video, or None.
            mode: Whether to take the most likely actions instead of sampling them.
            draw: For your own environment, a function `draw(ax, state)` that draws one state with
                matplotlib, or the `mujoco.MjModel` of states that have a `qpos`.

        Returns:
            The video, which a notebook displays.

        Raises:
            ValueError: If the agent has no environment, or the environment has no renderer.
        """
        video_path = None if path is None else validate_video_path(path)
        video = render_states(self._get_env(), self.episode(key, mode=mode).states, draw)
        if video_path is not None:
            video.save(video_path)
        return video

    def save(self, directory: DirectoryPath) -> None:
        """Save the parameters and, for a built-in policy, the settings that rebuild it.

        Args:
            directory: A new or empty local directory.

        Raises:
            ValueError: If `directory` holds results or other files, or cannot be written.
        """
        path = directories.resolve_directory(directory)
        meta = {
            "kind": "agent",
            "network": trees.describe_layout(self.params),
            "policy": serialization.describe_policy(
                self.policy, self.obs_shapes, self._get_action_space()
            ),
        }
        record = Record(meta, _compute_probes(self))
        record.set_arrays("params/", jax.device_get(trees.flatten_by_path(self.params)))
        with directories.lock_directory(path):
            if directories.list_checkpoints(path):
                raise StoreError(f"{path} holds results already: choose an empty directory")
            directories.write_record(path, record)

    @classmethod
    def load(
        cls, directory: DirectoryPath, env: Env | None = None, policy: Policy | None = None
    ) -> "Agent":
        """Load a saved agent, and verify that it gives the outputs that it gave when it was saved.

        A built-in policy is rebuilt from its saved settings: `policies.mlp`, `policies.recurrent`,
        their normalised forms, and the policies of `default_algorithm`. Code is never stored.

        Args:
            directory: The directory that `save` wrote.
            env: The environment. It is needed for `episode` and `render`, together with `policy`,
                and if observations or actions hold a custom pytree node such as a `NamedTuple`.
            policy: The policy that was trained. It is needed for your own network or activation
                function, and for an agent saved before format 6. If it comes from the
                `default_algorithm` call that trained the agent, and a release has retuned that
                default since, the saved settings are used instead.

        Returns:
            The agent. It clips its actions to the action space's bounds, also without `env`.

        Raises:
            ValueError: If `directory` holds no agent, a needed argument is None, or the policy's
                parameter shapes or outputs differ from the saved ones.
        """
        record = directories.read_record(directories.resolve_directory(directory))
        if record.meta.get("kind") != "agent":
            raise StoreError(f"{directory} holds runs: open it with jaxpg.load")
        if policy is None:
            return _rebuild_agent(directory, record, env)
        if env is None:
            raise ValueError("policy needs env too: use Agent.load(directory, env, policy)")
        try:
            return _restore_agent(directory, record, env, policy)
        except StoreError:
            if not serialization.is_same_default(record.meta.get("policy"), policy):
                raise
        return _rebuild_agent(directory, record, env)

    def _get_env(self) -> Env:
        if self.env is None:
            raise ValueError(
                "this agent has no environment: use Agent.load(directory, env) or "
                "Agent(..., env=env)"
            )
        return self.env

    def _get_action_space(self) -> spaces.SpaceTree | None:
        return self.action_space if self.env is None else self.env.action_space

    def _validate_memory(self, memory: PyTree, batch_shape: tuple[int, ...]) -> PyTree:
        """Return `memory` if it fits `batch_shape`, or the initial memory if it is None."""
        initial_memory = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, batch_shape + leaf.shape), self.policy.memory
        )
        if memory is None:
            return initial_memory
        actual, expected = jax.tree.map(np.shape, (memory, initial_memory))
        if actual != expected:
            raise ValueError(
                f"memory has the shapes {actual}, not {expected}: pass None, or what the last step "
                "returned for this batch"
            )
        return memory

    @cached_property
    def _step_function(self) -> Callable:
        """The compiled `step(params, memory, obs, key)`, for validated inputs."""
        policy, obs_shapes, action_space = self.policy, self.obs_shapes, self._get_action_space()

        def step_single(params: Params, memory: PyTree, obs: PyTree, key: Key | None) -> tuple:
            distribution, memory = policy.step(params, memory, obs)
            action = select_action(distribution, key)
            if action_space is not None:
                action = spaces.clip_action(action_space, action, strict=True)
            return action, memory

        def step_batch(params: Params, memory: PyTree, obs: PyTree, key: Key | None) -> tuple:
            batch_shape = observations.get_batch_shape(obs, obs_shapes)
            if key is not None and _get_key_batch_shape(key) != batch_shape:
                key = jax.random.split(key, batch_shape)
            step = step_single
            for _ in batch_shape:
                step = jax.vmap(step, (None, 0, 0, 0))
            return step(params, memory, obs, key)

        return jax.jit(step_batch)

    @cached_property
    def _episode_function(self) -> Callable:
        """The compiled `RolloutSampler.record_episode`."""
        env = self._get_env()
        shapes = checks.infer_shapes(env, self.policy)
        sampler = RolloutSampler.create(env, self.policy, shapes, Backend.from_plan())
        return jax.jit(sampler.record_episode, static_argnames="greedy")


def _rebuild_agent(directory: DirectoryPath, record: Record, env: Env | None) -> Agent:
    """Return the agent in `record`, with the policy that its saved settings describe."""
    prefix = f"cannot rebuild the agent in {directory}"
    remedy = "pass the policy that was trained, as in Agent.load(directory, env, policy)"
    if "policy" not in record.meta:
        raise StoreError(f"{prefix}, which was saved before format 6: {remedy}")
    if (description := record.meta["policy"]) is None:
        raise StoreError(
            f"{prefix}: the code of its custom network or activation is not stored, so {remedy}"
        )
    if env is None and not serialization.has_spaces(description):
        raise StoreError(
            f"{prefix}: its observations or actions hold a custom pytree node, whose class is not "
            "stored, so use Agent.load(directory, env)"
        )
    try:
        policy_env = serialization.make_placeholder_env(description) if env is None else env
        policy = serialization.rebuild_policy(description, policy_env)
    except serialization.UnknownSettingError as error:
        raise StoreError(f"{prefix}: {error}. Either upgrade jaxpg, or {remedy}") from error
    agent = _restore_agent(directory, record, policy_env, policy)
    return replace(agent, env=None, action_space=policy_env.action_space) if env is None else agent


def _restore_agent(directory: DirectoryPath, record: Record, env: Env, policy: Policy) -> Agent:
    """Return `policy` with the parameters in `record`, if it reproduces the saved outputs."""
    shapes = checks.infer_shapes(env, policy)
    saved_layout, layout = record.meta["network"], trees.describe_layout(shapes.params)
    if saved_layout != layout:
        raise StoreError(
            f"{directory} is for a network with {saved_layout}, but the policy has {layout}: "
            f"pass the environment and the policy that were trained{record.migration_hint}"
        )
    params = trees.unflatten_by_path(shapes.params, record.get_arrays("params/"))
    agent = Agent(policy, jax.tree.map(jnp.asarray, params), shapes.obs, env)
    actual_probes = _compute_probes(agent)
    if "wide probe" not in record.arrays:  # Format 1 does not have it.
        del actual_probes["wide probe"]
    saved_probes = {name: record.arrays[name] for name in actual_probes}
    if probes.list_changed_probes(saved_probes, actual_probes):
        raise StoreError(
            f"policy outputs differ from those saved in {directory}: pass the environment and "
            "the policy that were trained, with the same action bounds, activation and std"
        )
    return agent


def _compute_probes(agent: Agent) -> dict[str, np.ndarray]:
    """Return a summary of the outputs of `agent.policy` for each item of `PROBE_VALUES`."""

    def fill_leaf(value: float, shape: jax.ShapeDtypeStruct) -> Array:
        is_float = jnp.issubdtype(shape.dtype, jnp.floating)
        return jnp.full((1, *shape.shape), value if is_float else value > 0, shape.dtype)

    def compute_outputs(value: float) -> Array:
        obs = jax.tree.map(partial(fill_leaf, value), agent.obs_shapes)
        return probes.probe_network(agent.policy, agent.params, obs)

    return {
        name: np.concatenate([compute_outputs(value) for value in values])
        for name, values in PROBE_VALUES.items()
    }


def _get_key_batch_shape(key: Key) -> tuple[int, ...]:
    """Return the shape of an array of typed or raw keys, which is `()` for one key."""
    return np.shape(prng.unwrap_keys(key))[:-1]
