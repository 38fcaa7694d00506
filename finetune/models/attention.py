"""Causal attention over packed sequences: in one varlen call where the GPU allows, and otherwise one by one.

Both sequence parallelism and a shortage of memory divide attention by its heads, which is done here for every family.
"""

import math
from collections.abc import Callable, Hashable
from functools import partial

import torch

from finetune.data.batch import PackedSequences
from finetune.distributed.sequence_parallel import to_own_heads, to_own_tokens
from finetune.distributed.subgroups import join_subgroup
from finetune.kernels.attention import attention_by_sequence, suits_varlen_attention, varlen_attention
from finetune.kernels.paged_attention import paged_attention

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps the queries, keys and values of some heads, for all tokens of a micro-batch, to those heads' outputs."""
_FEW_HEADS_SHARE = 8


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

    `query` has that shape too, and `key` and `value` are [batch, tokens, kv_heads, head_dim]. In generation, the keys
    and values are first stored in the KV cache, under the name `layer`.
    """
    if cache := sequences.kv_cache:
        keys, values = cache.store((layer, "keys"), key), cache.store((layer, "values"), value)
        if cache.decodes:
            return paged_attention(query[0], keys, values, cache.table, scale)[None]
    return by_heads(partial(_attend, sequences, scale, dropout), query, key, value, sequences)


def _attend(
    sequences: PackedSequences,
    scale: float | None,
    dropout: float,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> torch.Tensor:
    lengths, cu_seqlens = sequences.lengths, sequences.cu_seqlens
    # The flash kernel takes another path for single tokens, such as an idle rank's, which no probe has checked.
    if cu_seqlens is not None and max(lengths) > 1 and suits_varlen_attention(key.shape[-1], value.shape[-1]):
        return varlen_attention(query, key, value, cu_seqlens, max(lengths), scale, dropout)
    pieces = zip(*(each.split(list(lengths), dim=1) for each in (query, key, value)), strict=True)
    return attention_by_sequence(pieces, scale, dropout)


def heads_at_once(heads: int, sequence_ranks: int, *, few: bool) -> int:
    """Return how many query heads one call of the attention kernel takes: a rank's share, or a divisor of that."""
    own = heads // sequence_ranks
    return max(n for n in range(1, max(heads // _FEW_HEADS_SHARE, 1) + 1) if own % n == 0) if few else own


def kv_repeats(heads: int, kv_heads: int, together: int) -> int:
    """Return how often each KV head must be repeated, so that any run of `together` query heads has its own."""
    return heads // kv_heads // math.gcd(heads // kv_heads, together)


def by_heads(
    attend: Attend, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sequences: PackedSequences
) -> torch.Tensor:
    """Call `attend` with all tokens of the micro-batch, on this rank's heads, and return this rank's tokens."""
    if sequences.ranks == 1 and not sequences.few_heads:
        return attend(query, key, value)
    group, heads = join_subgroup(sequences.ranks), query.shape[2]
    together = heads_at_once(heads, group.size, few=sequences.few_heads)
    key, value = (_for_runs_of(heads // group.size, heads, each) for each in (key, value))
    query, key, value = (to_own_heads(each, group) for each in (query, key, value))
    if (calls := query.shape[2] // together) == 1:
        return to_own_tokens(attend(query, key, value), group)
    key, value = (_for_runs_of(together, query.shape[2], each) for each in (key, value))
    parts = zip(*(each.chunk(calls, dim=2) for each in (query, key, value)), strict=True)
    return to_own_tokens(torch.cat([attend(*part) for part in parts], dim=2), group)


def _for_runs_of(together: int, heads: int, keys_or_values: torch.Tensor) -> torch.Tensor:
    repeats = kv_repeats(heads, keys_or_values.shape[2], together)
    return keys_or_values if repeats == 1 else keys_or_values.repeat_interleave(repeats, dim=2)
