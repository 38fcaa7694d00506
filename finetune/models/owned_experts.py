"""Frozen routed experts that a rank owns. They are no parameters of the model, so ZeRO never gathers them.

A rank owns its share under expert parallelism, and all of them if it is alone and offloads its weights. They lie on
its device, or else on the host, from where a few at a time stream through the GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

from finetune.distributed.transfers import CopyStream, Transfer, pinned_empty
from finetune.kernels.experts import Matrices
from finetune.kernels.grouped import take
from finetune.models.fp8.layout import Fp8Layout
from finetune.models.quantization import QuantizedWeights
from finetune.models.weights import ModelWeights

ExpertHome = Literal["device", "pinned", "host", "files"]
"""Where a rank keeps its experts. `host` is memory that is not pinned, and `files` are the model's, memory-mapped."""


def on_device(stacked: torch.Tensor, first: int = 0) -> Matrices:
    """Serve the experts of a tensor on the device, [experts, ...], which begins with the expert `first`."""
    return lambda pieces: (take(stacked, [expert - first for expert in experts]) for experts in pieces)


@dataclass(frozen=True)
class _OnHost:
    """Serves experts from the host. On a GPU, a piece is copied in while the one before it is computed."""

    segments: dict[int, list[torch.Tensor]]
    """For each expert, the flat bytes that make up its stored form, end to end."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    stream: CopyStream | None

    def __call__(self, pieces: Sequence[Sequence[int]]) -> Iterator[torch.Tensor]:
        arriving: list[Transfer] = []
        for index, experts in enumerate(pieces):
            if not self.stream:
                yield self._shaped(torch.cat(self._bytes_of(experts)))
                continue
            for ahead in pieces[index + len(arriving) : index + 2]:
                arriving.append(self.stream.fetch_joined(self._bytes_of(ahead)))
            yield self._shaped(arriving.pop(0).wait())

    def _bytes_of(self, experts: Sequence[int]) -> list[torch.Tensor]:
        return [segment for expert in experts for segment in self.segments[expert]]

    def _shaped(self, content: torch.Tensor) -> torch.Tensor:
        return content.view(self.dtype).view(-1, *self.shape)


class ExpertLoader:
    """Loads a rank's own experts into their home, in the form in which they are stored: quantized, or plain."""

    def __init__(
        self,
        weights: ModelWeights,
        quantized: QuantizedWeights,
        home: ExpertHome,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._weights, self._quantized, self._home, self._dtype, self._device = weights, quantized, home, dtype, device
        self._stream = CopyStream(device) if device.type == "cuda" and home != "device" else None
        self.load = cache(self._load)
        """A second model that shares this loader shares the experts too."""

    def _load(self, name: str, owned: range) -> Matrices:
        """Load the experts `owned` of the fused tensor `name`, and return what serves them."""
        is_quantized = name in self._quantized.specs
        spec = (self._quantized if is_quantized else self._weights).specs[name]
        shape, size = spec.shape[1:], spec.numel // spec.shape[0]
        if self._home == "files" and isinstance(self._quantized.layouts.get(name), Fp8Layout):
            return self._on_host(lambda expert: self._weights.fp8.segments(name, expert), owned, shape)
        if self._home == "files" and not is_quantized and spec.dtype == self._dtype:
            return self._on_host(lambda e: self._weights.views(name, e * size, (e + 1) * size), owned, shape)
        stacked = self._allocate(len(owned) * size).view(-1, *shape)
        for expert, target in zip(owned, stacked, strict=True):
            if is_quantized:
                target.copy_(self._quantized.matrix(name, expert))
            else:
                # The cast is done on the host, because the device may not support the stored dtype.
                target.view(-1).copy_(self._weights.read(name, expert * size, (expert + 1) * size).to(self._dtype))
        if self._home == "device":
            return on_device(stacked, owned.start)
        return self._on_host(lambda expert: [stacked[expert - owned.start].view(-1)], owned, shape)

    def _allocate(self, numel: int) -> torch.Tensor:
        if self._home == "pinned":
            return pinned_empty(numel, self._dtype)
        return torch.empty(numel, dtype=self._dtype, device=self._device if self._home == "device" else "cpu")

    def _on_host(self, parts: Callable[[int], list[torch.Tensor]], owned: range, shape: tuple[int, ...]) -> Matrices:
        segments = {expert: [part.view(torch.uint8) for part in parts(expert)] for expert in owned}
        return _OnHost(segments, shape, self._dtype, self._stream)
