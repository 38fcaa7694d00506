"""What a recipe trains in a model: which layers get LoRA, and which parameters are tuned in full."""

from dataclasses import dataclass
from typing import Any, get_args

import torch
from peft import LoraConfig, import_utils, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from finetune.config.schema import Part, Recipe
from finetune.errors import UserError, listing
from finetune.models.adapter import LORA_TENSOR, NO_TARGETS, FreshAdapter, SavedAdapter
from finetune.models.experts import expert_parameters
from finetune.models.family import Family
from finetune.models.pretrained import plain_name
from finetune.models.targets import adaptable, choose_targets, describe_targets, modules_holding
from finetune.runtime.imports import hidden
from finetune.runtime.zero.slices import full_shape
from finetune.storage.tensors import TensorSource, read_whole


@dataclass(frozen=True)
class Tuning:
    full: frozenset[str]
    """Parameters that are tuned in full."""
    adapter_config: dict[str, Any] | None
    """As `adapter_config.json` will hold it."""
    saved: SavedAdapter | None
    notes: list[str]
    frozen_routers: list[str]

    def apply(self, model: PreTrainedModel) -> dict[str, nn.Parameter]:
        """Add the LoRA layers and freeze the rest. Returns the trained parameters by their plain names."""
        if self.adapter_config:
            _inject(self.adapter_config, model)
        for router in map(model.get_submodule, self.frozen_routers):
            # The engine has one precision, and a rounded router picks other experts. As a buffer it stays in fp32.
            if not isinstance(router, LoraLayer):
                weight = torch.empty(full_shape(router.weight), dtype=torch.float32)
                del router.weight
                router.register_buffer("weight", weight)
        named = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        for name, parameter in named.items():
            parameter.requires_grad_(name in self.full or bool(LORA_TENSOR.fullmatch(name)))
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}

    def first_values(self, trained: dict[str, nn.Parameter], seed: int) -> TensorSource:
        """Where the adapter starts from."""
        shapes = {name: full_shape(parameter) for name, parameter in trained.items()}
        if self.saved is None:
            return FreshAdapter({name: shape for name, shape in shapes.items() if name not in self.full}, seed)
        problems = [f"{name} is missing" for name in shapes if name not in self.saved.specs and name not in self.full]
        problems += [
            f"{name} has the shape {list(spec.shape)}, not {list(shapes[name])}"
            for name, spec in self.saved.specs.items()
            if shapes.get(name, spec.shape) != spec.shape
        ]
        _refuse_misfits(self.saved, problems)
        return self.saved

    def check_frozen(self, base: TensorSource, family: Family) -> None:
        """An adapter to continue may hold frozen weights only as the base has them: the result would lose others."""
        for name in self.saved.specs if self.saved else ():
            if self.saved and name in base.specs and name not in self.full:
                theirs, original = read_whole(self.saved, name), read_whole(base, name)
                if not torch.equal(theirs, original.to(theirs.dtype)):
                    raise UserError(
                        f"lora.init_from: {self.saved.folder} changes {name}, which this recipe does not train. "
                        f"Set tune.{family.part_of(name)}=full, or merge the adapter and give the result as model.path."
                    )


def _inject(config: dict[str, Any], model: PreTrainedModel) -> None:
    try:
        # peft would import bitsandbytes only to see that no layer is one of its own.
        with no_init_weights(), hidden("bitsandbytes"):
            # It would train a copy of each of `modules_to_save` beside the original. We train the original.
            inject_adapter_in_model(LoraConfig(**config | {"modules_to_save": None}), model)
    except ValueError as error:
        raise UserError(f"lora.targets: peft cannot adapt these layers, so name others. {error}") from error
    finally:
        import_utils.is_bnb_available.cache_clear()
        import_utils.is_bnb_4bit_available.cache_clear()


def tuning_of(saved: SavedAdapter | None, family: Family, skeleton: PreTrainedModel) -> Tuning:
    """What a run trained to make `saved`. Inference arranges the model as that run did."""
    if not saved:
        return Tuning(frozenset(), None, None, [], _routers(family, skeleton))
    _check_saved(saved, skeleton, linears := adaptable(skeleton), family)
    full = {name for name, _ in skeleton.named_parameters() if name in saved.specs}
    names = skeleton.state_dict(keep_vars=True)
    if saved.saved_modules and (
        tied := [n for n in names.keys() - saved.specs if any(names[n] is names[f] for f in full)]
    ):
        _refuse_misfits(saved, [f"{tied[0]} is tied to a weight that it replaces alone"] * saved.is_peft_folder)
    targets = [name for name in saved.targets if name in linears]
    config = _adapter_config(skeleton, saved.shape, targets, saved.parameters, full, 0.0) if saved.targets else None
    routers = [name for name in _routers(family, skeleton) if f"{name}.weight" not in full]
    return Tuning(frozenset(full), config, saved, [], routers)


def _routers(family: Family, skeleton: PreTrainedModel) -> list[str]:
    return [name for name, _ in skeleton.named_modules() if name.endswith(".gate") and family.part_of(name) == "router"]


def plan_tuning(recipe: Recipe, family: Family, skeleton: PreTrainedModel, saved: SavedAdapter | None) -> Tuning:
    """`saved` is the adapter to continue."""
    parameters = [name for name, _ in skeleton.named_parameters() if family.is_trainable(name)]
    present = {family.part_of(name) for name in parameters}
    modes = {part: recipe.tune.mode(part) for part in get_args(Part) if recipe.tune.mode(part) != "frozen"}
    notes = [f"tune.{part} has no effect: this model has no such part." for part in modes if part not in present]
    if not present & modes.keys():
        raise UserError("Every part of this model is frozen. Set tune.language to lora or full.")
    lora_parts = [part for part, mode in modes.items() if mode == "lora" and part in present]
    full = {name for name in parameters if modes.get(family.part_of(name)) == "full"}
    routers = [] if "router" in modes else _routers(family, skeleton)
    if not lora_parts and not saved:
        return Tuning(frozenset(full), None, None, notes, routers)

    candidates = [
        name for name in adaptable(skeleton) if family.part_of(name) in lora_parts and family.is_trainable(name)
    ]
    fused = saved.parameters if saved else _expert_targets(recipe, skeleton)
    if saved and recipe.lora.experts and not fused:
        raise UserError(
            f"lora.experts is true, but {saved.folder} adapts no experts, and its targets apply. Remove one."
        )
    if fused and recipe.lora.dropout:
        raise UserError("peft's LoRA on experts has no dropout. Set lora.dropout=0.")
    if saved:
        _check_saved(saved, skeleton, candidates, family)
        targets, shape = [name for name in saved.targets if name in candidates], saved.shape
        full |= {name for name in parameters if family.part_of(name) in modes and _saved_whole(saved, name)}
    else:
        targets = choose_targets(skeleton, candidates, recipe.lora.targets)
        alpha = float(recipe.lora.alpha)
        shape = {"r": recipe.lora.rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}
    for part in set(lora_parts) - {family.part_of(name) for name in (*targets, *full, *fused)}:
        source = "the adapter in lora.init_from has" if saved else "lora.targets matches"
        there = sorted({name.rpartition(".")[2] for name in candidates if family.part_of(name) == part})
        raise UserError(
            f"tune.{part} is lora, but {source} no layer in that part, whose linear layers are {', '.join(there)}. "
            f"Target one of them, or set tune.{part} to frozen or full."
        )
    config = _adapter_config(skeleton, shape, targets, fused, full, recipe.lora.dropout)
    return Tuning(frozenset(full), config, saved, notes, routers)


def _adapter_config(
    skeleton: PreTrainedModel,
    shape: dict[str, Any],
    targets: list[str],
    fused: list[str],
    full: set[str],
    dropout: float,
) -> dict[str, Any]:
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **shape,
        "lora_dropout": dropout,
        "target_modules": describe_targets(skeleton, targets) or NO_TARGETS,
        "modules_to_save": modules_holding(skeleton, full) or None,
        "fan_in_fan_out": any(isinstance(skeleton.get_submodule(name), Conv1D) for name in targets),
        "bias": "none",
    }
    if fused:
        config |= {"target_parameters": fused} | ({} if targets else {"target_modules": []})
    return config


def _expert_targets(recipe: Recipe, skeleton: PreTrainedModel) -> list[str]:
    if not recipe.lora.experts:
        return []
    if recipe.tune.language != "lora" or not (names := expert_parameters(skeleton)):
        raise UserError("lora.experts needs a model with routed experts, and tune.language=lora. Remove it.")
    return sorted({".".join(name.split(".")[-2:]) for name in names})


def adapted_parameters(model: nn.Module) -> dict[str, Any]:
    """The LoRA layers that sit on a bare parameter, each with that parameter's name and number of experts."""
    wrappers = ((name, module) for name, module in model.named_modules() if isinstance(module, ParamWrapper))
    return {
        name: {"name": plain_name(f"{name}.{module.parameter_name}"), "experts": module.num_experts}
        for name, module in wrappers
    }


def lora_scales(model: nn.Module) -> dict[str, float]:
    """The factor on each LoRA layer's output, as peft worked it out."""
    return {name: module.scaling["default"] for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def transposed_layers(model: nn.Module) -> list[str]:
    """The LoRA layers on GPT-2's kind of linear, which stores its weight as [in, out]."""
    return [name for name in lora_scales(model) if isinstance(model.get_submodule(name).base_layer, Conv1D)]


def _saved_whole(saved: SavedAdapter, name: str) -> bool:
    return name in saved.specs and any(f".{module}." in f".{name}" for module in saved.saved_modules)


def _check_saved(saved: SavedAdapter, skeleton: PreTrainedModel, candidates: list[str], family: Family) -> None:
    linears, tensors = set(adaptable(skeleton)), dict(skeleton.named_parameters()) | dict(skeleton.named_buffers())
    owners = {name.rpartition(".")[0] for name in tensors if name.endswith(tuple(saved.parameters))}
    targets = {name for name in saved.targets if plain_name(name) not in owners}
    problems = [f"{name} is not a linear layer of this model" for name in sorted(targets - linears)]
    problems += [
        f"{name} is not a weight of its own in this model"
        for name in saved.specs
        if name not in tensors and not LORA_TENSOR.fullmatch(name) and not _is_tied_copy(saved, skeleton, name)
    ]
    _refuse_misfits(saved, problems)
    for name in targets - set(candidates):
        part = family.part_of(name)
        raise UserError(f"lora.init_from: {saved.folder} has LoRA layers in the {part} part. Set tune.{part}=lora.")


def _is_tied_copy(saved: SavedAdapter, skeleton: PreTrainedModel, name: str) -> bool:
    tensors = skeleton.state_dict(keep_vars=True)
    own = next((own for own, tensor in tensors.items() if tensor is tensors.get(name)), None)
    return own in saved.specs and torch.equal(read_whole(saved, str(own)), read_whole(saved, name))


def _refuse_misfits(saved: SavedAdapter, problems: list[str]) -> None:
    if problems:
        raise UserError(
            f"lora.init_from: {saved.folder} does not fit this model:\n{listing(problems)}\n"
            "Set model.path to the model that the adapter was trained on."
        )
