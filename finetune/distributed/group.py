"""The process group, and the few things that ranks tell each other outside the engine."""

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

from finetune.distributed.hardware import Hardware, host_memory
from finetune.errors import FinetuneError

T = TypeVar("T")
_HEARTBEAT_SECONDS = 1


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    device: torch.device

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def all_reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        total = values.clone()
        dist.all_reduce(total)
        return total

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over the ranks, in one message."""
        if self.size == 1:
            return list(map(int, numbers))
        row = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(row, dist.ReduceOp.MAX)
        return row.tolist()

    def on_all_ranks(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank. If it fails on one, it fails on all alike."""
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
        """As `each`, for work that may outlast a collective's timeout on some ranks. It must use no collective."""
        finished = threading.Event()

        def keep_in_touch() -> None:
            while self.all_reduce_max([not finished.wait(_HEARTBEAT_SECONDS)])[0]:
                pass

        def work_in_touch() -> T:
            with ThreadPoolExecutor(max_workers=1) as thread:
                heartbeat = thread.submit(keep_in_touch)
                try:
                    return work()
                finally:
                    finished.set()
                    heartbeat.result()

        return self.on_all_ranks(work_in_touch)

    def gather_results(self, work: Callable[[], T]) -> list[T]:
        """As `each`, and returns every rank's result."""
        return self.all_gather_object(self.on_all_ranks(work))

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0 while the others wait, and give all of them its result or its failure."""
        results: list[Any] = self.gather_results(lambda: work() if self.rank == 0 else None)
        return results[0]

    def local_peers(self) -> list[int]:
        """Process ids of the other ranks that our launcher started."""
        launcher = (socket.gethostname(), os.getppid(), psutil.Process(os.getppid()).create_time())
        return [
            pid
            for theirs, pid in self.all_gather_object((launcher, os.getpid()))
            if theirs == launcher and pid != os.getpid()
        ]

    def peak_memory(self) -> int:
        """The most bytes that this rank has held: tensors on a GPU, resident memory on the CPU."""
        if self.device.type == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return torch.accelerator.max_memory_allocated(self.device)

    def hardware(self) -> Hardware:
        """The least of any rank's, so that all ranks make one plan."""
        on_gpu = self.device.type == "cuda"
        card = torch.cuda.get_device_properties(self.device).total_memory if on_gpu else 0
        names, cards, hosts = zip(*self.all_gather_object((socket.gethostname(), card, host_memory())), strict=True)
        return Hardware(self.size, max(map(names.count, names)), min(cards) or None, min(hosts))
