"""What a process knows of its place in the job from the launcher's environment, before torch is imported."""

import ctypes
import os
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from finetune.distributed.hardware import usable_cores

# M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, and M_MXFAST, whose small blocks would keep large holes apart.
_MALLOC_OPTIONS = {-3: 32 << 20, -1: 256 << 20, 1: 0}
# M_MMAP_MAX and M_TRIM_THRESHOLD.
_KEEP_ALL = {-4: 0, -1: -1}
_MAP_FROM_ONE_MIB = {-3: 1 << 20}


def global_rank() -> int:
    return int(os.environ.get("RANK", 0))


def share_cores() -> None:
    """Left alone, every rank would start a thread for each core. Call this before torch is imported."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // int(os.environ.get("LOCAL_SIZE", 1)))))


def expect_varying_sizes() -> None:
    """Every pass has another size, and torch's defaults suppose that sizes repeat. Call this before it is imported."""
    # WSL2's driver lacks the virtual memory calls that expandable segments need.
    if "PYTORCH_ALLOC_CONF" not in os.environ and "microsoft" not in platform.release().lower():
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # On the CPU each shape gets a kernel of about half a MiB, and a thousand would be kept.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def reuse_freed_memory(*, however_large: bool) -> None:
    """For passes on the CPU. glibc would return each pass's tensors to the kernel, and fault them in again.

    Keeping the large ones too leaves large holes.
    """
    _set_malloc_options(_MALLOC_OPTIONS | (_KEEP_ALL if however_large else {}))


def return_freed_memory() -> None:
    """For quantized layers on the CPU. Activations would settle in the hole that each unpacked matrix leaves.

    The next matrix would then not fit there, and the heap would grow to the size of the unquantized model.
    """
    _set_malloc_options(_MAP_FROM_ONE_MIB)


def _set_malloc_options(options: dict[int, int]) -> None:
    with suppress(AttributeError):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def first_to_fail() -> bool:
    """True in just one of a launcher's ranks, so that a failure which all of them meet is printed once."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return True
    try:
        launcher = psutil.Process(os.getppid())
        job = f"{launcher.pid}-{launcher.create_time():.0f}-{os.environ.get('MASTER_PORT')}"
        Path(tempfile.gettempdir(), f"glm-finetune-{job}.failed").touch(exist_ok=False)
    except FileExistsError:
        return False
    except (OSError, psutil.Error):
        return global_rank() == 0
    return True
