"""How the ranks of a job divide its work."""

from dataclasses import dataclass
from datetime import timedelta

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""This is long enough for one machine to wait while another writes a checkpoint to a slow disk."""


@dataclass(frozen=True)
class ParallelDims:
    """The degree of each kind of parallelism. ZeRO partitions weights and optimizer state over all ranks regardless.

    Ranks form a [data, sequence] grid, in row-major order. The grid may differ from step to step, so a `GlobalBatch`
    has its own. Code that splits a step's data or sums its metrics must ask that, and not the world size.
    """

    data: int
    """The number of data-parallel groups. Each gets micro-batches of its own."""
    sequence: int = 1
    """The number of adjacent ranks that share each micro-batch. Each of them holds a slice of its tokens."""
    experts: int = 1
    """The number of adjacent ranks over which frozen routed experts are spread. This is no further axis."""

    def data_rank(self, rank: int) -> int:
        """Return the index of the data-parallel group that a global rank belongs to."""
        return rank // self.sequence
