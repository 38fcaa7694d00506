"""Finds and loads the slice of a parameter that this rank holds under ZeRO-3.

Parameters that are not partitioned work too, and then DeepSpeed is not imported.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from finetune.storage.tensors import scratch_tensor

WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
KINDS = (WEIGHT, *MOMENTS)
"""The optimizer keeps these for each trained element: the fp32 master weight and AdamW's two moments."""
_READ_ELEMENTS = 1 << 24
Reader = Callable[[int, int], torch.Tensor]
"""Given `start` and `stop`, it returns those elements of a flattened tensor, [stop - start]."""


@dataclass(frozen=True)
class TensorRange:
    """The elements from `start` up to `stop` of the flattened tensor called `name`."""

    name: str
    start: int
    stop: int


def _is_partitioned(parameter: torch.Tensor) -> bool:
    """Tell whether ZeRO-3 manages a parameter."""
    return hasattr(parameter, "ds_id")


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    """Return a parameter's shape when it is gathered. A released ZeRO-3 parameter's own `shape` is [0]."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _slice_size(parameter: Any) -> int:
    """Return the number of elements in each rank's slice, including any padding."""
    return -(-parameter.ds_numel // parameter.ds_zero_partition_world_size)


def local_range(parameter: Any) -> tuple[int, int]:
    """Return the start and stop of the flat elements that this rank holds. The last ranks may hold fewer, or none."""
    if not _is_partitioned(parameter):
        return 0, parameter.numel()
    size = _slice_size(parameter)
    start = min(size * parameter.ds_zero_partition_rank, parameter.ds_numel)
    return start, min(start + size, parameter.ds_numel)


@torch.no_grad()
def fill(parameter: Any, read: Reader, dtype: torch.dtype, device: torch.device) -> None:
    """Give a parameter its values, asking `read` only for this rank's range."""
    start, stop = local_range(parameter)
    if not _is_partitioned(parameter):
        _replace(parameter, torch.empty(parameter.shape, dtype=dtype, device=device))
        _read_into(parameter.data.view(-1), read, start, stop)
    elif parameter.new_slice:
        own = parameter.new_slice(_slice_size(parameter))
        _read_into(own, read, start, stop)
        own[stop - start :] = 0
        _adopt(parameter, own)
    else:
        # DeepSpeed must cut the slice itself. It reads only this rank's range, so the rest is never written.
        parameter.data = scratch_tensor(full_shape(parameter), dtype)
        _read_into(parameter.data.view(-1)[start:], read, start, stop)
        parameter.ds_status = type(parameter.ds_status).AVAILABLE
        parameter.partition()
        release(parameter, dtype, device)


@torch.no_grad()
def fill_together(parameter: Any, read: Reader, dtype: torch.dtype, device: torch.device) -> None:
    """Do what `fill` does, on all ranks at once. Each reads a share of a whole parameter, and they all-gather it."""
    if _is_partitioned(parameter) or (ranks := dist.get_world_size()) == 1:
        fill(parameter, read, dtype, device)
        return
    size = -(-parameter.numel() // ranks)
    whole, start = torch.empty(size * ranks, dtype=dtype, device=device), size * dist.get_rank()
    own = whole[start : start + size]
    _read_into(own, read, start, min(start + size, parameter.numel()))
    dist.all_gather_into_tensor(whole, own)
    _replace(parameter, whole[: parameter.numel()].view(parameter.shape).detach())


def lend(parameter: Any, view: Reader) -> bool:
    """Use a view of a memory-mapped file as the slice of a frozen, offloaded parameter, without copying it.

    Return False if the parameter needs memory of its own, as it does when its slice has padding. Then call `fill`.
    """
    start, stop = local_range(parameter)
    if parameter.ds_persist or not parameter.new_slice or stop - start < _slice_size(parameter):
        return False
    _adopt(parameter, view(start, stop))
    return True


def _read_into(values: torch.Tensor, read: Reader, start: int, stop: int) -> None:
    """Read the elements from `start` up to `stop` into the beginning of the flat `values`, in bounded pieces."""
    for begin in range(start, stop, _READ_ELEMENTS):
        end = min(begin + _READ_ELEMENTS, stop)
        piece = read(begin, end)
        # The cast is done on the host, because the device may not support the stored dtype.
        values[begin - start : end - start] = piece if values.is_cpu else piece.to(values.dtype)


def _replace(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a parameter new values in place, so that tied weights stay tied.

    Assigning to `data` cannot move a tensor to every kind of device.
    """
    torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))


def _adopt(parameter: Any, own: torch.Tensor) -> None:
    """Make `own`, [slice size], this rank's slice of the parameter, with the attributes that DeepSpeed expects."""
    from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus

    vars(own).update(ds_numel=len(own), status=PartitionedParamStatus.AVAILABLE, final_location=None)
    parameter.ds_tensor, parameter.ds_numel_aligned = own, len(own) * parameter.ds_zero_partition_world_size


def release(parameter: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Free a ZeRO-3 parameter's gathered values, as DeepSpeed does between uses. Its slice stays."""
    parameter.data = torch.empty(0, dtype=dtype, device=device)
    parameter.ds_status = type(parameter.ds_status).NOT_AVAILABLE
