"""Copies between the host and a GPU that neither of them has to wait for. On other devices they are plain copies."""

import math
import mmap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

# Each tensor in a shared buffer begins on a multiple of this many bytes, which the fastest kernels expect.
_ALIGNMENT = 256


def to_device(values: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy a host tensor to the device, casting it on the host. The host would wait for a copy that is not pinned."""
    dtype = dtype or values.dtype
    if device.type != "cuda":
        return values.to(dtype).to(device)
    return torch.empty(values.shape, dtype=dtype, pin_memory=True).copy_(values).to(device, non_blocking=True)


def all_to_device(tensors: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Copy host tensors to the device, with one copy for each dtype."""
    if device.type != "cuda":
        return {name: values.to(device) for name, values in tensors.items()}
    by_dtype: dict[torch.dtype, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, values in tensors.items():
        by_dtype[values.dtype][name] = values
    moved: dict[str, torch.Tensor] = {}
    for dtype, group in by_dtype.items():
        layout = FlatLayout({name: values.shape for name, values in group.items()}, dtype)
        staged = torch.empty(layout.numel, dtype=dtype, pin_memory=True)
        for name, view in layout.views(staged).items():
            view.copy_(group[name])
        moved |= layout.views(staged.to(device, non_blocking=True))
    return moved


class FlatLayout:
    """The places of named tensors in one flat buffer, which a single copy can move."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: torch.dtype) -> None:
        self.numel, self._places, unit = 0, {}, _ALIGNMENT // dtype.itemsize
        for name, shape in shapes.items():
            start = -(-self.numel // unit) * unit
            self.numel = start + math.prod(shape)
            self._places[name] = slice(start, self.numel), shape

    def views(self, buffer: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each tensor as a view of `buffer`, [numel]."""
        return {name: buffer[place].view(shape) for name, (place, shape) in self._places.items()}


class _PinnedPages(mmap.mmap):
    address: int | None = None

    def __del__(self) -> None:
        if self.address is not None:
            # A copy on any stream may still be using these pages.
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_empty(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a pinned buffer of just that size. torch would round it up to a power of two, and never free it."""
    pages = _PinnedPages(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    buffer = torch.frombuffer(pages, dtype=dtype)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    pages.address = buffer.data_ptr()
    return buffer


@dataclass(frozen=True)
class Transfer:
    """A copy that is under way on a side stream. Do not drop it before calling `wait`.

    It keeps its tensors alive, so the allocator cannot hand them out again. `record_stream` would do that too, but
    would hold them back for as long as the host is ahead of the GPU, which no plan can foresee.
    """

    source: torch.Tensor
    target: torch.Tensor
    done: torch.cuda.Event

    def wait(self) -> torch.Tensor:
        """Make the current stream, not the host, wait for the copy. Return the target."""
        self.done.wait()
        return self.target


class CopyStream:
    """A side stream, on which copies between pinned memory and the GPU overlap with the computation."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> Transfer:
        """Begin a copy once the current stream has done what it has been given so far."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return Transfer(source, target, self._stream.record_event())

    def fetch(self, source: torch.Tensor) -> Transfer:
        """Begin to copy a pinned tensor into new GPU memory, which belongs to the current stream."""
        return self.copy(source, torch.empty_like(source, device=self._device))
