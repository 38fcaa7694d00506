"""Generation with multi-head latent attention (MLA), whose KV cache holds one compressed latent for each token.

A prompt expands its latents to a key and a value for each head, as training does. A decoding step does not: the keys'
half of the expanding matrix is absorbed into the query, and the values' half is applied to attention's result. All
heads then attend to the latents themselves, as if they were one KV head.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from finetune.kernels.linear import Projection
from finetune.kernels.paged_attention import paged_attention
from finetune.models.attention import Attend, attend_within
from finetune.models.family import AttentionStages, CacheShape
from finetune.models.fusion import projection_of
from finetune.models.hf.attention import Rotate, latent_stages, project_queries, rotation


def latent_cache_shape(config: PreTrainedConfig) -> CacheShape:
    """Describe a cache with each token's latent and the rotary key that all heads share."""
    width = config.kv_lora_rank + config.qk_rope_head_dim
    return CacheShape([width] * config.num_hidden_layers, width)


def cached_latent_stages(module: Any, fast_rotary: bool) -> AttentionStages:
    """Cut up latent attention, both for training and for generation."""

    def project(hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Sequence[torch.Tensor]:
        rotate = rotation(cos, sin, interleaved=module.config.rope_interleave, fast=fast_rotary)
        return project_compressed(module, hidden, rotate)[:2]

    stages = latent_stages(module, fast_rotary)
    return stages._replace(with_cache=stages._replace(project=project, attend=partial(_attend, module)))


def _attend(module: Any, projected: Sequence[torch.Tensor], inputs: Mapping[str, Any]) -> tuple[torch.Tensor, None]:
    (query, latents), sequences = projected, inputs["sequences"]
    pages = sequences.kv_cache.store((module, "latents"), latents)
    if sequences.kv_cache.decodes:
        attend = partial(paged_attention, table=sequences.kv_cache.table, scale=module.scaling)
        return attend_to_latents(module, query[0], pages, attend)[None], None
    key, value = expand_latents(module, latents)
    return attend_within(query, key, value, sequences._replace(kv_cache=None), module, module.scaling), None


def project_compressed(module: Any, hidden: torch.Tensor, rotate: Rotate) -> list[torch.Tensor]:
    """Return the queries, what is cached, [batch, tokens, kv_lora_rank + rotary_dim], and the queries' own latent."""
    query, query_latent = project_queries(module, hidden)
    compressed, shared_key = module.kv_a_proj_with_mqa(hidden).tensor_split([module.kv_lora_rank], dim=2)
    plain, rotary = query.tensor_split([module.qk_nope_head_dim], dim=3)
    # The key that all heads share is rotated as one more head.
    rotary, shared_key = rotate(torch.cat([rotary, shared_key[:, :, None]], dim=2)).tensor_split([-1], dim=2)
    latents = torch.cat([module.kv_a_layernorm(compressed), shared_key[:, :, 0]], dim=2)
    return [torch.cat([plain, rotary], dim=3), latents, query_latent]


def expand_latents(module: Any, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Map cached latents, [batch, tokens, width], to keys and values, each [batch, tokens, heads, its head_dim]."""
    compressed, shared_key = latents.tensor_split([module.kv_lora_rank], dim=2)
    expanded = module.kv_b_proj(compressed.contiguous()).unflatten(2, (-1, module.qk_nope_head_dim + module.v_head_dim))
    key, value = expanded.tensor_split([module.qk_nope_head_dim], dim=3)
    return torch.cat([key, shared_key[:, :, None].expand(*key.shape[:3], -1)], dim=3), value.contiguous()


def attend_to_latents(module: Any, query: torch.Tensor, latents: torch.Tensor, attend: Attend) -> torch.Tensor:
    """Map a decoding step's queries, [sequences, heads, head_dim], to attention's outputs for each head.

    `latents` is [rows, tokens, width]. `attend` takes the queries, and keys and values with those rows and tokens.
    """
    if module.kv_b_proj._forward_pre_hooks:
        # From NVMe, ZeRO-3 gathers a layer's weight only while that layer is being called.
        return attend(query, *expand_latents(module, latents))
    into_latent, out_of_latent = _absorbed(projection_of(module.kv_b_proj), query.shape[1], module.qk_nope_head_dim)
    plain, rotary = query.tensor_split([module.qk_nope_head_dim], dim=2)
    query = torch.cat([into_latent(plain.transpose(0, 1)).transpose(0, 1), rotary], dim=2)
    # The CPU's kernel wants values as wide as the keys, so the rotary channels go along and are dropped.
    attended = attend(query, latents[:, :, None], latents[:, :, None])[:, :, : module.kv_lora_rank]
    return out_of_latent(attended.transpose(0, 1)).transpose(0, 1)


def _absorbed(layer: Projection, heads: int, key_dim: int) -> Sequence[Callable[[torch.Tensor], torch.Tensor]]:
    """Return products with the transposed keys' half of the layer, and with its values' half, on [heads, rows, ...].

    The adapter is applied apart from the weight, because their sum in 16 bits would lose a small update.
    """

    def halves(matrix: torch.Tensor) -> Sequence[torch.Tensor]:
        return matrix.unflatten(0, (heads, -1)).tensor_split([key_dim], dim=1)

    keys, values = halves(layer.matrix())
    if layer.lora_a is None or layer.lora_b is None:
        return lambda query: query @ keys, lambda attended: attended @ values.mT
    lora_a, (keys_b, values_b), scale = layer.lora_a, halves(layer.lora_b), layer.lora_scale
    return (
        lambda query: (query @ keys).add_(query @ keys_b @ lora_a, alpha=scale),
        lambda attended: (attended @ values.mT).add_(attended @ lora_a.T @ values_b.mT, alpha=scale),
    )
