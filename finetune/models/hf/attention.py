"""The attention modules of transformers' GLM models, cut into the stages that `decoder_block.py` runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from finetune.kernels.probes import Probe
from finetune.kernels.rotary import apply_rotary
from finetune.models.attention import attend_within
from finetune.models.family import AttentionStages
from finetune.models.fusion import FusedLinears

Rotate = Callable[[torch.Tensor], torch.Tensor]
# All layers of a forward pass are given the same `cos`, so our tables are made once, and are freed with it.
_ROTARY_TABLES = WeakIdKeyDictionary()


def rotary_tables(inputs: Mapping[str, Any], *, side_by_side: bool = False) -> list[torch.Tensor]:
    """Turn transformers' cos and sin, [batch, tokens, 2 * pairs], into fp32 tables of [batch, tokens, pairs].

    transformers gives each angle twice: in two halves, or else `side_by_side`.
    """
    cos, sin = inputs["position_embeddings"]
    if cos not in _ROTARY_TABLES:
        halves = (each[..., ::2] if side_by_side else each.chunk(2, dim=-1)[0] for each in (cos, sin))
        # A view of `cos` would keep its own entry alive.
        _ROTARY_TABLES[cos] = [each.to(torch.float32, copy=True).contiguous() for each in halves]
    return _ROTARY_TABLES[cos]


def dropout_of(module: Any) -> float:
    """Return the dropout that an attention module applies to its probabilities at present."""
    return module.attention_dropout if module.training else 0.0


def _attend(module: Any, projected: Sequence[torch.Tensor], inputs: Mapping[str, Any]) -> tuple[torch.Tensor, None]:
    query, key, value = projected
    return attend_within(query, key, value, inputs["sequences"], module, module.scaling, dropout_of(module)), None


def grouped_query_stages(module: Any, fast_rotary: bool, *, interleaved: bool, side_by_side: bool) -> AttentionStages:
    """Cut up grouped-query attention, with one projection for the queries, keys and values, and one rotary call."""
    layers, head_dim = [module.q_proj, module.k_proj, module.v_proj], module.head_dim
    heads, kv_heads, _ = head_counts = [layer.out_features // head_dim for layer in layers]
    qkv_proj, has_qk_norm = FusedLinears(layers), getattr(module, "use_qk_norm", False)

    def project(hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Sequence[torch.Tensor]:
        rotate = partial(apply_rotary, cos=cos, sin=sin, interleaved=interleaved, fast=fast_rotary)
        by_head = (*hidden.shape[:-1], -1, head_dim)
        if not has_qk_norm:
            qkv = rotate(qkv_proj(hidden).view(by_head), rotated_heads=heads + kv_heads)
            return qkv.split_with_sizes(head_counts, dim=2)
        query = rotate(module.q_norm(module.q_proj(hidden).view(by_head)), rotated_heads=heads)
        key = rotate(module.k_norm(module.k_proj(hidden).view(by_head)), rotated_heads=kv_heads)
        return query, key, module.v_proj(hidden).view(by_head)

    pairs = int(head_dim * module.config.rope_parameters.get("partial_rotary_factor", 1.0)) // 2
    calls = [(heads, heads), (kv_heads, kv_heads)] if has_qk_norm else [(sum(head_counts), heads + kv_heads)]
    probes = [Probe("rotary", (*counts, head_dim, pairs, interleaved)) for counts in calls]
    tables = partial(rotary_tables, side_by_side=side_by_side)
    return AttentionStages(tables, project, partial(_attend, module), module.o_proj, probes)


def project_queries(module: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return latent attention's queries before they are rotated, [batch, tokens, heads, head_dim], and their latent."""
    has_latent = getattr(module, "q_b_proj", None) is not None
    latent = module.q_a_layernorm(module.q_a_proj(hidden)) if has_latent else hidden
    return (module.q_b_proj if has_latent else module.q_proj)(latent).unflatten(2, (-1, module.qk_head_dim)), latent


def project_latent(module: Any, hidden: torch.Tensor, rotate: Rotate | None) -> list[torch.Tensor]:
    """Return latent attention's queries, keys and values for every head, and then the queries' own latent.

    `rotate` turns the rotary channels, [batch, tokens, heads, rotary_dim], if the model has any.
    """
    query, latent = project_queries(module, hidden)
    compressed, shared_key = module.kv_a_proj_with_mqa(hidden).tensor_split([module.kv_lora_rank], dim=2)
    expanded = module.kv_b_proj(module.kv_a_layernorm(compressed)).unflatten(2, (query.shape[2], -1))
    key, value = expanded.tensor_split([module.qk_nope_head_dim], dim=3)
    if rotate:
        plain, rotary = query.tensor_split([module.qk_nope_head_dim], dim=3)
        # The key that all heads share is rotated as one more head.
        rotary, shared_key = rotate(torch.cat([rotary, shared_key[:, :, None]], dim=2)).tensor_split([-1], dim=2)
        query, key = torch.cat([plain, rotary], dim=3), torch.cat([key, shared_key.expand_as(rotary)], dim=3)
    # A view would keep the unrotated keys alive with the values.
    return [query, key, value.contiguous(), latent]


def rotation(cos: torch.Tensor, sin: torch.Tensor, *, interleaved: bool = True, fast: bool = False) -> Rotate:
    """Return a function that rotates all heads of a tensor by these tables."""
    return lambda heads: apply_rotary(heads, cos, sin, heads.shape[2], interleaved=interleaved, fast=fast)


def latent_probes(module: Any, *, interleaved: bool = True) -> list[Probe]:
    """Return the probe for the rotary call of `project_latent`."""
    heads, width = module.num_heads + 1, module.qk_rope_head_dim
    return [Probe("rotary", (heads, heads, width, width // 2, interleaved))]


def latent_stages(module: Any, fast_rotary: bool) -> AttentionStages:
    """Cut up multi-head latent attention."""
    interleaved = module.config.rope_interleave

    def project(hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Sequence[torch.Tensor]:
        return project_latent(module, hidden, rotation(cos, sin, interleaved=interleaved, fast=fast_rotary))[:3]

    probes = latent_probes(module, interleaved=interleaved)
    return AttentionStages(rotary_tables, project, partial(_attend, module), module.o_proj, probes)
