"""A run as far as the recipe, the model's config and the data tell it."""

import math
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from finetune.config.deepspeed_file import DeepSpeedFile
from finetune.config.schema import Part, Recipe
from finetune.data.prepare import PreparedData, Progress, prepare
from finetune.data.sampler import Sampler
from finetune.errors import UserError
from finetune.models.adapter import SavedAdapter
from finetune.models.frozen_inputs import FrozenModules
from finetune.models.locate import processor_fingerprint
from finetune.models.lora import Tuning, plan_tuning
from finetune.models.quantization import QuantLayout, plan_quantization
from finetune.models.spec import Pretrained
from finetune.storage.tensors import TensorSource

_VISION_PARTS = {"projector", "vision"}
_THINKING_OFF = "No reply has reasoning, which teaches this model with thinking off. So model.thinking is false."


@dataclass(frozen=True)
class Outline:
    recipe: Recipe
    zero: DeepSpeedFile
    pretrained: Pretrained
    tuning: Tuning
    base: PreTrainedModel
    """On the meta device."""
    meta_model: PreTrainedModel
    """The same, with the LoRA layers."""
    trained: dict[str, tuple[int, ...]]
    """The shapes of the trained tensors."""
    trained_parts: frozenset[Part]
    frozen_modules: FrozenModules
    quantized: dict[str, QuantLayout]
    not_quantized: int
    """Frozen linear layers that would be, but for their width."""
    initial_adapter: TensorSource
    data: PreparedData
    order: Sampler
    packs: bool

    @property
    def total_steps(self) -> int:
        # Rounded first, so that 1.1 epochs of 10 steps are 11.
        return self.recipe.train.steps or math.ceil(round(self.recipe.train.epochs * self.order.steps_per_epoch, 6))

    @property
    def trains_vision(self) -> bool:
        return bool(self.trained_parts & _VISION_PARTS)

    @property
    def trains_only_vision(self) -> bool:
        return self.trained_parts <= _VISION_PARTS


def outline_run(recipe: Recipe, zero: DeepSpeedFile, saved: SavedAdapter | None, progress: Progress | None) -> Outline:
    """`saved` is the adapter to continue. The settings are checked before the data, which takes longer."""
    pretrained = Pretrained.open(recipe.model)
    base, meta_model = pretrained.meta_model(), pretrained.meta_model()
    tuning = plan_tuning(recipe, pretrained.family, base, saved)
    with torch.device("meta"):
        trained = tuning.apply(meta_model)
    initial_adapter = tuning.initial_adapter(trained, recipe.train.seed)
    frozen_modules = FrozenModules.of(pretrained.family, meta_model)
    quantized, not_quantized = plan_quantization(meta_model, recipe.model.quantize, frozen_modules.holds)

    fingerprint = processor_fingerprint(recipe.model, pretrained.folder)
    data = prepare(recipe, fingerprint, lambda: pretrained.processor, progress)
    _check_data(recipe, base, data)
    chat = pretrained.processor.format
    if chat and not any(part.findings.has_reasoning for part in data.parts) and chat.teaches_thinking_off:
        # The tokens are the same. Whatever prompts the result goes by the run's recipe, and so asks as it was taught.
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"thinking": False})})
        pretrained = replace(pretrained, processor=Pretrained.open(recipe.model).processor)
        tuning = replace(tuning, notes=[*tuning.notes, _THINKING_OFF])
    longest = data.max_length + recipe.train.eval_max_new_tokens * recipe.train.eval_generate
    return Outline(
        recipe=recipe,
        zero=zero,
        pretrained=pretrained,
        tuning=tuning,
        base=base,
        meta_model=meta_model,
        trained={name: tuple(parameter.shape) for name, parameter in trained.items()},
        trained_parts=frozenset(map(pretrained.family.part_of, trained)),
        frozen_modules=frozen_modules,
        quantized=quantized,
        not_quantized=not_quantized,
        initial_adapter=initial_adapter,
        data=data,
        order=Sampler(len(data.train), recipe.train.batch_size, recipe.train.seed),
        packs=recipe.data.packing and pretrained.family.enable_packing(pretrained.config, longest),
    )


def _check_data(recipe: Recipe, meta_model: PreTrainedModel, data: PreparedData) -> None:
    rows = len(meta_model.get_input_embeddings().weight)
    if (largest := max(part.findings.largest_id for part in data.parts)) >= rows:
        raise UserError(
            f"The tokenizer in {recipe.model.path} gives the id {largest:,}, but the embedding has {rows:,} rows. "
            "Use the tokenizer files that belong to these weights."
        )
    if recipe.tune.language == recipe.tune.router == "frozen" and not data.train.images.any():
        raise UserError("tune.language is frozen and data.train has no image, so nothing would be learnt.")
