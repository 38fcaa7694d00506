"""Reads a rank's place in the job from its environment, and tunes its threads and allocators. It imports no torch."""

import ctypes
import fcntl
import os
import platform
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from finetune.distributed.hardware import usable_cores

# These are the numbers of glibc's `mallopt` options.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = 1, -1, -3, -4


def global_rank() -> int:
    """Return this process's rank in the whole job, or 0 if no launcher started it."""
    return int(os.environ.get("RANK", 0))


def share_cores() -> None:
    """Divide the CPU cores among this machine's ranks. Call this before torch is imported.

    Otherwise every rank would start a thread for each core.
    """
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // int(os.environ.get("LOCAL_SIZE", 1)))))


def expect_varying_sizes() -> None:
    """Tune torch's allocator and caches for micro-batches that all differ in size. Call this before importing torch."""
    # WSL2's driver lacks the virtual memory calls that expandable segments need.
    if "PYTORCH_ALLOC_CONF" not in os.environ and "microsoft" not in platform.release().lower():
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # On the CPU, oneDNN builds a kernel of about half a MiB for each shape, and by default it caches a thousand.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def reuse_freed_memory(*, however_large: bool) -> None:
    """Make glibc keep freed memory for the next micro-batch, when training on the CPU.

    By default it returns each micro-batch's tensors to the operating system, and pays for page faults to get them back.
    `however_large` keeps blocks above 32 MiB too, which is faster but fragments the heap.
    """
    # Fast bins are switched off, because their small blocks would keep large holes from merging.
    _set_malloc_options({_M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 256 << 20, _M_MXFAST: 0})
    if however_large:
        _set_malloc_options({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Make glibc return freed blocks of 1 MiB or more to the operating system, for quantized layers on the CPU.

    Otherwise activations settle in the hole that each dequantized matrix leaves. The next matrix then does not fit
    there, and the heap grows to the size of the unquantized model.
    """
    _set_malloc_options({_M_MMAP_THRESHOLD: 1 << 20})


def _set_malloc_options(options: dict[int, int]) -> None:
    """Call `mallopt` for each option, if the C library has that function."""
    with suppress(AttributeError):
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def first_to_fail() -> bool:
    """Return True in only the first of a launcher's ranks to call this, so that a shared error is printed once.

    That rank lists the launcher's running processes in a file, and only those stay quiet. The file outlives the job,
    and must not silence a later one on the same port, such as a restart. Without the file, every rank prints its error.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return True
    with suppress(OSError, psutil.Error):
        launcher = psutil.Process(os.getppid())
        job = f"{launcher.pid}-{launcher.create_time():.0f}-{os.environ.get('MASTER_PORT')}"
        path = Path(tempfile.gettempdir(), f"glm-finetune-{job}.failed")
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if b"%d" % os.getpid() in file.read().split():
                return False
            file.seek(0)
            file.write(b" ".join(b"%d" % process.pid for process in launcher.children()))
            file.truncate()
    return True
