"""GLM-5's sparse attention over packed sequences, in memory that is linear in their length.

A layer with an indexer selects tokens, and the layers without one that follow it are given the same selection.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from finetune.data.batch import PackedSequences
from finetune.distributed.subgroups import join_subgroup
from finetune.kernels.attention import attention_by_sequence
from finetune.kernels.sparse_attention import attended_at_once, best_keys, scored_at_once, sparse_attention
from finetune.models.attention import attend_within, by_heads
from finetune.models.family import AttentionStages, SparseBytes, SparseMemory
from finetune.models.hf.attention import dropout_of, latent_probes, project_latent, rotary_tables, rotation

_FP32 = _INDEX_BYTES = 4


def sparse_stages(module: Any, fast_rotary: bool) -> AttentionStages:
    """Cut up sparse attention. What `attend` carries to the next layer is the selection for this rank's tokens."""

    def project(hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Sequence[torch.Tensor]:
        *qkv, latent = project_latent(module, hidden, rotation(cos, sin, fast=fast_rotary))
        return [*qkv, *_project_for_indexer(module.indexer, hidden, latent, cos, sin)] if module.indexer else qkv

    return AttentionStages(rotary_tables, project, partial(_attend, module), module.o_proj, latent_probes(module))


@torch.no_grad()
def _project_for_indexer(
    indexer: Any, hidden: torch.Tensor, latent: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> list[torch.Tensor]:
    """Return the indexer's queries, the weights of its heads, and its keys, which all heads share."""
    rotate = rotation(cos, sin)
    query = rotate(indexer.wq_b(latent).unflatten(2, (indexer.n_heads, -1)))
    key = rotate(indexer.k_norm(indexer.wk(hidden))[:, :, None])[:, :, 0]
    return [query, indexer.weights_proj(hidden).float() * indexer.n_heads**-0.5, key]


def _attend(
    module: Any, projected: Sequence[torch.Tensor], inputs: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    query, key, value, *for_indexer = projected
    sequences, top_k = inputs["sequences"], module.config.index_topk
    if max(sequences.lengths) <= top_k:
        # The indexer would select every token.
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
    """Return what each of this rank's tokens attends to, [1, tokens, top_k], as indices within its own sequence.

    The rows of a sequence that is no longer than `top_k` are left at -1, because it needs no selection.
    """
    query, weights, keys = (each[0] for each in projected)
    group, top_k = join_subgroup(sequences.ranks), indexer.index_topk
    keys, offset = group.all_gather(keys), group.rank * len(query)
    selected = torch.full((len(query), top_k), -1, dtype=torch.int32, device=query.device)
    for end, length in zip(accumulate(sequences.lengths), sequences.lengths, strict=True):
        start = end - length
        first, last = max(start, offset), min(end, offset + len(query))
        if length > top_k and first < last:
            own, visible = slice(first - offset, last - offset), range(first - start + 1, last - start + 1)
            at_once = scored_at_once(indexer.hidden_size, indexer.n_heads, length)
            selected[own] = best_keys(query[own], weights[own], keys[start:end], visible, top_k, at_once)
    return selected[None]


def attend_to_selected(module: Any, lengths: Sequence[int], *tensors: torch.Tensor) -> torch.Tensor:
    """Attend within each sequence. The tensors are the selection, the queries, the keys and the values."""
    options, outputs = (module.scaling, dropout_of(module)), []
    for selected, query, key, value in zip(*(each.split(list(lengths), dim=1) for each in tensors), strict=True):
        if query.shape[1] <= module.config.index_topk:
            outputs.append(attention_by_sequence([(query, key, value)], *options))
        else:
            outputs.append(
                sparse_attention(query, key, value, selected, attended_at_once(module.hidden_size), *options)
            )
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def sparse_memory(block: Any, itemsize: int) -> SparseMemory:
    """Describe for the planner the memory that a block's selecting and masking take."""
    module = block.self_attn
    config, has_indexer, width = module.config, module.indexer is not None, module.qk_head_dim + module.v_head_dim
    top_k, heads, hidden_size = config.index_topk, config.index_n_heads, config.hidden_size
    is_passed_on = has_indexer and _passes_on(module)

    def count(tokens: int, longest: int, ranks: int, heads_at_once: int) -> SparseBytes:
        if longest <= top_k:
            return SparseBytes()
        selection, queries = _INDEX_BYTES * top_k, min(attended_at_once(hidden_size), longest)
        scores = _FP32 * (heads + 2) * longest * scored_at_once(hidden_size, heads, longest) * has_indexer
        # A block's gradients of the keys and the values are padded to the whole length, and summed in fp32.
        sums = longest * heads_at_once * width * (2 * itemsize + _FP32)
        mask = queries * longest * (1 + 2 * itemsize)
        return SparseBytes(selection * tokens * ranks, selection * tokens * is_passed_on, max(scores, sums + mask))

    return count
