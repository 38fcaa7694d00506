"""RMS norm, alone or fused with the residual add before it. It computes in fp32, and saves nothing in fp32."""

from typing import Any

import torch
from torch.nn import functional

from finetune.kernels.compiler import compiled


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float, *, fast: bool = False) -> torch.Tensor:
    """Normalize [..., width] over its last axis."""
    if fast:
        return _FusedRMSNorm.apply(hidden, None, weight, eps)[0]
    # torch has a kernel for this only on CUDA.
    if hidden.is_cuda:
        return functional.rms_norm(hidden, hidden.shape[-1:], weight, eps)
    return _LeanRMSNorm.apply(hidden, weight, eps)


def add_rms_norm(
    hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float, *, fast: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm of `hidden + residual`, and that sum, which is the next residual. All are [..., width].

    Without a residual the sum is `hidden`. Taking it from here still lets the backward pass add both its gradients
    in one kernel.
    """
    if fast:
        return _FusedRMSNorm.apply(hidden, residual, weight, eps)
    summed = hidden if residual is None else hidden + residual
    return rms_norm(summed, weight, eps), summed


class _LeanRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        wide = hidden.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(wide.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return wide.mul_(scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        normed, grad_weight = hidden.to(torch.float32, copy=True).mul_(scale), None
        if ctx.needs_input_grad[1]:
            grad_weight = (normed * grad_output).flatten(0, -2).sum(0).to(weight.dtype)
        grad_normed = (grad_output * weight).float()
        along = (grad_normed * normed).mean(-1, keepdim=True)
        return grad_normed.addcmul_(normed, along, value=-1).mul_(scale).to(hidden.dtype), grad_weight, None


class _FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        normed, summed = _forward(_rows(hidden), _rows(residual), weight, eps)
        summed = hidden if residual is None else summed.view(hidden.shape)
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(summed, weight)
        return normed.view(hidden.shape), summed

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor | None, grad_summed: torch.Tensor | None) -> tuple[Any, ...]:
        summed, weight = ctx.saved_tensors
        _, has_residual, trains_weight, _ = ctx.needs_input_grad
        grad_input, grad_weight = grad_summed, None
        if grad_output is not None:
            rows = _rows(summed), _rows(grad_output), _rows(grad_summed)
            grad_input, grad_weight = _backward(*rows, weight, ctx.eps, trains_weight)
            grad_input = grad_input.view(summed.shape)
        return grad_input, grad_input if has_residual else None, grad_weight, None


def _rows(tensor: Any) -> Any:
    return None if tensor is None else tensor.flatten(0, -2)


@compiled
def _forward(
    hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, Any]:
    summed = hidden if residual is None else hidden + residual
    wide = summed.float()
    normed = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + eps) * weight
    return normed.to(hidden.dtype), None if residual is None else summed


@compiled
def _backward(
    summed: torch.Tensor,
    grad_output: torch.Tensor,
    grad_summed: torch.Tensor | None,
    weight: torch.Tensor,
    eps: float,
    trains_weight: bool,
) -> tuple[Any, torch.Tensor | None]:
    wide, grad_normed = summed.float(), grad_output.float() * weight
    scale = torch.rsqrt(wide.square().mean(1, keepdim=True) + eps)
    grad_input = scale * (grad_normed - wide * scale.square() * (grad_normed * wide).mean(1, keepdim=True))
    if grad_summed is not None:
        grad_input = grad_input + grad_summed
    grad_weight = (grad_output * (wide * scale)).sum(0).to(weight.dtype) if trains_weight else None
    return grad_input.to(summed.dtype), grad_weight
