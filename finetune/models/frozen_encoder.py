"""A frozen vision encoder, which runs between two optimizer steps and outside the DeepSpeed engine."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from torch import nn

from finetune.distributed.transfers import CopyStream, FlatLayout, pinned_empty, to_device
from finetune.models.family import Stage
from finetune.models.weights import ModelWeights

SWEEP_IMAGES = 16
"""The most images that go through the encoder in one sweep, for which its weights are copied to the GPU once."""
EncoderWeights = Literal["device", "pinned", "files"]
"""Where the encoder's weights are kept between sweeps.

- `device`: on the device.
- `pinned`: in pinned host memory, from which the GPU prefetches each stage while the one before it runs.
- `files`: in the memory-mapped weight files. A GPU copies a stage when it is due, and the CPU uses it in place.
"""


class FrozenEncoder:
    """Runs the frozen first stages of a vision encoder. No weight is read until an image needs it."""

    def __init__(
        self,
        stages: Sequence[Stage],
        modules: dict[str, nn.Module],
        weights: ModelWeights,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.stages, self._weights, self._dtype, self._device = stages, weights, dtype, device
        self._modules = [modules[stage.module].eval() for stage in stages]
        self.weights_on: EncoderWeights = "files"
        self._on_device: set[int] = set()
        self._pinned: list[tuple[FlatLayout, torch.Tensor]] = []

    @torch.no_grad()
    def __call__(self, pixels: Sequence[torch.Tensor], grids: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return each image's features, on the host. An image runs alone, so they do not depend on the others."""
        features = []
        for start in range(0, len(pixels), SWEEP_IMAGES):
            values = [to_device(each, self._device, self._dtype) for each in pixels[start : start + SWEEP_IMAGES]]
            loaded = self._prefetched() if self.weights_on == "pinned" else self._fetched()
            for stage, module in zip(self.stages, loaded, strict=True):
                for index, grid in enumerate(grids[start : start + SWEEP_IMAGES]):
                    values[index] = stage.run(module, values[index], grid[None])
            # These copies block, and need no pinned memory: the GPU has nothing else to do until the features are used.
            features += [each.cpu() for each in values]
        return features

    def _fetched(self) -> Iterator[nn.Module]:
        """Yield each stage's module with its weights on the device, which are read from the files if need be."""
        for index, module in enumerate(self._modules):
            if index not in self._on_device:
                stored = self._stored(index)
                self._install(module, {name: each.to(self._dtype).to(self._device) for name, each in stored.items()})
            yield module
            if self.weights_on == "device":
                self._on_device.add(index)
            else:
                _release(module)

    def _prefetched(self) -> Iterator[nn.Module]:
        """Yield each stage's module with its weights on the GPU, while the next stage's are copied there."""
        if not self._pinned:
            self._stream, self._pinned = CopyStream(self._device), list(map(self._pin, range(len(self.stages))))
        upcoming = [self._stream.fetch(self._pinned[0][1])]
        for index, (module, (layout, _)) in enumerate(zip(self._modules, self._pinned, strict=True)):
            self._install(module, layout.views(upcoming.pop().wait()))
            if index + 1 < len(self._pinned):
                upcoming.append(self._stream.fetch(self._pinned[index + 1][1]))
            yield module
            _release(module)

    def _pin(self, index: int) -> tuple[FlatLayout, torch.Tensor]:
        stored = self._stored(index)
        layout = FlatLayout({name: each.shape for name, each in stored.items()}, self._dtype)
        buffer = pinned_empty(layout.numel, self._dtype)
        for name, view in layout.views(buffer).items():
            view.copy_(stored[name])
        return layout, buffer

    def _stored(self, index: int) -> dict[str, torch.Tensor]:
        prefix, module = self.stages[index].module, self._modules[index]
        return {name: self._weights.view_whole(f"{prefix}.{name}") for name, _ in module.named_parameters()}

    def _install(self, module: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        for name, values in tensors.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, nn.Parameter(values, requires_grad=False))
        # This moves the buffers, the first time.
        module.to(self._device)


def _release(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = parameter.new_empty(0)
