"""What one process holds of a model: all of it, or its part under tensor parallelism."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from finetune.config.schema import Quantization
from finetune.data.batch import MicroBatch, Slots
from finetune.errors import UserError
from finetune.inference.source import ModelSource
from finetune.models.adapter import LORA_TENSOR
from finetune.models.causal_lm import CausalLM, Wanted
from finetune.models.family import find_blocks
from finetune.models.frozen_inputs import FrozenInputs, FrozenModules
from finetune.models.lora import tuning_of
from finetune.models.quantization import NF4_BLOCK, QuantizedWeights, plan_quantization, quantize
from finetune.models.spec import Pretrained, load_values
from finetune.models.tensor_parallel import Splitter, SplitWeights
from finetune.models.weights import ModelWeights, plain_name
from finetune.storage.tensors import TensorSource, read_whole


class Blueprint:
    """All that can be checked without loading weights."""

    def __init__(self, origin: ModelSource, warn: Callable[[str], None] = lambda _text: None) -> None:
        self._warn = warn
        self.origin, self.pretrained = origin, Pretrained.open(origin.model)
        family, self.meta_model = self.pretrained.family, self.pretrained.meta_model()
        self.saved = origin.open_tuned()
        self.has_adapter = bool(self.saved and (self.saved.targets or self.saved.is_peft_folder))
        self.tuning = tuning_of(self.saved, family, self.meta_model)
        with torch.device("meta"):
            trained = self.tuning.apply(adapted := self.pretrained.meta_model())
        self.tuning.initial_adapter(trained, seed=0)
        self.frozen_modules = FrozenModules.of(family, adapted)
        context = self.pretrained.processor.context or 2**62
        self.packs = origin.data.packing and family.enable_packing(self.pretrained.config, context)

    @cached_property
    def weights(self) -> ModelWeights:
        """A hub model's are fetched here."""
        weights = self.pretrained.weights(self.meta_model)
        if self.origin.base_fingerprint not in (None, weights.stored.fingerprint):
            path, tuned = self.pretrained.path, self.origin.tuned
            if not self.origin.base_is_chosen:
                raise UserError(
                    f"{path} is no longer the model that {tuned} was trained from: its weights or its config differ. "
                    f"Use --model BASE --adapter {tuned}."
                )
            self._warn(f"{tuned} was trained on another model than {path}. If that has it merged in, it applies twice.")
        return weights


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    quantize: Quantization | None
    rank: int = 0
    ranks: int = 1

    def splitter(self, blueprint: Blueprint) -> Splitter:
        return Splitter(blueprint.pretrained.family, self.rank, self.ranks, NF4_BLOCK if self.quantize == "nf4" else 1)


class Shard:
    def __init__(self, blueprint: Blueprint, placement: Placement) -> None:
        pretrained, dtype, self.device = blueprint.pretrained, placement.dtype, placement.device
        self.model = model = pretrained.construct(dtype).eval()
        blueprint.tuning.apply(model)
        if not blueprint.has_adapter:
            # A fully tuned checkpoint is a model like any other, and can be quantized.
            model.requires_grad_(False)
        cuts = placement.splitter(blueprint).split(model) if placement.ranks > 1 else {}
        self._base = SplitWeights(blueprint.weights, cuts)
        sources: list[TensorSource] = [SplitWeights(blueprint.saved, cuts)] if blueprint.saved else []
        sources.append(self._base)
        cache_gib = blueprint.origin.data.feature_cache_gib if placement.rank == 0 else 0
        self.inputs = FrozenInputs(blueprint.frozen_modules, model, blueprint.weights, dtype, self.device, cache_gib)
        packings, self.not_quantized = plan_quantization(model, placement.quantize, blueprint.frozen_modules.holds)
        quantize(model, packings, dtype)
        load_values(model, [QuantizedWeights(sources, packings, dtype, self.device), *sources], dtype, self.device)
        self._scorer, self._slots = CausalLM(model, pretrained.family).eval(), Slots()
        self._set_aside: dict[str, torch.Tensor] = {}
        blocks = (block for name, block in find_blocks(model).items() if pretrained.family.part_of(name) == "language")
        self.decoder_bytes = sum(parameter.nbytes for block in blocks for parameter in block.parameters())

    @torch.no_grad()
    def score(self, batch: MicroBatch, wanted: Wanted) -> torch.Tensor:
        """`batch` has been through the first rank's `inputs`."""
        return self._scorer(batch=self._slots.attach(batch).to(self.device), wanted=wanted)

    def forget(self) -> None:
        self._slots.clear()

    @torch.no_grad()
    def switch(self) -> None:
        """From the tuned weights to the base's, or back. A LoRA layer whose B is zero adds nothing."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and ".lora_A." not in (name := plain_name(name)):
                if name in self._set_aside:
                    parameter.copy_(self._set_aside.pop(name))
                    continue
                self._set_aside[name] = parameter.detach().to("cpu", copy=True)
                base = torch.zeros(()) if LORA_TENSOR.fullmatch(name) else read_whole(self._base, name)
                parameter.copy_(base.to(parameter.dtype))
