"""Generation with GLM-5's sparse attention, whose KV cache holds the compressed latents and the indexer's keys."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from finetune.kernels.paged_attention import attend_in_rows, paged_attention
from finetune.models.family import AttentionStages, CacheShape
from finetune.models.hf.attention import rotation
from finetune.models.hf.latent_cache import attend_to_latents, expand_latents, latent_cache_shape, project_compressed
from finetune.models.hf.sparse_attention import attend_sparsely, project_for_indexer, sparse_stages
from finetune.models.kv_cache import CacheView


def sparse_cache_shape(config: PreTrainedConfig) -> CacheShape:
    """Describe a cache of latents, in which a layer with an indexer also has that one's key."""
    shape = latent_cache_shape(config)
    indexers = [0 if kind == "shared" else config.index_head_dim for kind in config.indexer_types]
    return shape._replace(widths=[width + more for width, more in zip(shape.widths, indexers, strict=False)])


def cached_sparse_stages(module: Any, fast_rotary: bool) -> AttentionStages:
    """Cut up sparse attention, both for training and for generation."""

    def project(hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Sequence[torch.Tensor]:
        query, latents, query_latent = project_compressed(module, hidden, rotation(cos, sin, fast=fast_rotary))
        return [query, latents, *project_for_indexer(module.indexer, hidden, query_latent, rotation(cos, sin))]

    stages = sparse_stages(module, fast_rotary)
    return stages._replace(with_cache=stages._replace(project=project, attend=partial(_attend, module)))


def _attend(
    module: Any, projected: Sequence[torch.Tensor], inputs: Mapping[str, Any]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """In a decoding step, what the next layer gets is the places of the selected tokens in the cache."""
    (query, latents, *for_indexer), sequences = projected, inputs["sequences"]
    cache, top_k = sequences.kv_cache, module.config.index_topk
    pages = cache.store((module, "latents"), latents)
    indexer_keys = cache.store((module, "indexer"), for_indexer[2]) if for_indexer else None
    if not cache.decodes:
        uncached = {**inputs, "sequences": sequences._replace(kv_cache=None)}
        return attend_sparsely(module, [query, *expand_latents(module, latents), *for_indexer], uncached)
    if max(cache.lengths) <= top_k:
        attend = partial(paged_attention, table=cache.table, scale=module.scaling)
        return attend_to_latents(module, query[0], pages, attend)[None], None
    if for_indexer:
        selected = _best_places(_scores(for_indexer[0][0], for_indexer[1][0], indexer_keys, cache), cache, top_k)
    else:
        selected = inputs["prev_topk_indices"]
    bias = pages.new_zeros(selected.shape).masked_fill_(selected < 0, -torch.inf)

    def attend_to_selected(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return attend_in_rows(query, keys, values, bias, module.scaling)[0]

    return attend_to_latents(module, query[0], pages.flatten(0, 1)[selected], attend_to_selected)[None], selected


def _scores(query: torch.Tensor, weights: torch.Tensor, keys: Any, cache: CacheView) -> torch.Tensor:
    """Return the indexer's score of each cached token, [sequences, longest], followed by -inf.

    `query` is [sequences, heads, head_dim], `weights` [sequences, heads], and `keys` [pages, page_size, head_dim].
    """
    query, weights = (each.index_select(0, cache.table.owners) for each in (query, weights))
    by_head = (query.float() @ keys.float().mT).mul_(query.shape[2] ** -0.5).relu_()
    return (weights[:, None] @ by_head).flatten()[cache.places].masked_fill_(cache.places < 0, -torch.inf)


def _best_places(scores: torch.Tensor, cache: CacheView, top_k: int) -> torch.Tensor:
    """Return the places of each sequence's best tokens, [sequences, top_k]. They are -1 where it has too few."""
    if scores.is_cuda:
        return cache.places.gather(1, scores.topk(top_k).indices)
    # On the CPU, which of several equal scores is chosen depends on the length of the row, and so on the longest.
    best = [row[: max(length, top_k)].topk(top_k).indices for row, length in zip(scores, cache.lengths, strict=True)]
    return cache.places.gather(1, torch.stack(best))
