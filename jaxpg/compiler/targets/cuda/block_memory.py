"""The shared memory and the barriers of a thread block.

All threads of a block follow the same control flow, and each computes all small arrays. They divide
the work only within a phase, which writes one array. `BlockMemory` records which arrays each
segment of the code reads and writes, and derives addresses and barriers from that.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

ALIGNMENT = 16  # bytes, the widest load of a thread

type MemorySpace = Literal["shared", "scratch"]  # on the multiprocessor, or in DRAM


@dataclass(eq=False)
class Allocation:
    """An array that all threads of a block can read and write.

    Attributes:
        memory: That of the block.
        pointer: The LLVM register with its address.
        size_bytes: A multiple of `ALIGNMENT`.
        has_priority: Whether it gets shared memory first, because it is read repeatedly.
    """

    memory: "BlockMemory"
    pointer: str
    size_bytes: int
    has_priority: bool = False

    def record_read(self) -> None:
        """Note that the current segment reads the array."""
        self.memory.segments[-1].reads.add(self)

    def record_write(self) -> None:
        """Note that the current segment writes the array."""
        self.memory.segments[-1].writes.add(self)


@dataclass
class Segment:
    """The instructions from `line` up to the next line before which a barrier may be inserted."""

    line: int
    starts_with_branch: bool = False
    reads: set[Allocation] = field(default_factory=set)
    writes: set[Allocation] = field(default_factory=set)


class Region(NamedTuple):
    """The bytes from `start` up to `end` of a memory `space`."""

    space: MemorySpace
    start: int
    end: int

    def overlaps(self, other: "Region") -> bool:
        """Return whether this region and `other` have a byte in common."""
        return self.space == other.space and self.start < other.end and other.start < self.end


class MemoryPlan(NamedTuple):
    """The region of each allocation, and the lines that a barrier must precede."""

    regions: dict[Allocation, Region]
    barrier_lines: set[int]

    def get_size(self, space: MemorySpace) -> int:
        """Return how many bytes of `space` one block needs."""
        return max((x.end for x in self.regions.values() if x.space == space), default=0)


class BlockMemory:
    """The accesses of one kernel's threads to the memory of their block."""

    def __init__(self) -> None:
        self.segments = [Segment(0)]
        self._allocations: list[Allocation] = []
        self._is_in_phase = False
        self._label_segments: dict[str, int] = {}  # the index of the segment that each label starts
        self._loops: list[range] = []  # of segment indices, inner loops first

    def allocate(self, size_bytes: int) -> Allocation:
        """Return an array of at least `size_bytes`, whose address `create_plan` decides."""
        pointer = f"%array{len(self._allocations)}"
        self._allocations.append(Allocation(self, pointer, size_bytes + -size_bytes % ALIGNMENT))
        return self._allocations[-1]

    def begin_phase(self, line: int) -> None:
        """Start a segment at `line` in which the threads divide the work, and so may diverge."""
        assert not self._is_in_phase, "not all threads would reach a barrier within a phase"
        self._is_in_phase = True
        self.segments.append(Segment(line))

    def end_phase(self, line: int) -> None:
        """End the current phase before `line`."""
        self._is_in_phase = False
        self.segments.append(Segment(line))

    def record_branch(self, line: int, label: str | None, loop_label: str | None) -> None:
        """Implement `Target.record_branch`: a branch of the whole block starts a segment."""
        if self._is_in_phase:
            return
        if loop_label is not None:
            self._loops.append(range(self._label_segments[loop_label], len(self.segments)))
        if label is not None:
            self._label_segments[label] = len(self.segments)
        self.segments.append(Segment(line, starts_with_branch=True))

    def create_plan(self, max_shared_bytes: int) -> MemoryPlan:
        """Assign addresses and barriers. What exceeds `max_shared_bytes` goes to scratch space."""
        lifetimes = self._compute_lifetimes()
        regions: dict[Allocation, Region] = {}
        for array in sorted(lifetimes, key=lambda x: (not x.has_priority, len(lifetimes[x]))):
            occupied = sorted(
                region
                for other, region in regions.items()
                if _ranges_intersect(lifetimes[array], lifetimes[other])
            )
            regions[array] = _find_free_region("shared", array.size_bytes, occupied)
            if regions[array].end > max_shared_bytes:
                regions[array] = _find_free_region("scratch", array.size_bytes, occupied)
        return MemoryPlan(regions, self._find_barriers(regions))

    def _compute_lifetimes(self) -> dict[Allocation, range]:
        """Return the segments in which each array is live, through all iterations of a loop."""
        accesses: dict[Allocation, list[int]] = {array: [] for array in self._allocations}
        for index, segment in enumerate(self.segments):
            for array in segment.reads | segment.writes:
                accesses[array].append(index)
        lifetimes = {x: range(used[0], used[-1] + 1) for x, used in accesses.items() if used}
        for loop in self._loops:
            for array, live in lifetimes.items():
                is_local = live[0] in loop and live[-1] in loop
                if _ranges_intersect(live, loop) and not is_local:
                    lifetimes[array] = range(min(live.start, loop.start), max(live.stop, loop.stop))
        return lifetimes

    def _find_barriers(self, regions: dict[Allocation, Region]) -> set[int]:
        """Separate each write from other accesses to its bytes, and each access from a branch."""
        barrier_lines: set[int] = set()
        pending_reads: set[Region] = set()
        pending_writes: set[Region] = set()
        for segment in self.segments:
            reads = {regions[array] for array in segment.reads}
            writes = {regions[array] for array in segment.writes}
            pending = pending_reads | pending_writes
            has_hazard = _any_overlap(reads, pending_writes) or _any_overlap(writes, pending)
            if has_hazard or (segment.starts_with_branch and pending):
                barrier_lines.add(segment.line)
                pending_reads, pending_writes = set(), set()
            pending_reads |= reads
            pending_writes |= writes
        return barrier_lines


def _ranges_intersect(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _any_overlap(first: set[Region], second: set[Region]) -> bool:
    return any(a.overlaps(b) for a in first for b in second)


def _find_free_region(space: MemorySpace, size_bytes: int, occupied: list[Region]) -> Region:
    """Return the lowest region of `size_bytes` that overlaps none of the sorted `occupied`."""
    region = Region(space, 0, size_bytes)
    for other in occupied:
        if region.overlaps(other):
            region = Region(space, other.end, other.end + size_bytes)
    return region
