"""How the transformer blocks of transformers' GLM models are fused, split for tensor parallelism, and sized."""

import re
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from finetune.kernels.probes import Probe
from finetune.kernels.rotary import apply_rotary
from finetune.models.attention import attend_within
from finetune.models.family import BlockRules, Forward, Fused
from finetune.models.fusion import FusedLinears

# These are the prefixes of class names, as in `Glm4MoeAttention`.
_GROUPED_QUERY = ("Glm", "Glm4", "Glm4vText", "GlmOcrText", "Glm4Moe", "Glm4vMoeText")
_PRE_NORM = (*_GROUPED_QUERY, "Glm4MoeLite")
# GLM-5.3-Flash's MLP is not among these, because it clamps the inputs of its SwiGLU.
_GATED_MLP = (*_PRE_NORM, "GlmMoeDsa")
# transformers gives each rotary angle twice: side by side in these models, and in two halves in the others.
_INTERLEAVED_ANGLES = ("Glm4vText", "GlmOcrText")
# These models pair each channel with one in the other half. The others pair adjacent channels.
_ROTATES_HALVES = ("Glm4Moe", "Glm4vMoeText")
_LLAMA_LAYERS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
# All layers of a forward pass are given the same `cos`, so our tables are made once, and are freed with it.
_ROTARY_TABLES = WeakIdKeyDictionary()


def _prefix(module: Any, suffix: str) -> str | None:
    """Return what precedes `suffix` in the name of the module's class, if that is one of transformers' GLM classes."""
    found = re.fullmatch(rf"(Glm\w*){suffix}", type(module).__name__)
    return found[1] if found and type(module).__module__.startswith("transformers.models.") else None


def _rotary_tables(cos: torch.Tensor, sin: torch.Tensor, *, interleaved: bool) -> list[torch.Tensor]:
    """Turn transformers' cos and sin, [batch, tokens, 2 * pairs], into fp32 tables of [batch, tokens, pairs]."""
    if cos not in _ROTARY_TABLES:
        halves = (each[..., ::2] if interleaved else each.chunk(2, dim=-1)[0] for each in (cos, sin))
        # A view of `cos` would keep its own entry alive.
        _ROTARY_TABLES[cos] = [each.to(torch.float32, copy=True).contiguous() for each in halves]
    return _ROTARY_TABLES[cos]


def _fuse_attention(module: Any, packs: bool, fast_rotary: bool) -> Fused | None:
    """Fuse grouped-query attention: one projection for the queries, keys and values, and one rotary call."""
    if not packs or (prefix := _prefix(module, "Attention")) not in _GROUPED_QUERY:
        return None
    layers, head_dim = [module.q_proj, module.k_proj, module.v_proj], module.head_dim
    heads, kv_heads, _ = head_counts = [layer.out_features // head_dim for layer in layers]
    qkv_proj, has_qk_norm = FusedLinears(layers), getattr(module, "use_qk_norm", False)
    interleaved = prefix not in _ROTATES_HALVES

    def forward(hidden_states: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, None]:
        cos, sin = _rotary_tables(*inputs["position_embeddings"], interleaved=prefix in _INTERLEAVED_ANGLES)
        rotate = partial(apply_rotary, cos=cos, sin=sin, interleaved=interleaved, fast=fast_rotary)
        by_head = (*hidden_states.shape[:-1], -1, head_dim)
        if has_qk_norm:
            query = rotate(module.q_norm(module.q_proj(hidden_states).view(by_head)), rotated_heads=heads)
            key = rotate(module.k_norm(module.k_proj(hidden_states).view(by_head)), rotated_heads=kv_heads)
            value = module.v_proj(hidden_states).view(by_head)
        else:
            qkv = rotate(qkv_proj(hidden_states).view(by_head), rotated_heads=heads + kv_heads)
            query, key, value = qkv.split_with_sizes(head_counts, dim=2)
        dropout = module.attention_dropout if module.training else 0.0
        attended = attend_within(query, key, value, inputs["sequences"], module, module.scaling, dropout)
        return module.o_proj(attended.flatten(2)), None

    pairs = int(head_dim * module.config.rope_parameters.get("partial_rotary_factor", 1.0)) // 2
    calls = [(heads, heads), (kv_heads, kv_heads)] if has_qk_norm else [(sum(head_counts), heads + kv_heads)]
    return Fused(forward, [Probe("rotary", (*counts, head_dim, pairs, interleaved)) for counts in calls])


def _branches(block: Any) -> tuple[Forward, Forward] | None:
    if _prefix(block, "DecoderLayer") not in _PRE_NORM:
        return None
    # GLM-4-0414 and its descendants also normalize the output of each branch.
    after_attention = getattr(block, "post_self_attn_layernorm", lambda hidden: hidden)
    after_mlp = getattr(block, "post_mlp_layernorm", lambda hidden: hidden)
    attention, mlp = block.self_attn, block.mlp
    return lambda hidden, **inputs: after_attention(attention(hidden, **inputs)[0]), lambda x: after_mlp(mlp(x))


def _is_like_llama(block: Any) -> bool:
    """A norm over one head's channels does not hinder a split. Any other extra weight might need all the heads."""
    attention, mlp = getattr(block, "self_attn", None), getattr(block, "mlp", None)
    if not (attention and mlp and hasattr(attention, "head_dim")):
        return False
    tensors = (*attention.named_parameters(), *mlp.named_parameters())
    others = (name for name, tensor in tensors if "norm" not in name or len(tensor) != attention.head_dim)
    return {name.partition(".")[0] for name in others} == _LLAMA_LAYERS


def _indexer_bytes(block: Any) -> int:
    """A sparse attention indexer, such as GLM-5's, holds two fp32 scores for each of its heads and pair of tokens."""
    return sum(8 * getattr(each, "n_heads", 0) for each in block.modules() if "Indexer" in type(each).__name__)


BLOCKS = BlockRules(
    is_rms_norm=lambda module: bool(_prefix(module, "RMSNorm")) and hasattr(module, "weight"),
    is_gated_mlp=lambda module: _prefix(module, "MLP") in _GATED_MLP and module.config.hidden_act == "silu",
    fuse_attention=_fuse_attention,
    branches=_branches,
    column_parallel={
        **dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), ("heads",)),
        **dict.fromkeys(("k_proj", "v_proj"), ("kv_heads",)),
        **dict.fromkeys(("gate_proj", "up_proj"), ("intermediate",)),
        "gate_up_proj": ("intermediate", "intermediate"),
    },
    row_parallel={"o_proj": "heads", "down_proj": "intermediate"},
    is_moe=lambda module: bool(_prefix(module, "MoE")) and module.config.hidden_act == "silu",
    can_split=_is_like_llama,
    bytes_per_token_pair=_indexer_bytes,
)
