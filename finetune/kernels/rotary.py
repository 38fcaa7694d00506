"""Rotary position embeddings, computed in fp32. The backward pass saves only the angles."""

from typing import Any

import torch

from finetune.kernels.compiler import compiled


def apply_rotary(
    heads: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    rotated_heads: int,
    *,
    interleaved: bool = True,
    fast: bool = False,
) -> torch.Tensor:
    """Rotate the first `rotated_heads` of [batch, tokens, heads, head_dim], so that values can follow the keys.

    `cos` and `sin` are fp32, [batch, tokens, pairs]. A pair is two adjacent channels if `interleaved`, and otherwise
    channels i and i + pairs. The channels after the pairs pass through.
    """
    return _Rotary.apply(heads, cos, sin, rotated_heads, interleaved, fast)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, *settings: Any) -> torch.Tensor:
        ctx.settings = settings
        return _rotate(heads, False, *settings)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _rotate(grad_output, True, *ctx.settings), *(None for _ in ctx.settings)


def _rotate(
    heads: torch.Tensor,
    inverse: bool,
    cos: torch.Tensor,
    sin: torch.Tensor,
    rotated_heads: int,
    interleaved: bool,
    fast: bool,
) -> torch.Tensor:
    if fast:
        rows = heads.flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1)
        return _fused(*rows, rotated_heads, interleaved, inverse).view(heads.shape)
    result = heads.clone(memory_format=torch.contiguous_format)
    part = result[:, :, :rotated_heads, : 2 * cos.shape[-1]]
    pairs = part.unflatten(-1, (-1, 2)) if interleaved else part.unflatten(-1, (2, -1)).transpose(-1, -2)
    rotation = torch.complex(cos, -sin if inverse else sin)[:, :, None]
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float().contiguous()) * rotation))
    return result


@compiled
def _fused(
    heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotated_heads: int, interleaved: bool, inverse: bool
) -> torch.Tensor:
    """Every channel is computed from itself and its partner, which makes one pointwise kernel with no copy."""
    pairs, channel = cos.shape[1], torch.arange(heads.shape[2], device=heads.device)
    if interleaved:
        pair, is_second = channel // 2 % pairs, channel % 2
    else:
        pair, is_second = channel % pairs, channel // pairs % 2
    # The remainder keeps the channels that pass through in bounds.
    partner = (channel + (1 - 2 * is_second) * (1 if interleaved else pairs)) % heads.shape[2]
    sign = (1 - 2 * is_second) if inverse else (2 * is_second - 1)
    rotated = heads * cos[:, None, pair] + heads[:, :, partner] * (sign * sin[:, None, pair])
    is_rotated = (torch.arange(heads.shape[1], device=heads.device) < rotated_heads)[:, None] & (channel < 2 * pairs)
    return torch.where(is_rotated, rotated.to(heads.dtype), heads)
