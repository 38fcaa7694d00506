"""The activation memory of a transformer block, worked out from the shapes of its modules."""

from dataclasses import dataclass
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune.models.family import Family, ModuleBytes


@dataclass(frozen=True)
class Activations:
    """The bytes that a block needs for each token."""

    input_bytes: int
    """The block's input, which is all that it saves under activation checkpointing."""
    saved_bytes: int
    """What the forward pass saves for the backward pass."""
    backward_bytes: int
    """The temporary memory of the backward pass, outside a fused MLP."""
    gate_up_bytes: int
    """The gate and up projections of a fused MLP. They are saved once, and the backward pass needs twice as much."""
    token_pair_bytes: int
    """The temporary memory for each pair of tokens in a sequence. Only sparse attention has any."""
    segmented: ModuleBytes
    """The module that works through its input in segments, as linear attention does, or all zeros without one."""
    after_attention_bytes: int
    """The part of `saved_bytes` that is known not to be held while attention runs."""

    def attention_bytes(self, tokens: int, longest: int) -> int:
        """Return what linear or sparse attention needs beyond `saved_bytes`. `longest` is the longest sequence."""
        linear = self.segmented.temporary * tokens + self.segmented.in_segment * min(tokens, self.segmented.segment)
        return max(linear, self.token_pair_bytes * longest**2) - self.after_attention_bytes * tokens


def activations_of(
    family: Family,
    block: nn.Module,
    itemsize: int,
    experts_per_token: int,
    *,
    fused: bool,
    varlen: bool,
    frozen_experts: bool,
) -> Activations:
    """Estimate the activations of a block whose elements have `itemsize` bytes.

    `fused` says whether its modules will be fused, and `varlen` whether attention takes all sequences in one call.
    `frozen_experts` says that routed experts run through our kernel, whose temporary memory `experts.py` counts.
    """
    hidden_size, rules = _features(next(filter(_is_linear, block.modules())))[0], family.blocks
    kept = working = gated = later = 0
    segmented = ModuleBytes()
    for name, module in block.named_modules():
        own = list(module.parameters(recurse=False))
        layers = [child for child in module.children() if _is_linear(child)]
        if isinstance(module, LoraLayer) or ".lora_" in name:
            continue
        before = kept
        if (special := rules.module_bytes(module, itemsize)) is not None:
            kept, working = kept + special.saved, max(working, special.temporary)
            segmented = special if special.segment else segmented
        elif "Norm" in type(module).__name__ and own:
            # torch's norms and ours save only their input. Any other saves it in fp32, and its output too if trained.
            is_lean = type(module).__module__.startswith(("torch.", "finetune."))
            is_lean = is_lean or (fused and rules.is_rms_norm(module))
            kept += own[0].numel() * (itemsize if is_lean else 4 + itemsize * own[0].requires_grad)
        elif own and own[-1].ndim == 3 and not layers and ".experts" in name:
            routed = experts_per_token * (3 * hidden_size + 4 * own[-1].shape[2]) * itemsize * (not frozen_experts)
            # The router saves its scores in fp32.
            kept, working = kept + routed + 4 * len(own[-1]), max(working, routed // 2)
        elif len(layers) > 1:
            is_fused_mlp = fused and rules.is_gated_mlp(module)
            saved, temporary = _branch_elements(module, layers, is_fused_mlp, varlen)
            kept, working = kept + saved * itemsize, max(working, temporary * itemsize)
            # Latent attention gives every head a copy of the rotary key.
            kept += getattr(module, "qk_rope_head_dim", 0) * getattr(module, "num_heads", 0) * itemsize
            gated = 2 * _features(layers[-1])[0] * itemsize if is_fused_mlp else gated
        # Fused LoRA dropout saves a mask of one byte an element.
        dropped = (_features(layer)[0] for layer in layers if _has_dropout(layer))
        kept += sum(dropped) * (1 if fused else 2 * itemsize)
        if name.partition(".")[0] in rules.after_attention:
            later += kept - before
    inputs = rules.residual_streams(block) * hidden_size * itemsize
    return Activations(inputs, kept, working, gated, rules.bytes_per_token_pair(block), segmented, later)


def _branch_elements(module: nn.Module, layers: list[nn.Module], is_fused_mlp: bool, varlen: bool) -> tuple[int, int]:
    """Return the saved and the temporary elements of attention or an MLP, whose last layer is the output projection."""
    *first, last = layers
    inputs = _features(first[0])[0] if any(map(_is_trained, first)) else 0
    projected, last_inputs = sum(_features(layer)[1] for layer in first), _features(last)[0]
    if "Attention" in type(module).__name__:
        # Run by sequence, its output is saved twice: in pieces for its own backward pass, and joined for `last`.
        return inputs + projected + last_inputs * (2 if _is_trained(last) and not varlen else 1), 2 * projected
    if is_fused_mlp:
        return inputs + projected, 0
    return inputs + 2 * projected - (0 if _is_trained(last) else last_inputs), projected


def _is_linear(module: Any) -> bool:
    return not isinstance(module, ParamWrapper) and isinstance(module, nn.Linear | Conv1D | LoraLayer)


def _is_trained(layer: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in layer.parameters())


def _has_dropout(layer: Any) -> bool:
    return isinstance(layer, LoraLayer) and isinstance(layer.lora_dropout["default"], nn.Dropout)


def _features(layer: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of input and output features."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
