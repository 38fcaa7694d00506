"""Everything about a run that can be known, and checked, before any weight is loaded."""

import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from finetune.checkpoint.manifest import Adapter, Base, Data, Identity
from finetune.checkpoint.shards import Checkpoint
from finetune.config.recipe import portable
from finetune.config.schema import Recipe
from finetune.config.zero import ModelSizes, ZeroFile
from finetune.data.order import Order
from finetune.data.prepare import Prepared, Progress, prepare
from finetune.errors import UserError
from finetune.models.adapter import SavedAdapter
from finetune.models.blocks import activation_elements, find_blocks
from finetune.models.experts import expert_parameters
from finetune.models.locate import codec_fingerprint
from finetune.models.pretrained import Pretrained
from finetune.models.tuning import Tuning, adapted_parameters, lora_scales, plan_tuning, transposed_layers
from finetune.models.weights import ModelWeights
from finetune.storage.tensors import TensorSource
from finetune.storage.text import read_text

# Activations may take this share of a device before "auto" recomputes them instead.
_ACTIVATION_SHARE = 0.15


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    zero: ZeroFile
    pretrained: Pretrained
    tuning: Tuning
    skeleton: PreTrainedModel
    """On the meta device, with the LoRA layers."""
    weights: ModelWeights
    first_values: TensorSource
    data: Prepared
    order: Order
    packs: bool
    identity: Identity

    @property
    def total_steps(self) -> int:
        # Rounded first, so that 1.1 epochs of 10 steps are 11.
        return self.recipe.train.steps or math.ceil(round(self.recipe.train.epochs * self.order.steps_per_epoch, 6))

    @property
    def pass_tokens(self) -> int:
        """The budget of one pass. At 1, every sequence runs alone."""
        asked = self.recipe.train.micro_batch_tokens
        return 1 if not self.packs else self.data.max_length if asked == "auto" else asked

    @property
    def trains_vision(self) -> bool:
        return any(self.pretrained.family.part_of(name) in ("projector", "vision") for name in self.identity.tensors)

    def sizes(self) -> ModelSizes:
        parameters = list(self.skeleton.parameters())
        largest_tensor = max(parameter.numel() for parameter in parameters)
        blocks = [sum(p.numel() for p in block.parameters()) for block in find_blocks(self.skeleton).values()]
        return ModelSizes(
            trained=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            largest_tensor=largest_tensor,
            largest_block=max(blocks, default=largest_tensor),
            hidden_size=self.skeleton.get_input_embeddings().weight.shape[1],
        )

    def recomputes(self, dtype: torch.dtype, device_bytes: int) -> bool:
        """Whether to checkpoint activations."""
        if (asked := self.recipe.train.activation_checkpointing) != "auto":
            return asked
        # Autograd would keep views of every layer's gathered experts, which is nearly the whole model.
        if expert_parameters(self.skeleton):
            return True
        tokens = max(min(self.pass_tokens, int(self.data.train.lengths.sum())), int(self.data.train.lengths.max()))
        tokens_in = {"language": tokens}
        if self.trains_vision:
            # The tower works on four patches for each vector that it gives the decoder.
            tokens_in["vision"] = 4 * tokens
        part_of = self.pretrained.family.part_of
        elements = sum(
            activation_elements(block) * tokens_in.get(part_of(name), 0)
            for name, block in find_blocks(self.skeleton).items()
        )
        return elements * dtype.itemsize > _ACTIVATION_SHARE * device_bytes


def plan_job(
    recipe: Recipe, zero: ZeroFile, checkpoint: Checkpoint | None = None, progress: Progress | None = None
) -> Job:
    """Cheap checks come first: the settings, then the data, and only then a hub model's download."""
    pretrained = Pretrained.open(recipe.model)
    plain, skeleton = pretrained.skeleton(), pretrained.skeleton()
    tuning = plan_tuning(recipe, pretrained.family, plain, _adapter_to_continue(recipe, checkpoint))
    with torch.device("meta"):
        trained = tuning.apply(skeleton)
    first_values = tuning.first_values(trained, recipe.train.seed)

    fingerprint = codec_fingerprint(recipe.model, pretrained.folder)
    data = prepare(recipe.data, recipe.train.seed, fingerprint, lambda: pretrained.codec, progress)
    _check_data(recipe, plain, data)
    order = Order(len(data.train), recipe.train.batch_size, recipe.train.seed)
    packs = recipe.data.packing and pretrained.family.enable_packing(pretrained.config, data.max_length)

    weights = pretrained.weights(plain)
    tuning.check_frozen(weights, pretrained.family)
    template = recipe.model.chat_template
    identity = Identity(
        base=Base(
            path=portable(recipe)["model"]["path"],
            fingerprint=weights.stored.fingerprint(),
            stored_as={name: stored for name, stored in weights.stored_as.items() if stored != [name]},
            chat_template=read_text(template) if template else None,
        ),
        data=Data(fingerprint=data.train.fingerprint, **vars(order)),
        adapter=_describe_adapter(tuning, skeleton, weights),
        tensors={name: tuple(parameter.shape) for name, parameter in trained.items()},
    )
    return Job(
        recipe,
        zero,
        pretrained,
        tuning,
        skeleton,
        weights,
        first_values,
        data,
        order,
        packs,
        identity,
    )


def _describe_adapter(tuning: Tuning, skeleton: PreTrainedModel, weights: ModelWeights) -> Adapter | None:
    if not tuning.adapter_config:
        return None
    modules = tuple(f"{module}." for module in tuning.adapter_config["modules_to_save"] or ())
    return Adapter(
        config=tuning.adapter_config,
        scales=lora_scales(skeleton),
        transposed=transposed_layers(skeleton),
        parameters=adapted_parameters(skeleton),
        saved={name: own for name, own in weights.own_names.items() if name.startswith(modules)},
    )


def _adapter_to_continue(recipe: Recipe, checkpoint: Checkpoint | None) -> SavedAdapter | None:
    """Once a run has saved, it no longer needs the folder that it began from."""
    if not (folder := recipe.lora.init_from):
        return None
    if not folder.exists() and checkpoint and (adapter := checkpoint.manifest.identity.adapter):
        return SavedAdapter(checkpoint.folder, adapter.config, checkpoint)
    return SavedAdapter.open(folder)


def _check_data(recipe: Recipe, skeleton: PreTrainedModel, data: Prepared) -> None:
    rows = len(skeleton.get_input_embeddings().weight)
    if (largest := max(part.findings.largest_id for part in data.parts)) >= rows:
        raise UserError(
            f"The tokenizer in {recipe.model.path} gives the id {largest:,}, but the embedding has {rows:,} rows. "
            "Use the tokenizer files that belong to these weights."
        )
    if recipe.tune.language == recipe.tune.router == "frozen" and not data.train.images.any():
        raise UserError("tune.language is frozen and data.train has no image, so nothing would be learnt.")
