"""Chooses a run's kernels. A fast one is used only if it agrees with the plain operations on every rank."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import get_args

import torch

from finetune.distributed.group import Group
from finetune.errors import FinetuneError
from finetune.kernels import FastKernels, KernelName
from finetune.kernels.attention import has_flash_attention
from finetune.kernels.probes import Probe

# A function is compiled for each of its sizes and variants, and torch would give up on it after eight.
_RECOMPILE_LIMIT = 64


@dataclass(frozen=True)
class KernelChoice:
    """The kernels that a run uses, which are the same on all its ranks."""

    fast: FastKernels = frozenset()
    rejected: dict[KernelName, str] = field(default_factory=dict)
    """These fast kernels failed their check. Each value says what went wrong."""
    seconds: float = 0.0
    """Compiling and checking took this long."""
    unsupported: FastKernels = frozenset()
    """These fast kernels would suit the model, but some rank's device or the dtype does not support them."""


def offered_kernels(device: torch.device, dtype: torch.dtype, capability: tuple[int, int] | None = None) -> FastKernels:
    """Return the kernels that have a fast version on a device. Give `capability` to plan for a GPU that is not here."""
    if device.type != "cuda":
        return frozenset()
    has_flash = has_flash_attention(dtype, capability or torch.cuda.get_device_capability(device))
    return frozenset(name for name in get_args(KernelName) if name != "attention" or has_flash)


def choose_kernels(probes: Collection[Probe], dtype: torch.dtype, group: Group) -> KernelChoice:
    """Compile and check the kernels of `probes` that every rank's device supports. All ranks must call this."""
    began = time.perf_counter()
    offered = frozenset.intersection(*group.all_gather_object(offered_kernels(group.device, dtype)))
    unsupported = frozenset(probe.kernel for probe in probes) - offered
    if not (probes := [probe for probe in probes if probe.kernel in offered]):
        return KernelChoice()
    rejected: dict[KernelName, str] = {}
    by_rank = group.all_gather_object(_failures(probes, group.device, dtype))
    for rank, failures in enumerate(by_rank):
        where = f" on rank {rank}" if len(by_rank) > 1 else ""
        rejected = {name: failure + where for name, failure in failures.items()} | rejected
    fast = frozenset(probe.kernel for probe in probes).difference(rejected)
    return KernelChoice(fast, rejected, time.perf_counter() - began, unsupported)


def _failures(probes: Collection[Probe], device: torch.device, dtype: torch.dtype) -> dict[KernelName, str]:
    """Run the probes on this rank, and return what went wrong for each kernel that failed."""
    failures: dict[KernelName, str] = {}
    with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
        for probe in probes:
            try:
                if probe.kernel not in failures and not probe.agrees(device, dtype):
                    failures[probe.kernel] = "gave other values than the plain operations"
            except Exception as error:
                # A missing C compiler, a GPU that Triton does not know and a changed operator raise different errors.
                logging.getLogger(__name__).warning("%s failed", probe, exc_info=True)
                cause = str(error).partition("\n")[0] or type(error).__name__
                failures[probe.kernel] = f"did not compile or run ({cause})"
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            # After an illegal memory access, CUDA refuses every call until the process ends.
            raise FinetuneError(
                f"Checking the fast kernels left the GPU unusable: {str(error).splitlines()[0]}. "
                "Repeat the command with model.kernels=torch."
            ) from error
        # The probes must not count towards the run's peak memory.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    return failures
