"""A run as far as the recipe, the model's config and the data tell it."""

import math
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from finetune.config.schema import Part, Recipe
from finetune.config.zero import ZeroFile
from finetune.data.order import Order
from finetune.data.prepare import Prepared, Progress, prepare
from finetune.errors import UserError
from finetune.models.adapter import SavedAdapter
from finetune.models.locate import codec_fingerprint
from finetune.models.outside import Outside
from finetune.models.pretrained import Pretrained
from finetune.models.quantized import Packing, plan_quantization
from finetune.models.tuning import Tuning, plan_tuning
from finetune.storage.tensors import TensorSource

_VISION_PARTS = {"projector", "vision"}
_THINKING_OFF = "No reply has reasoning, which teaches this model with thinking off. So model.thinking is false."


@dataclass(frozen=True)
class Outline:
    recipe: Recipe
    zero: ZeroFile
    pretrained: Pretrained
    tuning: Tuning
    base: PreTrainedModel
    """On the meta device."""
    skeleton: PreTrainedModel
    """The same, with the LoRA layers."""
    trained: dict[str, tuple[int, ...]]
    """The shapes of the trained tensors."""
    trained_parts: frozenset[Part]
    outside: Outside
    quantized: dict[str, Packing]
    not_quantized: int
    """Frozen linear layers that would be, but for their width."""
    first_values: TensorSource
    data: Prepared
    order: Order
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


def outline_run(recipe: Recipe, zero: ZeroFile, saved: SavedAdapter | None, progress: Progress | None) -> Outline:
    """`saved` is the adapter to continue. The settings are checked before the data, which takes longer."""
    pretrained = Pretrained.open(recipe.model)
    base, skeleton = pretrained.skeleton(), pretrained.skeleton()
    tuning = plan_tuning(recipe, pretrained.family, base, saved)
    with torch.device("meta"):
        trained = tuning.apply(skeleton)
    first_values = tuning.first_values(trained, recipe.train.seed)
    outside = Outside.of(pretrained.family, skeleton)
    quantized, not_quantized = plan_quantization(skeleton, recipe.model.quantize, outside.holds)

    fingerprint = codec_fingerprint(recipe.model, pretrained.folder)
    data = prepare(recipe, fingerprint, lambda: pretrained.codec, progress)
    _check_data(recipe, base, data)
    chat = pretrained.codec.format
    if chat and not any(part.findings.has_reasoning for part in data.parts) and chat.teaches_thinking_off:
        # The tokens are the same. Whatever prompts the result goes by the run's recipe, and so asks as it was taught.
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"thinking": False})})
        pretrained = replace(pretrained, codec=Pretrained.open(recipe.model).codec)
        tuning = replace(tuning, notes=[*tuning.notes, _THINKING_OFF])
    longest = data.max_length + recipe.train.eval_max_new_tokens * recipe.train.eval_generate
    return Outline(
        recipe=recipe,
        zero=zero,
        pretrained=pretrained,
        tuning=tuning,
        base=base,
        skeleton=skeleton,
        trained={name: tuple(parameter.shape) for name, parameter in trained.items()},
        trained_parts=frozenset(map(pretrained.family.part_of, trained)),
        outside=outside,
        quantized=quantized,
        not_quantized=not_quantized,
        first_values=first_values,
        data=data,
        order=Order(len(data.train), recipe.train.batch_size, recipe.train.seed),
        packs=recipe.data.packing and pretrained.family.enable_packing(pretrained.config, longest),
    )


def _check_data(recipe: Recipe, skeleton: PreTrainedModel, data: Prepared) -> None:
    rows = len(skeleton.get_input_embeddings().weight)
    if (largest := max(part.findings.largest_id for part in data.parts)) >= rows:
        raise UserError(
            f"The tokenizer in {recipe.model.path} gives the id {largest:,}, but the embedding has {rows:,} rows. "
            "Use the tokenizer files that belong to these weights."
        )
    if recipe.tune.language == recipe.tune.router == "frozen" and not data.train.images.any():
        raise UserError("tune.language is frozen and data.train has no image, so nothing would be learnt.")
