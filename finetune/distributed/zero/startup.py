"""Initializes `torch.distributed` and DeepSpeed for this rank."""

import importlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import compiler

from finetune.distributed.group import Group
from finetune.distributed.launcher import rank_environments
from finetune.distributed.parallel_dims import COLLECTIVE_TIMEOUT
from finetune.distributed.zero import temporary_attribute
from finetune.errors import FinetuneError, UserError

_MEETING_TIMEOUT = timedelta(minutes=5)


def join_group() -> Group:
    """Join the launcher's process group. A process that no launcher started becomes a job of one rank."""
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(rank_environments(1)[0])
    accelerator = get_accelerator()
    device = torch.device(accelerator.device_name(int(os.environ["LOCAL_RANK"])))
    accelerator.set_device(device)
    # Only DeepSpeed's inference uses the shared-memory op. Building it takes a minute, and fails without a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # DeepSpeed looks for ninja on the PATH. If the virtual environment is not activated, it finds none, or finds
    # another version, which rebuilds every extension.
    tools = str(Path(sys.executable).parent)
    if tools not in (path := os.environ.get("PATH", "")).split(os.pathsep):
        os.environ["PATH"] = f"{tools}{os.pathsep}{path}"
    _import_muon_uncompiled()
    store, rank, size = _rendezvous()
    on_gpu = device if device.type == "cuda" and size > 1 else None
    backend = accelerator.communication_backend_name()
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT, device_id=on_gpu
    )
    deepspeed.init_distributed(timeout=COLLECTIVE_TIMEOUT, auto_mpi_discovery=False)
    return Group(rank, size, device)


def _import_muon_uncompiled() -> None:
    """Import DeepSpeed's Muon optimizer with its `compile` decorators switched off.

    The engine imports it only to check that the optimizer is not Muon, and the decorators would load all of Inductor.
    """
    with temporary_attribute(compiler, "compile", lambda: lambda function: function):
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def _rendezvous() -> tuple[dist.Store, int, int]:
    """Wait for all ranks, and return the store, this rank and the world size.

    The timeout is shorter than a collective's, because a rank that failed while starting will never come.
    """
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_MEETING_TIMEOUT))
    except dist.DistError as error:
        if "EADDRINUSE" in str(error):
            raise UserError(
                f"The ranks cannot meet at {address}, because that port is in use, probably by another job. "
                "Give the launcher another --master_port, or use `finetune train`, which picks a free one."
            ) from error
        raise FinetuneError(
            f"Not all ranks met at {address} within {_MEETING_TIMEOUT.seconds} seconds. Look for an error in the "
            "other machines' output, and check that they can reach that address."
        ) from error
    store.set_timeout(COLLECTIVE_TIMEOUT)
    return store, rank, size
