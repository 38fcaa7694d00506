"""GLM-4V's vision tower and projector."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.models.chatglm.config import ChatGLMConfig

Sizes = SimpleNamespace
"""The config's `vision_config`."""


class PatchEmbedding(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.proj = nn.Conv2d(sizes.in_channels, sizes.hidden_size, sizes.patch_size, stride=sizes.patch_size)
        self.cls_embedding = nn.Parameter(torch.zeros(1, sizes.hidden_size))
        self.position_embedding = nn.Embedding((sizes.image_size // sizes.patch_size) ** 2 + 1, sizes.hidden_size)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patches = self.proj(pixels.to(self.cls_embedding.dtype)).flatten(2).transpose(1, 2)
        tokens = torch.cat((self.cls_embedding.expand(len(patches), 1, -1), patches), dim=1)
        # Calling the module, rather than reading its weight, is what makes ZeRO-3 gather it.
        return tokens + self.position_embedding(torch.arange(tokens.shape[1], device=tokens.device))


class VisionAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads = sizes.num_heads
        self.query_key_value = nn.Linear(sizes.hidden_size, 3 * sizes.hidden_size)
        self.dense = nn.Linear(sizes.hidden_size, sizes.hidden_size)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.query_key_value(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.dense(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class VisionMLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.fc1 = nn.Linear(sizes.hidden_size, sizes.intermediate_size)
        self.activation = ACT2FN[sizes.hidden_act]
        self.fc2 = nn.Linear(sizes.intermediate_size, sizes.hidden_size)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.activation(self.fc1(hidden)))


class VisionBlock(GradientCheckpointingLayer):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(sizes.hidden_size, eps=sizes.layer_norm_eps)
        self.attention = VisionAttention(sizes)
        self.mlp = VisionMLP(sizes)
        self.post_attention_layernorm = nn.LayerNorm(sizes.hidden_size, eps=sizes.layer_norm_eps)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        # Whatever their names suggest, the norms act on each branch's output.
        hidden = hidden + self.input_layernorm(self.attention(hidden))
        return hidden + self.post_attention_layernorm(self.mlp(hidden))


class VisionTransformer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.layers = nn.ModuleList(VisionBlock(sizes) for _ in range(sizes.num_hidden_layers))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden


class Projector(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.ffn_hidden_size
        self.linear_proj = nn.Linear(hidden, hidden, bias=False)
        self.norm1 = nn.LayerNorm(hidden, eps=1e-5)
        self.gate_proj = nn.Linear(hidden, inner, bias=False)
        self.dense_h_to_4h = nn.Linear(hidden, inner, bias=False)
        self.dense_4h_to_h = nn.Linear(inner, hidden, bias=False)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        hidden = functional.gelu(self.norm1(self.linear_proj(patches)))
        return self.dense_4h_to_h(functional.silu(self.gate_proj(hidden)) * self.dense_h_to_4h(hidden))


class Vision(nn.Module):
    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        sizes = Sizes(**config.vision_config)
        self.side = sizes.image_size // sizes.patch_size
        self.scaling_factor = sizes.scaling_factor
        self.patch_embedding = PatchEmbedding(sizes)
        self.transformer = VisionTransformer(sizes)
        self.conv = nn.Conv2d(sizes.hidden_size, config.hidden_size, kernel_size=2, stride=2)
        self.linear_proj = Projector(config)
        self.boi = nn.Parameter(torch.zeros(1, 1, config.hidden_size))
        self.eoi = nn.Parameter(torch.zeros(1, 1, config.hidden_size))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """[images, 3, size, size] to [images, patches + 2, the decoder's width]."""
        without_cls = self.transformer(self.patch_embedding(pixels))[:, 1:]
        grid = without_cls.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        patches = self.linear_proj(self.conv(grid).flatten(2).transpose(1, 2))
        opening, closing = (mark.expand(len(pixels), -1, -1) for mark in (self.boi, self.eoi))
        return torch.cat((opening, patches, closing), dim=1) / self.scaling_factor
