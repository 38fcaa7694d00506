"""Rotary position embeddings (RoPE), computed in fp32. Only `cos` and `sin` are saved for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch

from finetune.kernels.compiler import compiled


def apply_rotary(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    rotated_heads: int,
    *,
    interleaved: bool = True,
    fast: bool = False,
) -> torch.Tensor:
    """Rotate the first `rotated_heads` heads of `qkv`, [batch, tokens, heads, head_dim], and return the same shape.

    The other heads are copied unchanged, so one tensor can hold the queries, the keys and then the values. `cos` and
    `sin` are fp32, [batch, tokens, pairs], where `pairs` is half the rotary dimension. A pair is two adjacent channels
    if `interleaved`, and otherwise channels i and i + pairs. Channels beyond the rotary dimension are copied unchanged
    too.
    """

    def rotate(heads: torch.Tensor, inverse: bool) -> torch.Tensor:
        if not fast:
            return _plain(heads, cos, sin, rotated_heads, interleaved, inverse)
        flattened = heads.flatten(0, 1), cos.flatten(0, 1), sin.flatten(0, 1)
        return _fused(*flattened, rotated_heads, interleaved, inverse).view(heads.shape)

    return _Rotary.apply(qkv, rotate)


class _Rotary(torch.autograd.Function):
    """The autograd node behind `apply_rotary`. A rotation's gradient is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, qkv: torch.Tensor, rotate: Callable[..., torch.Tensor]) -> torch.Tensor:
        """Rotate `qkv`, [batch, tokens, heads, head_dim]."""
        ctx.rotate = rotate
        return rotate(qkv, inverse=False)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        """Rotate `grad_output`, [batch, tokens, heads, head_dim], by the opposite angles."""
        return ctx.rotate(grad_output, inverse=True), None


def _plain(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotated_heads: int, interleaved: bool, inverse: bool
) -> torch.Tensor:
    """Rotate by the angles, or by their opposites if `inverse`, with the shapes that `apply_rotary` describes."""
    result = qkv.clone(memory_format=torch.contiguous_format)
    rotary_part = result[:, :, :rotated_heads, : 2 * cos.shape[-1]]
    pairs = rotary_part.unflatten(-1, (-1, 2)) if interleaved else rotary_part.unflatten(-1, (2, -1)).transpose(-1, -2)
    rotation = torch.complex(cos, -sin if inverse else sin)[:, :, None]
    pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float().contiguous()) * rotation))
    return result


@compiled
def _fused(
    qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, rotated_heads: int, interleaved: bool, inverse: bool
) -> torch.Tensor:
    """Rotate `qkv`, [tokens, heads, head_dim], by `cos` and `sin`, [tokens, pairs].

    Every channel is computed from itself and the other channel of its pair, which compiles to one pointwise kernel with
    no copy.
    """
    pairs, channel = cos.shape[1], torch.arange(qkv.shape[2], device=qkv.device)
    if interleaved:
        pair, is_second = channel // 2 % pairs, channel % 2
    else:
        pair, is_second = channel % pairs, channel // pairs % 2
    # The modulo keeps the index in bounds for the channels that are not rotated.
    partner = (channel + (1 - 2 * is_second) * (1 if interleaved else pairs)) % qkv.shape[2]
    sign = (1 - 2 * is_second) if inverse else (2 * is_second - 1)
    rotated = qkv * cos[:, None, pair] + qkv[:, :, partner] * (sign * sin[:, None, pair])
    is_rotated = (torch.arange(qkv.shape[1], device=qkv.device) < rotated_heads)[:, None] & (channel < 2 * pairs)
    return torch.where(is_rotated, rotated.to(qkv.dtype), qkv)
