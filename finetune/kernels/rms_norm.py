"""RMSNorm, alone or fused with the residual add before it.

It computes in fp32, but saves no fp32 copy of its input for the backward pass.
"""

from typing import Any

import torch
from torch.nn import functional

from finetune.kernels.compiler import compiled


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float, *, fast: bool = False) -> torch.Tensor:
    """Normalize `hidden`, [..., hidden_size], over its last axis, and multiply it by `weight`, [hidden_size]."""
    if fast:
        return _FusedRMSNorm.apply(hidden, None, weight, eps)[0]
    # torch has a kernel for this only on CUDA.
    if hidden.is_cuda:
        return functional.rms_norm(hidden, hidden.shape[-1:], weight, eps)
    return _LeanRMSNorm.apply(hidden, weight, eps)


def add_rms_norm(
    hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float, *, fast: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the RMSNorm of `hidden + residual`, and that sum, which is the next residual.

    `weight` is [hidden_size], and all other tensors are [..., hidden_size]. Without a residual the sum is `hidden`
    itself. Using the returned one still lets the backward pass add its two gradients in one kernel.
    """
    if fast:
        return _FusedRMSNorm.apply(hidden, residual, weight, eps)
    summed = hidden if residual is None else hidden + residual
    return rms_norm(summed, weight, eps), summed


class _LeanRMSNorm(torch.autograd.Function):
    """The plain version for devices other than CUDA. It works in place, and saves less than autograd would."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        """Normalize [..., hidden_size]. `rstd`, [..., 1], is the reciprocal of each token's root mean square."""
        x = hidden.to(torch.float32, copy=True)
        rstd = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, rstd)
        return x.mul_(rstd).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Map `grad_output`, [..., hidden_size], to the gradients of the input and of the weight, [hidden_size]."""
        hidden, weight, rstd = ctx.saved_tensors
        normed, grad_weight = hidden.to(torch.float32, copy=True).mul_(rstd), None
        if ctx.needs_input_grad[1]:
            grad_weight = (normed * grad_output).flatten(0, -2).sum(0).to(weight.dtype)
        grad_normed = (grad_output * weight).float()
        projection = (grad_normed * normed).mean(-1, keepdim=True)
        return grad_normed.addcmul_(normed, projection, value=-1).mul_(rstd).to(hidden.dtype), grad_weight, None


class _FusedRMSNorm(torch.autograd.Function):
    """The fast version, in which the residual add and the norm are compiled together."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the norm and the sum, both [..., hidden_size]. Only the sum and the weight are saved."""
        normed, summed = _forward(_flatten(hidden), _flatten(residual), weight, eps)
        summed = hidden if residual is None else summed.view(hidden.shape)
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(summed, weight)
        return normed.view(hidden.shape), summed

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor | None, grad_summed: torch.Tensor | None) -> tuple[Any, ...]:
        """Backpropagate the gradients of both outputs, [..., hidden_size]. That of an unused output is None."""
        summed, weight = ctx.saved_tensors
        _, has_residual, trains_weight, _ = ctx.needs_input_grad
        grad_input, grad_weight = grad_summed, None
        if grad_output is not None:
            flattened = _flatten(summed), _flatten(grad_output), _flatten(grad_summed)
            grad_input, grad_weight = _backward(*flattened, weight, ctx.eps, trains_weight)
            grad_input = grad_input.view(summed.shape)
        return grad_input, grad_input if has_residual else None, grad_weight, None


def _flatten(tensor: Any) -> Any:
    """Flatten [..., hidden_size] to [tokens, hidden_size]. None stays None."""
    return None if tensor is None else tensor.flatten(0, -2)


@compiled
def _forward(
    hidden: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, Any]:
    """Return the norm, and the sum or None without a residual. All but `weight` are [tokens, hidden_size]."""
    summed = hidden if residual is None else hidden + residual
    x = summed.float()
    normed = x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps) * weight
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
    """Return `grad_input`, [tokens, hidden_size], and `grad_weight`, [hidden_size] or None for a frozen weight."""
    x, grad_normed = summed.float(), grad_output.float() * weight
    rstd = torch.rsqrt(x.square().mean(1, keepdim=True) + eps)
    grad_input = rstd * (grad_normed - x * rstd.square() * (grad_normed * x).mean(1, keepdim=True))
    if grad_summed is not None:
        grad_input = grad_input + grad_summed
    grad_weight = (grad_output * (x * rstd)).sum(0).to(weight.dtype) if trains_weight else None
    return grad_input.to(summed.dtype), grad_weight
