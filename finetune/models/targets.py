"""Which modules get LoRA, and how an adapter's config names them."""

import re
from collections.abc import Collection, Sequence

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from finetune.config.schema import ALL_LINEAR
from finetune.errors import UserError, did_you_mean
from finetune.models.experts import expert_parameters


def adaptable(skeleton: PreTrainedModel) -> list[str]:
    """Every linear layer, except a head that shares its weight with the embedding and so could not be merged."""
    embedding = skeleton.get_input_embeddings().weight
    return [
        name
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module.weight is not embedding
    ]


def choose_targets(skeleton: PreTrainedModel, candidates: Sequence[str], wanted: str | Sequence[str]) -> list[str]:
    if wanted == ALL_LINEAR:
        return [name for name in candidates if skeleton.get_submodule(name) is not skeleton.get_output_embeddings()]
    for target in wanted:
        if not any(_ends_with(name, target) for name in candidates):
            if target in ("experts", "gate_up_proj", "gate") and expert_parameters(skeleton):
                setting = "tune.router=full" if target == "gate" else "lora.experts=true"
                raise UserError(f"lora.targets: {target} is no linear layer. Remove it, and set {setting}.")
            there = _last_names(candidates)
            raise UserError(
                f"lora.targets: {target!r} matches no linear layer in the parts set to lora."
                f"{did_you_mean(target, there)} The names there are {', '.join(there)}."
            )
    return [name for name in candidates if any(_ends_with(name, target) for target in wanted)]


def describe_targets(skeleton: PreTrainedModel, targets: Collection[str]) -> list[str] | str:
    """The shortest `target_modules` that selects exactly these. The tower reuses the decoder's module names."""
    if expert_parameters(skeleton):
        # peft would widen a bare `down_proj`, or any pattern, to the routed experts.
        return sorted(targets)
    chosen = set(targets)
    others = [name for name, _ in skeleton.named_modules() if name not in chosen]
    names = _last_names(targets)
    if not any(other.rpartition(".")[2] in names for other in others):
        return names
    pattern = "|".join(sorted({re.sub(r"(?<=\.)\d+(?=\\\.)", r"\\d+", re.escape(name)) for name in targets}))
    return sorted(targets) if any(re.fullmatch(pattern, other) for other in others) else pattern


def modules_holding(skeleton: PreTrainedModel, parameters: Collection[str]) -> list[str]:
    """`modules_to_save` for fully trained parameters. peft ignores a bare parameter, so its whole owner is named."""
    # peft copies each saved module, so a head that is tied to a saved embedding has to be saved too.
    trained = {id(parameter) for name, parameter in skeleton.named_parameters() if name in parameters}

    def search(prefix: str, module: nn.Module) -> list[str]:
        inside = [id(parameter) in trained for parameter in module.parameters()]
        if not any(inside):
            return []
        owns_one = any(id(parameter) in trained for parameter in module.parameters(recurse=False))
        if owns_one or (all(inside) and not isinstance(module, nn.ModuleList)):
            return [prefix]
        return [found for name, child in module.named_children() for found in search(f"{prefix}.{name}", child)]

    return [found for name, child in skeleton.named_children() for found in search(name, child)]


def _ends_with(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def _last_names(names: Collection[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})
