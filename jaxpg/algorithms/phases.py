"""What a method gives the driver: the batches to sample, and the functions `init` and `update`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxpg.core.types import Array, Key, Params, PyTree


class Phase(NamedTuple):
    """One batch of an update, for `phased_method`.

    Attributes:
        size: The number of trajectories, or of segments if `steps` is given.
        collect: `collect(key, params, memory) -> (summary, episodes)` samples exactly `size`
            trajectories, and reduces them to the `summary` that `update` needs. `episodes` is a
            `Batch`, or any object with `returns` and `lengths` of shape `[size]`. An optional mask
            `episodes.is_complete`, `[size]`, selects the returns of whole episodes, and only those
            enter `mean_return`.
        due: `due(memory) -> bool` decides whether the next update samples this phase. If not,
            the summary is zeros and costs nothing. None means always.
        steps: The length of each segment, in environment steps, if `collect` samples segments.
            `episodes.episodes_started` is then the number of episodes that began in them.
    """

    size: int
    collect: Callable[[Key, Params, PyTree], tuple[PyTree, Any]]
    due: Callable[[PyTree], Array] | None = None
    steps: int | None = None


class Method(NamedTuple):
    """The functions that the driver calls.

    Attributes:
        init: `init(key, params) -> memory`.
        update: `update(key, params, memory, summaries) -> (params, memory, scalars)`, with one
            summary for each phase. `scalars` is a dict, and may also hold a `"gradient"`.
        phases: The batches of an update.
        min_trajectory_count: The trajectories of the first update, or a lower bound on them.
    """

    init: Callable[[Key, Params], PyTree]
    update: Callable[[Key, Params, PyTree, tuple], tuple[Params, PyTree, Mapping[str, Any]]]
    phases: tuple[Phase, ...]
    min_trajectory_count: int

    @property
    def batch_sizes(self) -> list[int]:
        """The size of each phase."""
        return [phase.size for phase in self.phases]
