"""Fusion: forward methods that run a model's modules through `finetune.kernels`, in place of their own.

A family's `BlockRules` say which module is what. A fused module reads its children's weights without calling them, so
ZeRO-3 must gather its block as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import nn
from transformers import PreTrainedModel

from finetune.kernels import FastKernels
from finetune.kernels.attention import suits_varlen_attention
from finetune.kernels.cross_entropy import LogitRule
from finetune.kernels.linear import Projection, linear
from finetune.kernels.probes import Probe
from finetune.kernels.rms_norm import add_rms_norm, rms_norm
from finetune.models.decoder_block import DecoderBlock
from finetune.models.family import BlockParts, Family, Forward, find_blocks
from finetune.models.moe import find_moe_blocks


class Fused(NamedTuple):
    """A replacement for a module's forward method, with a probe for each call that it makes to a fast kernel."""

    forward: Forward
    probes: Sequence[Probe] = ()
    forward_in_tiles: Forward | None = None


@dataclass(frozen=True)
class Fusion:
    """Fuses the modules of a model's transformer blocks, and the norms between the blocks."""

    family: Family
    fast: FastKernels = frozenset()
    """The kernels to run in their fast version. The others run as plain torch operations."""
    packs: bool = True
    """Whether attention is given packed sequences."""
    owns_experts: bool = False
    """Whether routed experts are spread over ranks or streamed from the host, either of which rules out tiling them."""

    def apply(self, model: nn.Module, skip: Callable[[str], bool] = lambda _name: False) -> None:
        """Replace the forward method of each module that has a fused one, unless `skip` is true of its name.

        A decoder block also gets a method `forward_in_tiles`.
        """
        for module, fused in self._fused_modules(model, skip):
            module.forward = fused.forward
            if fused.forward_in_tiles:
                vars(module)["forward_in_tiles"] = fused.forward_in_tiles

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
            return Fused(mlp, [Probe("swiglu", (down.in_features,))])
        if not (parts := block_parts(self.family, module, packs=self.packs)):
            return None
        norms = [self._bind_norm(add_rms_norm, n) for n in (module.input_layernorm, module.post_attention_layernorm)]
        stages = rules.attention_stages(parts.attention, "rotary" in self.fast)
        tiles_mlp = not (self.owns_experts and rules.is_moe(module.mlp))
        block = DecoderBlock(module, norms, stages, parts, tiles_mlp)
        plain, tiled = (partial(if_packed, ours, module.forward) for ours in (block.forward, block.forward_in_tiles))
        return Fused(plain, stages.probes, tiled)

    def _bind_norm(self, kernel: Forward, norm: Any) -> Forward:
        return partial(kernel, weight=norm.weight, eps=norm.variance_epsilon, fast="rms_norm" in self.fast)


def block_parts(family: Family, module: nn.Module, *, packs: bool) -> BlockParts | None:
    """Return the parts of a block that can be fused. An unknown model may call a known block with other arguments."""
    return family.blocks.block_parts(module) if family.is_known and packs else None


def if_packed(ours: Forward, stock: Forward, /, *arguments: Any, **inputs: Any) -> Any:
    """Call `ours` if there are packed sequences. Without them, transformers keeps a cache that only `stock` knows."""
    return (ours if "sequences" in inputs else stock)(*arguments, **inputs)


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
