"""The range of a parameter that this rank holds. Whole parameters work too, without importing DeepSpeed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from finetune.storage.tensors import scratch

WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
KINDS = (WEIGHT, *MOMENTS)
"""What the optimizer keeps for each trained element."""
_READ_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Range:
    """Consecutive elements of a flattened tensor."""

    name: str
    start: int
    stop: int


def _is_partitioned(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def full_shape(parameter: torch.Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def own_range(parameter: Any) -> tuple[int, int]:
    """The flat elements that this rank holds. The last ranks' ranges may be short, or empty."""
    if not _is_partitioned(parameter):
        return 0, parameter.numel()
    size = -(-parameter.ds_numel // parameter.ds_zero_partition_world_size)
    start = min(size * parameter.ds_zero_partition_rank, parameter.ds_numel)
    return start, min(start + size, parameter.ds_numel)


@torch.no_grad()
def fill(parameter: Any, read: Callable[[int, int], torch.Tensor], dtype: torch.dtype, device: torch.device) -> None:
    """Give a parameter its values, asking `read` only for this rank's range."""
    partitioned = _is_partitioned(parameter)
    shape = full_shape(parameter)
    values = scratch(shape, dtype) if partitioned else torch.empty(shape, dtype=dtype, device=device)
    start, stop = own_range(parameter)
    for begin in range(start, stop, _READ_ELEMENTS):
        end = min(begin + _READ_ELEMENTS, stop)
        values.view(-1)[begin:end] = read(begin, end)
    parameter.data = values
    if partitioned:
        # DeepSpeed copies our range to wherever slices live (device, host or NVMe), and reads nothing else.
        parameter.ds_status = type(parameter.ds_status).AVAILABLE
        parameter.partition()
        release(parameter, dtype, device)


def release(parameter: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Leave a ZeRO-3 parameter as DeepSpeed does between uses."""
    parameter.data = torch.empty(0, dtype=dtype, device=device)
    parameter.ds_status = type(parameter.ds_status).NOT_AVAILABLE
