"""Sequence parallelism (Ulysses): the ranks of a group each hold a slice of a micro-batch's tokens.

Only attention needs the other slices. So before it the ranks exchange their slices of all heads for all tokens of some
heads, and after it they exchange back. Tensors are [batch, tokens, heads, head_dim].
"""

from typing import Any

import torch
import torch.distributed as dist

from finetune.distributed.subgroups import Subgroup

_TOKENS, _HEADS = 1, 2


class _Exchange(torch.autograd.Function):
    """DeepSpeed's all-to-all, which splits one axis and joins the other. Its gradient is the opposite exchange."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: Subgroup, split: int, joined: int) -> torch.Tensor:
        """Send each rank its part along the axis `split`, and concatenate what arrives along `joined`."""
        # Inference works where DeepSpeed is not installed, so it is imported only here.
        from deepspeed.sequence.layer import single_all_to_all

        ctx.opposite = group, joined, split
        return single_all_to_all(values, split, joined, batch_dim_idx=0, group=group.process_group)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradient to the ranks that the values came from."""
        return _Exchange.apply(grad_output, *ctx.opposite), None, None, None


def to_own_heads(values: torch.Tensor, group: Subgroup) -> torch.Tensor:
    """Exchange this rank's tokens of all heads for all tokens of its heads. The heads must divide among the ranks."""
    return values if group.size == 1 else _Exchange.apply(values, group, _HEADS, _TOKENS)


def to_own_tokens(values: torch.Tensor, group: Subgroup) -> torch.Tensor:
    """Undo `to_own_heads`."""
    return values if group.size == 1 else _Exchange.apply(values, group, _TOKENS, _HEADS)


def join_slices(own: torch.Tensor, start: int, total: int, group: Subgroup) -> torch.Tensor:
    """Give every rank the whole of [total, ...], of which it has computed `own`, from `start` on.

    Every rank then computes the same loss from the whole, and takes the gradient of its own slice.
    """
    whole = own.new_zeros(total, *own.shape[1:])
    whole[start : start + len(own)] = own.detach()
    if total:
        dist.all_reduce(whole, group=group.process_group)
    return torch.cat([whole[:start], own, whole[start + len(own) :]])
