"""A linear layer, its adapter and the SwiGLU before it, as one step of autograd.

The adapter's product is added in place, where peft makes three temporaries as large as the output. The activation is
computed again in the backward pass, which halves what an MLP keeps. So is a quantized layer's matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from torch.nn.functional import silu


def is_fusable(layer: nn.Module) -> bool:
    base = layer.base_layer if type(layer) is lora.Linear else layer
    return type(base) is nn.Linear or hasattr(base, "packing")


def linear(layer: Any, inputs: torch.Tensor, *, gated: bool = False) -> torch.Tensor:
    """With `gated`, `inputs` are a gate and its values side by side. The layer's parameters must be gathered."""
    adapter = (None, None, 0.0, 0.0)
    if type(layer) is lora.Linear:
        dropout = getattr(layer.lora_dropout["default"], "p", 0.0) * layer.training
        adapter = (layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"], dropout)
        layer = layer.base_layer
    unpack = layer.packing.unpack if hasattr(layer, "packing") else _as_it_is
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight, layer.bias, *adapter, gated, unpack)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _as_it_is(weight: torch.Tensor) -> torch.Tensor:
    return weight


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        given: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        lora_a: torch.Tensor | None,
        lora_b: torch.Tensor | None,
        scale: float,
        dropout: float,
        gated: bool,
        unpack: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        inputs = given
        if gated:
            gate, values = given.chunk(2, dim=1)
            inputs = silu(gate).mul_(values)
        outputs = inputs @ unpack(weight).T if bias is None else torch.addmm(bias, inputs, unpack(weight).T)
        narrow = mask = None
        if lora_a is not None and lora_b is not None:
            if dropout:
                inputs, mask = torch.native_dropout(inputs, dropout, True)
            narrow = (inputs @ lora_a.T).mul_(scale)
            outputs.addmm_(narrow, lora_b.T)
        ctx.scale, ctx.dropout, ctx.gated, ctx.unpack = scale, dropout, gated, unpack
        needs_inputs = gated or weight.requires_grad or narrow is not None
        # The parameters themselves, not views of them: ZeRO-3 takes their values away until the backward pass.
        ctx.save_for_backward(given if needs_inputs else None, weight, lora_a, lora_b, narrow, mask)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        given, weight, lora_a, lora_b, narrow, mask = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad[:3]
        inputs, by_a, by_b = given, None, None
        if ctx.gated:
            gate, values = given.chunk(2, dim=1)
            activated = silu(gate)
            inputs = activated * values if for_weight or narrow is not None else None
        by_weight = upstream.T @ inputs if for_weight else None
        by_inputs = upstream @ ctx.unpack(weight) if for_inputs else None
        if narrow is not None:
            by_narrow, by_b = (upstream @ lora_b).mul_(ctx.scale), (narrow.T @ upstream).T
            if mask is not None:
                inputs, by_narrow = inputs * mask, by_narrow.div_(1 - ctx.dropout)
            by_a = by_narrow.T @ inputs
            if by_inputs is not None and mask is not None:
                by_inputs.addcmul_(by_narrow @ lora_a, mask)
            elif by_inputs is not None:
                by_inputs.addmm_(by_narrow, lora_a)
        del inputs
        if ctx.gated and by_inputs is not None:
            by_product, by_inputs = by_inputs, torch.empty_like(given)
            by_gate, by_values = by_inputs.chunk(2, dim=1)
            torch.mul(by_product, activated, out=by_values)
            torch.ops.aten.silu_backward(by_product.mul_(values), gate, grad_input=by_gate)
        return by_inputs, by_weight, upstream.sum(0) if for_bias else None, by_a, by_b, None, None, None, None
