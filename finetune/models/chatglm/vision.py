"""GLM-4V's vision encoder, a ViT, and the projector that turns its patches into embeddings for the decoder."""

from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from finetune.models.chatglm.config import ChatGLMConfig


class PatchEmbedding(nn.Module):
    """Embeds an image's patches, after a CLS token, and adds learned position embeddings."""

    def __init__(self, vision: SimpleNamespace) -> None:
        super().__init__()
        self.proj = nn.Conv2d(vision.in_channels, vision.hidden_size, vision.patch_size, stride=vision.patch_size)
        self.cls_embedding = nn.Parameter(torch.zeros(1, vision.hidden_size))
        self.position_embedding = nn.Embedding((vision.image_size // vision.patch_size) ** 2 + 1, vision.hidden_size)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map [images, 3, image_size, image_size] to [images, 1 + patches, the encoder's hidden_size]."""
        patches = self.proj(pixels.to(self.cls_embedding.dtype)).flatten(2).transpose(1, 2)
        tokens = torch.cat((self.cls_embedding.expand(len(patches), 1, -1), patches), dim=1)
        # Calling the module, rather than reading its weight, is what makes ZeRO-3 gather it.
        return tokens + self.position_embedding(torch.arange(tokens.shape[1], device=tokens.device))


class VisionAttention(nn.Module):
    """Bidirectional multi-head attention within each image."""

    def __init__(self, vision: SimpleNamespace) -> None:
        super().__init__()
        self.heads = vision.num_heads
        self.query_key_value = nn.Linear(vision.hidden_size, 3 * vision.hidden_size)
        self.dense = nn.Linear(vision.hidden_size, vision.hidden_size)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Map [images, tokens, hidden_size] to the same shape."""
        query, key, value = self.query_key_value(hidden).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.dense(functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class VisionBlock(GradientCheckpointingLayer):
    """One transformer block of the vision encoder."""

    def __init__(self, vision: SimpleNamespace) -> None:
        super().__init__()
        self.input_layernorm = nn.LayerNorm(vision.hidden_size, eps=vision.layer_norm_eps)
        self.attention = VisionAttention(vision)
        fc1 = nn.Linear(vision.hidden_size, vision.intermediate_size)
        fc2 = nn.Linear(vision.intermediate_size, vision.hidden_size)
        self.mlp = nn.Sequential(OrderedDict(fc1=fc1, activation=ACT2FN[vision.hidden_act], fc2=fc2))
        self.post_attention_layernorm = nn.LayerNorm(vision.hidden_size, eps=vision.layer_norm_eps)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """Map [images, tokens, hidden_size] to the same shape."""
        # Whatever their names suggest, the norms act on each branch's output.
        hidden = hidden + self.input_layernorm(self.attention(hidden))
        return hidden + self.post_attention_layernorm(self.mlp(hidden))


class Projector(nn.Module):
    """A linear layer and a SwiGLU MLP between the vision encoder and the decoder."""

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.linear_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.norm1 = nn.LayerNorm(hidden_size, eps=1e-5)
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.dense_h_to_4h = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.dense_4h_to_h = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        """Map [images, patches, the decoder's hidden_size] to the same shape."""
        hidden = functional.gelu(self.norm1(self.linear_proj(patches)))
        return self.dense_4h_to_h(functional.silu(self.gate_proj(hidden)) * self.dense_h_to_4h(hidden))


class VisionModel(nn.Module):
    """The vision encoder, a convolution that merges each 2 x 2 patches, and the projector."""

    def __init__(self, config: ChatGLMConfig) -> None:
        super().__init__()
        vision, depth = SimpleNamespace(**config.vision_config), config.vision_config["num_hidden_layers"]
        self.grid_size, self.scaling_factor = vision.image_size // vision.patch_size, vision.scaling_factor
        self.patch_embedding = PatchEmbedding(vision)
        self.transformer = nn.ModuleDict({"layers": nn.ModuleList(VisionBlock(vision) for _ in range(depth))})
        self.conv = nn.Conv2d(vision.hidden_size, config.hidden_size, kernel_size=2, stride=2)
        self.linear_proj = Projector(config.hidden_size, config.ffn_hidden_size)
        self.boi = nn.Parameter(torch.zeros(1, 1, config.hidden_size))
        self.eoi = nn.Parameter(torch.zeros(1, 1, config.hidden_size))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map [images, 3, image_size, image_size] to [images, merged patches + 2, the decoder's hidden_size].

        The two extra embeddings, `boi` and `eoi`, mark the beginning and the end of an image.
        """
        hidden = self.patch_embedding(pixels)
        for layer in self.transformer["layers"].children():
            hidden = layer(hidden)
        # The CLS token is dropped.
        grid = hidden[:, 1:].unflatten(1, (self.grid_size, self.grid_size)).permute(0, 3, 1, 2)
        patches = self.linear_proj(self.conv(grid).flatten(2).transpose(1, 2))
        boi, eoi = (each.expand(len(pixels), -1, -1) for each in (self.boi, self.eoi))
        return torch.cat((boi, patches, eoi), dim=1) / self.scaling_factor
