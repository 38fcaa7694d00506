"""Forward methods that run a model's modules through `finetune.kernels`, in place of their own.

Modules are recognised by their class. One of a class that is not named here keeps its own forward method. A fused
module reads its children's weights without calling them, so ZeRO-3 must gather its block as a whole.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune.kernels import FastKernels
from finetune.kernels.linear import Projection, linear
from finetune.kernels.probes import Probe
from finetune.kernels.rms_norm import add_rms_norm, rms_norm
from finetune.kernels.rotary import apply_rotary
from finetune.models.attention import attend_within
from finetune.models.chatglm import decoder as legacy

_NATIVE = r"transformers\.models\.[\w.]+\."
_DENSE = "Glm|Glm4|Glm4vText|GlmOcrText"
_NORM = re.compile(rf"{_NATIVE}Glm\w*RMSNorm")
_GATED_MLP = re.compile(rf"{_NATIVE}({_DENSE}|Glm4Moe|Glm4MoeLite|Glm4vMoeText|GlmMoeDsa)MLP")
_BLOCK = re.compile(rf"{_NATIVE}({_DENSE}|Glm4Moe|Glm4MoeLite|Glm4vMoeText)DecoderLayer")
_ATTENTION = re.compile(rf"{_NATIVE}(?P<family>{_DENSE}|Glm4Moe|Glm4vMoeText)Attention")
# transformers gives each angle twice: side by side in these families, and otherwise in two halves.
_INTERLEAVED_ANGLES = ("Glm4vText", "GlmOcrText")
# These pair each channel with one in the other half. The others pair adjacent channels.
_ROTATES_HALVES = ("Glm4Moe", "Glm4vMoeText")


@dataclass(frozen=True)
class Fusion:
    """What to fuse, and with which kernels."""

    fast: FastKernels = frozenset()
    packs: bool = True
    """Whether transformers' attention modules are given packed sequences. Otherwise they keep their own method."""
    knows_blocks: bool = True
    """False for a model that may call a block of a known class in another way than transformers' GLMs do."""
    tiles_mlp: bool = False
    """Whether an MLP takes a long input in tiles, and recomputes each in the backward pass."""
    _angles: "_Angles" = field(default_factory=lambda: _Angles())

    def apply(self, modules: Iterable[nn.Module]) -> None:
        """Replace the forward method of each module that has a fused one."""
        for module in modules:
            if forward := self._forward_of(module):
                module.forward = forward

    def _forward_of(self, module: Any) -> Callable[..., Any] | None:
        if _is_linear(module):
            return _Linears([module])
        if is_rms_norm(module):
            return partial(rms_norm, weight=module.weight, eps=_eps(module), fast="rms_norm" in self.fast)
        if is_gated_mlp(module):
            *widening, down = (child for child in module.children() if _is_linear(child))
            mlp = partial(_mlp, _Linears(widening), _Linears([down]), "swiglu" in self.fast)
            return partial(_in_tiles, mlp) if self.tiles_mlp else mlp
        if type(module) is legacy.SelfAttention:
            return partial(module.forward, fast_rotary="rotary" in self.fast)
        if self.packs and _ATTENTION.fullmatch(_class_of(module)):
            return _Attention(module, self._angles, "rotary" in self.fast)
        is_block = _BLOCK.fullmatch(_class_of(module)) or (type(module) is legacy.GLMBlock and not module.dropout.p)
        if is_block and self.knows_blocks:
            return _Block(module, "rms_norm" in self.fast)
        return None

    def probes(self, modules: Iterable[nn.Module]) -> Iterator[Probe]:
        """Yield a probe for each kernel call that these modules will make once they are fused. They may be on meta."""
        module: Any
        for module in modules:
            if is_rms_norm(module):
                yield Probe("rms_norm", (len(module.weight), _eps(module), module.weight.requires_grad))
            elif is_gated_mlp(module):
                yield Probe("swiglu", ([child for child in module.children() if _is_linear(child)][-1].in_features,))
            elif type(module) is legacy.SelfAttention:
                heads, kv_heads, _ = module.head_counts
                head_dim = module.dense.in_features // heads
                yield Probe("rotary", (heads + 2 * kv_heads, heads + kv_heads, head_dim, head_dim // 4, True))
            elif self.packs and _ATTENTION.fullmatch(_class_of(module)):
                yield from _Attention(module, self._angles, False).probes()


def is_lean_norm(module: nn.Module) -> bool:
    """Tell whether a norm, once fused, saves only its input for the backward pass."""
    return is_rms_norm(module) or _class_of(module).startswith("torch.")


def is_gated_mlp(module: nn.Module) -> bool:
    """Tell whether a module is a SwiGLU MLP that we fuse. Its last linear layer is the down projection."""
    if type(module) is legacy.MLP:
        return True
    return bool(_GATED_MLP.fullmatch(_class_of(module))) and module.config.hidden_act == "silu"  # type: ignore[union-attr]


def _class_of(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _is_linear(module: nn.Module) -> bool:
    base = module.base_layer if type(module) is lora.Linear else module
    return type(base) is nn.Linear or hasattr(base, "layout")


def is_rms_norm(module: nn.Module) -> bool:
    """Tell whether a module is one of the GLMs' RMS norms."""
    return type(module) is legacy.RMSNorm or bool(_NORM.fullmatch(_class_of(module)))


def _eps(norm: Any) -> float:
    return norm.eps if type(norm) is legacy.RMSNorm else norm.variance_epsilon


def projection_of(layer: Any) -> Projection:
    """Collect the tensors of a linear layer, which may be quantized, and may be wrapped by peft's LoRA layer."""
    adapter = {}
    if type(layer) is lora.Linear:
        adapter = {"lora_a": layer.lora_A["default"].weight, "lora_b": layer.lora_B["default"].weight}
        adapter["lora_scale"], layer = layer.scaling["default"], layer.base_layer
    dequantize = layer.layout.dequantize if hasattr(layer, "layout") else None
    return Projection(layer.out_features, layer.weight, layer.bias, dequantize, **adapter)


class _Linears:
    """Linear layers that read the same input, and whose outputs come side by side."""

    def __init__(self, layers: list[Any]) -> None:
        self._first, self._projections = layers[0], [projection_of(layer) for layer in layers]
        adapted = [layer for layer in layers if type(layer) is lora.Linear]
        self._dropout = getattr(adapted[0].lora_dropout["default"], "p", 0.0) if adapted else 0.0

    def __call__(self, inputs: torch.Tensor, **options: bool) -> torch.Tensor:
        return linear(inputs, self._projections, dropout=self._dropout if self._first.training else 0.0, **options)


def _mlp(gate_up: _Linears, down: _Linears, fast: bool, hidden: torch.Tensor) -> torch.Tensor:
    return down(gate_up(hidden), gated=True, fast_swiglu=fast)


def _in_tiles(forward: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor) -> torch.Tensor:
    """With as many tokens as the model is wide, a tile's activations are about as large as the weights."""
    if len(tiles := hidden.split(hidden.shape[-1], dim=-2)) == 1:
        return forward(hidden)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=-2)


class _Angles:
    """Turns transformers' rotary tables into ours once for a forward pass: all its layers are given the same tuple."""

    def __init__(self) -> None:
        self._given: Any = None
        self._tables: list[torch.Tensor] = []

    def __call__(self, given: tuple[torch.Tensor, torch.Tensor], *, interleaved: bool) -> list[torch.Tensor]:
        if given is not self._given:
            halves = (each[..., ::2] if interleaved else each.chunk(2, dim=-1)[0] for each in given)
            self._given, self._tables = given, [each.float().contiguous() for each in halves]
        return self._tables


class _Attention:
    """transformers' grouped-query attention, with the projections and the rotary embedding laid out as ChatGLM's."""

    def __init__(self, module: Any, angles: _Angles, fast_rotary: bool) -> None:
        family = _ATTENTION.sub(r"\g<family>", _class_of(module))
        self._module, self._angles, self._fast_rotary = module, angles, fast_rotary
        self._interleaved_angles, self._interleaved = family in _INTERLEAVED_ANGLES, family not in _ROTATES_HALVES
        self._has_qk_norm = getattr(module, "use_qk_norm", False)
        layers = [module.q_proj, module.k_proj, module.v_proj]
        self._heads = [layer.out_features // module.head_dim for layer in layers]
        self._query_key_value = _Linears(layers)

    def probes(self) -> Iterator[Probe]:
        heads, kv_heads, _ = self._heads
        head_dim, share = self._module.head_dim, self._module.config.rope_parameters.get("partial_rotary_factor", 1.0)
        calls = [(heads, heads), (kv_heads, kv_heads)] if self._has_qk_norm else [(sum(self._heads), heads + kv_heads)]
        for counts in calls:
            yield Probe("rotary", (*counts, head_dim, int(head_dim * share) // 2, self._interleaved))

    def __call__(self, hidden_states: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, None]:
        module, (heads, kv_heads, _) = self._module, self._heads
        cos, sin = self._angles(inputs["position_embeddings"], interleaved=self._interleaved_angles)
        rotate = partial(apply_rotary, cos=cos, sin=sin, interleaved=self._interleaved, fast=self._fast_rotary)
        by_head = (*hidden_states.shape[:-1], -1, module.head_dim)
        if self._has_qk_norm:
            query = rotate(module.q_norm(module.q_proj(hidden_states).view(by_head)), rotated_heads=heads)
            key = rotate(module.k_norm(module.k_proj(hidden_states).view(by_head)), rotated_heads=kv_heads)
            value = module.v_proj(hidden_states).view(by_head)
        else:
            rotated = rotate(self._query_key_value(hidden_states).view(by_head), rotated_heads=heads + kv_heads)
            query, key, value = rotated.split_with_sizes(self._heads, dim=2)
        dropout = module.attention_dropout if module.training else 0.0
        attended = attend_within(query, key, value, inputs["sequences"], module, module.scaling, dropout)
        return module.o_proj(attended.flatten(2)), None


class _Block:
    """A pre-norm decoder block, in which each norm shares a kernel with the residual add, forward or backward."""

    def __init__(self, block: Any, fast: bool) -> None:
        self._first_norm, self._second_norm = (
            partial(add_rms_norm, weight=norm.weight, eps=_eps(norm), fast=fast)
            for norm in (block.input_layernorm, block.post_attention_layernorm)
        )
        self._is_legacy = type(block) is legacy.GLMBlock
        self._attention, self._mlp = block.self_attention if self._is_legacy else block.self_attn, block.mlp
        # GLM-4-0414 and its descendants also normalize the output of each branch.
        self._after_attention = getattr(block, "post_self_attn_layernorm", None)
        self._after_mlp = getattr(block, "post_mlp_layernorm", None)

    def __call__(self, hidden_states: torch.Tensor, **inputs: Any) -> torch.Tensor:
        hidden, residual = self._first_norm(hidden_states, None)
        hidden = self._attention(hidden, **inputs) if self._is_legacy else self._attention(hidden, **inputs)[0]
        if self._after_attention:
            hidden = self._after_attention(hidden)
        hidden, residual = self._second_norm(hidden, residual)
        hidden = self._mlp(hidden)
        return residual + (self._after_mlp(hidden) if self._after_mlp else hidden)
