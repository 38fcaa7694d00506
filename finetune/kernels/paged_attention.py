"""Attention for a decoding step: one query token for each sequence, over a KV cache that is stored in pages.

As in flash-decoding, one kernel call attends within every page, and a sequence's pages are then merged by their
log-sum-exp. Every page has the same shape, and they are merged in order. So a sequence's result does not depend on the
other sequences or on where its pages lie, not even through rounding.
"""

from typing import NamedTuple

import torch
from torch.nn.functional import embedding_bag

_CUDA_ALIGNMENT = 8


class PageTable(NamedTuple):
    """Which sequence each page of a KV cache belongs to. All tensors are on the device."""

    owners: torch.Tensor
    """The sequence of each page, [pages]. A free page names any sequence."""
    order: torch.Tensor
    """The first sequence's pages in order, then the second's and so on, and at last the free ones, [pages]."""
    starts: torch.Tensor
    """Where each sequence begins in `order`. The further entries divide the free pages, whose results are dropped."""
    bias: torch.Tensor
    """0 for each token that a page holds and -inf for the rest, [pages, page_size]. No page is masked entirely."""


def paged_attention(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, table: PageTable, scale: float | None = None
) -> torch.Tensor:
    """Let each sequence's query, [sequences, heads, head_dim], attend to its pages, and return the same shape.

    `keys` and `values` are [pages, page_size, kv_heads, head_dim], and must be finite even where they are masked.
    """

    def by_sequence(by_page: torch.Tensor, mode: str) -> torch.Tensor:
        # Unlike `index_add` or `sum`, this reduces in a fixed order on every device.
        return embedding_bag(table.order, by_page, table.starts, mode=mode)[: len(query)]

    outputs, log_sums = attend_in_rows(query.index_select(0, table.owners), keys, values, table.bias, scale)
    weights = (log_sums - by_sequence(log_sums, "max").index_select(0, table.owners)).exp_()
    total = by_sequence((outputs * weights[..., None]).flatten(1), "sum").view(*query.shape[:2], -1)
    return total.div_(by_sequence(weights, "sum")[..., None]).to(query.dtype)


def attend_in_rows(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Let one query token in each row, [rows, heads, head_dim], attend to that row's keys and values.

    Those are [rows, tokens, kv_heads, head_dim], and `bias`, [rows, tokens], is added to the scores. The results are
    the outputs, [rows, heads, head_dim], and the log-sum-exp of the scores in fp32, [rows, heads].
    """
    # The query heads that share a KV head are treated as tokens, which avoids repeating the keys and the values.
    grouped = query.unflatten(1, (keys.shape[2], -1))
    qkv, bias = (grouped, keys.transpose(1, 2), values.transpose(1, 2)), bias[:, None, None]
    # These are the operators below `scaled_dot_product_attention`, which does not return the log-sum-exp.
    if query.is_cpu and keys.shape[3] == values.shape[3]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        outputs, log_sums = kernel(*qkv, attn_mask=bias, scale=scale)
    elif _suits_efficient_kernel(keys, values):
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention.default
        outputs, log_sums, *_ = kernel(*qkv, bias.expand(*grouped.shape[:3], -1), True, scale=scale)
        # The kernel pads this axis to a multiple of 32.
        log_sums = log_sums[:, :, : grouped.shape[2]]
    else:
        outputs, log_sums = _plain(*qkv, bias, scale or query.shape[2] ** -0.5)
    return outputs.flatten(1, 2), log_sums.flatten(1).contiguous()


def _suits_efficient_kernel(keys: torch.Tensor, values: torch.Tensor) -> bool:
    """Tell whether CUDA's memory-efficient attention takes these. It has bf16 only from Ampere on."""
    if not keys.is_cuda or any(size % _CUDA_ALIGNMENT for size in (keys.shape[1], keys.shape[3], values.shape[3])):
        return False
    return keys.dtype != torch.bfloat16 or torch.cuda.get_device_capability(keys.device) >= (8, 0)


def _plain(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do what the fused kernels do, on any device. The tensors are [rows, kv_heads, tokens, head_dim]."""
    scores = (query.float() @ keys.float().mT).mul_(scale).add_(bias)
    return scores.softmax(3).to(values.dtype) @ values, scores.logsumexp(3)
