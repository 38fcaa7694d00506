"""Fusion: forward methods that run a model's modules through `finetune.kernels`, in place of their own.

A family's `BlockRules` say which module is what. A fused module reads its children's weights without calling them, so
ZeRO-3 must gather its block as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from finetune.kernels import FastKernels
from finetune.kernels.attention import suits_varlen_attention
from finetune.kernels.cross_entropy import LogitRule
from finetune.kernels.linear import Projection, linear
from finetune.kernels.probes import Probe
from finetune.kernels.rms_norm import add_rms_norm, rms_norm
from finetune.models.family import Family, Forward, Fused, find_blocks
from finetune.models.moe import find_moe_blocks


@dataclass(frozen=True)
class Fusion:
    """Fuses the modules of a model's transformer blocks, and the norms between the blocks."""

    family: Family
    fast: FastKernels = frozenset()
    """The kernels to run in their fast version. The others run as plain torch operations."""
    packs: bool = True
    """Whether attention is given packed sequences."""
    tiles_mlp: bool = False
    """Whether an MLP takes a long input in tiles, and recomputes each tile in the backward pass."""

    def apply(self, model: nn.Module, skip: Callable[[str], bool] = lambda _name: False) -> None:
        """Replace the forward method of each module that has a fused one, unless `skip` is true of its name."""
        for module, fused in self._fused_modules(model, skip):
            module.forward = fused.forward

    def probes(self, model: PreTrainedModel, skip: Callable[[str], bool] = lambda _name: False) -> list[Probe]:
        """Return a probe for each distinct kernel call that training will make. The model may be on the meta device.

        Those of the LM head, attention and routed experts are included whatever `skip` says: they need no fused module.
        """
        probes = [probe for _, fused in self._fused_modules(model, skip) for probe in fused.probes]
        moe_blocks = find_moe_blocks(self.family, model)
        probes += [Probe("swiglu", (block.intermediate_size,)) for block in moe_blocks if block.is_frozen]
        if not self.family.remote_logits:
            vocab_size = len(model.get_output_embeddings().weight)
            probes.append(Probe("cross_entropy", (vocab_size, LogitRule.of(model.config))))
            shape = self.family.attention_shape(model.config.get_text_config()) if self.packs else None
            if shape and suits_varlen_attention(*shape[2:]):
                probes.append(Probe("attention", shape[:3]))
        return list(dict.fromkeys(probes))

    def _fused_modules(self, model: nn.Module, skip: Callable[[str], bool]) -> Iterator[tuple[nn.Module, Fused]]:
        blocks = tuple(f"{name}." for name in find_blocks(model))
        for name, module in model.named_modules():
            is_candidate = f"{name}.".startswith(blocks) or self.family.blocks.is_rms_norm(module)
            if is_candidate and not skip(name) and (fused := self._fuse(module)):
                yield module, fused

    def _fuse(self, module: Any) -> Fused | None:
        rules = self.family.blocks
        if _is_linear(module):
            return Fused(FusedLinears([module]))
        if rules.is_rms_norm(module):
            probe = Probe("rms_norm", (len(module.weight), module.variance_epsilon, module.weight.requires_grad))
            return Fused(self._bind_norm(rms_norm, module), [probe])
        if rules.is_gated_mlp(module):
            *gate_up, down = filter(_is_linear, module.children())
            mlp = partial(_gated_mlp, FusedLinears(gate_up), FusedLinears([down]), "swiglu" in self.fast)
            return Fused(partial(_in_tiles, mlp) if self.tiles_mlp else mlp, [Probe("swiglu", (down.in_features,))])
        # An unknown model may call a block of a known class with other arguments.
        if self.family.is_known and (branches := rules.branches(module)):
            norms = (module.input_layernorm, module.post_attention_layernorm)
            return Fused(partial(_pre_norm_block, [self._bind_norm(add_rms_norm, norm) for norm in norms], *branches))
        return rules.fuse_attention(module, self.packs, "rotary" in self.fast)

    def _bind_norm(self, kernel: Forward, norm: Any) -> Forward:
        return partial(kernel, weight=norm.weight, eps=norm.variance_epsilon, fast="rms_norm" in self.fast)


def _is_linear(module: Any) -> bool:
    base = module.base_layer if type(module) is lora.Linear else module
    return type(base) is nn.Linear or hasattr(base, "layout")


def projection_of(layer: Any) -> Projection:
    """Collect the tensors of a linear layer, which may be quantized, and may be wrapped by peft's LoRA layer."""
    adapter = {}
    if type(layer) is lora.Linear:
        adapter = {"lora_a": layer.lora_A["default"].weight, "lora_b": layer.lora_B["default"].weight}
        adapter["lora_scale"], layer = layer.scaling["default"], layer.base_layer
    dequantize = layer.layout.dequantize if hasattr(layer, "layout") else None
    return Projection(layer.out_features, layer.weight, layer.bias, dequantize, **adapter)


class FusedLinears:
    """Linear layers that read the same input, and run as one operation together with their LoRA matrices."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._first, self._projections = layers[0], [projection_of(layer) for layer in layers]
        adapted = [layer for layer in layers if type(layer) is lora.Linear]
        self._dropout = getattr(adapted[0].lora_dropout["default"], "p", 0.0) if adapted else 0.0

    def __call__(self, inputs: torch.Tensor, **options: bool) -> torch.Tensor:
        """Map [..., in_features] to the layers' outputs, concatenated along the last dimension."""
        return linear(inputs, self._projections, dropout=self._dropout if self._first.training else 0.0, **options)


def _gated_mlp(gate_up: FusedLinears, down: FusedLinears, fast: bool, hidden: torch.Tensor) -> torch.Tensor:
    return down(gate_up(hidden), gated=True, fast_swiglu=fast)


def _in_tiles(forward: Forward, hidden: torch.Tensor) -> torch.Tensor:
    """Run `forward` on `hidden_size` tokens at a time, whose activations are about as large as the MLP's weights."""
    if len(tiles := hidden.split(hidden.shape[-1], dim=-2)) == 1:
        return forward(hidden)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=-2)


def _pre_norm_block(
    norms: Sequence[Forward], attention: Forward, mlp: Forward, /, hidden_states: torch.Tensor, **inputs: Any
) -> torch.Tensor:
    """Run a decoder block in which each norm shares a kernel with a residual add, in the forward or backward pass."""
    hidden, residual = norms[0](hidden_states, None)
    hidden = attention(hidden, **inputs)
    hidden, residual = norms[1](hidden, residual)
    return residual + mlp(hidden)
