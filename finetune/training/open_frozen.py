"""Finds the teacher or the reference model that a recipe asks for."""

from dataclasses import replace

from finetune.checkpoint.run_folder import RunFolder
from finetune.checkpoint.shards import Checkpoint
from finetune.config.schema import Recipe, expand_home
from finetune.errors import UserError
from finetune.models.frozen_spec import FrozenSpec, check_vocabulary
from finetune.models.spec import ModelSpec


def open_frozen(recipe: Recipe, model: ModelSpec, checkpoint: Checkpoint | None) -> FrozenSpec | None:
    """Return the second model of a run that trains `model`, if its objective has one."""
    if recipe.train.objective_spec.teacher:
        return _teacher(recipe, model)
    if not (recipe.train.objective_spec.initial_weights and recipe.train.beta_value):
        return None
    identity = checkpoint.manifest.identity if checkpoint else None
    is_same_objective = identity and identity.objective == recipe.train.objective
    if identity and is_same_objective and identity.first_adapter != (model.adapter and model.adapter.fingerprint()):
        raise UserError(
            "lora.init_from is not the adapter that this run began from, and the reference model is made of that one. "
            "Put that adapter back, or leave the key out if the run began without one."
        )
    return FrozenSpec.reference(recipe, model)


def _teacher(recipe: Recipe, student: ModelSpec) -> FrozenSpec:
    """Open the teacher. A run folder stands for its result."""
    path, adapter = recipe.teacher.path or recipe.model.path, recipe.teacher.adapter
    if (run := RunFolder(expand_home(path))).is_run:
        if run.current_result() != run.result(is_adapter=False):
            raise UserError(
                f"teacher.path: the run in {path} has no whole model as its result. If it is a finished LoRA run, give "
                "it as teacher.adapter, and its base as teacher.path. Otherwise use `finetune export` first."
            )
        path = str(run.result(is_adapter=False))
    if adapter and RunFolder(adapter).is_run:
        adapter = RunFolder(adapter).current_result()
    if recipe.teacher.adapter and not (adapter and (adapter / "adapter_config.json").is_file()):
        raise UserError(
            f"teacher.adapter: {recipe.teacher.adapter} is neither a PEFT adapter nor a finished LoRA run. Give a "
            "whole model as teacher.path, and use `finetune export` on a run that has not finished."
        )
    tuned_on = RunFolder(adapter.parent).state().base_fingerprint if adapter and adapter.name == "adapter" else None
    try:
        teacher = FrozenSpec.teacher(recipe, student, path, adapter)
    except UserError as error:
        text = str(error).replace("model.path", "teacher.path").replace("lora.init_from", "teacher.adapter")
        raise UserError(text if "teacher." in text else f"teacher.path: {text}") from error
    check_vocabulary(teacher.spec, student)
    return replace(teacher, tuned_on=tuned_on)
