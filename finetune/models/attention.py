"""Causal attention over packed sequences: in one varlen call where the GPU allows, and otherwise one by one."""

from collections.abc import Hashable

import torch

from finetune.data.batch import PackedSequences
from finetune.kernels.attention import attention_by_sequence, suits_varlen_attention, varlen_attention


def attend_within(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sequences: PackedSequences,
    layer: Hashable,
    scale: float | None = None,
    dropout: float = 0.0,
) -> torch.Tensor:
    """Attend within each sequence, and return [batch, tokens, heads, head_dim].

    `query` has that shape too, and `key` and `value` are [batch, tokens, kv_heads, head_dim]. In generation, the new
    keys and values are first appended to each sequence's KV cache, under the key `layer`.
    """
    lengths, cu_seqlens, kv_caches = sequences
    # The flash kernel takes another path for single tokens, such as an idle rank's, which no probe has checked.
    if cu_seqlens is not None and max(lengths) > 1 and suits_varlen_attention(key.shape[-1], value.shape[-1]):
        return varlen_attention(query, key, value, cu_seqlens, max(lengths), scale, dropout)
    pieces = list(zip(*(each.split(list(lengths), dim=1) for each in (query, key, value)), strict=True))
    if kv_caches:
        pieces = [(q, *cache.extend(layer, k, v)) for cache, (q, k, v) in zip(kv_caches, pieces, strict=True)]
    return attention_by_sequence(pieces, scale, dropout)
