"""What a run has to fit into."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from finetune.distributed.cuda_support import require_usable_gpus
from finetune.errors import FinetuneError

GIB = 1 << 30
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# The microseconds of CPU time that a container may use in a period, and that period: in cgroup v2, and in v1.
_CPU_QUOTAS = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


@dataclass(frozen=True)
class Hardware:
    """Totals, not what is free just now: the same command on the same machine then makes the same choices."""

    ranks: int
    local_ranks: int
    gpu_bytes: int | None
    """None for ranks on the CPU."""
    host_bytes: int | None
    """None for a machine that is not this one."""

    @classmethod
    def here(cls, ranks: int) -> "Hardware":
        import torch

        require_usable_gpus(range(ranks))
        cards = [torch.cuda.get_device_properties(index).total_memory for index in range(visible_gpus())[:ranks]]
        return cls(ranks, ranks, min(cards, default=None), host_memory())


def visible_gpus() -> int:
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def is_slow_on_cpu(precision: str) -> bool:
    """Without instructions for a 16-bit type, torch multiplies its matrices up to a hundred times more slowly."""
    import torch

    if precision == "fp32":
        return False
    return not (
        torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, f"_is_mkldnn_{precision}_supported")()
    )


def usable_cores() -> int:
    """Count the cores that this process may run on, or fewer if its container's CPU quota is worth fewer."""
    # macOS has no affinity.
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for paths in _CPU_QUOTAS:
        # No quota is written as "max", or as -1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for path in paths for word in Path(path).read_text().split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def host_memory() -> int:
    sizes = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def is_out_of_memory(error: BaseException) -> bool:
    """torch, its libraries and the kernel each say it in another way."""
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "_status_alloc_failed")
    is_said = isinstance(error, RuntimeError | OSError) and any(phrase in str(error).lower() for phrase in phrases)
    return is_said or isinstance(error, MemoryError)


@contextmanager
def out_of_memory_advice(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise FinetuneError(f"Out of memory. {advice()}") from error


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"
