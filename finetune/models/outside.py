"""The frozen parts below the decoder. They stay out of the engine, and their weights stay in the model's files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.models.family import Family, Stage
from finetune.models.weights import ModelWeights

SWEEP_IMAGES = 16
"""The most images that go through the tower on one copy of its weights to the device."""


class _Gap(nn.Identity):
    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Without hooks: ZeRO-3's would notice that only some ranks have an image."""
        return values


@dataclass(frozen=True)
class Outside:
    embedding: str | None
    stages: Sequence[Stage]

    @classmethod
    def of(cls, family: Family, skeleton: PreTrainedModel) -> "Outside":
        def is_frozen(name: str) -> bool:
            return not any(parameter.requires_grad for parameter in skeleton.get_submodule(name).parameters())

        stages = list(takewhile(lambda stage: is_frozen(stage.module), family.tower_stages(skeleton.config)))
        if any(p.requires_grad and family.part_of(name) == "vision" for name, p in skeleton.named_parameters()):
            # What little lies below a tower's adapters is cheaper to compute than to store.
            stages = []
        table = skeleton.get_input_embeddings()
        name = next(name for name, module in skeleton.named_modules() if module is table)
        # Other code may scale what it looks up. A tied table is needed whole, as the head.
        is_free = family.is_known and is_frozen(name) and table.weight is not skeleton.get_output_embeddings().weight
        return cls(name if is_free else None, stages)

    @property
    def modules(self) -> tuple[str, ...]:
        return (*filter(None, [self.embedding]), *(stage.module for stage in self.stages))

    def holds(self, name: str) -> bool:
        return f"{name}.".startswith(tuple(f"{module}." for module in self.modules))

    def take_from(self, model: nn.Module) -> dict[str, nn.Module]:
        taken = {}
        for name in self.modules:
            taken[name] = model.get_submodule(name)
            model.set_submodule(name, _Gap())
        return taken


class HostEmbedding:
    def __init__(self, name: str, weights: ModelWeights, dtype: torch.dtype) -> None:
        self._table, self._dtype = _viewed(weights, f"{name}.weight"), dtype

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self._table.index_select(0, input_ids).to(self._dtype)


@dataclass
class StreamedTower:
    """One stage's weights are on the device at a time, and only while it runs, unless the tower `stays`."""

    stages: Sequence[Stage]
    modules: dict[str, nn.Module]
    weights: ModelWeights
    dtype: torch.dtype
    device: torch.device
    stays: bool = False
    _present: set[str] = field(default_factory=set)

    @torch.no_grad()
    def __call__(self, pixels: Sequence[torch.Tensor], grids: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each image's features, on the host. It runs alone, so they do not depend on the other images."""
        features = []
        for start in range(0, len(pixels), SWEEP_IMAGES):
            values = [each.to(self.dtype).to(self.device) for each in pixels[start : start + SWEEP_IMAGES]]
            own_grids = [grid[None].to(self.device) for grid in grids[start : start + SWEEP_IMAGES]]
            for stage in self.stages:
                with self._loaded(stage.module) as module:
                    for index, grid in enumerate(own_grids):
                        values[index] = stage.run(module, values[index], grid)
            features += [each.cpu() for each in values]
        return features

    @contextmanager
    def _loaded(self, name: str) -> Iterator[nn.Module]:
        module = self.modules[name].eval()
        if name not in self._present:
            self._fetch(name, module)
        yield module
        if self.stays:
            self._present.add(name)
        else:
            for parameter in module.parameters():
                parameter.data = parameter.new_empty(0)

    def _fetch(self, name: str, module: nn.Module) -> None:
        for key, _ in list(module.named_parameters()):
            owner, _, attribute = key.rpartition(".")
            values = _viewed(self.weights, f"{name}.{key}").to(self.dtype).to(self.device)
            setattr(module.get_submodule(owner), attribute, nn.Parameter(values, requires_grad=False))
        module.to(self.device)


def _viewed(weights: ModelWeights, name: str) -> torch.Tensor:
    spec = weights.specs[name]
    return weights.view(name, 0, spec.numel).view(spec.shape)
