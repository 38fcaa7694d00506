"""Runs linear layers that share an input, their LoRA adapters and the SwiGLU before them, as one autograd node.

Each layer computes `x @ weight.T + bias + lora_scale * (x @ lora_a.T) @ lora_b.T`, and every matrix product is a cuBLAS
call. The adapter's product is written first, scaled by the call's own `alpha`, and the base layer's is accumulated onto
it. So an adapter costs no elementwise kernel and no temporary as large as the output.

In the shapes below, `tokens` is all the leading axes flattened, and `total_out` and `total_rank` are the sums of
`out_features` and of the LoRA rank over the layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune.kernels.swiglu import swiglu, swiglu_backward


@dataclass(frozen=True)
class Projection:
    """The tensors of one linear layer and its adapter. Under ZeRO-3 they must be gathered whenever they are used."""

    out_features: int
    weight: torch.Tensor
    """The weight is [out_features, in_features], or quantized bytes that `dequantize` turns into that."""
    bias: torch.Tensor | None = None
    dequantize: Callable[[torch.Tensor], torch.Tensor] | None = None
    lora_a: torch.Tensor | None = None
    """LoRA's A matrix is [rank, in_features]."""
    lora_b: torch.Tensor | None = None
    """LoRA's B matrix is [out_features, rank]."""
    lora_scale: float = 1.0

    def matrix(self) -> torch.Tensor:
        """Return the weight as [out_features, in_features]. A quantized weight is dequantized anew on each call."""
        return self.dequantize(self.weight) if self.dequantize else self.weight


def linear(
    inputs: torch.Tensor,
    projections: Sequence[Projection],
    *,
    dropout: float = 0.0,
    gated: bool = False,
    fast_swiglu: bool = False,
) -> torch.Tensor:
    """Apply all `projections` to `inputs`, [..., in_features], and return their outputs concatenated, [..., total_out].

    `dropout` applies only to the adapters' input. With `gated`, `inputs` is [..., 2 * in_features] and goes through
    SwiGLU first, which halves what an MLP saves for the backward pass.
    """
    if dropout and len(projections) > 1:
        # Each adapter needs a dropout mask of its own, so the layers cannot share one product.
        parts = [linear(inputs, [each], dropout=dropout, gated=gated, fast_swiglu=fast_swiglu) for each in projections]
        return torch.cat(parts, dim=-1)
    tensors = [tensor for each in projections for tensor in (each.weight, each.bias, each.lora_a, each.lora_b)]
    return _Linear.apply(inputs, (projections, dropout, gated, fast_swiglu), *tensors)


class _Linear(torch.autograd.Function):
    """The autograd node behind `linear`.

    The forward and backward passes both read the weights from the projections in `settings`. The same tensors are also
    passed as arguments, only so that autograd asks for their gradients.
    """

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, settings: tuple[Any, ...], *_tensors: Any) -> torch.Tensor:
        """Map `inputs` to [..., total_out]. The input, `low_rank` and the dropout mask are all that is saved."""
        projections, dropout, gated, fast = ctx.settings = settings
        x = inputs.flatten(0, -2)
        x = swiglu(x, fast=fast) if gated else x  # [tokens, in_features]
        lora_a, low_rank, mask = _stacked_lora_a(projections), None, None
        if lora_a is not None:
            dropped, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
            low_rank = dropped @ lora_a.T  # [tokens, total_rank]
        outputs = x.new_empty(*inputs.shape[:-1], sum(each.out_features for each in projections))
        per_layer = _split_outputs(outputs.flatten(0, -2), projections), _split_ranks(low_rank, projections)
        for layer, output, layer_low_rank in zip(projections, *per_layer, strict=True):
            if layer.lora_b is None:
                _write_product(output, x, layer.matrix().T, layer.bias)
            else:
                _write_product(output, layer_low_rank, layer.lora_b.T, layer.bias, layer.lora_scale)
                output.addmm_(x, layer.matrix().T)
        needs_inputs = gated or lora_a is not None or any(each.weight.requires_grad for each in projections)
        ctx.save_for_backward(inputs if needs_inputs else None, low_rank, mask)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Map `grad_output`, [..., total_out], to the gradients of the input and of each weight, bias, A and B."""
        projections, dropout, gated, fast = ctx.settings
        inputs, low_rank, mask = ctx.saved_tensors
        x: Any = None if inputs is None else inputs.flatten(0, -2)
        grad_outputs = _split_outputs(grad_output.flatten(0, -2), projections)
        grad_low_rank, grads_b = _backward_through_b(projections, grad_outputs, low_rank, dropout)
        grad_input = None
        if ctx.needs_input_grad[0]:
            if grad_low_rank is not None:
                grad_input = grad_low_rank @ _stacked_lora_a(projections)
                grad_input = grad_input if mask is None else grad_input.mul_(mask)
            for layer, grad in zip(projections, grad_outputs, strict=True):
                grad_input = grad @ layer.matrix() if grad_input is None else grad_input.addmm_(grad, layer.matrix())
        # SwiGLU's output was not saved, and the weights' gradients need it, so both branches compute it again.
        if gated and grad_input is not None:
            grad_input, x = swiglu_backward(inputs.flatten(0, -2), grad_input, fast=fast)
        elif gated:
            x = swiglu(inputs.flatten(0, -2), fast=fast)
        stacked_grad_a = None if grad_low_rank is None else grad_low_rank.T @ (x if mask is None else x * mask)
        grads: list[torch.Tensor | None] = []
        per_layer = projections, grad_outputs, _split_ranks(stacked_grad_a, projections, dim=0), grads_b
        for layer, grad, grad_a, grad_b in zip(*per_layer, strict=True):
            grad_weight = grad.T @ x if layer.weight.requires_grad else None
            grad_bias = grad.sum(0) if layer.bias is not None and layer.bias.requires_grad else None
            grads += (grad_weight, grad_bias, grad_a, grad_b)
        grad_input = None if grad_input is None else grad_input.view(*grad_output.shape[:-1], -1)
        return grad_input, None, *grads


def _backward_through_b(
    projections: Sequence[Projection], grad_outputs: Sequence[torch.Tensor], low_rank: Any, dropout: float
) -> tuple[Any, list[torch.Tensor | None]]:
    """Backpropagate through each adapter's B matrix.

    `grad_outputs` has a [tokens, out_features] tensor for each layer. `low_rank` is the output of the A matrices,
    [tokens, total_rank]. The results are the gradient of `low_rank`, which includes dropout's scale, and each layer's
    `grad_b`, [out_features, rank]. Where there is no adapter they are None.
    """
    grad_low_rank = None if low_rank is None else torch.empty_like(low_rank)
    grads_b: list[torch.Tensor | None] = []
    per_layer = grad_outputs, _split_ranks(low_rank, projections), _split_ranks(grad_low_rank, projections)
    for layer, grad_output, layer_low_rank, layer_grad_low_rank in zip(projections, *per_layer, strict=True):
        grad_b, scale = None, layer.lora_scale
        if layer.lora_b is not None:
            _write_product(layer_grad_low_rank, grad_output, layer.lora_b, scale=scale / (1 - dropout))
            grad_b = _write_product(torch.empty_like(layer.lora_b), grad_output.T, layer_low_rank, scale=scale)
        grads_b.append(grad_b)
    return grad_low_rank, grads_b


def _write_product(
    out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None, scale: float = 1.0
) -> torch.Tensor:
    """Write `scale * left @ right + bias` into `out`, without reading it. The shapes are [m, k] @ [k, n] + [n]."""
    if bias is None:
        return out.addmm_(left, right, beta=0, alpha=scale)
    return torch.addmm(bias, left, right, alpha=scale, out=out)


def _stacked_lora_a(projections: Sequence[Projection]) -> Any:
    """Return the A matrices as one [total_rank, in_features], so that one product serves all, or None without any."""
    matrices = [each.lora_a for each in projections if each.lora_a is not None]
    return torch.cat(matrices) if len(matrices) > 1 else next(iter(matrices), None)


def _split_outputs(tensor: torch.Tensor, projections: Sequence[Projection]) -> Sequence[torch.Tensor]:
    """Split [tokens, total_out] into a [tokens, out_features] view for each layer."""
    if len(projections) == 1:
        return (tensor,)
    return tensor.split_with_sizes([each.out_features for each in projections], dim=1)


def _split_ranks(tensor: torch.Tensor | None, projections: Sequence[Projection], dim: int = 1) -> Sequence[Any]:
    """Split the axis `dim`, of size total_rank, into a view for each layer. A layer with no adapter gets None."""
    if tensor is None or len(projections) == 1:
        return [tensor] * len(projections)
    ranks = [0 if each.lora_a is None else each.lora_a.shape[0] for each in projections]
    return [part if rank else None for part, rank in zip(tensor.split_with_sizes(ranks, dim), ranks, strict=True)]
