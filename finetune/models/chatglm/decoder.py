"""The decoder: pre-norm blocks with grouped-query attention, half-width rotary and a fused SwiGLU."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.data.batch import PackedSequences
from finetune.kernels.rms_norm import rms_norm
from finetune.kernels.rotary import apply_rotary
from finetune.models.attention import attend_within
from finetune.models.chatglm.config import ChatGLMConfig

_ROPE_BASE = 10000.0


class RMSNorm(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(config.hidden_size))
        self.eps = config.layernorm_epsilon

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class Rotary(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.width = config.kv_channels // 2
        self.base = _ROPE_BASE * (1 if config.rope_interpolates else config.rope_ratio)
        self.position_divisor = config.rope_ratio if config.rope_interpolates else 1
        # Checkpoints carry this buffer. It has 16 bits and ignores `rope_ratio`, so no angle comes from it.
        self.register_buffer("inv_freq", self._frequencies(_ROPE_BASE, None).to(torch.get_default_dtype()))

    def _frequencies(self, base: float, device: torch.device | None) -> torch.Tensor:
        return 1.0 / base ** (torch.arange(0, self.width, 2, dtype=torch.float32, device=device) / self.width)

    def forward(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return cos and sin, [batch, tokens, pairs], for the first half of each head's channels."""
        scaled = positions.float() / self.position_divisor
        angles = scaled[..., None] * self._frequencies(self.base, positions.device)
        return angles.cos(), angles.sin()


class SelfAttention(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.head_counts = (config.num_attention_heads, config.kv_groups, config.kv_groups)
        self.dropout = config.attention_dropout
        hidden, width, bias = config.hidden_size, config.kv_channels, config.add_bias_linear
        self.query_key_value = nn.Linear(hidden, sum(self.head_counts) * width, bias=bias or config.add_qkv_bias)
        self.dense = nn.Linear(config.num_attention_heads * width, hidden, bias=bias)

    def forward(
        self,
        hidden: torch.Tensor,
        *,
        rotary: tuple[torch.Tensor, torch.Tensor],
        sequences: PackedSequences,
        fast_rotary: bool = False,
    ) -> torch.Tensor:
        heads = self.query_key_value(hidden).view(*hidden.shape[:-1], sum(self.head_counts), -1)
        heads = apply_rotary(heads, *rotary, sum(self.head_counts[:2]), fast=fast_rotary)
        query, key, value = heads.split_with_sizes(self.head_counts, dim=2)
        mixed = attend_within(query, key, value, sequences, self, dropout=self.dropout if self.training else 0.0)
        return self.dense(mixed.flatten(2))


class MLP(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.dense_h_to_4h = nn.Linear(config.hidden_size, 2 * config.ffn_hidden_size, bias=config.add_bias_linear)
        self.dense_4h_to_h = nn.Linear(config.ffn_hidden_size, config.hidden_size, bias=config.add_bias_linear)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = self.dense_h_to_4h(hidden).chunk(2, dim=-1)
        return self.dense_4h_to_h(functional.silu(gate) * up)


class GLMBlock(GradientCheckpointingLayer):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config)
        self.self_attention = SelfAttention(config)
        self.post_attention_layernorm = RMSNorm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.hidden_dropout)

    def forward(self, hidden: torch.Tensor, **for_attention: Any) -> torch.Tensor:
        hidden = hidden + self.dropout(self.self_attention(self.input_layernorm(hidden), **for_attention))
        return hidden + self.dropout(self.mlp(self.post_attention_layernorm(hidden)))


class Decoder(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GLMBlock(config) for _ in range(config.num_layers))
        self.final_layernorm = RMSNorm(config)

    def forward(self, hidden: torch.Tensor, **for_attention: Any) -> torch.Tensor:
        for layer in self.layers:
            hidden = layer(hidden, **for_attention)
        return self.final_layernorm(hidden)
