"""The sizes of what the engine holds, counted once so that many settings can be tried quickly."""

from functools import cached_property

import numpy as np
from torch import nn

from finetune.config.deepspeed_file import ModelSizes
from finetune.models.experts import expert_parameters
from finetune.models.family import find_blocks
from finetune.models.lora import adapted_parameters
from finetune.planner.activations import activations_of
from finetune.planner.outline import Outline

# Adapters of up to this many elements in all stay gathered, as one flat parameter.
_MOST_RESIDENT = 200_000_000


class Block:
    """Counts are of elements."""

    def __init__(self, stats: "ModelStats", name: str, module: nn.Module, is_above_trained: bool = False) -> None:
        outline, parameters = stats.outline, list(module.parameters())
        self.name, self.in_vision_encoder = name, outline.pretrained.family.part_of(name) == "vision"
        self.weights = sum(map(stats.room_of, parameters))
        self.operands = sum(parameter.numel() for parameter in parameters)
        """The weights that it computes with, whatever room they take."""
        trained = {inner: each.numel() for inner, each in module.named_parameters(name) if each.requires_grad}
        self.trained = sum(size for inner, size in trained.items() if not (stats.flat and ".lora_" in inner))
        """Those whose gradients DeepSpeed reduces as they arrive, which leaves out flat adapters."""
        self.experts = sum(module.get_parameter(inner).numel() for inner in expert_parameters(module))
        self.has_backward = is_above_trained or bool(trained)
        fused = outline.zero.offload("param") != "nvme"
        self.activations = activations_of(
            outline.pretrained.family,
            module,
            stats.itemsize,
            stats.experts_per_token,
            fused=fused,
            varlen=stats.varlen_attention,
        )


class ModelStats:
    def __init__(self, outline: Outline, itemsize: int, *, varlen_attention: bool) -> None:
        self.outline, self.itemsize, self.varlen_attention = outline, itemsize, varlen_attention and outline.packs
        model, family = outline.meta_model, outline.pretrained.family
        self._packed = {
            model.get_submodule(name).weight: each.nbytes // itemsize for name, each in outline.quantized.items()
        }
        self.largest_quantized = max((weight.numel() for weight in self._packed), default=0)
        inside = {name: p for name, p in model.named_parameters() if not outline.frozen_modules.holds(name)}
        self.trained, self.frozen = (
            np.array([self.room_of(p) for p in inside.values() if p.requires_grad == wanted], dtype=np.int64)
            for wanted in (True, False)
        )
        self.elements = int(self.trained.sum() + self.frozen.sum())
        adapters = [p.numel() for name, p in inside.items() if ".lora_" in name]
        self.largest_adapter = max(adapters, default=0)
        is_flat = sum(adapters) <= _MOST_RESIDENT and outline.zero.allows_flat_adapters(self.largest_adapter)
        # At stage 2, DeepSpeed cannot take the gradients of some parameters from us and reduce the others itself.
        is_flat = is_flat and (outline.zero.stage == 3 or sum(adapters) == self.trained.sum())
        self.flat = sum(adapters) if is_flat else 0
        """The elements of the adapters, if they are kept as one flat parameter."""
        self.embedding = model.get_input_embeddings().weight
        self.head = getattr(model.get_output_embeddings(), "weight", self.embedding)
        self.adapts_experts = bool(adapted_parameters(model))
        self.experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
        blocks = find_blocks(model)
        self.streamed = [
            Block(self, name, block) for name, block in blocks.items() if outline.frozen_modules.holds(name)
        ]
        self.blocks: list[Block] = []
        """In the order in which they run."""
        for name in sorted(blocks, key=lambda name: family.part_of(name) != "vision"):
            if not outline.frozen_modules.holds(name):
                self.blocks.append(Block(self, name, blocks[name], self._is_above_trained(name)))

    def _is_above_trained(self, name: str) -> bool:
        outline = self.outline
        if outline.pretrained.family.part_of(name) == "vision":
            is_above = outline.recipe.tune.vision == "full"
        else:
            is_above = outline.trains_vision or self.embedding.requires_grad
        return is_above or bool(self.blocks and self.blocks[-1].has_backward)

    def room_of(self, parameter: nn.Parameter) -> int:
        """A quantized weight counts as the elements whose room it takes."""
        return self._packed.get(parameter, parameter.numel())

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def has_experts(self) -> bool:
        return any(block.experts for block in self.blocks)

    @cached_property
    def recomputable(self) -> list[str]:
        return [block.name for block in self.blocks if block.has_backward]

    @cached_property
    def work(self) -> float:
        """The weights that a token meets in the decoder's blocks."""
        config = self.outline.meta_model.config.get_text_config()
        used = min(self.experts_per_token / (getattr(config, "n_routed_experts", None) or 1), 1)
        return (
            sum(block.operands - block.experts * (1 - used) for block in self.blocks if not block.in_vision_encoder)
            or 1
        )

    @cached_property
    def stages(self) -> list[int]:
        """The weights of each stage of a tower outside the engine."""
        seen: set[nn.Parameter] = set()
        sizes = []
        for stage in self.outline.frozen_modules.stages:
            own = set(self.outline.meta_model.get_submodule(stage.module).parameters()) - seen
            sizes.append(sum(parameter.numel() for parameter in own))
            seen |= own
        return sizes

    @cached_property
    def projector_width(self) -> int:
        """The elements that a projector in the engine makes for each vector."""
        outline = self.outline
        return (
            sum(
                2 * module.out_features
                for name, module in outline.base.named_modules()
                if isinstance(module, nn.Linear) and outline.pretrained.family.part_of(name) == "projector"
            )
            * outline.trains_vision
        )

    def sizes(self, *, keeps_gathered: bool) -> ModelSizes:
        largest = int(max(self.trained.max(), self.frozen.max(initial=0)))
        adapter = self.largest_adapter if self.trained.sum() <= _MOST_RESIDENT else 0
        return ModelSizes(
            trained=int(self.trained.sum()) - self.flat,
            largest_tensor=largest,
            largest_block=max((block.weights for block in self.blocks), default=largest),
            largest_resident=int(self.trained.max()) if keeps_gathered else max(10 * self.width, adapter),
        )
