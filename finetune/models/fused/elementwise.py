"""RMS norm and rotary positions, in fp32, without keeping anything in fp32 for the backward pass."""

from typing import Any

import torch
from torch.nn import functional


def rms_norm(hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """torch has a kernel for this only on CUDA."""
    if hidden.is_cuda:
        return functional.rms_norm(hidden, hidden.shape[-1:], weight, eps)
    return _RMSNorm.apply(hidden, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        wide = hidden.to(torch.float32, copy=True)
        scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(wide.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return wide.mul_(scale).to(hidden.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        normed = hidden.to(torch.float32, copy=True).mul_(scale)
        by_weight = (normed * upstream).flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        by_normed = (upstream * weight).float()
        along = (by_normed * normed).mean(-1, keepdim=True)
        return by_normed.addcmul_(normed, along, value=-1).mul_(scale).to(hidden.dtype), by_weight, None


def rotate(heads: torch.Tensor, turns: torch.Tensor, count: int | None = None) -> torch.Tensor:
    """Turn adjacent pairs of channels in the first `count` of [batch, tokens, heads, width].

    `turns` are complex, [batch, tokens, 1, pairs]. Channels after those pairs pass through.
    """
    return _Rotate.apply(heads, turns, count)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, turns: torch.Tensor, count: int | None) -> torch.Tensor:
        ctx.turns, ctx.count = turns, count
        return _turned(heads, turns, count)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _turned(upstream, ctx.turns.conj(), ctx.count), None, None


def _turned(heads: torch.Tensor, turns: torch.Tensor, count: int | None) -> torch.Tensor:
    result = heads.clone(memory_format=torch.contiguous_format)
    part = result[:, :, :count, : 2 * turns.shape[-1]].unflatten(-1, (-1, 2))
    part.copy_(torch.view_as_real(torch.view_as_complex(part.float().contiguous()) * turns))
    return result
