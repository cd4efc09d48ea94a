"""The state of a run between updates, and the report of one update."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from jaxpg.algorithms.counts import Count
from jaxpg.core.types import Array, Params, PyTree


def expose_shadowed_entries[T](cls: type[T]) -> type[T]:
    """Route `count` and `index` to `cls.__getattr__`. The methods of a tuple would shadow them."""
    for name in ("count", "index"):
        setattr(cls, name, property(partial(cls.__getattr__, name=name)))  # type: ignore[attr-defined]
    return cls


@expose_shadowed_entries
class State(NamedTuple):
    """A run between two updates.

    If `memory` is a named tuple, its fields are also attributes of the state, such as
    `state.anchor` and `state.critic`.

    Attributes:
        params: The parameters of the policy.
        memory: The method's own state.
        sampled: The trajectories so far, as a 64-bit count. Read it with `int(state.sampled)`.
        live_steps: The environment steps so far, without the padding after the end of an episode.
            It is a 64-bit count too.
        updates: The number of updates so far.
        diverged_at: The trajectory count at which an update was first not finite, or −1.
        output_params: One of the iterates at which updates were made, drawn uniformly.
        key: The data of a PRNG key, `uint32[2]`. With `updates` it fixes the next update's draws.
    """

    params: Params
    memory: PyTree
    sampled: Count
    live_steps: Count
    updates: Array
    diverged_at: Array
    output_params: Params
    key: Array

    @property
    def trajectories(self) -> Array:
        """`sampled` as an int32 array, which saturates at 2³¹ − 1."""
        return self.sampled.int32

    @property
    def diverged(self) -> Array:
        """Whether an update was not finite. The run then keeps its last finite parameters."""
        return self.diverged_at >= 0

    def __getattr__(self, name: str) -> Any:
        return get_named_entry(self, getattr(self.memory, "_asdict", dict)(), name)


@expose_shadowed_entries
class Info(NamedTuple):
    """The report of one update. Each entry of `scalars` is also an attribute, such as `info.kl`.

    Attributes:
        mean_return: The mean undiscounted return of complete episodes. NaN until one has ended.
        live_steps: The environment steps of this update, as a uint32.
        gradient: The estimate of ∇J that the update used, or None if the method reports none.
        scalars: The method's own diagnostics, by name.
    """

    mean_return: Array
    live_steps: Array
    gradient: Params
    scalars: dict[str, Array]

    def __getattr__(self, name: str) -> Any:
        return get_named_entry(self, self.scalars, name)


def get_named_entry(owner: tuple, entries: Any, name: str) -> Any:
    """Return `entries[name]`, or raise the `AttributeError` of a missing field of `owner`."""
    if not (isinstance(entries, Mapping) and name in entries):
        raise AttributeError(f"{type(owner).__name__} has no field {name!r}")
    return entries[name]
