"""Groups of adjacent ranks, which share a copy of the experts or the tokens of a micro-batch."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from finetune.distributed.parallel_dims import COLLECTIVE_TIMEOUT


@dataclass(frozen=True)
class Subgroup:
    """This rank's group. The default is a rank by itself."""

    size: int = 1
    rank: int = 0
    process_group: Any = None
    """This is None if the group is the whole job."""

    def share(self, count: int) -> range:
        """Return this rank's share of that many things. If they do not divide, some ranks have one more than others."""
        return range(-(-count * self.rank // self.size), -(-count * (self.rank + 1) // self.size))

    def all_gather(self, values: torch.Tensor) -> torch.Tensor:
        """Concatenate the ranks' tensors, which have one shape, along their first axis. No gradient flows back."""
        if self.size == 1:
            return values
        gathered = values.new_empty(self.size * len(values), *values.shape[1:])
        dist.all_gather_into_tensor(gathered, values.contiguous(), group=self.process_group)
        return gathered


@cache
def join_subgroup(size: int) -> Subgroup:
    """Divide the job into groups of that size, and return this rank's. All ranks make the first such call together."""
    if size == 1:
        return Subgroup()
    # Sharing ZeRO's communicator, where that is possible, saves NCCL's buffers.
    group = None if size == dist.get_world_size() else dist.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)[0]
    return Subgroup(size, dist.get_rank() % size, group)
