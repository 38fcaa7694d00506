"""The process group, and the collectives that ranks use outside the DeepSpeed engine."""

import os
import resource
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from finetune.distributed.hardware import Hardware, cpu_adam_writes_bf16, host_memory
from finetune.distributed.parallel_dims import ParallelDims
from finetune.errors import FinetuneError

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1


@dataclass(frozen=True)
class Group:
    """This rank's view of the job. Every method that communicates must be called by all ranks, in the same order."""

    rank: int
    size: int
    device: torch.device

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all ranks. The result is on this rank's device."""
        total = values.to(self.device, copy=True)
        dist.all_reduce(total)
        return total

    def sum_over_data(self, values: torch.Tensor, dims: ParallelDims) -> torch.Tensor:
        """Sum a tensor over the data-parallel groups. The ranks of a group hold equal values, which count once."""
        return self.all_reduce_sum(values if self.rank % dims.sequence == 0 else torch.zeros_like(values))

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """Return the maximum of each number over all ranks."""
        if self.size == 1:
            return list(map(int, numbers))
        row = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(row, dist.ReduceOp.MAX)
        return row.tolist()

    def on_all_ranks(self, work: Callable[[], T]) -> T:
        """Call `work` on every rank. If it raises a `FinetuneError` on one, all raise it, so that none hangs."""
        failure = None
        try:
            result = work()
        except FinetuneError as error:
            failure = error
        for theirs in self.all_gather_object(failure):
            if theirs:
                raise theirs from failure
        return result

    def with_heartbeat(self, work: Callable[[], T]) -> T:
        """Call `work` on every rank and share its errors, even if it takes longer than a collective's timeout.

        A thread keeps the group alive with an all-reduce each second, so `work` must use no collective itself.
        """
        finished = threading.Event()

        def beat() -> None:
            while self.all_reduce_max([not finished.wait(_HEARTBEAT_SECONDS)])[0]:
                pass

        def work_while_beating() -> T:
            with ThreadPoolExecutor(max_workers=1) as thread:
                heartbeat = thread.submit(beat)
                try:
                    return work()
                finally:
                    finished.set()
                    heartbeat.result()

        return self.on_all_ranks(work_while_beating)

    def gather_results(self, work: Callable[[], T]) -> list[T]:
        """Call `work` on every rank and share its errors. Return every rank's result."""
        return self.all_gather_object(self.on_all_ranks(work))

    def share(self, count: int) -> range:
        """Return this rank's run of that many things. The last ranks may have fewer, or none."""
        size = -(-count // self.size)
        return range(count)[self.rank * size : (self.rank + 1) * size]

    def all_gather_shares(self, own: Sequence[T], count: int) -> list[T]:
        """Return all `count` things, of which each rank has its `share`."""
        size, shares = -(-count // self.size), self.all_gather_object(own)
        return [shares[index // size][index % size] for index in range(count)]

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 while the others wait, and give all ranks its result or its error."""
        results: list[Any] = self.gather_results(lambda: work() if self.rank == 0 else None)
        return results[0]

    def local_peers(self) -> list[int]:
        """Return the process ids of the other ranks that this rank's launcher started."""
        launcher = (socket.gethostname(), os.getppid(), psutil.Process(os.getppid()).create_time())
        ranks = self.all_gather_object((launcher, os.getpid()))
        return [pid for theirs, pid in ranks if theirs == launcher and pid != os.getpid()]

    def peak_memory(self) -> int:
        """Return the most bytes that this rank has held: in tensors on a GPU, and in resident memory on the CPU."""
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.accelerator.max_memory_allocated(self.device)

    def hardware(self) -> Hardware:
        """Describe the job's smallest GPU and smallest host, so that all ranks make the same memory plan."""
        gpu = torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else 0
        own = socket.gethostname(), gpu, host_memory(), cpu_adam_writes_bf16()
        names, gpus, hosts, write_bf16 = zip(*self.all_gather_object(own), strict=True)
        return Hardware(self.size, max(map(names.count, names)), min(gpus) or None, min(hosts), any(write_bf16))
