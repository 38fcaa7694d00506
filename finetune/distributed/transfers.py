"""Copies tensors between the host and a GPU without making either wait. On other devices these are plain copies."""

import math
import mmap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

# Each tensor in a shared buffer begins on a multiple of this many bytes, which the fastest kernels expect.
_ALIGNMENT = 256


def to_device(values: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Cast a host tensor and copy it to the device. It goes through pinned memory, so the host does not wait."""
    dtype = dtype or values.dtype
    if device.type != "cuda":
        return values.to(dtype).to(device)
    return torch.empty(values.shape, dtype=dtype, pin_memory=True).copy_(values).to(device, non_blocking=True)


def all_to_device(tensors: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Copy host tensors to the device, with one copy for each dtype."""
    if device.type != "cuda":
        return {name: values.to(device) for name, values in tensors.items()}
    moved: dict[str, torch.Tensor] = {}
    for dtype in dict.fromkeys(values.dtype for values in tensors.values()):
        layout = FlatLayout({name: values.shape for name, values in tensors.items() if values.dtype == dtype}, dtype)
        staged = torch.empty(layout.numel, dtype=dtype, pin_memory=True)
        for name, view in layout.views(staged).items():
            view.copy_(tensors[name])
        moved |= layout.views(staged.to(device, non_blocking=True))
    return moved


class FlatLayout:
    """The offsets of named tensors in one flat buffer, [numel], so that a single copy can move them all."""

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
    """Anonymous memory that is unpinned when the last tensor that uses it is freed."""

    address: int | None = None

    def __del__(self) -> None:
        if self.address is not None:
            # A copy on any stream may still be using these pages.
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.address)


def pinned_empty(numel: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a pinned buffer of exactly [numel]. torch would round it up to a power of two, and never free it."""
    pages = _PinnedPages(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    buffer = torch.frombuffer(pages, dtype=dtype)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    pages.address = buffer.data_ptr()
    return buffer


@dataclass(frozen=True)
class Transfer:
    """A copy that is under way on a side stream. Keep this object until you have called `wait`.

    It keeps both tensors alive, so the allocator cannot reuse their memory. `record_stream` would do that too, but for
    as long as the host runs ahead of the GPU, which the memory plan cannot predict.
    """

    source: torch.Tensor | Sequence[torch.Tensor]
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
        """Start to copy `source` into `target`, after all the work that is queued on the current stream."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return Transfer(source, target, self._stream.record_event())

    def fetch(self, source: torch.Tensor) -> Transfer:
        """Begin to copy a pinned tensor into new GPU memory, which belongs to the current stream."""
        return self.copy(source, torch.empty_like(source, device=self._device))

    def fetch_joined(self, sources: Sequence[torch.Tensor]) -> Transfer:
        """Do what `fetch` does for flat tensors of one dtype, which arrive end to end as one."""
        sizes = [len(source) for source in sources]
        target = torch.empty(sum(sizes), dtype=sources[0].dtype, device=self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for part, source in zip(target.split(sizes), sources, strict=True):
                part.copy_(source, non_blocking=True)
        return Transfer(sources, target, self._stream.record_event())
