"""What a block holds for each token, worked out from the shapes of its modules. Sizes are in bytes."""

from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune.models.fusion import is_gated_mlp, is_lean_norm


@dataclass(frozen=True)
class Activations:
    width: int
    """The block's input."""
    kept: int
    """From the forward pass to the backward pass."""
    working: int
    """What the backward pass adds for a moment, outside a fused MLP."""
    gated: int
    """The wide part of a fused MLP. It is kept once, and worked with twice."""
    paired: int
    """For each pair of tokens in a sequence, for a moment: the fp32 scores of GLM-5's indexer, twice."""


def activations_of(
    block: nn.Module, itemsize: int, experts_per_token: int, *, fused: bool, varlen: bool
) -> Activations:
    width = _sizes(next(filter(_is_linear, block.modules())))[0]
    kept = working = gated = 0
    for name, module in block.named_modules():
        own = list(module.parameters(recurse=False))
        layers = [child for child in module.children() if _is_linear(child)]
        if isinstance(module, LoraLayer) or ".lora_" in name:
            continue
        if "Norm" in type(module).__name__ and own:
            # The plain one keeps its input in fp32, and for a trained weight the normed values too.
            is_lean = is_lean_norm(module) and (fused or not type(module).__module__.startswith("transformers"))
            kept += own[0].numel() * (itemsize if is_lean else 4 + itemsize * own[0].requires_grad)
        elif own and own[-1].ndim == 3 and not layers and ".experts" in name:
            inner = experts_per_token * (3 * width + 4 * own[-1].shape[2]) * itemsize
            kept, working = kept + inner, max(working, inner // 2)
        elif len(layers) > 1:
            inner, extra = _between(layers, module, fused, varlen)
            kept, working = kept + inner * itemsize, max(working, extra * itemsize)
            gated = 2 * _sizes(layers[-1])[0] * itemsize if fused and is_gated_mlp(module) else gated
            dropped = (_sizes(layer)[0] for layer in layers if _has_dropout(layer))
            kept += sum(dropped) * (1 if fused else 2 * itemsize)
    paired = sum(8 * getattr(each, "n_heads", 0) for each in block.modules() if "Indexer" in type(each).__name__)
    return Activations(width * itemsize, kept, working, gated, paired)


def _between(layers: list[nn.Module], module: nn.Module, fused: bool, varlen: bool) -> tuple[int, int]:
    """Elements that attention or an MLP keeps, and works with. Its last layer leads back to the block's width."""
    *first, last = layers
    opening = _sizes(first[0])[0] * any(map(_is_trained, first))
    wide, closing = sum(_sizes(layer)[1] for layer in first), _sizes(last)[0]
    if "Attention" in type(module).__name__:
        # Run by sequence, its output is kept twice: apart for its own backward pass, and joined for the last layer's.
        return opening + wide + closing * (1 + (_is_trained(last) and not varlen)), 2 * wide
    if fused and is_gated_mlp(module):
        return opening + wide, 0
    return opening + 2 * wide - closing * (not _is_trained(last)), wide


def _is_linear(module: Any) -> bool:
    return not isinstance(module, ParamWrapper) and isinstance(module, nn.Linear | Conv1D | LoraLayer)


def _is_trained(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _has_dropout(layer: Any) -> bool:
    return isinstance(layer, LoraLayer) and isinstance(layer.lora_dropout["default"], nn.Dropout)


def _sizes(layer: Any) -> tuple[int, int]:
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
