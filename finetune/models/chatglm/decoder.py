"""ChatGLM's decoder: pre-norm blocks with grouped-query attention, RoPE on half of each head, and a SwiGLU MLP.

`BLOCKS`, at the end, says how these modules are fused and how they are split for tensor parallelism.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.data.batch import PackedSequences
from finetune.kernels.probes import Probe
from finetune.kernels.rms_norm import rms_norm
from finetune.kernels.rotary import apply_rotary
from finetune.models.attention import attend_within
from finetune.models.chatglm.config import ChatGLMConfig
from finetune.models.family import AttentionStages, BlockParts, BlockRules

_ROPE_BASE = 10000.0
CosSin = tuple[torch.Tensor, torch.Tensor]


class RMSNorm(nn.Module):
    """Root mean square normalization, with a learned scale."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.variance_epsilon = config.layernorm_epsilon

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Normalize [..., hidden_size] along its last dimension."""
        return rms_norm(hidden, self.weight, self.variance_epsilon)


class RotaryEmbedding(nn.Module):
    """The angles of the rotary position embedding (RoPE), which turns the first half of each head's channels."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.dim = config.kv_channels // 2
        self.base = _ROPE_BASE * (1 if config.rope_interpolates else config.rope_ratio)
        self.position_divisor = config.rope_ratio if config.rope_interpolates else 1
        # Checkpoints carry this buffer. It has 16 bits and ignores `rope_ratio`, so no angle comes from it.
        self.register_buffer("inv_freq", self._frequencies(_ROPE_BASE, None).to(torch.get_default_dtype()))

    def _frequencies(self, base: float, device: torch.device | None) -> torch.Tensor:
        return 1.0 / base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def forward(self, position_ids: torch.Tensor) -> CosSin:
        """Map positions, [batch, tokens], to cos and sin in fp32, each [batch, tokens, head_dim // 4]."""
        scaled = position_ids.float() / self.position_divisor
        angles = scaled[..., None] * self._frequencies(self.base, position_ids.device)
        return angles.cos(), angles.sin()


class SelfAttention(nn.Module):
    """Causal grouped-query attention, with one projection for the queries, the keys and the values."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        heads, kv_heads, bias = config.num_attention_heads, config.num_key_value_heads, config.add_bias_linear
        self.head_dim, self.dropout = config.kv_channels, config.attention_dropout
        self.num_key_value_groups = heads // kv_heads
        """The number of query heads that share a KV head, as transformers names it."""
        qkv_size = (heads + 2 * kv_heads) * self.head_dim
        self.query_key_value = nn.Linear(config.hidden_size, qkv_size, bias=bias or config.add_qkv_bias)
        self.dense = nn.Linear(heads * self.head_dim, config.hidden_size, bias=bias)

    def forward(self, hidden: torch.Tensor, *, rotary: CosSin, sequences: PackedSequences) -> torch.Tensor:
        """Attend within each packed sequence. The input and the output are [batch, tokens, hidden_size]."""
        return self.dense(self.attend(self.project(hidden, *rotary), sequences).flatten(2))

    def project(
        self, hidden: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, fast_rotary: bool = False
    ) -> Sequence[torch.Tensor]:
        """Return the rotated queries and keys, and the values, each [batch, tokens, its heads, head_dim]."""
        qkv = self.query_key_value(hidden).view(*hidden.shape[:-1], -1, self.head_dim)
        # Under tensor parallelism, a rank has fewer heads than the config says.
        kv_heads = qkv.shape[2] // (self.num_key_value_groups + 2)
        heads = kv_heads * self.num_key_value_groups
        qkv = apply_rotary(qkv, cos, sin, heads + kv_heads, fast=fast_rotary)
        return qkv.split_with_sizes([heads, kv_heads, kv_heads], dim=2)

    def attend(self, projected: Sequence[torch.Tensor], sequences: PackedSequences) -> torch.Tensor:
        """Map what `project` returns to [batch, tokens, heads, head_dim]."""
        query, key, value = projected
        return attend_within(query, key, value, sequences, self, dropout=self.dropout if self.training else 0.0)


class MLP(nn.Module):
    """A SwiGLU MLP, whose first layer holds both the gate and the up projection."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.dense_h_to_4h = nn.Linear(config.hidden_size, 2 * config.ffn_hidden_size, bias=config.add_bias_linear)
        self.dense_4h_to_h = nn.Linear(config.ffn_hidden_size, config.hidden_size, bias=config.add_bias_linear)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Map [..., hidden_size] to the same shape."""
        gate, up = self.dense_h_to_4h(hidden).chunk(2, dim=-1)
        return self.dense_4h_to_h(functional.silu(gate) * up)


class GLMBlock(GradientCheckpointingLayer):
    """One pre-norm transformer block."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.self_attention = SelfAttention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, hidden: torch.Tensor, **attention_inputs: Any) -> torch.Tensor:
        """Map [batch, tokens, hidden_size] to the same shape."""
        hidden = hidden + self.dropout(self.self_attention(self.input_layernorm(hidden), **attention_inputs))
        return hidden + self.dropout(self.mlp(self.post_attention_layernorm(hidden)))


class Decoder(nn.Module):
    """The stack of blocks and the final norm. The published tensor names call it `encoder`."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GLMBlock(config) for _ in range(config.num_layers))
        self.final_layernorm = RMSNorm(config)

    def forward(self, hidden: torch.Tensor, **attention_inputs: Any) -> torch.Tensor:
        """Map embeddings, [batch, tokens, hidden_size], to the last hidden states, of the same shape."""
        for layer in self.layers:
            hidden = layer(hidden, **attention_inputs)
        return self.final_layernorm(hidden)


def _attention_stages(module: SelfAttention, fast_rotary: bool) -> AttentionStages:
    heads = module.dense.in_features // module.head_dim
    kv_heads = heads // module.num_key_value_groups
    probe = Probe("rotary", (heads + 2 * kv_heads, heads + kv_heads, module.head_dim, module.head_dim // 4, True))
    return AttentionStages(
        tables=itemgetter("rotary"),
        project=partial(module.project, fast_rotary=fast_rotary),
        attend=lambda projected, inputs: (module.attend(projected, inputs["sequences"]), None),
        output=module.dense,
        probes=[probe],
    )


def _block_parts(module: Any) -> BlockParts | None:
    # The fused block has no dropout.
    return BlockParts(module.self_attention, module.mlp) if type(module) is GLMBlock and not module.dropout.p else None


BLOCKS = BlockRules(
    is_rms_norm=lambda module: type(module) is RMSNorm,
    is_gated_mlp=lambda module: type(module) is MLP,
    block_parts=_block_parts,
    attention_stages=_attention_stages,
    column_parallel={"query_key_value": ("heads", "kv_heads", "kv_heads"), "dense_h_to_4h": ("intermediate",) * 2},
    row_parallel={"dense": "heads", "dense_4h_to_h": "intermediate"},
)
