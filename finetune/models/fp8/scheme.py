"""The `quantization_config` of a model's config.json: which FP8 scheme it names, or why it cannot be used."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from finetune.errors import UserError, brief
from finetune.models.experts import expert_parameters
from finetune.models.fp8.layout import Block, Fp8Layout
from finetune.storage.text import read_json

_ADVICE = (
    "Only FP8 (e4m3) with a scale for each block or output channel loads as it is. Use the 16-bit or FP8 model that it "
    "was made from, which usually has the same name without -int4, -GPTQ or -AWQ. GLM-5.3's 16-bit copies end in -BF16."
)


class UnknownScheme(UserError):
    """The weights are quantized in a way that we cannot read. The message follows "is not supported:"."""

    @classmethod
    def of(cls, kind: object, detail: str = "") -> "UnknownScheme":
        """Name the method, and what about it is unknown."""
        return cls(f"its weights are already quantized ({kind}){detail and ', with '}{detail}. {_ADVICE}")


@dataclass(frozen=True)
class Fp8Scheme:
    """How a checkpoint's FP8 weights are scaled."""

    scale_suffix: str
    """What follows `X.weight` in the name of its scales."""
    block: Block | None
    """The size of a block, or None for a scale for each output channel."""
    excluded: tuple[str, ...] = ()
    """The modules that the config says are not in FP8. Such lists have mistakes, so only a plan goes by this."""
    power_of_two_scales: bool = False

    def layout(self, rows: int, width: int, parts: int = 1) -> Fp8Layout:
        """Return the layout of a matrix of that shape."""
        return Fp8Layout(rows, width, self.block or (1, width), parts)

    def expected_layouts(self, model: PreTrainedModel) -> dict[str, Fp8Layout]:
        """Without the files, tell which linear layers and fused experts are in FP8, by the name of the tensor."""
        patterns = [entry.removeprefix("re:") for entry in self.excluded if entry.startswith("re:")]
        # transformers also leaves out what it keeps in fp32, such as the indexer's layer that GLM-5's list misnames.
        names = {*map(_dotted, (*_renamed(self.excluded, model), *(model._keep_in_fp32_modules or ())))}
        shapes = {f"{name}.weight": m.weight.shape for name, m in model.named_modules() if type(m) is nn.Linear}
        shapes |= {name: model.get_parameter(name).shape[1:] for name in expert_parameters(model)}

        def is_excluded(name: str) -> bool:
            dotted, module = _dotted(name), name.removesuffix(".weight")
            return any(each in dotted for each in names) or any(re.match(each, module) for each in patterns)

        return {
            name: self.layout(rows, width, parts=2 if name.endswith(".gate_up_proj") else 1)
            for name, (rows, width) in shapes.items()
            if not is_excluded(name)
        }


def _renamed(modules: Iterable[str], model: PreTrainedModel) -> Iterable[str]:
    """Turn the names that modules have in the files into those that they have in the model."""
    rules = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    for module in modules:
        name = f"{module}."
        for rule in rules:
            name = rule.rename_source_key(name)[0]
        yield name.removesuffix(".")


def _dotted(name: str) -> str:
    """Put a name into a form in which a module's is part of its tensors', with or without `language_model`."""
    return f".{name}.".replace(".language_model.", ".")


def scheme_in(folder: Path) -> Fp8Scheme | None:
    """Return the FP8 scheme of the model in `folder`, or None if its config names no quantization."""
    try:
        return read_scheme(read_json(folder / "config.json"))
    except UnknownScheme as error:
        raise UserError(f"{folder} is not supported: {error}") from error


def read_scheme(config: dict[str, Any]) -> Fp8Scheme | None:
    """Do the same with the fields of a config.json. Any other quantization raises `UnknownScheme`."""
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    keys = ("quantization_config", "quantization", "quantization_bit")
    if not (stated := next((level[key] for key in keys for level in levels if level.get(key)), None)):
        return None
    if not isinstance(stated, dict):
        raise UnknownScheme.of(f"{stated} bits")
    if stated.get("quant_method") == "fp8":
        return _fine_grained(stated)
    if stated.get("quant_method") == "compressed-tensors":
        return _compressed_tensors(stated)
    raise UnknownScheme.of(stated.get("quant_method", stated))


def _fine_grained(stated: dict[str, Any]) -> Fp8Scheme:
    _require("fp8", stated, fmt=(None, "e4m3"), scale_fmt=(None, "float", "ue8m0"))
    excluded = _names("fp8", stated, "modules_to_not_convert") + _names("fp8", stated, "ignored_layers")
    block = _block("fp8", stated, "weight_block_size")
    return Fp8Scheme("_scale_inv", block, excluded, power_of_two_scales=stated.get("scale_fmt") == "ue8m0")


def _compressed_tensors(stated: dict[str, Any]) -> Fp8Scheme:
    kind, groups = "compressed-tensors", stated.get("config_groups")
    # A transform rotates the weights, and the activations with them.
    _require(kind, stated, format=("float-quantized", "naive-quantized"), transform_config=(None, {}))
    blocks = set()
    for group in groups.values() if isinstance(groups, dict) else ():
        weights = group.get("weights") if isinstance(group, dict) else None
        if not isinstance(weights, dict):
            raise UnknownScheme.of(kind, "a group in config_groups that does not describe its weights")
        _require(kind, weights, type=("float",), num_bits=(8,), symmetric=(None, True), strategy=("channel", "block"))
        blocks.add(_block(kind, weights, "block_structure") if weights["strategy"] == "block" else None)
    if len(blocks) != 1:
        raise UnknownScheme.of(kind, "config_groups that differ in their blocks" if blocks else "no config_groups")
    return Fp8Scheme("_scale", blocks.pop(), _names(kind, stated, "ignore"))


def _require(kind: str, stated: dict[str, Any], **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if stated.get(key) not in values:
            raise _unknown_value(kind, stated, key)


def _block(kind: str, stated: dict[str, Any], key: str) -> Block:
    size = stated.get(key)
    if not (isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
        raise _unknown_value(kind, stated, key)
    return size[0], size[1]


def _names(kind: str, stated: dict[str, Any], key: str) -> tuple[str, ...]:
    names = stated.get(key) or []
    if not (isinstance(names, list) and all(map(_is_name, names))):
        raise _unknown_value(kind, stated, key)
    return tuple(names)


def _is_name(entry: object) -> bool:
    """Tell whether an entry of an exclusion list is a module's name, or a valid pattern after `re:`."""
    if isinstance(entry, str) and entry.startswith("re:"):
        try:
            re.compile(entry.removeprefix("re:"))
        except re.error:
            return False
    return isinstance(entry, str)


def _unknown_value(kind: str, stated: dict[str, Any], key: str) -> UnknownScheme:
    return UnknownScheme.of(kind, f"no {key}" if stated.get(key) is None else f"the {key} {brief(stated[key])}")
