"""Linear layers that share an input, their LoRA adapters and the SwiGLU before them, as one step of autograd.

Every product is a cuBLAS call. The adapter's product is written first, scaled by the call's own `alpha`, and the base
layer's is accumulated onto it. So an adapter costs no elementwise kernel and no temporary as large as the output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune.kernels.swiglu import swiglu, swiglu_backward


@dataclass(frozen=True)
class Projection:
    """The tensors of one linear layer. Under ZeRO-3 they must be gathered whenever they are used."""

    out_features: int
    weight: torch.Tensor
    """[out_features, in_features], or whatever `dequantize` turns into that."""
    bias: torch.Tensor | None = None
    dequantize: Callable[[torch.Tensor], torch.Tensor] | None = None
    lora_a: torch.Tensor | None = None
    """[rank, in_features]."""
    lora_b: torch.Tensor | None = None
    """[out_features, rank]."""
    lora_scale: float = 1.0

    def matrix(self) -> torch.Tensor:
        """Return the weight as [out_features, in_features]. A dequantized one is never kept."""
        return self.dequantize(self.weight) if self.dequantize else self.weight


def linear(
    inputs: torch.Tensor,
    projections: Sequence[Projection],
    *,
    dropout: float = 0.0,
    gated: bool = False,
    fast_swiglu: bool = False,
) -> torch.Tensor:
    """Map [..., in_features] to the outputs of all `projections`, side by side.

    `dropout` applies to the adapters' input. With `gated`, the input is [..., 2 * in_features] and goes through SwiGLU
    first, which halves what an MLP saves for the backward pass.
    """
    if dropout and len(projections) > 1:
        # Each adapter has a mask of its own.
        options: dict[str, Any] = {"dropout": dropout, "gated": gated, "fast_swiglu": fast_swiglu}
        return torch.cat([linear(inputs, [each], **options) for each in projections], dim=-1)
    tensors = [tensor for each in projections for tensor in (each.weight, each.bias, each.lora_a, each.lora_b)]
    return _Linear.apply(inputs, projections, dropout, gated, fast_swiglu, *tensors)


class _Linear(torch.autograd.Function):
    """The tensors are passed only so that autograd asks for their gradients. Both passes read `projections`."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        projections: Sequence[Projection],
        dropout: float,
        gated: bool,
        fast: bool,
        *_tensors: torch.Tensor | None,
    ) -> torch.Tensor:
        rows = inputs.flatten(0, -2)
        rows = swiglu(rows, fast=fast) if gated else rows
        lora_a, low_rank, mask = _stacked_lora_a(projections), None, None
        if lora_a is not None:
            dropped, mask = torch.native_dropout(rows, dropout, True) if dropout else (rows, None)
            low_rank = dropped @ lora_a.T
        outputs = rows.new_empty(*inputs.shape[:-1], sum(each.out_features for each in projections))
        parts = projections, _by_layer(outputs.flatten(0, -2), projections), _by_adapter(low_rank, projections)
        for layer, output, own_low_rank in zip(*parts, strict=True):
            if layer.lora_b is None:
                _write_product(output, rows, layer.matrix().T, layer.bias)
            else:
                _write_product(output, own_low_rank, layer.lora_b.T, layer.bias, layer.lora_scale)
                output.addmm_(rows, layer.matrix().T)
        ctx.settings = projections, dropout, gated, fast
        needs_inputs = gated or lora_a is not None or any(each.weight.requires_grad for each in projections)
        ctx.save_for_backward(inputs if needs_inputs else None, low_rank, mask)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        projections, dropout, gated, fast = ctx.settings
        inputs, low_rank, mask = ctx.saved_tensors
        rows: Any = None if inputs is None else inputs.flatten(0, -2)
        grad_outputs = _by_layer(grad_output.flatten(0, -2), projections)
        grad_low_rank, grads_b = _backward_through_b(projections, grad_outputs, low_rank, dropout)
        grad_input = None
        if ctx.needs_input_grad[0]:
            if grad_low_rank is not None:
                grad_input = grad_low_rank @ _stacked_lora_a(projections)
                grad_input = grad_input if mask is None else grad_input.mul_(mask)
            for layer, grad in zip(projections, grad_outputs, strict=True):
                grad_input = grad @ layer.matrix() if grad_input is None else grad_input.addmm_(grad, layer.matrix())
        if gated and grad_input is not None:
            grad_input, rows = swiglu_backward(inputs.flatten(0, -2), grad_input, fast=fast)
        elif gated:
            rows = swiglu(inputs.flatten(0, -2), fast=fast)
        grad_a = None if grad_low_rank is None else grad_low_rank.T @ (rows if mask is None else rows * mask)
        grads: list[torch.Tensor | None] = []
        parts = projections, grad_outputs, _by_adapter(grad_a, projections, dim=0), grads_b
        for layer, grad, own_grad_a, grad_b in zip(*parts, strict=True):
            grad_weight = grad.T @ rows if layer.weight.requires_grad else None
            grad_bias = grad.sum(0) if layer.bias is not None and layer.bias.requires_grad else None
            grads += (grad_weight, grad_bias, own_grad_a, grad_b)
        grad_input = None if grad_input is None else grad_input.view(*grad_output.shape[:-1], -1)
        return grad_input, None, None, None, None, *grads


def _backward_through_b(
    projections: Sequence[Projection], grad_outputs: Sequence[torch.Tensor], low_rank: Any, dropout: float
) -> tuple[Any, list[torch.Tensor | None]]:
    """Return the gradient of the low-rank activations, with dropout's scale, and that of each adapter's B."""
    grad_low_rank = None if low_rank is None else torch.empty_like(low_rank)
    grads_b: list[torch.Tensor | None] = []
    parts = projections, grad_outputs, _by_adapter(low_rank, projections), _by_adapter(grad_low_rank, projections)
    for layer, grad, own_low_rank, own_grad in zip(*parts, strict=True):
        if layer.lora_b is None:
            grads_b.append(None)
            continue
        _write_product(own_grad, grad, layer.lora_b, scale=layer.lora_scale / (1 - dropout))
        grads_b.append(_write_product(torch.empty_like(layer.lora_b), grad.T, own_low_rank, scale=layer.lora_scale))
    return grad_low_rank, grads_b


def _write_product(
    out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None, scale: float = 1.0
) -> torch.Tensor:
    """Write `scale * left @ right + bias` over `out`, whose old values are not read."""
    if bias is None:
        return out.addmm_(left, right, beta=0, alpha=scale)
    return torch.addmm(bias, left, right, alpha=scale, out=out)


def _stacked_lora_a(projections: Sequence[Projection]) -> Any:
    """Stack the adapters' A matrices, so that one product reads the input for all of them."""
    matrices = [each.lora_a for each in projections if each.lora_a is not None]
    return torch.cat(matrices) if len(matrices) > 1 else next(iter(matrices), None)


def _by_layer(tensor: torch.Tensor, projections: Sequence[Projection]) -> Sequence[torch.Tensor]:
    if len(projections) == 1:
        return (tensor,)
    return tensor.split_with_sizes([each.out_features for each in projections], dim=1)


def _by_adapter(tensor: torch.Tensor | None, projections: Sequence[Projection], dim: int = 1) -> Sequence[Any]:
    """Split the stacked ranks, giving None for a layer that has no adapter."""
    if tensor is None or len(projections) == 1:
        return [tensor] * len(projections)
    ranks = [0 if each.lora_a is None else each.lora_a.shape[0] for each in projections]
    return [part if rank else None for part, rank in zip(tensor.split_with_sizes(ranks, dim), ranks, strict=True)]
