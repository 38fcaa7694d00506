"""How the ranks of a job divide its work."""

from dataclasses import dataclass
from datetime import timedelta

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""This is long enough for one machine to wait while another writes a checkpoint to a slow disk."""


@dataclass(frozen=True)
class ParallelDims:
    """The degree of each kind of parallelism. ZeRO partitions weights and optimizer state over all ranks regardless.

    Ranks form a [data, sequence] grid, in row-major order. Code that splits data, sums a metric or seeds dropout asks
    for `data` and `data_rank`, and never uses the world size or the global rank.
    """

    data: int
    """The number of data-parallel groups. Each gets micro-batches of its own."""
    sequence: int = 1
    """The number of adjacent ranks that get the same micro-batches. Each of them computes all of their tokens."""
    experts: int = 1
    """The number of adjacent ranks over which frozen routed experts are spread. This is no further axis."""

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self.data * self.sequence

    def data_rank(self, rank: int) -> int:
        """Return the index of the data-parallel group that a global rank belongs to."""
        return rank // self.sequence
