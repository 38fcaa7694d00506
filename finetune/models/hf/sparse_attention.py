"""GLM-5's sparse attention over packed sequences, in memory that is linear in their length.

A layer with an indexer selects tokens, and the layers without one that follow it are given the same selection.
GLM-5.3-Flash's differs in that it has no rotary channels, and its indexer selects pools of tokens.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from finetune.data.batch import PackedSequences
from finetune.distributed.subgroups import join_subgroup
from finetune.kernels.attention import attention_by_sequence
from finetune.kernels.sparse_attention import (
    attended_at_once,
    best_keys,
    pooled_keys,
    scored_at_once,
    sparse_attention,
    tokens_of_pools,
)
from finetune.models.attention import attend_within, by_heads
from finetune.models.family import AttentionStages, SparseBytes, SparseMemory
from finetune.models.hf.attention import Rotate, dropout_of, latent_probes, project_latent, rotary_tables, rotation

_FP32 = _INDEX_BYTES = 4


class _Selection(NamedTuple):
    """What a model's indexer selects for each query."""

    top_k: int
    pool: int
    """The tokens that share one of the indexer's keys."""
    tail: int
    """The most tokens that are selected beyond `top_k`, because their pool is not yet complete."""

    @classmethod
    def of(cls, config: Any) -> "_Selection":
        """Read it from a text config."""
        pool = getattr(config, "index_kpool", 1)
        return cls(config.index_topk, pool, pool - 1 if pool > 1 and config.index_kpool_always_select_tail else 0)

    def takes_all(self, length: int) -> bool:
        """Tell whether every token is selected in a sequence of that length. Without the tail, none is so short."""
        return length <= self.top_k and self.tail == self.pool - 1


def sparse_stages(module: Any, fast_rotary: bool) -> AttentionStages:
    """Cut up sparse attention. What `attend` carries to the next layer is the selection for this rank's tokens."""

    def project(hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Sequence[torch.Tensor]:
        *qkv, latent = project_latent(module, hidden, rotation(cos, sin, fast=fast_rotary))
        return [*qkv, *project_for_indexer(module.indexer, hidden, latent, rotation(cos, sin))]

    return AttentionStages(
        rotary_tables, project, partial(attend_sparsely, module), module.o_proj, latent_probes(module)
    )


def attend_without_rotary(
    module: Any, hidden_states: torch.Tensor, **inputs: Any
) -> tuple[torch.Tensor, None, torch.Tensor | None]:
    """This is the forward pass of GLM-5.3-Flash's sparse attention module."""
    query, key, value, latent = project_latent(module, hidden_states, None)
    # The keys are a view, which would keep a second copy of the values alive.
    key = key.contiguous()
    for_indexer = project_for_indexer(module.indexer, hidden_states, latent, lambda heads: heads)
    attended, selected = attend_sparsely(module, [query, key, value, *for_indexer], inputs)
    return module.o_proj(attended.flatten(2)), None, selected


@torch.no_grad()
def project_for_indexer(indexer: Any, hidden: torch.Tensor, latent: torch.Tensor, rotate: Rotate) -> list[torch.Tensor]:
    """Return the indexer's queries, the weights of its heads, and its keys, which all heads share.

    Keys that will be pooled are followed by the channels of their gates. A layer with no indexer has none of these.
    """
    if indexer is None:
        return []
    query = rotate(indexer.wq_b(latent).unflatten(2, (indexer.n_heads, -1)))
    key = rotate(indexer.k_norm(indexer.wk(hidden))[:, :, None])[:, :, 0]
    if _Selection.of(indexer.config).pool > 1:
        key = torch.cat([key, hidden @ indexer.index_kpool_compress_gate.T], dim=2)
    return [query, indexer.weights_proj(hidden).float() * indexer.n_heads**-0.5, key]


def attend_sparsely(
    module: Any, projected: Sequence[torch.Tensor], inputs: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attend with what the `project` stage has returned, and return the selection too if the next layer uses it."""
    query, key, value, *for_indexer = projected
    sequences = inputs["sequences"]
    if _Selection.of(module.config).takes_all(max(sequences.lengths)):
        return attend_within(query, key, value, sequences, module, module.scaling, dropout_of(module)), None
    selected = select_tokens(module.indexer, for_indexer, sequences) if for_indexer else inputs["prev_topk_indices"]
    everyone = join_subgroup(sequences.ranks).all_gather(selected[0])[None]
    attend = partial(attend_to_selected, module, sequences.lengths, everyone)
    return by_heads(attend, query, key, value, sequences), selected if _passes_on(module) else None


def _passes_on(module: Any) -> bool:
    """Tell whether the next layer uses this one's selection. Activation checkpointing keeps all that a block gets."""
    return "shared" in module.config.indexer_types[module.layer_idx + 1 :][:1]


@torch.no_grad()
def select_tokens(indexer: Any, projected: Sequence[torch.Tensor], sequences: PackedSequences) -> torch.Tensor:
    """Return what each of this rank's tokens attends to, [1, tokens, top_k + tail], as indices within its sequence.

    The rows of a sequence that is too short to need a selection are left at -1.
    """
    query, weights, keys = (each[0] for each in projected)
    group, selection = join_subgroup(sequences.ranks), _Selection.of(indexer.config)
    keys, offset = group.all_gather(keys), group.rank * len(query)
    selected = torch.full((len(query), selection.top_k + selection.tail), -1, dtype=torch.int32, device=query.device)
    for end, length in zip(accumulate(sequences.lengths), sequences.lengths, strict=True):
        start = end - length
        first, last = max(start, offset), min(end, offset + len(query))
        if first < last and not selection.takes_all(length):
            own, visible = slice(first - offset, last - offset), range(first - start + 1, last - start + 1)
            selected[own] = _select_in_sequence(indexer, query[own], weights[own], keys[start:end], visible)
    return selected[None]


def _select_in_sequence(
    indexer: Any, query: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, visible: range
) -> torch.Tensor:
    top_k, pool, tail = _Selection.of(indexer.config)
    # Pooling divides the scores of a query by `pool`, so a block has room for that many more queries.
    at_once = scored_at_once(indexer.hidden_size, indexer.n_heads, len(keys)) * pool
    keys = pooled_keys(keys, indexer.index_kpool_compress_ape) if pool > 1 else keys
    best = best_keys(query, weights, keys, visible, top_k // pool, at_once, pool)
    return tokens_of_pools(best, visible, pool, tail) if pool > 1 else best


def attend_to_selected(module: Any, lengths: Sequence[int], *tensors: torch.Tensor) -> torch.Tensor:
    """Attend within each sequence. The tensors are the selection, the queries, the keys and the values."""
    options, outputs = (module.scaling, dropout_of(module)), []
    for selected, query, key, value in zip(*(each.split(list(lengths), dim=1) for each in tensors), strict=True):
        if _Selection.of(module.config).takes_all(query.shape[1]):
            outputs.append(attention_by_sequence([(query, key, value)], *options))
        else:
            outputs.append(
                sparse_attention(query, key, value, selected, attended_at_once(module.hidden_size), *options)
            )
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def sparse_memory(block: Any, itemsize: int) -> SparseMemory:
    """Describe for the planner the memory that a block's selecting and masking take."""
    module: Any = getattr(block, "self_attn", None)
    if not hasattr(module, "indexer"):
        return lambda *_sizes: SparseBytes()
    config, has_indexer, width = module.config, module.indexer is not None, module.qk_head_dim + module.v_head_dim
    selection, heads, hidden_size = _Selection.of(config), config.index_n_heads, config.hidden_size
    is_passed_on = has_indexer and _passes_on(module)

    def count(tokens: int, longest: int, ranks: int, heads_at_once: int) -> SparseBytes:
        if selection.takes_all(longest):
            return SparseBytes()
        indices = _INDEX_BYTES * (selection.top_k + selection.tail)
        scores = _FP32 * (heads + 2) * longest * scored_at_once(hidden_size, heads, longest) * has_indexer
        # A block's gradients of the keys and the values are padded to the whole length, and summed in fp32.
        sums = longest * heads_at_once * width * (2 * itemsize + _FP32)
        mask = min(attended_at_once(hidden_size), longest) * longest * (1 + 2 * itemsize)
        return SparseBytes(indices * tokens * ranks, indices * tokens * is_passed_on, max(scores, sums + mask))

    return count
