"""What a recipe trains in a model: which layers get LoRA, and which parameters are tuned in full."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from peft import LoraConfig, import_utils, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.pytorch_utils import Conv1D

from finetune.config.schema import ALL_LINEAR, Part, Recipe
from finetune.distributed.zero.slices import full_shape
from finetune.errors import UserError, did_you_mean, listing
from finetune.models.adapter import LORA_TENSOR, NO_TARGETS, FreshAdapter, SavedAdapter
from finetune.models.experts import expert_parameters
from finetune.models.family import Family
from finetune.models.imports import hide_module
from finetune.models.weights import plain_name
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

    def initial_adapter(self, trained: dict[str, nn.Parameter], seed: int) -> TensorSource:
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
        with no_init_weights(), hide_module("bitsandbytes"):
            # It would train a copy of each of `modules_to_save` beside the original. We train the original.
            inject_adapter_in_model(LoraConfig(**config | {"modules_to_save": None}), model)
    except ValueError as error:
        raise UserError(f"lora.targets: peft cannot adapt these layers, so name others. {error}") from error
    finally:
        import_utils.is_bnb_available.cache_clear()
        import_utils.is_bnb_4bit_available.cache_clear()


def tuning_of(saved: SavedAdapter | None, family: Family, meta_model: PreTrainedModel) -> Tuning:
    """What a run trained to make `saved`. Inference arranges the model as that run did."""
    if not saved:
        return Tuning(frozenset(), None, None, [], _routers(family, meta_model))
    _check_saved(saved, meta_model, linears := adaptable(meta_model), family)
    full = {name for name, _ in meta_model.named_parameters() if name in saved.specs}
    names = meta_model.state_dict(keep_vars=True)
    if saved.saved_modules and (
        tied := [n for n in names.keys() - saved.specs if any(names[n] is names[f] for f in full)]
    ):
        _refuse_misfits(saved, [f"{tied[0]} is tied to a weight that it replaces alone"] * saved.is_peft_folder)
    targets = [name for name in saved.targets if name in linears]
    config = _adapter_config(meta_model, saved.shape, targets, saved.parameters, full, 0.0) if saved.targets else None
    routers = [name for name in _routers(family, meta_model) if f"{name}.weight" not in full]
    return Tuning(frozenset(full), config, saved, [], routers)


def _routers(family: Family, meta_model: PreTrainedModel) -> list[str]:
    return [
        name for name, _ in meta_model.named_modules() if name.endswith(".gate") and family.part_of(name) == "router"
    ]


def plan_tuning(recipe: Recipe, family: Family, meta_model: PreTrainedModel, saved: SavedAdapter | None) -> Tuning:
    """`saved` is the adapter to continue."""
    parameters = [name for name, _ in meta_model.named_parameters() if family.is_trainable(name)]
    present = {family.part_of(name) for name in parameters}
    modes = {part: recipe.tune.mode(part) for part in get_args(Part) if recipe.tune.mode(part) != "frozen"}
    notes = [f"tune.{part} has no effect: this model has no such part." for part in modes if part not in present]
    if not present & modes.keys():
        raise UserError("Every part of this model is frozen. Set tune.language to lora or full.")
    lora_parts = [part for part, mode in modes.items() if mode == "lora" and part in present]
    full = {name for name in parameters if modes.get(family.part_of(name)) == "full"}
    routers = [] if "router" in modes else _routers(family, meta_model)
    if not lora_parts and not saved:
        return Tuning(frozenset(full), None, None, notes, routers)

    candidates = [
        name for name in adaptable(meta_model) if family.part_of(name) in lora_parts and family.is_trainable(name)
    ]
    fused = saved.parameters if saved else _expert_targets(recipe, meta_model)
    if saved and recipe.lora.experts and not fused:
        raise UserError(
            f"lora.experts is true, but {saved.folder} adapts no experts, and its targets apply. Remove one."
        )
    if fused and recipe.lora.dropout:
        raise UserError("peft's LoRA on experts has no dropout. Set lora.dropout=0.")
    if saved:
        _check_saved(saved, meta_model, candidates, family)
        targets, shape = [name for name in saved.targets if name in candidates], saved.shape
        full |= {name for name in parameters if family.part_of(name) in modes and _saved_whole(saved, name)}
    else:
        targets = choose_targets(meta_model, candidates, recipe.lora.targets)
        alpha = float(recipe.lora.alpha)
        shape = {"r": recipe.lora.rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}
    for part in set(lora_parts) - {family.part_of(name) for name in (*targets, *full, *fused)}:
        source = "the adapter in lora.init_from has" if saved else "lora.targets matches"
        there = sorted({name.rpartition(".")[2] for name in candidates if family.part_of(name) == part})
        raise UserError(
            f"tune.{part} is lora, but {source} no layer in that part, whose linear layers are {', '.join(there)}. "
            f"Target one of them, or set tune.{part} to frozen or full."
        )
    config = _adapter_config(meta_model, shape, targets, fused, full, recipe.lora.dropout)
    return Tuning(frozenset(full), config, saved, notes, routers)


def _adapter_config(
    meta_model: PreTrainedModel,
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
        "target_modules": describe_targets(meta_model, targets) or NO_TARGETS,
        "modules_to_save": modules_holding(meta_model, full) or None,
        "fan_in_fan_out": any(isinstance(meta_model.get_submodule(name), Conv1D) for name in targets),
        "bias": "none",
    }
    if fused:
        config |= {"target_parameters": fused} | ({} if targets else {"target_modules": []})
    return config


def _expert_targets(recipe: Recipe, meta_model: PreTrainedModel) -> list[str]:
    if not recipe.lora.experts:
        return []
    if recipe.tune.language != "lora" or not (names := expert_parameters(meta_model)):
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


def _check_saved(saved: SavedAdapter, meta_model: PreTrainedModel, candidates: list[str], family: Family) -> None:
    linears, tensors = (
        set(adaptable(meta_model)),
        dict(meta_model.named_parameters()) | dict(meta_model.named_buffers()),
    )
    owners = {name.rpartition(".")[0] for name in tensors if name.endswith(tuple(saved.parameters))}
    targets = {name for name in saved.targets if plain_name(name) not in owners}
    problems = [f"{name} is not a linear layer of this model" for name in sorted(targets - linears)]
    problems += [
        f"{name} is not a weight of its own in this model"
        for name in saved.specs
        if name not in tensors and not LORA_TENSOR.fullmatch(name) and not _is_tied_copy(saved, meta_model, name)
    ]
    _refuse_misfits(saved, problems)
    for name in targets - set(candidates):
        part = family.part_of(name)
        raise UserError(f"lora.init_from: {saved.folder} has LoRA layers in the {part} part. Set tune.{part}=lora.")


def _is_tied_copy(saved: SavedAdapter, meta_model: PreTrainedModel, name: str) -> bool:
    tensors = meta_model.state_dict(keep_vars=True)
    own = next((own for own, tensor in tensors.items() if tensor is tensors.get(name)), None)
    return own in saved.specs and torch.equal(read_whole(saved, str(own)), read_whole(saved, name))


def _refuse_misfits(saved: SavedAdapter, problems: list[str]) -> None:
    if problems:
        raise UserError(
            f"lora.init_from: {saved.folder} does not fit this model:\n{listing(problems)}\n"
            "Set model.path to the model that the adapter was trained on."
        )


def adaptable(meta_model: PreTrainedModel) -> list[str]:
    """Every linear layer, except a head that shares its weight with the embedding and so could not be merged."""
    embedding = meta_model.get_input_embeddings().weight
    return [
        name
        for name, module in meta_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module.weight is not embedding
    ]


def choose_targets(meta_model: PreTrainedModel, candidates: Sequence[str], wanted: str | Sequence[str]) -> list[str]:
    if wanted == ALL_LINEAR:
        return [name for name in candidates if meta_model.get_submodule(name) is not meta_model.get_output_embeddings()]
    for target in wanted:
        if not any(_ends_with(name, target) for name in candidates):
            if target in ("experts", "gate_up_proj", "gate") and expert_parameters(meta_model):
                setting = "tune.router=full" if target == "gate" else "lora.experts=true"
                raise UserError(f"lora.targets: {target} is no linear layer. Remove it, and set {setting}.")
            there = _last_names(candidates)
            raise UserError(
                f"lora.targets: {target!r} matches no linear layer in the parts set to lora."
                f"{did_you_mean(target, there)} The names there are {', '.join(there)}."
            )
    return [name for name in candidates if any(_ends_with(name, target) for target in wanted)]


def describe_targets(meta_model: PreTrainedModel, targets: Collection[str]) -> list[str] | str:
    """The shortest `target_modules` that selects exactly these. The tower reuses the decoder's module names."""
    if expert_parameters(meta_model):
        # peft would widen a bare `down_proj`, or any pattern, to the routed experts.
        return sorted(targets)
    chosen = set(targets)
    others = [name for name, _ in meta_model.named_modules() if name not in chosen]
    names = _last_names(targets)
    if not any(other.rpartition(".")[2] in names for other in others):
        return names
    pattern = "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in targets}))
    return sorted(targets) if any(re.fullmatch(pattern, other) for other in others) else pattern


def modules_holding(meta_model: PreTrainedModel, parameters: Collection[str]) -> list[str]:
    """`modules_to_save` for fully trained parameters. peft ignores a bare parameter, so its whole owner is named."""
    # peft copies each saved module, so a head that is tied to a saved embedding has to be saved too.
    trained = {id(parameter) for name, parameter in meta_model.named_parameters() if name in parameters}

    def search(prefix: str, module: nn.Module) -> list[str]:
        inside = [id(parameter) in trained for parameter in module.parameters()]
        if not any(inside):
            return []
        owns_one = any(id(parameter) in trained for parameter in module.parameters(recurse=False))
        if owns_one or (all(inside) and not isinstance(module, nn.ModuleList)):
            return [prefix]
        return [found for name, child in module.named_children() for found in search(f"{prefix}.{name}", child)]

    return [found for name, child in meta_model.named_children() for found in search(name, child)]


def _ends_with(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def _last_names(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})
