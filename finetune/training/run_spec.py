"""Everything about a run that can be known, and checked, before any weight is loaded."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from finetune.checkpoint.manifest import Adapter, Base, Best, Data, Identity
from finetune.checkpoint.shards import Checkpoint
from finetune.config.deepspeed_file import DeepSpeedFile
from finetune.config.recipe import portable
from finetune.config.schema import Recipe
from finetune.data.prepare import Progress
from finetune.models.adapter import SavedAdapter
from finetune.models.lora import Tuning, adapted_parameters, lora_scales, transposed_layers
from finetune.models.weights import ModelWeights
from finetune.planner.outline import Outline, outline_run
from finetune.storage.text import read_text


@dataclass(frozen=True)
class Job(Outline):
    weights: ModelWeights
    identity: Identity

    def is_finished(self, step: int, best: Best | None) -> bool:
        patience = self.recipe.train.patience
        return step >= self.total_steps or bool(best and patience and best.evaluations_since >= patience)


def plan_job(
    recipe: Recipe, zero: DeepSpeedFile, checkpoint: Checkpoint | None = None, progress: Progress | None = None
) -> Job:
    """A hub model's weights are fetched only once all else is checked."""
    outline = outline_run(recipe, zero, _adapter_to_continue(recipe, checkpoint), progress)
    weights = outline.pretrained.weights(outline.base)
    outline.tuning.check_frozen(weights, outline.pretrained.family)
    template = recipe.model.chat_template
    if checkpoint:
        first_adapter = checkpoint.manifest.identity.first_adapter
    else:
        saved = outline.tuning.saved
        first_adapter = saved.fingerprint() if saved and recipe.train.objective_spec.reference else None
    identity = Identity(
        base=Base(
            path=portable(recipe)["model"]["path"],
            fingerprint=weights.stored.fingerprint,
            stored_as={name: stored for name, stored in weights.stored_as.items() if stored != [name]},
            chat_template=read_text(template) if template else None,
        ),
        data=Data(fingerprint=outline.data.train.fingerprint, **vars(outline.order)),
        adapter=_describe_adapter(outline.tuning, outline.meta_model, weights),
        tensors=outline.trained,
        objective=recipe.train.objective,
        quantize=recipe.model.quantize,
        first_adapter=first_adapter,
    )
    return Job(**vars(outline), weights=weights, identity=identity)


def _describe_adapter(tuning: Tuning, meta_model: PreTrainedModel, weights: ModelWeights) -> Adapter | None:
    if not tuning.adapter_config:
        return None
    modules = tuple(f"{module}." for module in tuning.adapter_config["modules_to_save"] or ())
    return Adapter(
        config=tuning.adapter_config,
        scales=lora_scales(meta_model),
        transposed=transposed_layers(meta_model),
        parameters=adapted_parameters(meta_model),
        saved={name: own for name, own in weights.own_names.items() if name.startswith(modules)},
    )


def _adapter_to_continue(recipe: Recipe, checkpoint: Checkpoint | None) -> SavedAdapter | None:
    """Once a run has saved, it no longer needs the folder that it began from."""
    if not (folder := recipe.lora.init_from):
        return None
    if not folder.exists() and checkpoint and (adapter := checkpoint.manifest.identity.adapter):
        return SavedAdapter(checkpoint.folder, adapter.config, checkpoint)
    return SavedAdapter.open(folder)
