"""The GPUs, memory and cores that a run has, and what happens when memory runs out."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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


def cpu_adam_writes_bf16() -> bool:
    """Tell whether DeepSpeed's CPU Adam writes bf16 weights itself on this CPU. Its AVX2 and SVE kernels do not."""
    import torch

    return not torch.backends.cpu.get_cpu_capability().startswith(("AVX2", "SVE"))


@dataclass(frozen=True)
class Hardware:
    """What the planner plans for. Sizes are totals and not what is free now, so one command always gets one plan."""

    ranks: int
    local_ranks: int
    """The most ranks on one machine."""
    gpu_bytes: int | None
    """The memory of one GPU, or None for ranks on the CPU."""
    host_bytes: int | None
    """The memory of one machine, or None when planning for a machine other than this one."""
    cpu_adam_writes_bf16: bool = field(default_factory=cpu_adam_writes_bf16)

    @classmethod
    def here(cls, ranks: int) -> "Hardware":
        """Describe this machine, with that many ranks."""
        import torch

        require_usable_gpus(range(ranks))
        gpus = [torch.cuda.get_device_properties(index).total_memory for index in range(visible_gpus())[:ranks]]
        return cls(ranks, ranks, min(gpus, default=None), host_memory())


def visible_gpus() -> int:
    """Count the GPUs that a run would use."""
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def is_slow_on_cpu(precision: str) -> bool:
    """Tell whether this CPU emulates a 16-bit type, which makes matrix products up to a hundred times slower."""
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
    """Return the machine's memory in bytes, or its container's limit if that is lower."""
    sizes = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise an out-of-memory error, which torch, its libraries and the kernel each word differently."""
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "_status_alloc_failed")
    is_said = isinstance(error, RuntimeError | OSError) and any(phrase in str(error).lower() for phrase in phrases)
    return is_said or isinstance(error, MemoryError)


@contextmanager
def out_of_memory_advice(advice: Callable[[], str]) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a message that says what to change."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise FinetuneError(f"Out of memory. {advice()}") from error


def gib(size: float) -> str:
    """Format a number of bytes in GiB, or in MiB if it is less than one."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.0f} MiB"
