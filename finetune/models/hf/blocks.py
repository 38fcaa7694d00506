"""How the transformer blocks of transformers' GLM models are fused, split for tensor parallelism, and sized."""

import re
from typing import Any

from finetune.models.family import AttentionStages, BlockParts, BlockRules
from finetune.models.hf.attention import grouped_query_stages
from finetune.models.hf.latent_cache import cached_latent_stages
from finetune.models.hf.sparse_cache import cached_sparse_stages

# These are the prefixes of class names, as in `Glm4MoeAttention`.
_GROUPED_QUERY = ("Glm", "Glm4", "Glm4vText", "GlmOcrText", "Glm4Moe", "Glm4vMoeText")
_SPARSE = "GlmMoeDsa"
# GLM-5.3-Flash is not among these. It has four residual streams, and clamps the inputs of its SwiGLU.
_PRE_NORM = (*_GROUPED_QUERY, "Glm4MoeLite", _SPARSE)
# transformers gives each rotary angle twice: side by side in these models, and in two halves in the others.
_INTERLEAVED_ANGLES = ("Glm4vText", "GlmOcrText")
# These models pair each channel with one in the other half. The others pair adjacent channels.
_ROTATES_HALVES = ("Glm4Moe", "Glm4vMoeText")
_LLAMA_LAYERS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}


def _prefix(module: Any, suffix: str) -> str | None:
    """Return what precedes `suffix` in the name of the module's class, if that is one of transformers' GLM classes."""
    found = re.fullmatch(rf"(Glm\w*){suffix}", type(module).__name__)
    return found[1] if found and type(module).__module__.startswith("transformers.models.") else None


def _attention_stages(module: Any, fast_rotary: bool) -> AttentionStages:
    if (prefix := _prefix(module, "Attention")) not in _GROUPED_QUERY:
        return (cached_sparse_stages if prefix == _SPARSE else cached_latent_stages)(module, fast_rotary)
    layout = {"interleaved": prefix not in _ROTATES_HALVES, "side_by_side": prefix in _INTERLEAVED_ANGLES}
    return grouped_query_stages(module, fast_rotary, **layout)


def _block_parts(block: Any) -> BlockParts | None:
    if (prefix := _prefix(block, "DecoderLayer")) not in _PRE_NORM:
        return None
    if prefix == _SPARSE:
        return BlockParts(block.self_attn, block.mlp, result=lambda hidden, selected: (hidden, selected))
    if not hasattr(block, "post_mlp_layernorm"):
        return BlockParts(block.self_attn, block.mlp)
    # GLM-4-0414 and its descendants also normalize the output of each branch.
    mlp, after_mlp = block.mlp, block.post_mlp_layernorm
    return BlockParts(block.self_attn, lambda hidden: after_mlp(mlp(hidden)), block.post_self_attn_layernorm)


def _is_like_llama(block: Any) -> bool:
    """A norm over one head's channels does not hinder a split. Any other extra weight might need all the heads."""
    attention, mlp = getattr(block, "self_attn", None), getattr(block, "mlp", None)
    if not (attention and mlp and hasattr(attention, "head_dim")):
        return False
    tensors = (*attention.named_parameters(), *mlp.named_parameters())
    others = (name for name, tensor in tensors if "norm" not in name or len(tensor) != attention.head_dim)
    return {name.partition(".")[0] for name in others} == _LLAMA_LAYERS


def _indexer_bytes(block: Any) -> int:
    """Another architecture's indexer holds two fp32 scores for each of its heads and pair of tokens."""
    return sum(8 * getattr(each, "n_heads", 0) for each in block.modules() if "Indexer" in type(each).__name__)


BLOCKS = BlockRules(
    is_rms_norm=lambda module: bool(_prefix(module, "RMSNorm")) and hasattr(module, "weight"),
    is_gated_mlp=lambda module: _prefix(module, "MLP") in _PRE_NORM and module.config.hidden_act == "silu",
    block_parts=_block_parts,
    attention_stages=_attention_stages,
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
