"""The frozen parts below the decoder. They stay out of the engine, and their weights stay in the model's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import nn
from transformers import PreTrainedModel

from finetune.models.family import Family, Stage
from finetune.models.weights import ModelWeights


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
        self._table, self._dtype = weights.view_whole(f"{name}.weight"), dtype

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self._table.index_select(0, input_ids).to(self._dtype)
